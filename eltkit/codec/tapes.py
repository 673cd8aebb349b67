"""How a recorded position looks back. A tape holds something for every position of the span."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from eltkit.codec import primitives
from eltkit.codec.machine import NoKernel, Operand, Recording


def write_tape(recording: Recording, first_row: Tensor, per_position: int, x: Tensor) -> None:
    primitives.run_formula(recording, "copy", x.dtype, Operand(first_row, per_position=per_position), Operand(x))


def read_tape(recording: Recording, tape: Tensor) -> Tensor:
    """The present position's row of a tape [positions, ...]."""
    row = recording.new_varying(tape.shape[1:], tape.dtype)
    primitives.run_formula(recording, "copy", tape.dtype, Operand(row), Operand(tape[0], per_position=tape.stride(0)))
    return row


def earlier(recording: Recording, x: Tensor, count: int, before_start: float = 0) -> Tensor:
    """[count, ...]: x at each of the `count` positions before this one."""
    recording.reach += count
    tape = x.new_full((count + recording.span, *x.shape), before_start)
    write_tape(recording, tape[count], tape.stride(0), x)
    return read_tape(recording, tape.unfold(0, count, 1).movedim(-1, 1))


def attend(recording: Recording, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """All are [1, 1, H, head], with fewer heads in k and v."""
    _, _, heads, size = k.shape
    if k.shape != v.shape or any(x.dtype != torch.float32 for x in (q, k, v)):
        raise NoKernel
    recording.reach += window - 1
    keys = k.new_zeros(heads, size, (recording.span | 31) + 17)  # an odd number of cache lines, one of them spare
    values = v.new_zeros(heads, recording.span, size)
    write_tape(recording, keys[..., 0], 1, k[0, 0])
    write_tape(recording, values[:, 0], size, v[0, 0])
    out = recording.new_varying(q.shape, q.dtype)
    grouped = [x.view(heads, -1, size) for x in (out, primitives.copy(recording, q))]
    operands = [*grouped, keys[:, None, :, 0], values[:, :1]]
    primitives.run_rows(recording, "attend", *map(Operand, operands), terms=window)
    return out


def followers(recording: Recording, orders: tuple[int, ...], tokens: Tensor, window: int) -> Tensor:
    """[1, 1, heads], from the tape of tokens."""
    out = recording.new_varying((1, 1, len(orders)), torch.int64)
    heads = Counter(sorted(orders))
    for order, part in zip(heads, out.split(list(heads.values()), -1), strict=True):
        operands = part, tokens[0], torch.tensor(order)
        primitives.run_rows(recording, "follow", *map(Operand, operands), terms=window)
    return out
