"""The short C loop that runs a recording: a table of instructions over fixed buffers."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from train_elt import compile_c

ELEMENTWISE = {
    "add": "A + B",
    "sub": "A - B",
    "mul": "A * B",
    "div": "A / B",
    "lerp": "A + C * (B - A)",
    "clone": "A",
    "sigmoid": "1 / (1 + expf(-A))",
    "tanh": "tanhf(A)",
    "leaky_relu": "A * (A > 0 ? 1 : B)",
}
KERNELS = {name: f"EACH OUT = {formula};" for name, formula in ELEMENTWISE.items()} | {
    "dot": "*out = dot(a, b, n);",
    "sum": "total = 0; EACH total += A; *out = total;",
    "mean": "total = 0; EACH total += A; *out = total / n;",
    "rms_norm": "total = 1 / sqrtf(dot(a, a, n) / n + *b); EACH OUT = A * total;",
    "normalize": "total = fmaxf(sqrtf(dot(a, a, n)), *b); EACH OUT = A / total;",
    "previous": "EACH OUT = depth ? A : 0;",
    "attend": "attend(out, a, b, c, n, x[2].moves, x[3].moves, depth < op->window ? depth + 1 : op->window);",
}
RANK = 4  # axes of an operand, as in the C
OPERANDS = 4
SOURCE = r"""
#include <math.h>
#include <stdint.h>
/* An operand lies `moves` floats further on at each position. An instruction works row by row, along its last axis. */
typedef struct { int64_t address, moves, strides[4]; } Operand;
typedef struct { int64_t kernel, window, sizes[4]; Operand operands[4]; } Instruction;
#define EACH for (int64_t i = 0; i < n; i++)
#define ROW(x) ((float *)x.address + position * x.moves + p * x.strides[0] + q * x.strides[1] + r * x.strides[2])
#define OUT out[i * x[0].strides[3]]
#define A a[i * x[1].strides[3]]
#define B b[i * x[2].strides[3]]
#define C c[i * x[3].strides[3]]

static inline float dot(const float *a, const float *b, int64_t n) {
    float total = 0;
    #pragma omp simd reduction(+ : total)
    EACH total += a[i] * b[i];
    return total;
}

/* One head over the last `count` keys and values, with a running softmax. */
static void attend(float *restrict out, const float *query, const float *key, const float *value, int64_t n,
                   int64_t key_moves, int64_t value_moves, int64_t count) {
    float scale = 1 / sqrtf(n), top = -INFINITY, total = 0;
    EACH out[i] = 0;
    for (; count--; key -= key_moves, value -= value_moves) {
        float score = dot(query, key, n) * scale;
        if (score > top) {
            float shrink = expf(top - score);
            EACH out[i] *= shrink;
            total *= shrink, top = score;
        }
        float weight = expf(score - top);
        EACH out[i] += weight * value[i];
        total += weight;
    }
    EACH out[i] /= total;
}

/* `depth` counts the positions of this document that lie before `position`. */
void replay(const Instruction *op, int64_t count, int64_t position, int64_t depth) {
    for (; count--; op++) {
        const Operand *x = op->operands;
        const int64_t n = op->sizes[3];
        for (int64_t p = 0; p < op->sizes[0]; p++)
            for (int64_t q = 0; q < op->sizes[1]; q++)
                for (int64_t r = 0; r < op->sizes[2]; r++) {
                    float *out = ROW(x[0]), *a = ROW(x[1]), *b = ROW(x[2]), *c = ROW(x[3]), total;
                    switch (op->kernel) { CASES }
                }
    }
}
""".replace("CASES", "\n".join(f"case {code}: {body} break;" for code, body in enumerate(KERNELS.values())))


@functools.cache
def replayer() -> Callable[..., None]:
    replay = compile_c(SOURCE, "-O3 -fopenmp-simd -fno-math-errno", "Install gcc or clang, or name one in CC.").replay
    replay.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64]
    replay.restype = None
    return replay
