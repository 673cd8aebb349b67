"""Three ways to read a text with the script's model, a token at a time.

A decoder must take its tokens one by one, and a small model then spends nearly all its time calling some hundreds of
tiny operations. So one step of the model's own code is recorded, and repeated in C. That needs a model that looks back
only through its Context, and lets no token decide what is computed. Others are called for each token: with a cache if
it serves them, or else on all the text so far.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from eltkit.codec import primitives
from eltkit.codec.exact import Exact, Inexact, exact_twin
from eltkit.codec.machine import SLOTS, Machine, NoKernel, Operand, Program, Recording
from eltkit.kvcache import Rereader, agrees, can_cache, note, own_cache
from eltkit.scripts import script_of, with_own_base
from train_elt import Context, Model, UserError

TRIAL = [3, 7, 3, 7, 5, 3, 7, 5, 9, 2, 3, 7, 5, 9, 3, 4, 7, 3, 7, 5]  # so few distinct tokens that n-grams repeat
TRIAL_PREFIX = 2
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


def write_tape(machine: Machine, first_row: Tensor, per_position: int, x: Tensor) -> None:
    primitives.run_formula(machine, "copy", x.dtype, Operand(first_row, per_position=per_position), Operand(x))


def read_tape(recording: Recording, tape: Tensor) -> Tensor:
    """The present position's row of a tape [positions, ...]."""
    row = recording.new_varying(tape.shape[1:], tape.dtype)
    primitives.run_formula(recording, "copy", tape.dtype, Operand(row), Operand(tape[0], per_position=tape.stride(0)))
    return row


def previous(recording: Recording, x: Tensor, span: int) -> Tensor:
    tape = x.new_zeros(span + 1, *x.shape)
    write_tape(recording, tape[1], tape.stride(0), x)
    return read_tape(recording, tape)


def attend(recording: Recording, q: Tensor, k: Tensor, v: Tensor, span: int, window: int) -> Tensor:
    """All are [1, 1, H, head], with fewer heads in k and v."""
    _, _, heads, size = k.shape
    if k.shape != v.shape or any(x.dtype != torch.float32 for x in (q, k, v)):
        raise NoKernel
    keys = k.new_zeros(heads, size, (span | 31) + 17)  # an odd number of cache lines, so that channels share no set
    values = v.new_zeros(heads, span, size)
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


class RecordedContext(Context):
    """The hooks for any one position of a span, whose tokens are on a tape [span, 1, 1]."""

    def __init__(self, exact: Exact, model: Model, tokens: Tensor, window: int) -> None:
        self.exact = exact
        self.span = len(tokens)
        self.windows = window, model.shape.short_window
        self.reach = 0  # how far back all the hooks together can carry anything
        positions = torch.arange(self.span)
        tables = script_of(model).rotary_tables(model.shape, positions)
        self.cos, self.sin = (exact.run(read_tape, table[:, None]) for table in tables)
        self.continues = exact.run(read_tape, (positions > 0).float()[:, None, None])
        if model.shape.ngram_heads:
            self.followers = exact.run(followers, model.shape.ngram_heads, tokens, window)

    def previous(self, x: Tensor) -> Tensor:
        self.reach += 1
        return self.exact.run(previous, x, self.span)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, short: bool) -> Tensor:
        self.reach += self.windows[short] - 1
        return self.exact.run(attend, q, k, v, self.span, self.windows[short])


class Recorded:
    """A Network for spans of at most `span` tokens. However they are divided among calls, it gives the same bits."""

    most_fed = SLOTS

    def __init__(self, model: Model, loops: int, window: int, span: int) -> None:
        twin, tainted = exact_twin(model)
        recording = Recording(list(twin.parameters()))
        exact = Exact(recording, tainted)
        tape = torch.zeros(span, 1, 1, dtype=torch.int64)
        with exact.applied():
            kind = with_own_base(RecordedContext, Context, script_of(model).Context)
            context = kind(exact, twin, tape, window)
            token = exact.run(read_tape, tape)
            logits = twin.logits(twin(token, loops, context), token).contiguous()
        self.program = Program(recording, logits)
        self.reach = context.reach
        self.tokens = tape.numpy()[:, 0, 0]
        self.position = 0

    def restart(self, prefix: np.ndarray) -> None:
        self.tokens[: len(prefix)] = prefix
        self.position = len(prefix)
        self.program.skim(range(max(self.position - self.reach, 0), self.position))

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
        return Recorded(model, loops, window, max(span, len(TRIAL)))
    twin, tainted = exact_twin(model)
    exact = Exact(Machine(list(twin.parameters())), tainted)
    reader = own_cache if path == Path.CACHED else Rereader
    return Called(twin, lambda: reader(twin, loops, window), exact.applied)


def trial_tokens(model: Model) -> np.ndarray:
    """The start of one document, which fits a table of positions."""
    shape = model.shape
    ordinary = [token for token in range(shape.vocab_size) if token != shape.bos_id]
    tokens = [max(shape.bos_id, 0), *(ordinary[number * 61 % len(ordinary)] for number in TRIAL[1:])]
    return np.array(tokens[: max(shape.train_seq_len, TRIAL_PREFIX + 1)])


def trial_logits(network: Network, model: Model) -> np.ndarray:
    tokens = trial_tokens(model)
    network.restart(tokens[:TRIAL_PREFIX])
    return np.concatenate([network.feed(token).copy() for token in tokens[TRIAL_PREFIX:, None]])


@torch.no_grad()
def passes_trial(logits: np.ndarray, model: Model, loops: int, window: int) -> bool:
    """Whether these are the logits of the script's full pass."""
    tokens = torch.tensor(trial_tokens(model))[None]
    expected = model.logits(model(tokens, loops, model.context(tokens, window)), tokens)[0, TRIAL_PREFIX:]
    return agrees(expected, lambda: torch.from_numpy(logits))


def try_recording(model: Model, loops: int, window: int, span: int) -> Network | None:
    try:
        network = exact_network(Path.RECORDED, model, loops, window, span)
    except MISFITS:
        return None
    return network if passes_trial(trial_logits(network, model), model, loops, window) else None


def fastest_exact_network(model: Model, loops: int, window: int, span: int) -> tuple[Path, Network]:
    """The first path that computes the model."""
    path = Path.CACHED if can_cache(model) else Path.REREAD
    if path == Path.CACHED and (recorded := try_recording(model, loops, window, span)):
        return Path.RECORDED, recorded
    network = exact_network(path, model, loops, window, span)
    if not passes_trial(trial_logits(network, model), model, loops, window):
        raise UserError(
            "this model gives other logits when it is built again from its knobs and parameters with exact arithmetic, "
            "so it cannot write files: `elt compress --prove` still works"
        )
    if path == Path.CACHED:
        note("a step of this model cannot be recorded, so Python runs each, which is slower")
    return path, network
