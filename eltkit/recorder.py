"""Recording calls of torch on small CPU tensors, and replaying them without Python's cost for each.

A recording is a table of instructions over fixed buffers, which a short C loop runs. A call that the C lacks is
replayed by torch itself, so the kernels here decide the speed and never what can be recorded.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from train_elt import UserError

ELEMENTWISE = {
    "add": "A + B", "sub": "A - B", "mul": "A * B", "div": "A / B", "lerp": "A + C * (B - A)", "clone": "A",
    "sigmoid": "1 / (1 + expf(-A))", "tanh": "tanhf(A)", "leaky_relu": "A * (A > 0 ? 1 : B)",
}  # fmt: skip
KERNELS = {name: f"EACH OUT = {formula};" for name, formula in ELEMENTWISE.items()} | {
    "dot": "*out = dot(a, b, n);",
    "sum": "total = 0; EACH total += A; *out = total;",
    "mean": "total = 0; EACH total += A; *out = total / n;",
    "rms_norm": "total = 1 / sqrtf(dot(a, a, n) / n + *b); EACH OUT = A * total;",
    "normalize": "total = fmaxf(sqrtf(dot(a, a, n)), *b); EACH OUT = A / total;",
    "previous": "EACH OUT = depth ? A : 0;",
    "attend": "attend(out, a, b, c, n, x[2].moves, x[3].moves, depth < op->window ? depth + 1 : op->window);",
}
RANK = 4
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

Step = Callable[[int, int], object]  # takes the position and the depth


@functools.cache
def replayer() -> Callable[..., None]:
    compiler = os.environ.get("CC") or "cc"
    native = ["-march=native"] if os.uname().machine == "x86_64" else []
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-fopenmp-simd", "-fno-math-errno", "-fPIC", "-shared", *native, "-o", f"{folder}/step.so"]
        try:
            command = [*shlex.split(compiler), *flags, "-x", "c", "-", "-lm"]
            subprocess.run(command, input=SOURCE, text=True, capture_output=True, check=True)
            replay = ctypes.CDLL(f"{folder}/step.so").replay
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", "").strip()[-500:] or error
            raise UserError(f"this needs a C compiler, and CC={compiler} failed: {cause}") from None
    replay.argtypes, replay.restype = [ctypes.c_void_p, *[ctypes.c_int64] * 3], None
    return replay


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, (tuple, list)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def storages(values: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tensors_in(values)}


class Recorder(TorchFunctionMode):
    """Notes how to compute again, in the same memory, every tensor that is made under it. A view needs no work."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.program: list[list[int] | Step] = []
        self.setup: list[Step] = []  # what follows from the weights alone, and need not be done at each position
        self.settled = storages(list(weights))
        self.alive: list[object] = []  # instructions hold only addresses
        self.listening = True

    @contextmanager
    def deaf(self) -> Iterator[None]:
        self.listening = False
        yield
        self.listening = True

    def emit(
        self, kernel: str, *operands: Tensor | float, moves: Sequence[int] = (), window: int = 0, flip: int = 0
    ) -> None:
        """Add an instruction. The first operand is its result, and `flip` < 0 reverses that axis of the second."""
        tensors = torch.broadcast_tensors(*(x if isinstance(x, Tensor) else torch.tensor(float(x)) for x in operands))
        self.alive.append(tensors)
        shape = tensors[0].shape
        axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1 or axis == -1]
        row = [list(KERNELS).index(kernel), window, *[1] * (RANK - len(axes)), *(shape[axis] for axis in axes)]
        assert len(axes) <= RANK, shape
        for number, (x, moved) in enumerate(zip([*tensors, *tensors][:4], [*moves, 0, 0, 0, 0], strict=False)):
            address, strides = x.data_ptr(), list(x.stride())
            if flip and number == 1:
                address, strides[flip] = address + x.itemsize * strides[flip] * (shape[flip] - 1), -strides[flip]
            row += [address, moved, *[0] * (RANK - len(axes)), *(strides[axis] for axis in axes)]
        self.program.append(row)

    def translate(self, name: str, args: Sequence[Any], options: dict[str, Any], out: Tensor) -> bool:
        """Emit a call of torch as an instruction, if there is a kernel for it."""
        tensors = tensors_in([out, args])
        if not out.ndim or any(x.dtype != torch.float32 for x in tensors):
            return False
        dense = all(x.ndim and x.stride(-1) == 1 for x in tensors)
        match name, args, options:
            case "leaky_relu", [x], {"negative_slope": slope}:
                self.emit(name, out, x, slope)
            case _ if name in ELEMENTWISE and not options:
                self.emit(name, out, *args)
            case "flip", [x, int(axis)], _:
                self.emit("clone", out, x, flip=axis % x.ndim - x.ndim)
            case "linear", [x, weight], _ if dense and not options:
                self.emit("dot", out[..., None], x[..., None, :], weight)
            case "sum" | "mean", [x, int(axis)], _ if set(options) <= {"keepdim"}:
                kept = out if options.get("keepdim") else out.unsqueeze(axis)
                self.emit(name, kept.transpose(axis, -1), x.transpose(axis, -1))
            case "rms_norm", [x, [_]], {"weight": None, "eps": float(eps)} if dense:
                self.emit(name, out, x, eps)
            case "normalize", [x], {"p": 2, "dim": -1, "eps": eps} if dense:
                self.emit(name, out, x, eps)
            case _:
                return False
        return True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(options := kwargs or {})), function.__name__
        if not self.listening:
            return result
        inputs = storages([args, list(options.values())])
        in_place = name.endswith("_") and not name.endswith("__") or name == "__setitem__" or options.get("inplace")
        assert not in_place, f"{name} changes a tensor that the next step would read again"
        outputs = tensors_in(result)

        def repeat(position: int, depth: int) -> None:
            for out, fresh in zip(outputs, tensors_in(function(*args, **options)), strict=True):
                out.copy_(fresh)

        if storages(outputs) <= inputs:
            return result
        if inputs <= self.settled:
            self.settled |= storages(outputs)
            self.setup.append(repeat)
        elif not self.translate(name, args, options, outputs[0]):
            self.program.append(repeat)
        return result

    def steps(self) -> Iterator[Step]:
        """The program, with each run of instructions as one call."""
        for in_c, group in itertools.groupby(self.program, lambda step: isinstance(step, list)):
            if in_c:
                self.alive.append(table := np.array(list(group), np.int64))
                yield functools.partial(replayer(), table.ctypes.data, len(table))
            else:
                yield from group  # type: ignore[misc]
