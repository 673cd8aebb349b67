"""A run's scorer as format 2 computes it: the network and the mixer, with no test-time training."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from eltkit.codec.exact import Inexact
from eltkit.codec.header import settings_of
from eltkit.codec.kernels import plain_arithmetic
from eltkit.codec.loop import NextToken, blank_document, fill, span_logits
from eltkit.codec.networks import Path, exact_network, fastest_exact_network
from eltkit.codec.predictor import Predictor
from eltkit.codec.selfcheck import mixer_script
from eltkit.elz import Settings
from eltkit.runs import Run
from train_elt import Model, UserError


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


def with_pairs(run: Run, canonical_pairs: bool) -> Model:
    """The run's model. This knob involves no weight, so another folder may have the same artifact without it."""
    if run.model.shape.canonical_pairs == canonical_pairs:
        return run.model
    model = copy.deepcopy(run.model)
    model.shape = dataclasses.replace(model.shape, canonical_pairs=canonical_pairs)
    model.use_tokenizer(run.tokenizer)
    return model


class Scorer:
    """For one document of `count` tokens. An encoder takes the fastest path, and a decoder names the encoder's."""

    def __init__(self, run: Run, settings: Settings, count: int, path: Path | None = None) -> None:
        self.run = run
        self.settings = settings
        self.windows = run.script.Windows(count, settings.span, settings.stride, settings.attention)
        model = with_pairs(run, settings.canonical_pairs)
        sizes = settings.loops, settings.attention, min(settings.span, count)
        if path is None:
            self.path, self.network = fastest_exact_network(model, *sizes)
        else:
            self.path = path
            self.network = exact_network(path, model, *sizes)

    def predictor(self) -> Predictor:
        tokenizer = self.run.tokenizer
        return Predictor(mixer_script(self.run), self.settings, tokenizer.pieces, tokenizer.bos_id)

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
    return Scorer(run, settings_of(run), count).replay(lambda probs: next_token(probs.copy()), progress)
