"""Operations along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eltkit.codec import primitives
from eltkit.codec.operations.table import Run, operation, varies

Axes = int | Sequence[int] | None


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
