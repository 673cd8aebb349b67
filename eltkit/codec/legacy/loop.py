"""Format 1's loop over a document: predict, take the next token, and learn from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from eltkit.codec.legacy.learner import Learner
from eltkit.codec.legacy.mixer import Mixer
from eltkit.codec.legacy.model import Model
from eltkit.codec.legacy.settings import Settings
from eltkit.codec.legacy.stepper import Stepper
from eltkit.codec.legacy.vocabulary import Vocabulary
from train_elt import require

CARRIED_WINDOWS = 8


class Spans:
    """Overlapping spans of a text. Target i is token i + 1, and each span scores the targets that are new to it."""

    def __init__(self, settings: Settings, targets: int) -> None:
        self.targets = targets
        self.window = settings.eval_seq_len or settings.window
        if settings.eval_stride:
            self.stride = settings.eval_stride
            self.length = self.window
        else:
            self.stride = (CARRIED_WINDOWS - 1) * self.window
            if settings.ttt_enabled:
                self.stride = min(self.stride, settings.ttt_chunk_tokens)
            self.length = self.window + self.stride
        self.count = 1 + math.ceil(max(targets - self.length, 0) / self.stride)
        self.per_chunk = math.ceil(settings.ttt_chunk_tokens / self.stride)  # between two steps of test-time training

    def first(self, index: int) -> int:
        """The first target of span `index`, which reads from token index * stride on."""
        return min(self.length + (index - 1) * self.stride, self.targets) if index else 0


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
@torch.no_grad()
def replay(model: Model, vocabulary: Vocabulary, count: int, next_token: Callable[[np.ndarray], int]) -> list[int]:
    """The `count` tokens that `next_token` picks, given each distribution [V] in turn. The model may be changed."""
    if not count:
        return []
    settings = model.settings
    tokens = np.full(count + 1, max(vocabulary.bos_id, 0))
    spans = Spans(settings, count)
    learner = Learner(model) if settings.ttt_enabled and spans.count > spans.per_chunk else None
    network = Stepper(model, spans.window, min(spans.length, count))
    mixer = Mixer(settings, vocabulary, int(tokens[0]))
    for span in range(spans.count):
        first = spans.first(span)
        if learner and span and span % spans.per_chunk == 0:
            learner.learn(tokens[spans.first(span - spans.per_chunk) : first + 1])
        network.restart(tokens[span * spans.stride : first])
        for target in range(first, spans.first(span + 1)):
            log_probs = network.feed(int(tokens[target]))
            require(log_probs.numpy()[0] <= 0, "decoding did not restore the text: the network's output is not finite")
            token = int(next_token(mixer.predict(log_probs)))
            mixer.update(token, float(log_probs[token]))
            tokens[target + 1] = token
    return tokens[1:].tolist()
