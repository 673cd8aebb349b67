"""A script's mixer, driven by predictor.c in place of torch."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from eltkit.codec.native import build, c_file, constant
from eltkit.elz import Settings
from eltkit.scripts import Script
from train_elt import require

NOT_FINITE = "the network's output is not finite"


def source(script: Script) -> str:
    return script.MIXER_SOURCE + c_file("predictor.c")


@functools.cache
def library(script: Script) -> ctypes.CDLL:
    signatures = {
        "predictor_start": "void pointer pointer int",
        "predictor_predict": "int pointer pointer",
        "predictor_update": "void pointer int",
    }
    return build(source(script), signatures)


class Predictor:
    """One pass over a document, token by token."""

    def __init__(self, script: Script, settings: Settings, pieces: list[bytes], bos_id: int) -> None:
        knobs = {name: value for name, value in settings._asdict().items() if name.startswith(("ppm_", "cache_"))}
        cfg = script.Config(**knobs, cache_enabled=settings.cache_alpha > 0)
        self.mixer = script.Mixer(cfg, pieces, bos_id, max(bos_id, 0))
        self.library = library(script)
        self.memory = np.zeros(constant(self.library, "predictor_bytes"), np.uint8)
        self.address = self.memory.ctypes.data
        self.probs = np.frombuffer(self.memory, np.float64, len(pieces))
        self.logits = np.zeros(len(pieces), np.float32)
        self.logits_address = self.logits.ctypes.data
        mixer_address = self.mixer.state.ctypes.data if self.mixer.enabled else None
        self.library.predictor_start(self.address, mixer_address, len(pieces))

    def predict(self, logits: np.ndarray) -> np.ndarray:
        """The next token's distribution: [V] -> [V] float64, which the next call overwrites."""
        self.logits[:] = logits
        require(self.library.predictor_predict(self.address, self.logits_address), NOT_FINITE)
        return self.probs

    def update(self, token: int) -> None:
        self.library.predictor_update(self.address, token)
