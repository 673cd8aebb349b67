"""The hashes in the header of a compressed file."""

from __future__ import annotations

import hashlib
import platform

import torch

from eltkit.codec import kernels
from eltkit.runs import SCRIPT, Run
from train_elt import KNOBS

SCORING_KNOBS = sorted(name for name in KNOBS if name.startswith(("eval_", "ppm_", "cache_", "ttt_", "micro_batch_")))


def digest(data: bytes, size: int) -> bytes:
    return hashlib.sha256(data).digest()[:size]


def model_hash(run: Run) -> bytes:
    return bytes.fromhex(run.model_sha256)[:8]


def knobs_hash(run: Run) -> bytes:
    knobs = [(name, getattr(run.cfg, name)) for name in SCORING_KNOBS]
    return digest(repr(knobs).encode(), 4)


def platform_hash() -> bytes:
    """Of what rounds the arithmetic."""
    software = torch.__version__, platform.libc_ver(), SCRIPT.read_bytes(), kernels.SOURCE
    hardware = platform.machine(), torch.backends.cpu.get_cpu_capability()
    return digest(repr((software, hardware)).encode(), 4)


def text_hash(text: bytes) -> bytes:
    return digest(text, 12)
