"""Recording calls of torch on small CPU tensors, and replaying them without Python's cost for each.

A recording is a table of instructions over fixed buffers, which a short C loop runs. A call that the C lacks is
replayed by torch itself, so the kernels here decide the speed and never what can be recorded.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from eltkit.codec.kernels import ELEMENTWISE, KERNELS, OPERANDS, RANK, replayer

Step = Callable[[int, int], object]  # takes the position and the depth
DECISIONS = {"item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}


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
        assert len(axes) <= RANK, shape
        unused_axes = RANK - len(axes)
        row = [list(KERNELS).index(kernel), window, *[1] * unused_axes, *(shape[axis] for axis in axes)]
        for number in range(OPERANDS):
            x = tensors[number % len(tensors)]  # a kernel ignores the operands that it was not given
            address = x.data_ptr()
            strides = list(x.stride())
            if flip and number == 1:
                address += x.itemsize * strides[flip] * (shape[flip] - 1)
                strides[flip] = -strides[flip]
            moved = moves[number] if number < len(moves) else 0
            row += [address, moved, *[0] * unused_axes, *(strides[axis] for axis in axes)]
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
        options = kwargs or {}
        name = function.__name__
        result = function(*args, **options)
        if not self.listening:
            return result
        inputs = storages([args, list(options.values())])
        in_place = name.endswith("_") and not name.endswith("__") or name == "__setitem__" or options.get("inplace")
        assert not in_place, f"{name} changes a tensor that the next step would read again"
        assert name not in DECISIONS or inputs <= self.settled, f"{name} lets a token decide what is computed"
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
                table = np.array(list(group), np.int64)
                self.alive.append(table)
                yield functools.partial(replayer(), table.ctypes.data, len(table))
            else:
                yield from group  # type: ignore[misc]
