"""Reading the tokens before a span in a few passes, for what the model's hooks were given."""

from __future__ import annotations

import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from eltkit.codec.legacy.context import NO_FOLLOWER, rotary_tables
from eltkit.codec.legacy.model import Model

MOST_FED = 256  # positions in one pass
SPARE_POSITIONS = 64  # they decide how keys are aligned in memory, on which a matrix product's rounding may depend


class Tape:
    """The latest positions of a tensor [1, positions, ...] that grows. Position -1 holds zeros."""

    def __init__(self) -> None:
        self.data = torch.empty(0, 0)
        self.origin = -1

    def write(self, x: Tensor, at: int, back: int) -> Tensor:
        """Store x from position `at` on, and return it after the `back` positions before it."""
        start = at - self.origin
        count = x.size(1)
        if start + count > self.data.size(1):
            kept = min(start, back + SPARE_POSITIONS)
            data = x.new_zeros(1, kept + count + max(kept // 2, 32), *x.shape[2:])
            if at:
                data[:, :kept] = self.data[:, start - kept : start]
            self.data = data
            self.origin = at - kept
            start = kept
        self.data.narrow(1, start, count).copy_(x)
        return self.data.narrow(1, start - back, back + count)


class Cache:
    """A context in which the nth call of a hook continues the nth call of the pass before."""

    def __init__(self, model: Model, window: int) -> None:
        self.model = model
        self.window = window
        self.tapes: dict[int, Tape] = defaultdict(Tape)  # by the number of the hook's call
        self.calls = 0
        self.length = 0

    def read(self, tokens: Tensor) -> list[Tensor]:
        """Read tokens [1, T]. Gives the latest positions of each x, k and v, in the order of the hooks' calls."""
        settings = self.model.settings
        for part in tokens.split(MOST_FED, 1):
            count = part.size(1)
            self.cos, self.sin = rotary_tables(settings, torch.arange(self.length, self.length + count))
            self.followers = torch.full((1, count, len(settings.ngram_heads)), NO_FOLLOWER)  # no hook comes after them
            self.calls = 0
            self.model(part, self)
            self.length += count
        return [tape.data[:, : self.length - tape.origin] for tape in self.tapes.values()]

    def remember(self, x: Tensor, back: int) -> Tensor:
        self.calls += 1
        return self.tapes[self.calls].write(x, self.length, back)

    def previous(self, x: Tensor) -> Tensor:
        return self.remember(x, 1).narrow(1, 0, x.size(1))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, short: bool) -> Tensor:
        window = self.model.settings.short_window if short else self.window
        count = q.size(1)
        back = min(window - 1, self.length)
        hidden = torch.full((count, back + count), -math.inf)
        bias = hidden.triu(back + 1) + hidden.tril(back - window) if count > 1 else None
        k, v = (self.remember(x, back).transpose(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, bias, enable_gqa=True).transpose(1, 2)
