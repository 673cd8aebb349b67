"""The formulas and numbers of the kernels in kernels.c, and their library."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from eltkit.codec.native import build, c_file, constant

RANK = 6  # the most axes of an instruction, of those that are longer than 1
OPERANDS = 4
TYPES = {torch.float32: "FLOAT32", torch.float64: "FLOAT64", torch.int64: "INT64", torch.int32: "INT32"}
TYPES[torch.bool] = "BOOL"

# Formulas give each element of a result from those of the inputs A, B and C.
COMPARISONS = {"eq": "A == B", "ne": "A != B", "lt": "A < B", "le": "A <= B", "gt": "A > B", "ge": "A >= B"}
FOR_ANY_NUMBERS = COMPARISONS | {
    "copy": "A",
    "add": "A + B",
    "sub": "A - B",
    "mul": "A * B",
    "neg": "-A",
    "abs": "A < 0 ? -A : A",
    "sign": "(A > 0) - (A < 0)",
    "maximum": "A < B ? B : A",
    "minimum": "A > B ? B : A",
    "where": "A ? B : C",
}
FOR_REALS = {
    "div": "A / B",
    "sqrt": "sqrt(A)",
    "floor": "floor(A)",
    "round": "rint(A)",
    "exp": "own_exp(A)",
    "log": "own_log(A)",
    "pow": "own_pow(A, B)",
    "cos": "own_wave(A, 0)",
    "sin": "own_wave(A, 1)",
    "tanh": "own_tanh(A)",
    "erf": "own_erf(A)",
    "expm1": "own_exp(A) - 1",
    "log1p": "own_log(1.0 + A)",
    "sigmoid": "1 / (1 + own_exp(-A))",
    "softplus": "A * B > C ? A : own_log(1 + own_exp(A * B)) / B",
    "leaky_relu": "A > 0 ? A : A * B",
    "lerp": "A + C * (B - A)",
    "inverse_rms": "1 / sqrt(A / B + C)",
}
FOR_INTEGERS = {
    "bitwise_and": "A & B",
    "bitwise_or": "A | B",
    "bitwise_xor": "A ^ B",
    "bitwise_left_shift": "(uint64_t)A << (B & 63)",
    "bitwise_right_shift": "A >> (B & 63)",
    "floor_divide": "floor_divide(A, B)",
    "offset": "within_axis(A, B) * C",
}
FORMULAS = list(FOR_ANY_NUMBERS | FOR_REALS | FOR_INTEGERS)
ROW_KERNELS = ["dot", "attend", "running_sum", "argmax", "take", "follow"]
# A formula has one kernel for each type that it can work in. These are the numbers of the first formula's.
FIRST_FORMULA = {torch.float32: 100, torch.float64: 200, torch.int64: 300}


def cases(formulas: Mapping[str, str]) -> str:
    return " ".join(f"FORMULA({FORMULAS.index(name)}, {formula})" for name, formula in formulas.items())


def source() -> str:
    firsts = ", ".join(f"IN_{TYPES[dtype]} = {number}" for dtype, number in FIRST_FORMULA.items())
    definitions = f"""
enum {{ {RANK=}, {OPERANDS=}, {firsts} }};
enum {{ {", ".join(TYPES.values())} }};
enum {{ {", ".join(ROW_KERNELS).upper()} }};
#define REAL_CASES {cases(FOR_ANY_NUMBERS | FOR_REALS)}
#define WHOLE_CASES {cases(FOR_ANY_NUMBERS | FOR_INTEGERS)}
"""
    return definitions + c_file("elementary.c") + c_file("kernels.c")


@functools.cache
def library() -> ctypes.CDLL:
    signatures = {
        "run_program": "void pointer int64 int64 int64",
        "enter_ieee": "void pointer",
        "leave_ieee": "void pointer",
    }
    return build(source(), signatures)


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """One thread, which rounds as IEEE 754 does by default and keeps its tiny numbers, and torch's usual types."""
    saved = ctypes.create_string_buffer(constant(library(), "fenv_bytes"))
    threads = torch.get_num_threads()
    dtype = torch.get_default_dtype()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    library().enter_ieee(saved)
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        library().leave_ieee(saved)
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
