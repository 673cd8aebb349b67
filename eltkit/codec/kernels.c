// The instructions that a network runs on. kernels.py puts their numbers and formulas, and elementary.c, before this.
//
// A sum adds its terms one at a time, from the first to the last, and no product is fused with a sum. A vector holds
// different results, and never parts of one. So neither its width nor the number of positions that are read together
// changes a bit. The one exception is the total of attention's weights, which has LANES parts on every machine.
#include <fenv.h>
#include <string.h>

#define EACH(index, count) for (int64_t index = 0; index < (count); index++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { CHUNK = 256, LANES = 16 };  // a chunk is the elements or keys that are held at once

// All distances are in bytes. Positions that are read together each have a slot, which holds their activations.
// A tape holds something for every position of the span. Axis 0 is the row, on which a kernel works.
typedef struct { int64_t address, type, per_slot, per_position, per_term, strides[RANK]; } Operand;
typedef struct { int64_t kernel, terms, rank, sizes[RANK]; Operand operands[OPERANDS]; } Instruction;
typedef char *Places[OPERANDS];  // the result's comes first

// ---- Formulas, element by element. `terms` counts their inputs, which are converted to the type that they work in.

static inline int64_t truncated(double x) { return fabs(x) < 0x1p63 ? (int64_t)x : 0; }
#define WHOLE(x) _Generic((x), int64_t: (x), default: truncated(x))
#define ELEMENT(Type) (*(Type *)(at + i * stride))

#define DEFINE_CONVERSIONS(Type, OWN)                                                                   \
    static const Type *load_##Type(Type *spare, const char *at, const Operand *x, int64_t n) {          \
        const int64_t stride = x->strides[0];                                                           \
        if (x->type == OWN && stride == sizeof(Type)) return (const Type *)at;                          \
        if (x->type == OWN && !stride) {                                                                \
            const Type value = *(const Type *)at;                                                       \
            EACH(i, n) spare[i] = value;                                                                \
        } else EACH(i, n) switch (x->type) {                                                            \
            case FLOAT32: spare[i] = ELEMENT(float); break;                                             \
            case FLOAT64: spare[i] = ELEMENT(double); break;                                            \
            case INT64: spare[i] = ELEMENT(int64_t); break;                                             \
            case INT32: spare[i] = ELEMENT(int32_t); break;                                             \
            default: spare[i] = ELEMENT(uint8_t);                                                       \
        }                                                                                               \
        return spare;                                                                                   \
    }                                                                                                   \
    static void store_##Type(const Type *values, char *at, const Operand *x, int64_t n) {               \
        const int64_t stride = x->strides[0];                                                           \
        EACH(i, n) switch (x->type) {                                                                   \
            case FLOAT32: ELEMENT(float) = values[i]; break;                                            \
            case FLOAT64: ELEMENT(double) = values[i]; break;                                           \
            case INT64: ELEMENT(int64_t) = WHOLE(values[i]); break;                                     \
            case INT32: ELEMENT(int32_t) = WHOLE(values[i]); break;                                     \
            default: ELEMENT(uint8_t) = values[i] != 0;                                                 \
        }                                                                                               \
    }

#define A inputs[1][i]
#define B inputs[2][i]
#define C inputs[3][i]
#define FORMULA(number, formula) case number: EACH(i, n) out[i] = formula; break;

#define DEFINE_FORMULAS(Type, OWN, CASES)                                                               \
    static void formula_##Type(const Instruction *op, const Places at, int formula) {                   \
        const Operand *x = op->operands;                                                                \
        const int is_direct = x->type == OWN && x->strides[0] == sizeof(Type);                          \
        _Alignas(64) Type spare[OPERANDS][CHUNK];                                                       \
        const Type *inputs[OPERANDS];                                                                   \
        for (int64_t start = 0; start < op->sizes[0]; start += CHUNK) {                                 \
            const int64_t n = MIN(CHUNK, op->sizes[0] - start);                                         \
            for (int k = 1; k <= op->terms; k++)                                                        \
                inputs[k] = load_##Type(spare[k], at[k] + start * x[k].strides[0], &x[k], n);           \
            Type *out = is_direct ? (Type *)at[0] + start : spare[0];                                   \
            switch (formula) { CASES }                                                                  \
            if (!is_direct) store_##Type(out, at[0] + start * x->strides[0], x, n);                     \
        }                                                                                               \
    }

