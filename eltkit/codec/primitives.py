"""Operations that become one or a few instructions. Torch only makes views here, and moves constants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from eltkit.codec import kernels
from eltkit.codec.kernels import FIRST_FORMULA, FORMULAS, ROW_KERNELS
from eltkit.codec.machine import Machine, NoKernel, Operand

Number = Tensor | float
PANEL_WIDTHS = 64, 96, 32


def broadcast_shape(*shapes: Sequence[int]) -> list[int]:
    """As torch.broadcast_shapes, which takes a second to import sympy. Instructions check that the shapes agree."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1:
                result[axis] = shape[axis]
    return result


def result_type(inputs: Sequence[Number]) -> torch.dtype:
    """As torch promotes: among reals, tensors with axes decide."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    numbers = {type(x) for x in inputs if not isinstance(x, Tensor)}
    if reals := [x for x in tensors if x.is_floating_point()]:
        tensors = [x for x in reals if x.ndim] or reals
    elif float in numbers:
        return torch.float32
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors), torch.bool)
    return torch.int64 if dtype == torch.bool and int in numbers else dtype


def run_formula(machine: Machine, name: str, working: torch.dtype, out: Operand, *inputs: Operand) -> None:
    if not working.is_floating_point:
        working = torch.int64
    if working not in FIRST_FORMULA or name in kernels.FOR_INTEGERS and working.is_floating_point:
        raise NoKernel(f"on {working}")
    machine.run(FIRST_FORMULA[working] + FORMULAS.index(name), [out, *inputs], len(inputs))


def run_rows(machine: Machine, name: str, *operands: Operand, terms: int = 0) -> None:
    machine.run(ROW_KERNELS.index(name), operands, terms)


def formula(machine: Machine, name: str, *inputs: Number) -> Tensor:
    """A Python number is first rounded to the type of the work, as in torch."""
    dtype = result_type(inputs)
    if name in kernels.FOR_REALS and not dtype.is_floating_point:
        dtype = torch.float32
    number_type = dtype if dtype.is_floating_point else torch.int64
    tensors = [x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=number_type) for x in inputs]
    shape = broadcast_shape(*(x.shape for x in tensors))
    out = machine.new(shape, torch.bool if name in kernels.COMPARISONS else dtype, *tensors)
    run_formula(machine, name, dtype, Operand(out), *map(Operand, tensors))
    return out


def copy_into(machine: Machine, out: Tensor, x: Tensor) -> Tensor:
    run_formula(machine, "copy", x.dtype, Operand(out), Operand(x))
    return out


def copy(machine: Machine, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With dense rows."""
    return copy_into(machine, machine.new(x.shape, dtype or x.dtype, x), x)


def running_sum(machine: Machine, x: Tensor) -> Tensor:
    """Along the last axis."""
    out = machine.new(x.shape, x.dtype if x.is_floating_point() else torch.int64, x)
    run_rows(machine, "running_sum", Operand(out), Operand(x))
    return out


def dot(machine: Machine, a: Tensor, b: Tensor) -> Tensor:
    """The sum of a * b over their last axis. It is fastest if a is broadcast along the one before, and b dense."""
    if a.size(-1) != b.size(-1):
        raise NoKernel(f"on the shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if a.dtype != torch.float32 or b.dtype != torch.float32:
        return running_sum(machine, formula(machine, "mul", a, b))[..., -1]
    out = machine.new(broadcast_shape(a.shape[:-1], b.shape[:-1]), a.dtype, a, b)
    if not a.size(-1):
        return copy_into(machine, out, torch.zeros(()))
    factors = (Operand(x[..., 0], per_term=x.stride(-1)) for x in (a, b))
    run_rows(machine, "dot", Operand(out), *factors, terms=a.size(-1))
    return out


def matmul(machine: Machine, a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return dot(machine, a, b)
    if b.ndim == 2 and b.numel() and not machine.varies(b):  # a panel stays in cache while all slots pass by
        width = next(width for width in (*PANEL_WIDTHS, b.size(1)) if b.size(1) % width == 0)
        return dot(machine, a[..., None, None, :], machine.in_panels(b, width).mT).flatten(-2)
    columns = (b if b.stride(-1) == 1 else copy(machine, b)).mT
    if a.ndim == 1:
        return dot(machine, a, columns)
    return dot(machine, a[..., None, :], columns[..., None, :, :])


def argmax(machine: Machine, x: Tensor) -> Tensor:
    """Along the last axis. Of equals, the first wins."""
    if x.dtype != torch.float32:
        raise NoKernel(f"on {x.dtype}")
    out = machine.new(x.shape[:-1], torch.int64, x)
    run_rows(machine, "argmax", Operand(out), Operand(x[..., 0], per_term=x.stride(-1)), terms=x.size(-1))
    return out


def take(machine: Machine, firsts: Tensor, offsets: Tensor) -> Tensor:
    """The elements that lie `offsets` beyond those of `firsts` in memory. The two are broadcast."""
    out = machine.new(broadcast_shape(firsts.shape, offsets.shape), firsts.dtype, firsts, offsets)
    run_rows(machine, "take", Operand(out), Operand(firsts), Operand(offsets), terms=firsts.itemsize)
    return out


def offsets_along(machine: Machine, x: Tensor, axis: int, index: Tensor) -> Tensor:
    if index.dtype not in (torch.int64, torch.int32):
        raise NoKernel("with a mask")
    wide = index if index.dtype == torch.int64 else copy(machine, index, torch.int64)
    return formula(machine, "offset", wide, x.size(axis), x.stride(axis))


def gather(machine: Machine, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    sizes = list(index.shape)
    sizes[dim] = 1
    return take(machine, x[tuple(map(slice, sizes))], offsets_along(machine, x, dim, index))


def index(machine: Machine, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """x[:, :, i, j]: some whole axes, and then tensors of indices side by side."""
    given = {axis: part for axis, part in enumerate(indices) if part is not None}
    first = min(given)
    if max(given) - first >= len(given):
        raise NoKernel("with indices that lie apart")
    parts = [offsets_along(machine, x, axis, part) for axis, part in given.items()]
    offsets = functools.reduce(functools.partial(formula, machine, "add"), parts)
    firsts = x[(slice(None),) * first + (0,) * len(given) + (None,) * offsets.ndim]
    later_axes = x.ndim - first - len(given)
    return take(machine, firsts, offsets[(..., *(None,) * later_axes)])


def rearranged(machine: Machine, x: Tensor, rearrange: Callable[[Tensor], Tensor]) -> Tensor:
    """Any function that only moves x's elements: what it does to their numbers shows where each one goes."""
    if not x.is_contiguous():
        x = copy(machine, x)
    return take(machine, x.view(-1)[0], rearrange(torch.arange(x.numel()).view(x.shape)))


def cat(machine: Machine, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    sizes = [x.size(dim) for x in tensors]
    shape = list(tensors[0].shape)
    shape[dim] = sum(sizes)
    out = machine.new(shape, result_type(tensors), *tensors)
    for part, x in zip(out.split(sizes, dim), tensors, strict=True):
        copy_into(machine, part, x)
    return out


def sort(machine: Machine, x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """A stable sort has only one right answer, so torch may give it."""
    if machine.varies(x):
        raise NoKernel("in a recording")
    return x.sort(stable=True, dim=dim, descending=descending)
