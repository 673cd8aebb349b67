// A null H100: a CUDA driver, to be preloaded under a CUDA build of torch, whose kernels do nothing.
//
// Contract. Torch's real dispatch, allocator, autograd threads, Inductor, Triton and ptxas all run, and every launch,
// sync and collective is counted. Device memory is host pages that are never touched, so it costs nothing. Whatever a
// kernel should have computed reads as zero, except a lone bool, which reads as true so that checks of values pass.
// A small copy keeps its bytes until the next kernel, because DistributedDataParallel reads back what it has just sent.
// Every entry point that is not here is generated, and returns success.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    SUCCESS = 0, CUDA_VERSION_NUMBER = 13000, NCCL_VERSION_NUMBER = 22809, NCCL_INT64 = 4,
    MAJOR = 9, MINOR = 0, PROCESSORS = 132, SHARED_BYTES = 232448, REGISTERS = 65536, BLOCK_THREADS = 1024,
    SMALL_COPY_BYTES = 1 << 14, KEPT_COPIES = 256,
};
static const size_t MEMORY_BYTES = (size_t)80 << 30;

_Atomic long null_launches, null_syncs, null_collectives;  // read from Python

// ---- The device ----

#define GIVES(name, value) int name(int *out) { *out = value; return SUCCESS; }
GIVES(cudaGetDeviceCount, 1)
GIVES(cuDeviceGetCount, 1)
GIVES(cudaGetDevice, 0)
GIVES(cuDeviceGet, 0)
GIVES(cuCtxGetDevice, 0)
GIVES(cudaDriverGetVersion, CUDA_VERSION_NUMBER)
GIVES(cuDriverGetVersion, CUDA_VERSION_NUMBER)
GIVES(cudaRuntimeGetVersion, CUDA_VERSION_NUMBER)
GIVES(ncclGetVersion, NCCL_VERSION_NUMBER)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .name = "NULL H100 80GB HBM3", .major = MAJOR, .minor = MINOR, .multiProcessorCount = PROCESSORS,
        .totalGlobalMem = MEMORY_BYTES, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120, .unifiedAddressing = 1,
        .warpSize = 32, .maxThreadsPerBlock = BLOCK_THREADS, .maxThreadsPerMultiProcessor = 2 * BLOCK_THREADS,
        .maxThreadsDim = {BLOCK_THREADS, BLOCK_THREADS, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = SHARED_BYTES,
        .sharedMemPerMultiprocessor = SHARED_BYTES + 1024,
        .regsPerBlock = REGISTERS, .regsPerMultiprocessor = REGISTERS, .maxBlocksPerMultiProcessor = 32,
    };
    return SUCCESS;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties) { return cudaGetDeviceProperties(properties); }

static const int ATTRIBUTES[cudaDevAttrMax] = {
    [cudaDevAttrComputeCapabilityMajor] = MAJOR,
    [cudaDevAttrComputeCapabilityMinor] = MINOR,
    [cudaDevAttrMultiProcessorCount] = PROCESSORS,
    [cudaDevAttrClockRate] = 1980000,
    [cudaDevAttrMemoryClockRate] = 2619000,
    [cudaDevAttrGlobalMemoryBusWidth] = 5120,
    [cudaDevAttrWarpSize] = 32,
    [cudaDevAttrMaxThreadsPerBlock] = BLOCK_THREADS,
    [cudaDevAttrMaxThreadsPerMultiProcessor] = 2 * BLOCK_THREADS,
    [cudaDevAttrMaxGridDimX] = INT32_MAX,
    [cudaDevAttrMaxGridDimY] = 65535,
    [cudaDevAttrMaxGridDimZ] = 65535,
    [cudaDevAttrMaxSharedMemoryPerBlock] = 49152,
    [cudaDevAttrMaxSharedMemoryPerBlockOptin] = SHARED_BYTES,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = SHARED_BYTES + 1024,
    [cudaDevAttrMaxRegistersPerBlock] = REGISTERS,
    [cudaDevAttrMaxRegistersPerMultiprocessor] = REGISTERS,
};

int cudaDeviceGetAttribute(int *value, unsigned attribute) {
    *value = attribute < cudaDevAttrMax ? ATTRIBUTES[attribute] : 0;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, unsigned attribute) { return cudaDeviceGetAttribute(value, attribute); }

int cuFuncGetAttribute(int *value, int attribute) {
    enum { MOST_THREADS = 0, REGISTERS_USED = 4 };
    *value = attribute == MOST_THREADS ? BLOCK_THREADS : attribute == REGISTERS_USED ? 32 : 0;
    return SUCCESS;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    int version = 10 * MAJOR + MINOR;
    *out = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = BLOCK_THREADS, .ptxVersion = version, .binaryVersion = version,
    };
    return SUCCESS;
}

// ---- Memory ----

int cudaMalloc(void **out, size_t bytes) {
    *out = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *out == MAP_FAILED ? cudaErrorMemoryAllocation : SUCCESS;
}

int cudaHostAlloc(void **out, size_t bytes) { return cudaMalloc(out, bytes); }

int cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = MEMORY_BYTES;
    return SUCCESS;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out) {
    memset(out, 0, sizeof *out);
    return SUCCESS;
}

