"""A run's scorer as format 2 computes it: the network and the mixer, with no test-time training."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from eltkit.codec.exact import Inexact
from eltkit.codec.kernels import plain_arithmetic
from eltkit.codec.loop import NextToken, blank_document, fill, span_logits
from eltkit.codec.networks import Path, exact_network, fastest_exact_network
from eltkit.codec.predictor import Predictor
from eltkit.runs import Run
from train_elt import UserError


@contextmanager
def exactly() -> Iterator[None]:
    """What a Scorer is made and used within."""
    try:
        with plain_arithmetic():
            yield
    except Inexact as error:
        raise UserError(
            f"this model uses {error}, for which elt has no arithmetic that is the same on every machine, so it "
            "cannot write or read files: `elt compress --prove` still works"
        ) from None


class Scorer:
    """For one document of `count` tokens. An encoder takes the fastest path, and a decoder names the encoder's."""

    def __init__(self, run: Run, count: int, path: Path | None = None) -> None:
        self.run = run
        self.cfg = cfg = dataclasses.replace(run.cfg, ttt_enabled=False)
        self.windows = windows = run.script.Windows.plan(cfg, count)
        sizes = cfg.loops, windows.attention, min(windows.span, count)
        if path is None:
            self.path, self.network = fastest_exact_network(run.model, *sizes)
        else:
            self.path = path
            self.network = exact_network(path, run.model, *sizes)

    def predictor(self) -> Predictor:
        tokenizer = self.run.tokenizer
        return Predictor(self.cfg, tokenizer.pieces, tokenizer.bos_id, max(tokenizer.bos_id, 0))

    def replay(self, next_token: NextToken, progress: bool, known: list[int] | None = None) -> np.ndarray:
        """The tokens that `next_token` gives. If they are `known`, the network reads several at once, for speed."""
        tokens = blank_document(self.run.tokenizer.bos_id, self.windows.targets)
        fed = 1
        if known is not None:
            tokens[1:] = known
            fed = self.network.most_fed

        def all_logits() -> Iterator[np.ndarray]:
            for span in range(len(self.windows)):
                yield from span_logits(self.network, self.windows, span, tokens, fed)

        fill(tokens, all_logits(), self.predictor(), next_token, progress)
        return tokens[1:]


@exactly()
def replay(run: Run, count: int, next_token: NextToken, progress: bool = False) -> np.ndarray:
    """Score one document of `count` tokens as a file does. `next_token` gets each distribution [V] in turn."""
    return Scorer(run, count).replay(lambda probs: next_token(probs.copy()), progress)
