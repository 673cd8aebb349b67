"""Incremental decoding of the script's own model.

A model looks back only through `Context.previous` and `Context.attend`, and calls them in the same order in every
forward pass. So the nth call of a pass continues the nth call of the pass before, whichever layer, loop or piece of the
model makes it, and nothing here needs to know those pieces. `Context.followers` depends on the tokens alone.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from train_elt import Context, Model, followers, rotary_tables

MOST_REWOUND = 64  # positions that can always be taken back
MOST_FED = 256  # positions in one pass, which bounds the attention's mask and scores


@contextmanager
def decoding(model: Model) -> Iterator[None]:
    """No gradients, and no compiler, which would build a graph for every length."""
    saved, model.compiles, model.recomputes = (model.compiles, model.recomputes), False, False
    try:
        with torch.inference_mode():
            yield
    finally:
        model.compiles, model.recomputes = saved


class Tape:
    """The latest positions of a tensor [B, positions, ...] that grows. Position -1 holds zeros."""

    def __init__(self) -> None:
        self.data, self.origin = torch.empty(0, 0), -1

    def write(self, x: Tensor, at: int, back: int) -> Tensor:
        """Store x from position `at` on, and return it after the `back` positions before it."""
        start, count = at - self.origin, x.size(1)
        if start + count > self.data.size(1):
            kept = min(start, back + MOST_REWOUND)
            data = x.new_zeros(len(x), kept + count + max(kept // 2, 32), *x.shape[2:])
            if at:
                data[:, :kept] = self.data[:, start - kept : start]
            self.data, self.origin, start = data, at - kept, kept
        self.data.narrow(1, start, count).copy_(x)
        return self.data.narrow(1, start - back, back + count)


@functools.lru_cache(16)
def window_bias(count: int, back: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[count, back + count]: 0 where a key is in its query's window, and -inf elsewhere."""
    with torch.inference_mode(False):  # a later caller may want gradients
        hidden = torch.full((count, back + count), -math.inf, dtype=dtype, device=device)
        return hidden.triu(back + 1) + hidden.tril(back - window)


class Cache(Context):
    """Some rows of text that `model` has read with `loops` passes. Its memory follows the window, not the text."""

    def __init__(self, model: Model, loops: int = 0, window: int = 0) -> None:
        self.model, self.loops, self.length = model, loops or model.shape.l_max, 0
        self.windows = window or model.shape.window, model.shape.short_window
        self.tapes: dict[int, Tape] = defaultdict(Tape)  # by the number of the hook's call
        self.real_tape, self.opens_tape, self.token_tape = Tape(), Tape(), Tape()
        self.tables, self.tables_from = (torch.empty(0), torch.empty(0)), 0
        self.last_opening = 0  # no row starts a document after this position
        self.furthest = 0

    def feed(self, tokens: Tensor, real: Tensor | None = None) -> Tensor:
        """Read tokens [B, T] and give the coda's output [B, T, D]. `real` is False on padding at the left."""
        if tokens.size(1) > MOST_FED and not torch.is_grad_enabled():  # a second pass would overwrite saved tensors
            parts = [slice(at, at + MOST_FED) for at in range(0, tokens.size(1), MOST_FED)]
            return torch.cat([self.feed(tokens[:, at], None if real is None else real[:, at]) for at in parts], 1)
        self.calls, self.biases = 0, dict[bool, Tensor | None]()
        self.place(tokens, real)
        hidden = self.model(tokens, self.loops, self)
        self.length += tokens.size(1)
        self.furthest = max(self.furthest, self.length)
        return hidden

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` positions."""
        if not max(self.furthest - MOST_REWOUND, 0) <= length <= self.length:
            raise ValueError(f"cannot go from position {self.length} to {length}: at most {MOST_REWOUND} can be undone")
        self.length = length

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. A row that is named twice is copied."""
        for tape in (self.real_tape, self.opens_tape, self.token_tape, *self.tapes.values()):
            tape.data = tape.data[rows]

    def hook_inputs(self) -> list[Tensor]:
        """The latest positions of each x, k and v that the hooks were given, in the order of their calls."""
        return [tape.data[:, : self.length - tape.origin] for tape in self.tapes.values()]

    def remember(self, x: Tensor, back: int) -> Tensor:
        self.calls += 1
        return self.tapes[self.calls].write(x, self.length, back)

    def place(self, tokens: Tensor, real: Tensor | None) -> None:
        """Work out the new positions' angles, documents and followers."""
        shape, at, count = self.model.shape, self.length, tokens.size(1)
        # Attention depends on distances alone, so padded rows need no positions of their own.
        if not self.tables_from <= at <= self.tables_from + len(self.tables[0]) - count:
            self.tables = rotary_tables(shape, torch.arange(at, at + count + MOST_FED, device=tokens.device))
            self.tables_from = at
        self.cos, self.sin = (table.narrow(0, at - self.tables_from, count) for table in self.tables)

        real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
        opens = ~self.real_tape.write(real, at, 1)[:, :-1]  # each pad is a document, and so is the text after it
        if shape.doc_attention:
            opens = opens | (tokens == shape.bos_id)
        self.any_opens = bool(opens.any())
        if self.any_opens:
            self.continues = (~opens).float()
            self.last_opening = max(self.last_opening, at + int(opens.any(0).nonzero()[-1]))
        back = min(max(self.windows) + max(shape.ngram_heads, default=0), at)
        self.opens = self.opens_tape.write(opens, at, back)
        history = self.token_tape.write(tokens.where(real, -1), at, back)  # -1 is what lies before a row
        if shape.ngram_heads:
            self.followers = followers(shape.ngram_heads, history, self.opens.cumsum(1), self.windows[0])[:, back:]

    def bias(self, window: int, q: Tensor) -> Tensor | None:
        count, back = q.size(1), min(window - 1, self.length)
        if self.last_opening <= self.length - back:
            return window_bias(count, back, window, q.dtype, q.device) if count > 1 else None
        documents = self.opens[:, None, -back - count :].cumsum(-1)
        same = documents[..., back:, None] == documents[..., None, :]
        return torch.where(same, window_bias(count, back, window, q.dtype, q.device), -math.inf)

    def previous(self, x: Tensor) -> Tensor:
        before = self.remember(x, 1).narrow(1, 0, x.size(1))
        return self.within_document(before) if self.any_opens else before

    def attend(self, q: Tensor, k: Tensor, v: Tensor, short: bool) -> Tensor:
        window = self.windows[short]
        if short not in self.biases:
            self.biases[short] = self.bias(window, q)
        k, v = (self.remember(x, min(window - 1, self.length)).transpose(1, 2) for x in (k, v))
        y = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, self.biases[short], enable_gqa=True)
        return y.transpose(1, 2)
