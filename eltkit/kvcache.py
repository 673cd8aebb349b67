"""Incremental decoding of the script's own model.

A model looks back only through `Context.previous` and `Context.attend`, and calls them in the same order in every
forward pass. So the nth call of a pass continues the nth call of the pass before, whichever layer, loop or piece of the
model makes it, and nothing here needs to know those pieces. `Context.followers` depends on the tokens alone.

An edited model may look back in some other way. So `open_cache` checks the cache against the full pass, and gives a
model that fails a `Rereader`, which is slower and right for any causal model.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eltkit.scripts import script_of, with_own_base
from train_elt import Context, Model

MOST_REWOUND = 64  # positions that can always be taken back
MOST_FED = 256  # positions in one pass, which bounds the attention's mask and scores
TOLERANCE = 1e-3  # in a logit; float32 rounds by far less
MOST_CHECKED = 2**33  # parameters times tokens, which is about a second


@contextmanager
def decoding(model: Model) -> Iterator[None]:
    """No gradients, and no compiler, which would build a graph for every length."""
    saved = model.compiles, model.recomputes
    model.compiles = model.recomputes = False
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
            tape.data = tape.data.index_select(0, rows)

    def remember(self, x: Tensor, back: int) -> Tensor:
        self.calls += 1
        return self.tapes[self.calls].write(x, self.length, back)

    def place_angles(self, tokens: Tensor) -> None:
        """Attention depends on distances alone, so padded rows need no positions of their own."""
        script = script_of(self.model)
        shape, at, count = self.model.shape, self.length, tokens.size(1)
        if not self.tables_from <= at <= self.tables_from + len(self.tables[0]) - count:
            self.tables = script.rotary_tables(shape, torch.arange(at, at + count + MOST_FED, device=tokens.device))
            self.tables_from = at
        self.cos, self.sin = (table.narrow(0, at - self.tables_from, count) for table in self.tables)

    def place(self, tokens: Tensor, real: Tensor | None) -> None:
        """Work out the new positions' angles, documents and followers."""
        script = script_of(self.model)
        shape, at = self.model.shape, self.length
        self.place_angles(tokens)
        real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
        opens = ~self.real_tape.write(real, at, 1)[:, :-1]  # each pad is a document, and so is the text after it
        if shape.doc_attention:
            opens = opens | (tokens == shape.bos_id)
        self.any_opens = bool(opens.any())
        self.continues = (~opens).float()
        if self.any_opens:
            self.last_opening = max(self.last_opening, at + int(opens.any(0).nonzero()[-1]))
        back = min(max(self.windows) + max(shape.ngram_heads, default=0), at)
        self.opens = self.opens_tape.write(opens, at, back)
        history = self.token_tape.write(tokens.where(real, -1), at, back)  # -1 is what lies before a row
        if shape.ngram_heads:
            found = script.followers(shape.ngram_heads, history, self.opens.cumsum(1), self.windows[0])
            self.followers = found[:, back:]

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


