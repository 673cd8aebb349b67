"""How the positions of format 1's model see one another. Each row is part of one document."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from eltkit.codec.legacy.settings import Settings

NO_FOLLOWER = -1


class Context(Protocol):
    cos: Tensor
    sin: Tensor
    followers: Tensor  # [B, T, n-gram heads]

    def previous(self, x: Tensor) -> Tensor:
        """x [B, T, ...] at the position before, and zero where there is none."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, short: bool) -> Tensor:
        """Causal attention. All are [B, T, H, head], with fewer heads in k and v."""


def rotary_tables(settings: Settings, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines [T, 1, head]. Dimension i pairs with i + head / 2; only the first pairs turn."""
    pairs = torch.arange(settings.head_dim // 2)
    turning = (settings.rope_dims or settings.head_dim) // 2
    angles = positions[..., None, None] * (pairs < turning) * settings.rope_base ** (-pairs.double() / turning)
    cos = angles.cos().float()
    sin = angles.sin().float()
    return torch.cat([cos, cos], -1), torch.cat([sin, -sin], -1)


class Followers:
    """For each n-gram head, the token that came next when the last n tokens occurred before, within the window."""

    def __init__(self, orders: Sequence[int], window: int) -> None:
        self.heads = {order: orders.count(order) for order in sorted(orders)}
        self.window = window
        self.tokens: list[int] = []
        self.ends: dict[tuple[int, ...], deque[int]] = defaultdict(lambda: deque(maxlen=len(orders)))  # latest first

    def read(self, token: int) -> list[int]:
        position = len(self.tokens)
        self.tokens.append(token)
        found = []
        for order, heads in self.heads.items():
            ends = self.ends[(order, *self.tokens[-order:])]
            near = [self.tokens[end + 1] for end in ends if position - end < self.window]
            found += (near + [NO_FOLLOWER] * heads)[:heads]
            ends.appendleft(position)
        return found
