"""Instructions for kernels.c, made from the places and strides of torch's tensors.

A Machine runs each instruction at once. A Recording also keeps those that depend on the text, and links them into a
Program, which repeats them at any position with no Python in between.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eltkit.codec.kernels import OPERANDS, RANK, ROW_KERNELS, TYPES, library

SLOTS = 64  # positions that a Program reads together
ALIGNMENT = 64
# The C's structs.
OPERAND = np.dtype(
    [(name, np.int64) for name in ("address", "type", "per_slot", "per_position", "per_term")]
    + [("strides", np.int64, RANK)]
)
INSTRUCTION = np.dtype(
    [(name, np.int64) for name in ("kernel", "terms", "rank")]
    + [("sizes", np.int64, RANK), ("operands", OPERAND, OPERANDS)]
)
TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(TYPES)}


class NoKernel(Exception):
    """The kernels cannot do something, or cannot do it in a Recording."""


class Operand(NamedTuple):
    """A tensor, and how many elements further on it lies for each term of a sum, and at each position."""

    view: Tensor
    per_term: int = 0
    per_position: int = 0


def storage_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def operand_fields(operand: Operand, shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """The C's Operand, for a result of this shape, to which it is broadcast."""
    x = operand.view
    if x.dtype not in TYPES:
        raise NoKernel(f"on {x.dtype}")
    strides = {}
    for axis, size, stride in zip(range(-x.ndim, 0), x.shape, x.stride(), strict=True):
        if size != 1:
            if size != shape[axis]:
                raise NoKernel(f"on the shapes {tuple(x.shape)} and {tuple(shape)}")
            strides[axis] = stride
    distances = [0, operand.per_position, operand.per_term, *(strides.get(axis, 0) for axis in axes)]
    distances += [0] * (RANK - len(axes))
    itemsize = x.itemsize
    return [x.data_ptr(), TYPE_NUMBERS[x.dtype], *(distance * itemsize for distance in distances)]