DEFINE_CONVERSIONS(float, FLOAT32)
DEFINE_CONVERSIONS(double, FLOAT64)
DEFINE_CONVERSIONS(int64_t, INT64)
DEFINE_FORMULAS(float, FLOAT32, REAL_CASES)
__attribute__((cold)) DEFINE_FORMULAS(double, FLOAT64, REAL_CASES)
DEFINE_FORMULAS(int64_t, INT64, WHOLE_CASES)

// ---- Sums of products, in float32.

#define FLOAT(place, index, step) (*(const float *)((place) + (index) * (step)))
#define UNROLLED(index, count) _Pragma("GCC unroll 4") EACH(index, count)

#if defined __AVX512F__
enum { VECTOR_BYTES = 64, SUMS_IN_REGISTERS = 16 };
#elif defined __AVX__
enum { VECTOR_BYTES = 32, SUMS_IN_REGISTERS = 8 };
#else
enum { VECTOR_BYTES = 16, SUMS_IN_REGISTERS = 8 };
#endif
enum { WIDTH = VECTOR_BYTES / sizeof(float) };
typedef float Vector __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));

// out[i] += the sum over k of a[k] * b[k][i], for i below n. Several slots may share one b.
typedef struct {
    char *out;
    const char *a, *b;
    int64_t n, terms, a_per_term, b_per_term, out_per_slot, a_per_slot;
} Product;

// From column `first` on, as many tiles of this size as fit. Returns the first column that is left.
__attribute__((always_inline))
static inline int64_t add_tiles(const Product *p, int64_t first, const int slots, const int vectors) {
    for (; first + vectors * WIDTH <= p->n; first += vectors * WIDTH) {
        Vector sums[4][4];
        UNROLLED(slot, slots) UNROLLED(v, vectors)
            sums[slot][v] = ((Vector *)(p->out + slot * p->out_per_slot + first * sizeof(float)))[v];
        EACH(k, p->terms) UNROLLED(slot, slots) UNROLLED(v, vectors) {
            const Vector *row = (const Vector *)(p->b + k * p->b_per_term + first * sizeof(float));
            sums[slot][v] += FLOAT(p->a + slot * p->a_per_slot, k, p->a_per_term) * row[v];
        }
        UNROLLED(slot, slots) UNROLLED(v, vectors)
            ((Vector *)(p->out + slot * p->out_per_slot + first * sizeof(float)))[v] = sums[slot][v];
    }
    return first;
}

__attribute__((always_inline)) static inline void add_product_in(const Product *p, const int slots) {
    int64_t first = 4 * slots <= SUMS_IN_REGISTERS ? add_tiles(p, 0, slots, 4) : 0;
    first = add_tiles(p, first, slots, 2);
    first = add_tiles(p, first, slots, 1);
    EACH(slot, slots) for (int64_t i = first; i < p->n; i++) {
        float *out = (float *)(p->out + slot * p->out_per_slot) + i, sum = *out;
        const char *a = p->a + slot * p->a_per_slot, *b = p->b + i * sizeof(float);
        EACH(k, p->terms) sum += FLOAT(a, k, p->a_per_term) * FLOAT(b, k, p->b_per_term);
        *out = sum;
    }
}

static void add_product(Product p) { add_product_in(&p, 1); }
static void add_product_in_four_slots(Product p) { add_product_in(&p, 4); }

static int is_vector_by_matrix(const Operand *x) { return !x[1].strides[0] && x[2].strides[0] == sizeof(float); }

static int suits_four_slots(const Instruction *op) {
    return op->kernel == DOT && is_vector_by_matrix(op->operands) && !op->operands[2].per_slot;
}

