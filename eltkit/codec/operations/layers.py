"""Products, norms, padding, routing and attention."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from eltkit.codec import primitives, tapes
from eltkit.codec.machine import NoKernel
from eltkit.codec.operations.reductions import mean, reduced
from eltkit.codec.operations.table import OPERATIONS, Run, affine, formula, operation, varies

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


@operation("scatter_add")
def scatter_add(run: Run, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Each element of x gets one sum, over all the sources, in which those bound for other places count as zeros."""
    index, source = (part.movedim(dim, -1) for part in (index, source))
    places = F.one_hot(index, x.size(dim)).to(x.dtype)
    return x + (source[..., None, :] @ places)[..., 0, :].movedim(-1, dim)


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