class Rereader:
    """What a Cache does, by a full pass over all the text for each call."""

    def __init__(self, model: Model, loops: int = 0, window: int = 0) -> None:
        self.model = model
        self.loops = loops or model.shape.l_max
        self.window = window
        self.tokens = torch.empty(0, 0)  # [B, length], with -1 for padding
        self.length = 0
        self.longest = math.inf  # of the rows that the model can read

    def feed(self, tokens: Tensor, real: Tensor | None = None) -> Tensor:
        """Rows with the same padding share a pass, and the model never sees that padding."""
        count = tokens.size(1)
        tokens = tokens if real is None else tokens.where(real, -1)
        self.tokens = torch.cat([self.tokens, tokens], 1) if self.length else tokens
        self.length += count
        pads = (self.tokens < 0).sum(1).clamp(max=self.length - 1)
        parts = []
        for pad in pads.unique().tolist():
            hidden = self.read(self.tokens[pads == pad, pad:].clamp(min=0), count)
            parts.append(F.pad(hidden, (0, 0, count - hidden.size(1), 0)))
        return torch.cat(parts)[pads.argsort(stable=True).argsort()]

    def full_pass(self, rows: Tensor) -> Tensor:
        return self.model(rows, self.loops, self.model.context(rows, self.window))

    def read(self, rows: Tensor, count: int) -> Tensor:
        """The output at the last `count` positions. Where a table of positions ends, the row itself slides."""
        length = rows.size(1)
        trained = self.model.shape.train_seq_len
        if length <= self.longest:
            try:
                return self.full_pass(rows)[:, -count:]
            except (IndexError, RuntimeError):
                if length <= trained:
                    raise
                self.longest = trained
        first = max(length - count, 0)
        parts = [self.full_pass(rows[:, :trained])[:, first:]] if first < trained else []
        for end in range(max(first, trained) + 1, length + 1):
            parts.append(self.full_pass(rows[:, end - trained : end])[:, -1:])
        return torch.cat(parts, 1)

    def rewind(self, length: int) -> None:
        self.tokens = self.tokens[:, :length]
        self.length = length

    def select(self, rows: Tensor) -> None:
        self.tokens = self.tokens[rows]


# ---- Choosing between them ----


def own_cache(model: Model, loops: int = 0, window: int = 0) -> Cache:
    """A Cache with the rest of the model's own Context, such as its `rotate`."""
    return with_own_base(Cache, Context, script_of(model).Context)(model, loops, window)


def trial_text(model: Model, length: int) -> Tensor:
    """[1, length]: so few distinct tokens that n-grams repeat, in two documents."""
    shape = model.shape
    tokens = torch.randint(12, (1, length), generator=torch.Generator().manual_seed(0)) * 61 % shape.vocab_size
    tokens[0, length // 8] = shape.bos_id % shape.vocab_size
    return tokens.to(model.embed.weight.device)


def agrees(expected: Tensor, attempt: Callable[[], Tensor]) -> bool:
    try:
        return attempt().allclose(expected, rtol=TOLERANCE, atol=TOLERANCE)
    except Exception:  # an edit may ask its Context for anything
        return False


def cache_agrees(model: Model, length: int, padding: int) -> bool:
    """On a prompt that is read at once, and then on some single tokens."""
    tokens = trial_text(model, length)
    padded = F.pad(tokens, (padding, 0))
    real = F.pad(torch.ones_like(tokens), (padding, 0)).bool()
    singles = 3
    last = slice(-singles - 1, None)

    def cached() -> Tensor:
        cache = own_cache(model)
        parts = [cache.feed(padded[:, :-singles], real[:, :-singles])]
        parts += map(cache.feed, padded[:, -singles:].split(1, 1))
        return model.logits(torch.cat(parts, 1)[:, last], tokens[:, last])

    return agrees(model.logits(Rereader(model).feed(tokens)[:, last], tokens[:, last]), cached)


VERDICTS: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # by model


def can_cache(model: Model) -> bool:
    """Whether the cache gives the logits of the full pass. Each model is checked once, in float32."""
    if model not in VERDICTS:
        affordable = MOST_CHECKED // sum(parameter.numel() for parameter in model.parameters())
        length = max(min(model.shape.window + MOST_REWOUND, affordable), 32)
        dtype, model.dtype = model.dtype, model.embed.weight.dtype
        try:
            with decoding(model):
                VERDICTS[model] = cache_agrees(model, 12, padding=3) and cache_agrees(model, length, padding=0)
        finally:
            model.dtype = dtype
    if not VERDICTS[model]:
        note("the cache cannot serve this model, so each token takes a full pass over the text, which is slower")
    return VERDICTS[model]


@functools.cache
def note(text: str) -> None:
    """Said once in a process."""
    print(f"note: {text}", file=sys.stderr)


def open_cache(model: Model, loops: int = 0, window: int = 0) -> Cache | Rereader:
    if bring := getattr(model, "own_cache", None):  # a model that no script defines
        return bring(loops, window)
    return (own_cache if can_cache(model) else Rereader)(model, loops, window)
