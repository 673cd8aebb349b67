"""The hashes in the header of a compressed file. They only name the cause when a file meets the wrong run.

Each is of values and never of source text, and of a fixed list of them. So a comment in the script, a new knob, or one
that changes no probability shuts no file out.
"""

from __future__ import annotations

import hashlib
import struct

from eltkit.codec.networks import trial_logits
from eltkit.codec.scorer import Scorer
from eltkit.runs import Run


def digest(data: bytes, size: int) -> bytes:
    return hashlib.sha256(data).digest()[:size]


def model_hash(run: Run) -> bytes:
    return bytes.fromhex(run.model_sha256)[:8]


def knobs_hash(scorer: Scorer) -> bytes:
    cfg = scorer.cfg
    windows = scorer.windows
    values: list[float] = [cfg.loops, windows.span, windows.stride, windows.attention, cfg.canonical_pairs]
    values += [cfg.ppm_enabled, cfg.cache_enabled, cfg.ppm_memory_mb if cfg.mixes else 0]
    if cfg.ppm_enabled:
        values += [cfg.ppm_order]
    if cfg.cache_enabled:
        values += [cfg.cache_alpha, cfg.cache_tau, cfg.cache_entropy_power]
    return digest(struct.pack(f"<{len(values)}d", *values), 4)


def network_hash(scorer: Scorer) -> bytes:
    """Of the bits of some logits, which a script may change within the tolerance of the model's fingerprint."""
    return digest(trial_logits(scorer.network, scorer.run.model).astype("<f4").tobytes(), 3)


def text_hash(text: bytes) -> bytes:
    return digest(text, 12)
