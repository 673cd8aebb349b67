"""The layout and limits of a compressed file. This imports no torch, so a bad file is refused at once.

The header is a prefix that every format has, and then the Fields and the Settings of the present format.
"""

import math
import struct
import zlib
from typing import NamedTuple

from eltkit.errors import require

MAGIC = b"ELZ"
# A release that changes one bit of any probability takes the next number, and freezes the decoder before it.
VERSION = 2
PREFIX = struct.Struct("<3sBI")  # magic, version, CRC-32 of the body, which is the rest
FIELDS = struct.Struct("<4s8s3sBI")
SETTINGS = struct.Struct("<IIIB??BIeee")
HEADER_BYTES = PREFIX.size + FIELDS.size + SETTINGS.size
HEADER_BYTES_BY_VERSION = {1: 40, VERSION: HEADER_BYTES}
# A header may claim any count, and decoding takes memory and time for each token. So beyond its first FREE_TOKENS, a
# file must hold a byte of code for every TOKENS_A_BYTE. The encoder pads a text that compresses better than that.
FREE_TOKENS = 10_000_000
TOKENS_A_BYTE = 100
MOST_TEXT_BYTES = 100_000_000  # hours of work for a small model
MOST_FILE_BYTES = 10 * MOST_TEXT_BYTES  # a token costs under five bytes, and a byte of text is at most two tokens
TRUNCATED = "the input is truncated: it ends within its header"


class Fields(NamedTuple):
    model_hash: bytes
    text_hash: bytes
    network_hash: bytes
    path: int  # how the model was run
    tokens: int


class Settings(NamedTuple):
    """All the knobs that change a probability. A file holds them, so it outlives any change to its run's knobs."""

    span: int  # these three are the script's Windows
    stride: int
    attention: int
    loops: int
    canonical_pairs: bool
    ppm_enabled: bool
    ppm_order: int
    ppm_memory_mb: int
    cache_alpha: float  # 0 without the cache
    cache_tau: float
    cache_entropy_power: float


def least_code_bytes(tokens: int) -> int:
    return math.ceil(max(tokens - FREE_TOKENS, 0) / TOKENS_A_BYTE)


def seal(fields: Fields, settings: Settings, code: bytes) -> bytes:
    padded = code.ljust(least_code_bytes(fields.tokens), b"\0")  # the decoder reads zeros past the end anyway
    body = FIELDS.pack(*fields) + SETTINGS.pack(*settings) + padded
    return PREFIX.pack(MAGIC, VERSION, zlib.crc32(body)) + body


def split_body(body: bytes) -> tuple[Fields, Settings, bytes]:
    """What `seal` was given."""
    fields = Fields(*FIELDS.unpack_from(body))
    settings = Settings(*SETTINGS.unpack_from(body, FIELDS.size))
    return fields, settings, body[FIELDS.size + SETTINGS.size :]


def unseal(blob: bytes) -> tuple[int, bytes]:
    """A whole file's version and body."""
    require(blob.startswith(MAGIC), "the input was not made by `elt compress`, or its start is damaged")
    require(len(blob) >= PREFIX.size, TRUNCATED)
    _, version, checksum = PREFIX.unpack_from(blob)
    require(1 <= version <= VERSION, f"the input has the unknown format {version}: it is damaged, or needs a newer elt")
    code_bytes = len(blob) - HEADER_BYTES_BY_VERSION[version]
    require(code_bytes >= 0, TRUNCATED)
    body = blob[PREFIX.size :]
    require(zlib.crc32(body) == checksum, "the input is truncated or damaged: its checksum fails")
    tokens = Fields(*FIELDS.unpack_from(body)).tokens  # every format so far has it in this place
    require(
        code_bytes >= least_code_bytes(tokens),
        f"the input is damaged: it claims {tokens:,} tokens in {len(blob):,} bytes, and the limit is "
        f"{FREE_TOKENS:,} plus {TOKENS_A_BYTE} for each byte of code",
    )
    return version, body