def instruction(kernel: int, operands: Sequence[Operand], terms: int) -> np.ndarray:
    """The first operand is the result. Its last axis is the row; for a formula, its last that is longer than 1."""
    shape = operands[0].view.shape or (1,)
    axes = [axis for axis in range(-1, -len(shape) - 1, -1) if shape[axis] > 1]
    if shape[-1] == 1 and (kernel < len(ROW_KERNELS) or not axes):
        axes.insert(0, -1)
    if len(axes) > RANK:
        raise NoKernel(f"on {len(axes)} axes")
    fields = [kernel, terms, len(axes), *(shape[axis] for axis in axes), *[1] * (RANK - len(axes))]
    for operand in operands:
        fields += operand_fields(operand, shape, axes)
    fields += [0] * (INSTRUCTION.itemsize // 8 - len(fields))
    return np.array(fields, np.int64)


class Machine:
    def __init__(self, weights: Sequence[Tensor] = ()) -> None:
        self.weights = {storage_of(weight) for weight in weights}
        self.panels: dict[object, Tensor] = {}

    def varies(self, *tensors: Tensor) -> bool:
        """Whether any of them stands for other values at other positions."""
        return False

    def new(self, shape: Sequence[int], dtype: torch.dtype, *sources: Tensor) -> Tensor:
        """Room for something that follows from `sources`."""
        return torch.empty(shape, dtype=dtype)

    def run(self, kernel: int, operands: Sequence[Operand], terms: int) -> None:
        if operands[0].view.numel():
            fields = instruction(kernel, operands, terms)
            library().run_program(fields.ctypes.data, 1, 0, 1)

    def in_panels(self, matrix: Tensor, width: int) -> Tensor:
        """A constant [terms, columns] as dense panels [columns / width, terms, width]. A weight is copied only once."""
        key = matrix.data_ptr(), matrix.shape, matrix.stride()
        if key in self.panels:
            return self.panels[key]
        panels = matrix.unflatten(1, (-1, width)).transpose(0, 1).contiguous()
        if storage_of(matrix) in self.weights:
            self.panels[key] = panels
        return panels


class Step(NamedTuple):
    instruction: np.ndarray
    operands: Sequence[Operand]

    @property
    def writes_tape(self) -> bool:
        return self.operands[0].per_position > 0


class Recording(Machine):
    """Of one position in a span of at most `span`."""

    def __init__(self, span: int, weights: Sequence[Tensor] = ()) -> None:
        super().__init__(weights)
        self.span = span
        self.reach = 0  # how far back all the tapes together can carry anything
        self.varying: dict[int, Tensor] = {}  # by storage
        self.steps: list[Step] = []

    def varies(self, *tensors: Tensor) -> bool:
        return any(storage_of(x) in self.varying for x in tensors)

    def new_varying(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        out = torch.empty(shape, dtype=dtype)
        if out.numel():
            self.varying[storage_of(out)] = out
        return out

    def new(self, shape: Sequence[int], dtype: torch.dtype, *sources: Tensor) -> Tensor:
        return self.new_varying(shape, dtype) if self.varies(*sources) else super().new(shape, dtype)

    def run(self, kernel: int, operands: Sequence[Operand], terms: int) -> None:
        out, *inputs = (operand.view for operand in operands)
        if not out.numel():
            return
        step = Step(instruction(kernel, operands, terms), operands)
        if self.varies(out) or step.writes_tape:
            self.steps.append(step)
        elif self.varies(*inputs):
            raise NoKernel("into a constant")
        super().run(kernel, operands, terms)

    def lay_out(self, result: Tensor) -> tuple[dict[int, int], int]:
        """Each varying storage's offset in a slot, and a slot's size. Room is used again, so that it stays in cache."""
        uses = [[storage_of(operand.view) for operand in step.operands] for step in self.steps]
        last_use = {storage: index for index, storages in enumerate(uses) for storage in storages}
        last_use[storage_of(result)] = len(uses)
        offsets: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)  # offsets, by size
        end = 0
        for index, storages in enumerate(uses):
            for storage in dict.fromkeys(filter(self.varying.__contains__, storages)):  # the result comes first
                size = self.varying[storage].nbytes
                size += -size % ALIGNMENT
                if storage not in offsets:
                    if not free[size]:
                        free[size].append(end)
                        end += size
                    offsets[storage] = free[size].pop()
                if last_use[storage] == index:
                    free[size].append(offsets[storage])
        return offsets, end | ALIGNMENT  # an odd number of cache lines, so that slots do not compete for a set


class Program:
    """A Recording's steps, which compute one dense float32 result at each position."""

    def __init__(self, recording: Recording, result: Tensor) -> None:
        offsets, slot_bytes = recording.lay_out(result)
        slots = torch.zeros(SLOTS, slot_bytes, dtype=torch.uint8)
        self.memory = {storage_of(slots): slots}  # all that the instructions point to, by storage
        self.table = np.concatenate([step.instruction for step in recording.steps]).view(INSTRUCTION)
        for stored, step in zip(self.table["operands"], recording.steps, strict=True):
            for fields, operand in zip(stored, step.operands, strict=False):
                storage = storage_of(operand.view)
                if storage in offsets:
                    fields["address"] += slots.data_ptr() + offsets[storage] - storage
                    fields["per_slot"] = slot_bytes
                else:
                    self.memory[storage] = operand.view
        self.address = self.table.ctypes.data
        self.reach = recording.reach
        self.tape_steps = max((n + 1 for n, step in enumerate(recording.steps) if step.writes_tape), default=0)
        start = offsets[storage_of(result)] + result.data_ptr() - storage_of(result)
        self.results = slots.numpy()[:, start : start + result.nbytes].view(np.float32)

    def read(self, first: int, count: int) -> np.ndarray:
        """The results [count, n] at up to SLOTS positions, which the next call overwrites."""
        library().run_program(self.address, len(self.table), first, count)
        return self.results[:count]

    def skim(self, stop: int) -> None:
        """Only fill the tapes, as far back as the positions from `stop` on can see."""
        for first in range(max(stop - self.reach, 0), stop, SLOTS):
            library().run_program(self.address, self.tape_steps, first, min(SLOTS, stop - first))
