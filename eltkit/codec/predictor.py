"""The installed script's mixer, driven by predictor.c in place of torch."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from eltkit.codec.native import build, c_file, constant
from train_elt import MIXER_SOURCE, Config, Mixer, require

NOT_FINITE = "the network's output is not finite"


def source() -> str:
    return MIXER_SOURCE + c_file("predictor.c")


@functools.cache
def library() -> ctypes.CDLL:
    signatures = {
        "predictor_start": "void pointer pointer int",
        "predictor_predict": "int pointer pointer",
        "predictor_update": "void pointer int",
    }
    return build(source(), signatures)


class Predictor:
    """One pass over a stream, token by token."""

    def __init__(self, cfg: Config, pieces: list[bytes], bos_id: int, first_token: int) -> None:
        self.mixer = Mixer(cfg, pieces, bos_id, first_token)
        self.memory = np.zeros(constant(library(), "predictor_bytes"), np.uint8)
        self.address = self.memory.ctypes.data
        self.probs = np.frombuffer(self.memory, np.float64, len(pieces))
        self.logits = np.zeros(len(pieces), np.float32)
        self.logits_address = self.logits.ctypes.data
        mixer_address = self.mixer.state.ctypes.data if self.mixer.enabled else None
        library().predictor_start(self.address, mixer_address, len(pieces))

    def predict(self, logits: np.ndarray) -> np.ndarray:
        """The next token's distribution: [V] -> [V] float64, which the next call overwrites."""
        self.logits[:] = logits
        require(library().predictor_predict(self.address, self.logits_address), NOT_FINITE)
        return self.probs

    def update(self, token: int) -> None:
        library().predictor_update(self.address, token)
