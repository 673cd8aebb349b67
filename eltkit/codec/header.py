"""The header of a compressed file: a prefix that every format has, and then the fields of the present format."""

from __future__ import annotations

import hashlib
import math
import platform
import struct
import zlib
from typing import NamedTuple

import torch

from eltkit.codec import kernels
from eltkit.runs import SCRIPT, Run
from train_elt import KNOBS, require

MAGIC = b"ELZ"
# A release that changes one bit of any probability takes the next number, and freezes the decoder before it.
VERSION = 2
PREFIX = struct.Struct("<3sBI")  # magic, version, CRC-32 of the body, which is the rest
FIELDS = struct.Struct("<8s4s4sI12s")
HEADER_BYTES = PREFIX.size + FIELDS.size
# A header may claim any count, and decoding takes memory and time for each token. So beyond its first FREE_TOKENS, a
# file must hold a byte of code for every TOKENS_A_BYTE. The encoder pads a text that compresses better than that.
FREE_TOKENS = 10_000_000
TOKENS_A_BYTE = 100
SCORING_KNOBS = sorted(name for name in KNOBS if name.startswith(("eval_", "ppm_", "cache_", "ttt_", "micro_batch_")))


class Fields(NamedTuple):
    """What opens the body. The first three stand for all that decides the probabilities."""

    model_hash: bytes
    knobs_hash: bytes
    platform_hash: bytes
    tokens: int
    text_hash: bytes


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


def least_code_bytes(tokens: int) -> int:
    return math.ceil(max(tokens - FREE_TOKENS, 0) / TOKENS_A_BYTE)


def seal(body: bytes) -> bytes:
    return PREFIX.pack(MAGIC, VERSION, zlib.crc32(body)) + body


def unseal(blob: bytes) -> tuple[int, bytes]:
    """A whole file's version and body."""
    require(blob.startswith(MAGIC), "the input was not made by `elt compress`, or its start is damaged")
    require(len(blob) >= HEADER_BYTES, "the input is truncated: it ends within its header")
    _, version, checksum = PREFIX.unpack_from(blob)
    require(1 <= version <= VERSION, f"the input has the unknown format {version}: it is damaged, or needs a newer elt")
    body = blob[PREFIX.size :]
    require(zlib.crc32(body) == checksum, "the input is truncated or damaged: its checksum fails")
    tokens = Fields(*FIELDS.unpack_from(body)).tokens  # every format so far has these fields
    require(
        len(blob) - HEADER_BYTES >= least_code_bytes(tokens),
        f"the input is damaged: it claims {tokens:,} tokens in {len(blob):,} bytes, and the limit is "
        f"{FREE_TOKENS:,} plus {TOKENS_A_BYTE} for each byte of code",
    )
    return version, body
