"""Torch's operations, each spelt in simpler ones and at last in primitives. This fixes the order of their arithmetic.

They run under `Exact`, so `x * y` here is an exact operation too. Each takes the arguments of its `torch.ops.aten`
namesake. `run(primitive, ...)` calls one of primitives.py.

A few guess what a model means when it is recorded at one position. A wrong guess fails the recording's trial.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eltkit.codec import kernels, primitives, tapes
from eltkit.codec.machine import NoKernel
from eltkit.codec.primitives import Number

Run = Callable[..., Any]
Axes = int | Sequence[int] | None
OPERATIONS: dict[str, Callable[..., Any]] = {}  # by name. Each takes a Run first


def operation(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def formula(run: Run, name: str, *inputs: Number) -> Tensor:
    return run(primitives.formula, name, *inputs)


def varies(run: Run, x: Tensor) -> bool:
    return run(lambda machine: machine.varies(x))


def plain_formula(name: str) -> Callable[..., Tensor]:
    return lambda run, *inputs: formula(run, name, *inputs)


def with_no_run(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda run, *args, **options: function(*args, **options)


# ---- Element by element ----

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


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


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


# ---- Along axes ----


def axes_of(x: Tensor, dim: Axes) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in named)


def reduced(x: Tensor, dim: Axes, keepdim: bool, reduce_last: Callable[[Tensor], Tensor]) -> Tensor:
    """Several axes are taken as one, in the order of their elements."""
    if not x.ndim:
        return reduce_last(x[None])
    axes = axes_of(x, dim)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    result = reduce_last(x.permute(*others, *axes).flatten(len(others)))
    return result.view([1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keepdim else result


def count_of(x: Tensor, dim: Axes) -> int:
    return math.prod(x.size(axis) for axis in axes_of(x, dim))


@operation("sum")
def total(run: Run, x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    one = torch.ones(1, dtype=x.dtype)
    return reduced(x, dim, keepdim, lambda rows: run(primitives.dot, one.expand(rows.size(-1)), rows))


@operation("mean")
def mean(run: Run, x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return total(run, x, dim, keepdim, dtype) / count_of(x, dim)


@operation("var")
def variance(
    run: Run, x: Tensor, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, correction: float | None = None
) -> Tensor:
    if isinstance(dim, bool):  # x.var(unbiased)
        return variance(run, x, None, dim)
    squares = (x - mean(run, x, dim, True)).square()
    return total(run, squares, dim, keepdim) / (count_of(x, dim) - (unbiased if correction is None else correction))


@operation("std")
def deviation(run: Run, *args: Any, **options: Any) -> Tensor:
    return variance(run, *args, **options).sqrt()


@operation("linalg_vector_norm", "norm")
def norm(run: Run, x: Tensor, order: float = 2, dim: Axes = None, keepdim: bool = False, dtype: None = None) -> Tensor:
    if order == 2:
        return reduced(x, dim, keepdim, lambda rows: run(primitives.dot, rows, rows)).sqrt()
    if order == math.inf:
        return largest(run, x.abs(), dim, keepdim)
    return total(run, x.abs() ** order, dim, keepdim) ** (1 / order)


@operation("linalg_vecdot", "dot")
def vecdot(run: Run, a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return total(run, a * b, dim)


@operation("cosine_similarity")
def cosine_similarity(run: Run, a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    return vecdot(run, F.normalize(a, dim=dim, eps=eps), F.normalize(b, dim=dim, eps=eps), dim)


@operation("cumsum")
def cumsum(run: Run, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return run(primitives.running_sum, x.to(dtype or x.dtype).movedim(dim, -1)).movedim(-1, dim).contiguous()


@operation("argmax")
def argmax(run: Run, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return reduced(x, dim, keepdim, functools.partial(run, primitives.argmax))


@operation("argmin")
def argmin(run: Run, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return argmax(run, -x, dim, keepdim)


@operation("amax")
def largest(run: Run, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return reduced(x, dim, keepdim, lambda rows: rows.gather(-1, rows.argmax(-1, keepdim=True))[..., 0])


@operation("amin")
def smallest(run: Run, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return -largest(run, -x, dim, keepdim)


@operation("max")
def maximum(run: Run, x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return torch.maximum(x, dim)
    return x.amax() if dim is None else (x.amax(dim, keepdim), x.argmax(dim, keepdim))


@operation("min")
def minimum(run: Run, x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return torch.minimum(x, dim)
    return x.amin() if dim is None else (x.amin(dim, keepdim), x.argmin(dim, keepdim))


@operation("sort")
def sort(run: Run, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Tensor, Tensor]:
    return tuple(run(primitives.sort, x, dim, descending))


@operation("argsort")
def argsort(run: Run, *args: Any, **options: Any) -> Tensor:
    return sort(run, *args, **options)[1]


@operation("topk")
def topk(run: Run, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Of equals, the first wins. A recording cannot sort, so it picks them one by one."""
    if not varies(run, x):
        return tuple(part.narrow(dim, 0, k).contiguous() for part in sort(run, x, dim, largest))
    left = (x if largest else -x).movedim(dim, -1).clamp(min=torch.finfo(x.dtype).min)
    picks = []
    for _ in range(k):
        picks.append(left.argmax(-1, keepdim=True))
        left = left.masked_fill(picks[-1] == torch.arange(left.size(-1)), -math.inf)
    indices = torch.cat(picks, -1).movedim(-1, dim).contiguous()
    return x.gather(dim, indices), indices


