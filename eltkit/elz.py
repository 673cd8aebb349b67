"""The layout and limits of a compressed file. This imports no torch, so a bad file is refused at once.

The header is a prefix that every format has, and then the fields of the present format.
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
FIELDS = struct.Struct("<8s4sB3sI12s")
HEADER_BYTES = PREFIX.size + FIELDS.size
# A header may claim any count, and decoding takes memory and time for each token. So beyond its first FREE_TOKENS, a
# file must hold a byte of code for every TOKENS_A_BYTE. The encoder pads a text that compresses better than that.
FREE_TOKENS = 10_000_000
TOKENS_A_BYTE = 100
MOST_TEXT_BYTES = 100_000_000  # hours of work for a small model
MOST_FILE_BYTES = 10 * MOST_TEXT_BYTES  # a token costs under five bytes, and a byte of text is at most two tokens


class Fields(NamedTuple):
    """What opens the body. The first four stand for all that decides the probabilities."""

    model_hash: bytes
    knobs_hash: bytes
    path: int  # how the model was run
    network_hash: bytes
    tokens: int
    text_hash: bytes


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
    tokens = Fields(*FIELDS.unpack_from(body)).tokens  # every format so far has it in this place
    require(
        len(blob) - HEADER_BYTES >= least_code_bytes(tokens),
        f"the input is damaged: it claims {tokens:,} tokens in {len(blob):,} bytes, and the limit is "
        f"{FREE_TOKENS:,} plus {TOKENS_A_BYTE} for each byte of code",
    )
    return version, body