// In one slot, or in four.
static void vector_by_matrix(const Instruction *op, const Places at, int slots) {
    const Operand *x = op->operands;
    Product p = {at[0], at[1], at[2], op->sizes[0], op->terms,
                 x[1].per_term, x[2].per_term, x[0].per_slot, x[1].per_slot};
    EACH(slot, slots) memset(p.out + slot * p.out_per_slot, 0, p.n * sizeof(float));
    if (slots == 1) add_product(p);
    else add_product_in_four_slots(p);
}

static void dot(const Instruction *op, const Places at) {
    const Operand *x = op->operands;
    if (is_vector_by_matrix(x)) vector_by_matrix(op, at, 1);
    else EACH(i, op->sizes[0]) {
        const char *a = at[1] + i * x[1].strides[0], *b = at[2] + i * x[2].strides[0];
        float sum = 0;
        EACH(k, op->terms) sum += FLOAT(a, k, x[1].per_term) * FLOAT(b, k, x[2].per_term);
        ((float *)at[0])[i] = sum;
    }
}

#define EACH_LANE _Pragma("GCC unroll 1") EACH(lane, LANES)  // unrolled, it would not vectorize

static float largest(const float *scores, int64_t count, float so_far) {
    float tops[LANES];
    EACH_LANE tops[lane] = so_far;
    for (const float *end = scores + count; scores < end; scores += LANES)
        EACH_LANE tops[lane] = scores[lane] > tops[lane] ? scores[lane] : tops[lane];
    EACH(lane, LANES) so_far = tops[lane] > so_far ? tops[lane] : so_far;
    return so_far;
}

// One head over the last `terms` positions, with a running softmax. Keys are [channel][position], values the reverse.
// The tape of keys is LANES positions longer than the span.
static void attend(const Instruction *op, const Places at, int64_t position) {
    const Operand *x = op->operands;
    const int64_t n = op->sizes[0], value_bytes = n * sizeof(float);
    const float scale = 1 / sqrtf(n);
    float *out = memset(at[0], 0, value_bytes), top = -INFINITY, totals[LANES] = {0}, total = 0;
    for (int64_t first = position + 1 - MIN(op->terms, position + 1); first <= position; first += CHUNK) {
        const int64_t count = MIN(CHUNK, position + 1 - first), padded = (count + LANES - 1) / LANES * LANES;
        const char *keys = at[2] + first * sizeof(float), *values = at[3] + first * value_bytes;
        _Alignas(64) float weights[CHUNK];
        memset(weights, 0, padded * sizeof(float));
        add_product((Product){(char *)weights, at[1], keys, padded, n, sizeof(float), x[2].strides[0]});
        for (int64_t i = count; i < padded; i++) weights[i] = -INFINITY;

        const float earlier_top = top;
        top = largest(weights, padded, top);
        const float shrink = exp_of_negative((earlier_top - top) * scale);
        EACH(i, n) out[i] *= shrink;
        EACH_LANE totals[lane] *= shrink;
        for (float *part = weights; part < weights + padded; part += LANES)
            EACH_LANE totals[lane] += part[lane] = exp_of_negative((part[lane] - top) * scale);
        add_product((Product){at[0], (char *)weights, values, n, count, sizeof(float), value_bytes});
    }
    EACH(lane, LANES) total += totals[lane];
    EACH(i, n) out[i] /= total;
}

// ---- The other kernels.

static void running_sum(const Instruction *op, const Places at) {
    const Operand *x = op->operands;
    double real = 0, real_term;
    int64_t whole = 0, whole_term;
    EACH(i, op->sizes[0]) {
        char *out = at[0] + i * x[0].strides[0], *in = at[1] + i * x[1].strides[0];
        if (x->type == INT64) {
            whole += *load_int64_t(&whole_term, in, &x[1], 1);
            store_int64_t(&whole, out, x, 1);
        } else {
            real += *load_double(&real_term, in, &x[1], 1);
            store_double(&real, out, x, 1);
        }
    }
}