int cuPointerGetAttribute(void **out, int attribute, void *pointer) {
    *out = pointer;
    return SUCCESS;
}

static struct { void *start; size_t bytes; } kept[KEPT_COPIES];  // all of device memory that is not zero
static int kept_count;
static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;

static void write_device(void *to, const void *from, size_t bytes) {
    pthread_mutex_lock(&kept_lock);
    if (bytes <= SMALL_COPY_BYTES && kept_count < KEPT_COPIES) {
        kept[kept_count].start = memmove(to, from, bytes);
        kept[kept_count++].bytes = bytes;
    }
    pthread_mutex_unlock(&kept_lock);
}

static void zero_device(void) {
    pthread_mutex_lock(&kept_lock);
    for (; kept_count; kept_count--) memset(kept[kept_count - 1].start, 0, kept[kept_count - 1].bytes);
    pthread_mutex_unlock(&kept_lock);
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind) {
    null_launches++;
    if (kind != cudaMemcpyDeviceToHost) write_device(to, from, bytes);
    else if (bytes == 1) memset(to, 1, 1);
    else if (bytes <= SMALL_COPY_BYTES) memmove(to, from, bytes);
    else memset(to, 0, bytes);
    return SUCCESS;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
    null_syncs++;
    return cudaMemcpyAsync(to, from, bytes, kind);
}

// ---- What is counted ----

#define LAUNCH(name) int name() { null_launches++; zero_device(); return SUCCESS; }
LAUNCH(cudaLaunchKernel)
LAUNCH(__cudaLaunchKernel)
LAUNCH(cudaLaunchKernelExC)
LAUNCH(cuLaunchKernel)
LAUNCH(cuLaunchKernelEx)
LAUNCH(cudaMemsetAsync)
LAUNCH(cudaMemcpy2DAsync)
LAUNCH(cublasGemmEx)
LAUNCH(cublasGemmStridedBatchedEx)
LAUNCH(cublasLtMatmul)
LAUNCH(cublasSgemm_v2)
LAUNCH(cublasSgemmEx)
LAUNCH(cublasSgemmStridedBatched)
LAUNCH(cublasSgemv_v2)

#define COUNT(name, counter) int name() { counter++; return SUCCESS; }
COUNT(cudaStreamSynchronize, null_syncs)
COUNT(cudaDeviceSynchronize, null_syncs)
COUNT(cudaEventSynchronize, null_syncs)
COUNT(ncclAllReduce, null_collectives)
COUNT(ncclReduceScatter, null_collectives)
COUNT(ncclBcast, null_collectives)
COUNT(ncclBroadcast, null_collectives)

// Ranks compare their counts of parameters as int64, so there every rank says what rank 0 does.
int ncclAllGather(const char *from, char *to, size_t count, int type) {
    size_t bytes = count * sizeof(int64_t);
    int ranks = type == NCCL_INT64 ? atoi(getenv("WORLD_SIZE")) : 0;
    for (int rank = 0; rank < ranks; rank++) write_device(to + rank * bytes, from, bytes);
    null_collectives++;
    return SUCCESS;
}

// ---- Handles, and answers that callers need before they go on ----

static _Atomic uintptr_t last_handle = 0x1000;
#define CREATES(name) int name(void **out) { *out = (void *)(last_handle += 16); return SUCCESS; }
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaStreamCreate)
CREATES(cudaEventCreateWithFlags)
CREATES(cudaEventCreate)
CREATES(cuModuleLoadData)
CREATES(cuModuleLoad)
CREATES(cuModuleGetFunction)
CREATES(__cudaGetKernel)
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cusolverDnCreate)
CREATES(ncclCommInitRankConfig)
CREATES(ncclCommInitRank)

#define STATUS_IS_ZERO(name) int name(void *handle, int *status) { *status = 0; return SUCCESS; }
STATUS_IS_ZERO(cudaStreamIsCapturing)
STATUS_IS_ZERO(cudaStreamGetCaptureInfo)
STATUS_IS_ZERO(cudaStreamGetCaptureInfo_v2)
STATUS_IS_ZERO(ncclCommGetAsyncError)

// A long time makes autotuning settle for few repeats.
#define ELAPSED(name) int name(float *milliseconds) { *milliseconds = 50; return SUCCESS; }
ELAPSED(cudaEventElapsedTime)
ELAPSED(cudaEventElapsedTime_v2)

int cuCtxGetCurrent(void **context) {
    *context = (void *)16;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return SUCCESS;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
    *text = "null GPU";
    return SUCCESS;
}

int cudaGetDriverEntryPoint(const char *name, void **function, long flags, int *missing) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (missing) *missing = !*function;
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *missing) {
    return cudaGetDriverEntryPoint(name, function, flags, missing);
}

int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *product, void *a, void *b, void *c, void *d, void *preference, int wanted, void *out, int *found
) {
    *found = 1;
    return SUCCESS;
}

int cusolverDnXpotrf_bufferSize(
    void *handle, void *settings, int triangle, long size, int type, void *matrix, long stride, int compute_type,
    size_t *device_bytes, size_t *host_bytes
) {
    *device_bytes = *host_bytes = 8;
    return SUCCESS;
}
