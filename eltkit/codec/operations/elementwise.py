"""Operations that work element by element, and others that take one line."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eltkit.codec import kernels, primitives
from eltkit.codec.machine import NoKernel
from eltkit.codec.operations.table import OPERATIONS, Run, affine, formula, operation
from eltkit.codec.primitives import Number


def plain_formula(name: str) -> Callable[..., Tensor]:
    return lambda run, *inputs: formula(run, name, *inputs)


def with_no_run(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda run, *args, **options: function(*args, **options)


# Most formulas are operations as they stand. Those that take options are replaced below.
OPERATIONS |= {name: plain_formula(name) for name in kernels.FORMULAS}
OPERATIONS |= {f"__{name}__": plain_formula(f"bitwise_{name}") for name in ("and", "or", "xor")}
OPERATIONS |= {"__lshift__": OPERATIONS["bitwise_left_shift"], "__rshift__": OPERATIONS["bitwise_right_shift"]}

LN_2 = 0.6931471805599453
ONE_LINERS: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "exp2": lambda x: (x.double() * LN_2).exp().to(primitives.result_type([x, 1.0])),
    "log2": lambda x: (x.double().log() / LN_2).to(primitives.result_type([x, 1.0])),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "ceil": lambda x: -(-x).floor(),
    "trunc": lambda x: x.abs().floor() * x.sign(),
    "remainder": lambda a, b: a - a // b * b,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "logaddexp": lambda a, b: torch.maximum(a, b) + F.softplus(-(a - b).abs()),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "bitwise_not": lambda x: x == 0 if x.dtype == torch.bool else x ^ -1,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "relu": lambda x: x.clamp(min=0),
    "relu6": lambda x: x.clamp(0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * F.hardsigmoid(x),
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * F.softplus(x).tanh(),
    "log_sigmoid": lambda x: -F.softplus(-x),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: scale * x.where(x > 0, alpha * (x * input_scale).expm1()),
    "selu": lambda x: F.elu(x, 1.6732632423543772) * 1.0507009873554805,
    "threshold": lambda x, threshold, value: x.where(x > threshold, value),
    "prelu": lambda x, weight: x.where(x > 0, x * weight.view(-1, *[1] * (x.ndim - 2))),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "outer": lambda a, b: a[:, None] * b,
    "one_hot": lambda x, classes: (x[..., None] == torch.arange(classes)).long(),
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "embedding": lambda table, index, *_: table[index[None]][0],
    "index_select": lambda x, dim, index: x[(slice(None),) * (dim % x.ndim) + (index,)],
    "addmm": lambda x, a, b, beta=1, alpha=1: x * beta + a @ b * alpha,
    "baddbmm": lambda x, a, b, beta=1, alpha=1: x * beta + a @ b * alpha,
    "linear": lambda x, weight, bias=None: affine(x @ weight.t(), None, bias),
}
OPERATIONS |= {name: with_no_run(function) for name, function in ONE_LINERS.items()}


@operation("add")
def add(run: Run, a: Number, b: Number, alpha: float = 1) -> Tensor:
    return formula(run, "add", a, b if alpha == 1 else b * alpha)


@operation("sub")
def sub(run: Run, a: Number, b: Number, alpha: float = 1) -> Tensor:
    return formula(run, "sub", a, b if alpha == 1 else b * alpha)


@operation("rsub")
def reversed_sub(run: Run, a: Number, b: Number, alpha: float = 1) -> Tensor:
    return sub(run, b, a, alpha)


@operation("div", "true_divide")
def div(run: Run, a: Number, b: Number, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        raise NoKernel("that truncates")
    return floor_divide(run, a, b) if rounding_mode else formula(run, "div", a, b)


@operation("floor_divide")
def floor_divide(run: Run, a: Number, b: Number) -> Tensor:
    if primitives.result_type([a, b]).is_floating_point:
        return formula(run, "div", a, b).floor()
    return formula(run, "floor_divide", a, b)


@operation("reciprocal")
def reciprocal(run: Run, x: Tensor) -> Tensor:
    return formula(run, "div", 1, x)


@operation("pow")
def power(run: Run, base: Number, exponent: Number) -> Tensor:
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor) and exponent in (2, 3, 4):
        return functools.reduce(operator.mul, [base] * int(exponent))
    return formula(run, "pow", base, exponent)


@operation("clamp", "clip", "clamp_min")
def clamp(run: Run, x: Tensor, min: Number | None = None, max: Number | None = None) -> Tensor:
    raised = x if min is None else formula(run, "maximum", x, min)
    return raised if max is None else formula(run, "minimum", raised, max)


@operation("clamp_max")
def clamp_max(run: Run, x: Tensor, max: Number) -> Tensor:
    return formula(run, "minimum", x, max)


@operation("where")
def where(run: Run, condition: Tensor, a: Number, b: Number) -> Tensor:
    return formula(run, "where", condition, a, b)


@operation("leaky_relu")
def leaky_relu(run: Run, x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return formula(run, "leaky_relu", x, negative_slope)


@operation("softplus")
def softplus(run: Run, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return formula(run, "softplus", x, beta, threshold)


@operation("gelu")
def gelu(run: Run, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + ((x + x**3 * 0.044715) * 0.7978845608028654).tanh())
    return x * 0.5 * (1 + (x * 0.7071067811865476).erf())


@operation("dropout")
def dropout(run: Run, x: Tensor, share: float, train: bool) -> Tensor:
    if train and share:
        raise NoKernel("in training")
    return x


@operation("arange")
def arange(run: Run, *bounds: float, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = math.ceil((end - start) / step)
    return (torch.arange(count).double() * step + start).to(dtype or torch.float32)


@operation("linspace")
def linspace(run: Run, start: float, end: float, steps: int, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return (torch.arange(steps).double() * (end - start) / max(steps - 1, 1) + start).to(dtype or torch.float32)