// The first place of the largest of `terms` floats.
static void argmax(const Instruction *op, const Places at) {
    const Operand *x = &op->operands[1];
    EACH(i, op->sizes[0]) {
        const char *row = at[1] + i * x->strides[0];
        int64_t best = 0;
        EACH(k, op->terms) best = FLOAT(row, k, x->per_term) > FLOAT(row, best, x->per_term) ? k : best;
        ((int64_t *)at[0])[i] = best;
    }
}

// Copies elements of `terms` bytes, each from an offset beyond its own place in the first input.
static void take(const Instruction *op, const Places at) {
    const Operand *x = op->operands;
    const int64_t size = op->terms;
    if (!x[2].strides[0] && x[1].strides[0] == size) {
        memcpy(at[0], at[1] + *(int64_t *)at[2] * size, op->sizes[0] * size);
    } else EACH(i, op->sizes[0]) {
        const char *source = at[1] + i * x[1].strides[0] + *(int64_t *)(at[2] + i * x[2].strides[0]) * size;
        if (size == sizeof(float)) memcpy(at[0] + i * size, source, sizeof(float));
        else memcpy(at[0] + i * size, source, size);
    }
}

// The script's `followers` of one order: what came after the latest repeats within `terms` positions, or -1.
static void follow(const Instruction *op, const Places at, int64_t position) {
    const int64_t *tokens = (int64_t *)at[1], order = *(int64_t *)at[2];
    const int64_t oldest = position - op->terms + 1 > order - 1 ? position - op->terms + 1 : order - 1;
    int64_t *out = (int64_t *)at[0], found = 0;
    for (int64_t end = position - 1; end >= oldest; end--) {
        if (tokens[end] != tokens[position]) continue;
        if (memcmp(&tokens[end + 1 - order], &tokens[position + 1 - order], order * sizeof *tokens)) continue;
        out[found++] = tokens[end + 1];
        if (found == op->sizes[0]) break;
    }
    while (found < op->sizes[0]) out[found++] = -1;
}

// ---- Running a program.

static void run_row(const Instruction *op, const Places at, int64_t position) {
    switch (op->kernel) {
        case DOT: dot(op, at); break;
        case ATTEND: attend(op, at, position); break;
        case RUNNING_SUM: running_sum(op, at); break;
        case ARGMAX: argmax(op, at); break;
        case TAKE: take(op, at); break;
        case FOLLOW: follow(op, at, position); break;
        default:
            if (op->kernel >= IN_INT64) formula_int64_t(op, at, op->kernel - IN_INT64);
            else if (op->kernel >= IN_FLOAT64) formula_double(op, at, op->kernel - IN_FLOAT64);
            else formula_float(op, at, op->kernel - IN_FLOAT32);
    }
}

static void run_axis(const Instruction *op, int axis, const Places start, int64_t first, int64_t count) {
    const Operand *x = op->operands;
    Places at;
    if (axis) {
        EACH(i, op->sizes[axis]) {
            EACH(k, OPERANDS) at[k] = start[k] + i * x[k].strides[axis];
            run_axis(op, axis - 1, at, first, count);
        }
        return;
    }
    for (int64_t slot = 0; slot < count;) {
        EACH(k, OPERANDS) at[k] = start[k] + slot * x[k].per_slot + (first + slot) * x[k].per_position;
        if (slot + 4 <= count && suits_four_slots(op)) {
            vector_by_matrix(op, at, 4);
            slot += 4;
        } else {
            run_row(op, at, first + slot);
            slot++;
        }
    }
}

// Runs some instructions at `count` positions from `first` on.
void run_program(const Instruction *program, int64_t length, int64_t first, int64_t count) {
    for (const Instruction *op = program; op < program + length; op++) {
        Places at;
        EACH(k, OPERANDS) at[k] = (char *)op->operands[k].address;
        run_axis(op, op->rank - 1, at, first, count);
    }
}

// Any library in the process may have told this thread to flush tiny numbers to zero, or to round in another way.
const int fenv_bytes = sizeof(fenv_t);

void enter_ieee(fenv_t *saved) {
    fegetenv(saved);
    fesetenv(FE_DFL_ENV);
}

void leave_ieee(const fenv_t *saved) { fesetenv(saved); }
