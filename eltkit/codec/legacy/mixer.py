"""Format 1's mixer, a token at a time. mixer.c states its contract."""

from __future__ import annotations

import ctypes
import math
import mmap
import struct

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eltkit.codec.legacy.native import library
from eltkit.codec.legacy.settings import Settings
from eltkit.codec.legacy.vocabulary import Vocabulary
from train_elt import UserError

# As in mixer.c.
CANDIDATES = 16
PROPOSALS = 32
BUCKETS_BYTES = 15 * 32
MAX_VOCAB = 1 << 16


def pointer(array: np.ndarray) -> ctypes.c_void_p:
    """To a contiguous array, which it keeps alive."""
    return array.ctypes.data_as(ctypes.c_void_p)


def zeroed_memory(size: int) -> ctypes.c_void_p:
    try:
        return pointer(np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8))
    except OSError:
        raise UserError(
            f"this machine cannot give the mixer the {size >> 20} MB that the input was made with"
        ) from None


def c_settings(settings: Settings, vocabulary: Vocabulary, first_token: int) -> bytes:
    """The C struct `Settings`."""
    pieces = vocabulary.pieces
    head = struct.pack(
        "7d5q",
        settings.cache_alpha if settings.cache_enabled else 0,
        settings.cache_tau,
        settings.cache_entropy_power,
        math.log(len(pieces)),
        settings.ppm_lambda_hi,
        settings.ppm_lambda_lo,
        settings.ppm_conf_threshold,
        settings.ppm_memory_mb << 20,
        vocabulary.bos_id,
        first_token,
        settings.ppm_order,
        settings.ppm_enabled,
    )
    starts = np.cumsum([0, *map(len, pieces), *[0] * (MAX_VOCAB - len(pieces))], dtype=np.int64)
    return b"".join([head, starts.tobytes(), *pieces, bytes(3)])  # C reads 3 bytes of any token


def network_evidence(log_probs: Tensor, proposals: Tensor) -> Tensor:
    """The C struct `Evidence`, from [1, V] and [1, PROPOSALS]. A prediction does not read its first field."""
    if log_probs.size(1) < CANDIDATES:
        log_probs = F.pad(log_probs, (0, CANDIDATES), value=-math.inf)
    probs = log_probs.exp()
    merits = log_probs.clamp(min=-1e4)
    entropy = -torch.linalg.vecdot(probs, merits)[:, None]
    proposed = proposals % MAX_VOCAB
    votes = proposals // MAX_VOCAB
    merits.scatter_reduce_(1, proposed, 0.6 * merits.gather(1, proposed) + 0.7 * (votes / 2).log(), "amax")
    candidates = merits.topk(CANDIDATES).indices
    candidate_probs = probs.gather(1, candidates)
    tail = probs.scatter_(1, candidates, 0.0).sum(1, keepdim=True)
    return torch.cat([torch.zeros(1, 1), entropy, tail, candidates.float(), candidate_probs], 1)


class Mixer:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, first_token: int) -> None:
        self.uses_gate = settings.ppm_enabled
        self.enabled = settings.ppm_enabled or settings.cache_enabled
        if self.enabled:
            self.library = library("mixer.c")
            self.c_settings = c_settings(settings, vocabulary, first_token)  # the C keeps a pointer to them
            state_bytes = ctypes.c_int.in_dll(self.library, "mixer_bytes").value
            self.state = zeroed_memory(state_bytes + (settings.ppm_memory_mb << 20))
            self.library.mixer_start(self.state, self.c_settings)

    def predict(self, log_probs: Tensor) -> np.ndarray:
        """The next token's distribution: [V] -> [V] float64."""
        probs = log_probs.double().clamp(min=-700).exp().numpy()
        if self.enabled:
            proposals = np.zeros((1, PROPOSALS), np.int32)
            buckets = np.zeros(BUCKETS_BYTES, np.uint8)
            self.library.mixer_suggest(self.state, pointer(buckets), pointer(proposals))
            evidence = network_evidence(log_probs[None], torch.from_numpy(proposals).long())
            self.library.mixer_predict(self.state, pointer(evidence.numpy()), pointer(buckets))
            self.library.mixer_distribution(self.state, pointer(probs), len(probs))
        return probs / probs.sum()

    def update(self, token: int, log_prob: float) -> None:
        """Learn the token that followed the last `predict`, to which the network gave `log_prob`."""
        if self.enabled:
            self.library.mixer_update(self.state, token, ctypes.c_float(log_prob))
        if self.uses_gate:
            self.library.mixer_observe(self.state, token)
