"""Three ways to read a text with the script's model, a token at a time.

A decoder must take its tokens one by one, and a small model then spends nearly all its time calling some hundreds of
tiny operations. So one step of the model's own code is recorded, and repeated in C. That suits most models, and a
trial against the script's full pass shows whether it does. Others are called for each token: with a cache if it serves
them, or else on all the text so far.
"""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from eltkit.codec.exact import Exact, Inexact, exact_twin
from eltkit.codec.machine import SLOTS, Machine, NoKernel, Program, Recording
from eltkit.codec.tapes import attend, earlier, followers, read_tape
from eltkit.kvcache import MOST_CHECKED, MOST_REWOUND, Rereader, agrees, can_cache, note, own_cache
from eltkit.scripts import script_of, with_own_base
from train_elt import Context, Model, UserError

SHORT_TRIAL = 8  # tokens
# How a path can fail to suit an edited model, which may do anything and ask its Context for anything.
MISFITS = Inexact, NoKernel, AttributeError, TypeError, RuntimeError, LookupError, ValueError


class Path(enum.IntEnum):
    """Each rounds in its own way, so a file states which one made it."""

    RECORDED = 0
    CACHED = 1
    REREAD = 2


class Network(Protocol):
    """Reads the spans of one document."""

    most_fed: int

    def restart(self, prefix: np.ndarray) -> None:
        """Begin a span with some tokens that need no predictions."""

    def feed(self, tokens: np.ndarray) -> np.ndarray:
        """Read tokens [n], and give the logits [n, V] that follow each."""


class RecordedContext(Context):
    """The hooks for any one position of a span, whose tokens are on a tape [span, 1, 1]."""

    def __init__(self, exact: Exact, model: Model, tokens: Tensor, window: int) -> None:
        self.exact = exact
        self.windows = window, model.shape.short_window
        positions = torch.arange(len(tokens))
        tables = script_of(model).rotary_tables(model.shape, positions)
        self.cos, self.sin = (exact.run(read_tape, table[:, None]) for table in tables)
        self.continues = exact.run(read_tape, (positions > 0).float()[:, None, None])
        if model.shape.ngram_heads:
            self.followers = exact.run(followers, model.shape.ngram_heads, tokens, window)

    def previous(self, x: Tensor) -> Tensor:
        return self.exact.run(earlier, x, 1)[0]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, short: bool) -> Tensor:
        return self.exact.run(attend, q, k, v, self.windows[short])


class Recorded:
    """A Network for spans of at most `span` tokens. However they are divided among calls, it gives the same bits."""

    most_fed = SLOTS

    def __init__(self, model: Model, loops: int, window: int, span: int) -> None:
        twin, origins = exact_twin(model)
        recording = Recording(span, list(twin.parameters()))
        exact = Exact(recording, origins)
        tape = torch.zeros(span, 1, 1, dtype=torch.int64)
        with exact.applied():
            kind = with_own_base(RecordedContext, Context, script_of(model).Context)
            context = kind(exact, twin, tape, window)
            token = exact.run(read_tape, tape)
            logits = twin.logits(twin(token, loops, context), token).contiguous()
        self.program = Program(recording, logits)
        self.tokens = tape.numpy()[:, 0, 0]
        self.position = 0

    def restart(self, prefix: np.ndarray) -> None:
        self.tokens[: len(prefix)] = prefix
        self.position = len(prefix)
        self.program.skim(self.position)

    def feed(self, tokens: np.ndarray) -> np.ndarray:
        first = self.position
        self.position += len(tokens)
        if self.position > len(self.tokens) or len(tokens) > SLOTS:
            raise ValueError(f"a span holds at most {len(self.tokens)} tokens, and a call takes at most {SLOTS}")
        self.tokens[first : self.position] = tokens
        return self.program.read(first, len(tokens))


class Called:
    """A Network that calls the model for each token, within some mode of torch."""

    most_fed = 1

    def __init__(self, model: Model, new_reader: Callable[[], Any], mode: Callable[[], AbstractContextManager]) -> None:
        self.model = model
        self.new_reader = new_reader
        self.mode = mode

    def restart(self, prefix: np.ndarray) -> None:
        with self.mode():
            self.reader = self.new_reader()
            if len(prefix):
                self.reader.feed(torch.tensor(prefix)[None])

    def feed(self, tokens: np.ndarray) -> np.ndarray:
        with self.mode():
            row = torch.tensor(tokens)[None]
            logits = self.model.logits(self.reader.feed(row), row)[0]
        return logits.numpy()


def exact_network(path: Path, model: Model, loops: int, window: int, span: int) -> Network:
    if path == Path.RECORDED:
        return Recorded(model, loops, window, max(span, SHORT_TRIAL))
    twin, origins = exact_twin(model)
    exact = Exact(Machine(list(twin.parameters())), origins)
    reader = own_cache if path == Path.CACHED else Rereader
    return Called(twin, lambda: reader(twin, loops, window), exact.applied)


def trial_tokens(model: Model, length: int) -> np.ndarray:
    """One document, of so few distinct tokens that n-grams repeat."""
    shape = model.shape
    ordinary = np.setdiff1d(np.arange(shape.vocab_size), shape.bos_id)
    noise = np.frombuffer(hashlib.shake_128(b"trial").digest(length), np.uint8).astype(np.int64)
    tokens = ordinary[noise % 5 * 61 % len(ordinary)]
    tokens[0] = max(shape.bos_id, 0)
    return tokens


def trial_logits(network: Network, model: Model, length: int = SHORT_TRIAL) -> np.ndarray:
    """After each of the last tokens of a trial, of which there are at most SLOTS."""
    tokens = trial_tokens(model, length)
    first = max(length - SLOTS, length // 2)
    network.restart(tokens[:first])
    fed = network.most_fed
    return np.concatenate([network.feed(tokens[start : start + fed]) for start in range(first, length, fed)])


@torch.no_grad()
def passes_trial(logits: np.ndarray, model: Model, loops: int, window: int, length: int) -> bool:
    """Whether these are the logits of the script's full pass."""
    tokens = torch.tensor(trial_tokens(model, length))[None]
    hidden = model(tokens, loops, model.context(tokens, window))
    last = slice(-len(logits), None)
    return agrees(model.logits(hidden[:, last], tokens[:, last])[0], lambda: torch.from_numpy(logits))


def try_recording(model: Model, loops: int, window: int, span: int) -> Network | None:
    """The trial is longer than the window, if the span is and about a second allows."""
    affordable = MOST_CHECKED // sum(parameter.numel() for parameter in model.parameters())
    length = max(min(window + MOST_REWOUND, span, affordable), SHORT_TRIAL)
    try:
        network = exact_network(Path.RECORDED, model, loops, window, span)
    except MISFITS:
        return None
    return network if passes_trial(trial_logits(network, model, length), model, loops, window, length) else None


def fastest_exact_network(model: Model, loops: int, window: int, span: int) -> tuple[Path, Network]:
    """The first path that computes the model."""
    if recorded := try_recording(model, loops, window, span):
        return Path.RECORDED, recorded
    path = Path.CACHED if can_cache(model) else Path.REREAD
    network = exact_network(path, model, loops, window, span)
    if not passes_trial(trial_logits(network, model), model, loops, window, SHORT_TRIAL):
        raise UserError(
            "this model gives other logits when it is built again from its knobs and parameters with exact arithmetic, "
            "so it cannot write files: `elt compress --prove` still works"
        )
    if path == Path.CACHED:
        note("a step of this model cannot be recorded, so Python runs each, which is slower")
    return path, network
