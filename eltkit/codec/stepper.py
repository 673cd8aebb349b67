"""One token of one text through the script's model, as a recording.

A decompressor must take its tokens one at a time, and a small model then spends nearly all its time calling some
hundreds of tiny operations. So one step of the model's own code is recorded, and replayed for each token.
An edited model whose recording does not give its logits runs in torch instead.
"""

from __future__ import annotations

from collections import defaultdict, deque

import numpy as np
import torch
from torch import Tensor

from eltkit.codec.kernels import replayer
from eltkit.codec.recorder import Recorder
from eltkit.kvcache import agrees, can_cache, note, open_cache, own_cache, trial_text
from eltkit.scripts import script_of, with_own_base
from train_elt import Context, Model

TRIAL_TOKENS = 32


class Followers:
    """The script's `followers` for one document, a token at a time, without sorting the window again for each."""

    def __init__(self, orders: tuple[int, ...], window: int) -> None:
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
            found += (near + [-1] * heads)[:heads]
            ends.appendleft(position)
        return found


class RecordedContext(Context):
    """The hooks for one position, as instructions over one tape [1, span + 1, ...] for each call. Row 0 is zeros."""

    def __init__(self, recorder: Recorder, model: Model, window: int, span: int) -> None:
        self.recorder = recorder
        self.span = span
        self.window = window
        self.short_window = model.shape.short_window
        self.tapes: list[Tensor] = []
        self.reach = 0  # how far back all the hooks together can carry anything
        self.followers = torch.zeros(1, 1, len(model.shape.ngram_heads), dtype=torch.int64)
        tables = script_of(model).rotary_tables(model.shape, torch.arange(span))
        self.cos, self.sin = (table[:1].clone() for table in tables)
        for row, table in zip((self.cos, self.sin), tables, strict=True):
            recorder.emit("clone", row, table[:1], moves=[0, table.stride(0)])

    def new_tape(self, x: Tensor) -> Tensor:
        tape = x.new_zeros(1, self.span + 1, *x.shape[2:])
        self.tapes.append(tape)
        if x.is_floating_point():
            self.recorder.emit("clone", tape[:, 1:2], x, moves=[tape.stride(1)])
        else:
            self.recorder.program.append(lambda position, _: tape.narrow(1, position + 1, 1).copy_(x))
        return tape

    def previous(self, x: Tensor) -> Tensor:
        self.reach += 1
        with self.recorder.deaf():
            tape = self.new_tape(x)
            out = torch.zeros_like(x)
            if x.is_floating_point():
                self.recorder.emit("previous", out, tape[:, :1], moves=[0, tape.stride(1)])
            else:
                self.recorder.program.append(lambda at, depth: out.copy_(tape.narrow(1, at if depth else 0, 1)))
        return out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, short: bool) -> Tensor:
        window = self.short_window if short else self.window
        self.reach += window - 1
        with self.recorder.deaf():
            keys = self.new_tape(k)
            values = self.new_tape(v)
            out = q.new_zeros(q.shape)
            queries = q.new_zeros(q.shape)
            self.recorder.emit("clone", queries, q)  # the kernel needs dense rows
            grouped = [x.unflatten(2, (k.size(2), -1)) for x in (out, queries, keys[:, 1:2], values[:, 1:2])]
            moves = [0, 0, keys.stride(1), values.stride(1)]
            self.recorder.emit("attend", *grouped, moves=moves, window=window)
        return out


class Stepper:
    """Reads spans of at most `span` tokens on a CPU, in float32. Weights may change in place between spans."""

    @torch.no_grad()
    def __init__(self, model: Model, loops: int, window: int, span: int) -> None:
        self.model = model
        self.loops = loops
        self.window = window
        self.span = span
        token = torch.zeros(1, 1, dtype=torch.int64)
        self.recorder = Recorder([*model.parameters(), *model.buffers()])
        kind = with_own_base(RecordedContext, Context, script_of(model).Context)
        self.context = kind(self.recorder, model, window, span)
        with self.recorder:
            self.logits = model.logits(model(token, loops, self.context), token)[0, 0]
        self.steps = list(self.recorder.steps())
        self.token = token.numpy()[0]  # this and the next are the recording's inputs
        self.followers = self.context.followers.numpy()[0, 0]
        self.position = 0
        self.document = Followers(model.shape.ngram_heads, window)

    def note(self, token: int) -> list[int]:
        """Add a token to its document, and give its followers."""
        shape = self.model.shape
        if shape.doc_attention and token == shape.bos_id:
            self.document = Followers(shape.ngram_heads, self.window)
        return self.document.read(token)

    @torch.no_grad()
    def restart(self, prefix: np.ndarray) -> None:
        """Begin a span with some tokens that need no predictions. Torch reads those faster, all at once."""
        self.position = count = min(len(prefix), self.context.reach)
        self.document = Followers(self.model.shape.ngram_heads, self.window)
        for token in prefix.tolist():
            self.note(token)
        for step in self.recorder.setup:
            step(0, 0)
        if count:
            cache = own_cache(self.model, self.loops, self.window)
            cache.feed(torch.from_numpy(prefix[-count:].astype(np.int64))[None])
            for ours, kept in zip(self.context.tapes, cache.hook_inputs(), strict=True):
                ours[:, count + 1 - kept.size(1) : count + 1] = kept

    @torch.no_grad()
    def feed(self, token: int) -> Tensor:
        """Read a token, and give the log-probabilities [V] of the next."""
        if self.position >= self.span:
            raise ValueError(f"a span holds at most {self.span} tokens")
        self.token[0] = token
        self.followers[:] = self.note(token)
        depth = len(self.document.tokens) - 1
        for step in self.steps:
            step(self.position, depth)
        self.position += 1
        return self.logits.log_softmax(-1)


class PlainStepper:
    """What a Stepper does, by calling the model for each token."""

    def __init__(self, model: Model, loops: int, window: int) -> None:
        self.model = model
        self.loops = loops
        self.window = window

    @torch.no_grad()
    def restart(self, prefix: np.ndarray) -> None:
        self.cache = open_cache(self.model, self.loops, self.window)
        if len(prefix):
            self.cache.feed(torch.from_numpy(prefix.astype(np.int64))[None])

    @torch.no_grad()
    def feed(self, token: int) -> Tensor:
        tokens = torch.tensor([[token]])
        return self.model.logits(self.cache.feed(tokens), tokens)[0, 0].log_softmax(-1)


@torch.no_grad()
def can_record(model: Model, loops: int, window: int) -> bool:
    """Whether a recording gives the log-probabilities of the full pass."""
    tokens = trial_text(model, TRIAL_TOKENS)
    hidden = model(tokens, loops, model.context(tokens, window))
    prefix = 2

    def replayed() -> Tensor:
        stepper = Stepper(model, loops, window, TRIAL_TOKENS)
        stepper.restart(tokens[0, :prefix].numpy())
        return torch.stack([stepper.feed(token) for token in tokens[0, prefix:].tolist()])

    return agrees(model.logits(hidden, tokens)[0, prefix:].log_softmax(-1), replayed)


def open_stepper(model: Model, loops: int, window: int, span: int) -> Stepper | PlainStepper:
    if can_cache(model):
        replayer()  # a missing compiler is an error, and no reason to compute other bits
        if can_record(model, loops, window):
            return Stepper(model, loops, window, span)
        note("a step of this model cannot be recorded, so torch runs each, which is slower")
    return PlainStepper(model, loops, window)
