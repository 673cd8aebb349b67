"""Format 1's network, a token at a time: one step of the model is recorded, and replayed for each token."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from eltkit.codec.legacy.cache import Cache
from eltkit.codec.legacy.context import Followers, rotary_tables
from eltkit.codec.legacy.model import Model
from eltkit.codec.legacy.recorder import Recorder
from eltkit.codec.legacy.settings import Settings


class RecordedContext:
    """The hooks for one position, as instructions over one tape [1, span + 1, ...] for each call. Row 0 is zeros."""

    def __init__(self, recorder: Recorder, settings: Settings, window: int, span: int) -> None:
        self.recorder = recorder
        self.span = span
        self.window = window
        self.short_window = settings.short_window
        self.tapes: list[Tensor] = []
        self.reach = 0  # how far back all the hooks together can carry anything
        self.followers = torch.zeros(1, 1, len(settings.ngram_heads), dtype=torch.int64)
        self.cos, self.sin = map(self.current_row, rotary_tables(settings, torch.arange(span)))

    def current_row(self, table: Tensor) -> Tensor:
        row = table[:1].clone()
        self.recorder.emit("clone", row, table[:1], moves=[0, table.stride(0)])
        return row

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
            self.recorder.emit("attend", *grouped, moves=[0, 0, keys.stride(1), values.stride(1)], window=window)
        return out


class Stepper:
    """Reads spans of at most `span` tokens. Weights may change in place between spans."""

    def __init__(self, model: Model, window: int, span: int) -> None:
        self.model = model
        self.window = window
        self.recorder = Recorder([*model.parameters(), *model.buffers()])
        self.context = RecordedContext(self.recorder, model.settings, window, span)
        token = torch.zeros(1, 1, dtype=torch.int64)
        with self.recorder:
            self.logits = model(token, self.context)[0, 0]
        self.steps = list(self.recorder.steps())
        # The recording's inputs.
        self.token = token.numpy()[0]
        self.followers = self.context.followers.numpy()[0, 0]

    def restart(self, prefix: np.ndarray) -> None:
        """Begin a span with some tokens that need no predictions."""
        self.document = Followers(self.model.settings.ngram_heads, self.window)
        for token in prefix.tolist():
            self.document.read(token)
        for step in self.recorder.setup:
            step(0, 0)
        self.position = count = min(len(prefix), self.context.reach)
        if count:
            tokens = torch.from_numpy(prefix[-count:].astype(np.int64))[None]
            for tape, kept in zip(self.context.tapes, Cache(self.model, self.window).read(tokens), strict=True):
                tape[:, count + 1 - kept.size(1) : count + 1] = kept

    def feed(self, token: int) -> Tensor:
        """Read a token, and give the log-probabilities [V] of the next."""
        depth = len(self.document.tokens)
        self.token[0] = token
        self.followers[:] = self.document.read(token)
        for step in self.steps:
            step(self.position, depth)
        self.position += 1
        return self.logits.log_softmax(-1)