@operation("logsumexp")
def logsumexp(run: Run, x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    top = largest(run, x, dim, True)
    sums = total(run, (x - top).exp(), dim, keepdim)
    return sums.log() + top.view_as(sums)


@operation("softmax")
def softmax(run: Run, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).to(dtype or x.dtype).exp()
    return weights / weights.sum(dim, keepdim=True)


@operation("log_softmax")
def log_softmax(run: Run, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.to(dtype or x.dtype) - x.logsumexp(dim, keepdim=True)


# ---- Layers ----

OPERATIONS |= dict.fromkeys(("matmul", "mm", "bmm", "mv"), lambda run, a, b: run(primitives.matmul, a, b))
OPERATIONS |= dict.fromkeys(("cat", "concat"), lambda run, *args: run(primitives.cat, *args))
OPERATIONS["gather"] = lambda run, *args, **options: run(primitives.gather, *args, **options)


@operation("rms_norm")
def rms_norm(
    run: Run, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    squares = reduced(x, range(-len(shape), 0), True, lambda rows: run(primitives.dot, rows, rows))
    scale = formula(run, "inverse_rms", squares, math.prod(shape), torch.finfo(x.dtype).eps if eps is None else eps)
    return affine(x * scale, weight, None)


@operation("layer_norm")
def layer_norm(
    run: Run,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    centred = x - mean(run, x, range(-len(shape), 0), True)
    return affine(rms_norm(run, centred, shape, None, eps), weight, bias)


@operation("group_norm")
def group_norm(
    run: Run,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    normed = layer_norm(run, grouped, grouped.shape[-1:], eps=eps).view(x.shape)
    return affine(normed.movedim(1, -1), weight, bias).movedim(-1, 1).contiguous()


@operation("pad")
def pad(run: Run, x: Tensor, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """A recording takes an axis of length 1 for its position, and pads it with earlier ones. So convolutions work."""
    if mode != "constant":
        raise NoKernel("that is not constant")
    for number, (left, right) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        rows = x.movedim(-1 - number, 0)
        before, after = (torch.full((max(n, 0), *rows.shape[1:]), value or 0, dtype=x.dtype) for n in (left, right))
        if left > 0 and len(rows) == 1 and varies(run, rows):
            before = run(tapes.earlier, rows[0], left, value or 0)
        padded = torch.cat([before, rows, after])
        x = padded[max(-left, 0) : len(padded) + min(right, 0)].movedim(0, -1 - number)
    return x.contiguous()


# Routing. A recording has one position, so a mask lets it through or not. Here it always passes, and reaches every
# expert; only the writing back obeys the mask.


def is_one_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool and index.numel() == 1


@operation("any")
def any_routed(run: Run, mask: Tensor) -> Tensor:
    if not is_one_mask(mask):
        raise NoKernel("in a recording")
    return torch.tensor(True)


@operation("index")
def index(run: Run, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    mask, *others = indices
    if mask is None or not is_one_mask(mask) or others:
        return run(primitives.index, x, indices)
    return x.flatten(0, mask.ndim - 1).clone()


@operation("index_put")
def index_put(run: Run, x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    mask, *others = indices
    if not is_one_mask(mask) or others or accumulate:
        raise NoKernel
    return torch.where(mask.view(()), values, x)


@operation("index_add")
def index_add(run: Run, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    out = x.clone()
    for number, place in enumerate(index):
        out.select(dim, int(place)).add_(source.select(dim, number), alpha=alpha)
    return out


@operation("conv1d")
def conv1d(
    run: Run,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """x is [B, C, T], and the weight [outputs, C / groups, taps]."""
    reach = dilation[0] * (weight.size(-1) - 1) + 1
    taps = F.pad(x, (padding[0], padding[0])).unfold(-1, reach, stride[0])[..., :: dilation[0]]  # [B, C, T, taps]
    columns = taps.mT.unflatten(1, (groups, -1)).flatten(2, 3)
    y = weight.flatten(1).unflatten(0, (groups, -1)) @ columns
    return affine(y.flatten(1, 2), None, None if bias is None else bias[:, None])


@operation("scaled_dot_product_attention")
def attention(
    run: Run,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.size(-1)) if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return F.dropout(scores.softmax(-1), dropout_p) @ v


@operation("einsum")
def einsum(run: Run, equation: str, tensors: Sequence[Tensor], path: object = None) -> Tensor:
    """The operands are multiplied from left to right, whatever path torch would take."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    unnamed = [x.ndim - len(part.replace("...", "")) for x, part in zip(tensors, parts, strict=True)]
    digits = "0123456789"[: max(unnamed)]  # names for the axes behind an ellipsis
    names = [part.replace("...", digits[len(digits) - count :]) for part, count in zip(parts, unnamed, strict=True)]
    kept = right.replace("...", digits)
    order = kept + "".join(sorted(set("".join(names)) - set(kept)))

    def aligned(x: Tensor, own: str) -> Tensor:
        if len(set(own)) < len(own):
            raise NoKernel("of a diagonal")
        x = x.permute([own.index(letter) for letter in order if letter in own])
        return x[tuple(slice(None) if letter in own else None for letter in order)][..., None]

    factors = [torch.ones([1] * (len(order) + 1), dtype=tensors[0].dtype), *map(aligned, tensors, names)]
    pair = functools.reduce(operator.mul, factors[:-1]), factors[-1]
    summed = primitives.broadcast_shape(*(x.shape[len(kept) :] for x in pair))
    a, b = (x.expand(*x.shape[: len(kept)], *summed).flatten(len(kept)) for x in pair)
    return run(primitives.dot, a, b)
