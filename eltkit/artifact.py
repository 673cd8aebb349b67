"""Where the bytes of a model file went.

A file does not list its matrices: the script's model does, and its `layout_of` writes them down. Given that layout,
this reads the file without the script, so a report never waits for torch.
"""

from __future__ import annotations

import itertools
import struct
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import brotli
import numpy as np
import zstandard

from eltkit.errors import require, user_error

# {"matrices": {name: [rows, columns]}, "small_parameters": count}, with the matrices in the file's order.
Layout = Mapping[str, Any]
LAYOUT_KEYS = "matrices", "small_parameters"

FORMAT_VERSION = 1
PREFIX = struct.Struct("<3sBI??8sI")
CHECKED_FROM = 8  # where the bytes under the checksum begin
MOST_PAYLOAD_PER_BYTE = 32
BASE_STEP_BYTES = 4  # of each matrix
SMALL_PARAMETER_BYTES = 2
ESCAPE = 15  # the nibble that stands for a symbol which is stored as a whole byte
# A matrix is of the first kind whose word is in its name.
KINDS = {"embed": "embedding", "bigram": "bigram table", "attention": "attention", "blocks": "MLP"}
MISFIT = "the artifact does not have the layout that is stated for it"


class Prefix(NamedTuple):
    magic: bytes
    version: int
    checksum: int
    is_zstd: bool
    has_trellis: bool
    tokenizer: bytes
    payload_bytes: int


class Contents(NamedTuple):
    section_bytes: dict[str, int]  # of all that precedes the symbols in the payload, in order and uncompressed
    entropy_bytes: dict[str, float]  # of the symbols, by the kind of their matrix


def prefix_of(blob: bytes) -> Prefix:
    return Prefix(*PREFIX.unpack_from(blob))


def is_damaged(blob: bytes) -> bool:
    """A later format may have another checksum, so it counts as sound."""
    if len(blob) <= PREFIX.size or not blob.startswith(b"ELT"):
        return True
    prefix = prefix_of(blob)
    return prefix.version <= FORMAT_VERSION and zlib.crc32(blob[CHECKED_FROM:]) != prefix.checksum


def payload_of(blob: bytes) -> bytes:
    require(not is_damaged(blob), "the artifact is truncated or damaged")
    prefix = prefix_of(blob)
    require(prefix.version <= FORMAT_VERSION, f"the artifact has the newer format {prefix.version}: update elt")
    size = min(prefix.payload_bytes, MOST_PAYLOAD_PER_BYTE * len(blob) + 2**20)
    try:
        if prefix.is_zstd:
            return zstandard.ZstdDecompressor().stream_reader(blob[PREFIX.size :]).read(size)
        return brotli.Decompressor().process(blob[PREFIX.size :], output_buffer_limit=size + 1)
    except (brotli.error, zstandard.ZstdError):
        raise user_error("the artifact is damaged: its payload cannot be decoded") from None


def is_fingerprinted(blob: bytes) -> bool:
    """An artifact of version 0.1.0 is not."""
    payload = payload_of(blob)
    return b" fingerprint=" in payload[: payload.find(b"\n")]


def classes_of(shapes: Sequence[Sequence[int]], scales: bytes) -> np.ndarray:
    """For every weight, the class that its symbol is stored with. Each kind of scale lists every matrix in turn."""
    rows, columns = zip(*shapes, strict=True)
    parts = np.split(np.frombuffer(scales, np.int8), np.cumsum([*rows, *columns, *rows, *columns])[:-1])
    classes = []
    for index in range(len(shapes)):
        _, column_steps, row_spreads, column_spreads = parts[index :: len(shapes)]
        classes.append(np.add.outer(row_spreads, column_spreads - column_steps).ravel() >> 1)
    return np.concatenate(classes)


def symbols_of(stored: bytes, classes: np.ndarray) -> np.ndarray:
    """Every weight's symbol. The file has them class by class, two to a byte, and then those that escaped."""
    pairs, escaped = np.split(np.frombuffer(stored, np.uint8), [(len(classes) + 1) // 2])
    by_class = np.stack([pairs >> 4, pairs & 15], 1).ravel()[: len(classes)]
    require(len(escaped) == np.count_nonzero(by_class == ESCAPE), MISFIT)
    by_class[by_class == ESCAPE] = escaped
    symbols = np.empty_like(by_class)
    symbols[classes.argsort(kind="stable")] = by_class
    return symbols


def entropy_by_kind(layout: Layout, classes: np.ndarray, symbols: np.ndarray) -> dict[str, float]:
    """The bytes of each kind's symbols, under the frequencies of their classes in the whole file."""
    cells = classes.view(np.uint8).astype(np.uint16) << 8 | symbols
    counts = np.bincount(cells, minlength=2**16).reshape(256, 256)  # [class, symbol]
    bits_of_cell = np.log2(counts.sum(1, keepdims=True).clip(1) / counts.clip(1)).ravel()
    entropies: dict[str, float] = defaultdict(float)
    start = 0
    for name, (rows, columns) in layout["matrices"].items():
        kind = next((kind for word, kind in KINDS.items() if word in name), "other matrices")
        entropies[kind] += bits_of_cell[cells[start : start + rows * columns]].sum() / 8
        start += rows * columns
    return entropies


def read_contents(blob: bytes, layout: Layout) -> Contents:
    """A damaged file, or one of another layout, is a UserError."""
    payload = payload_of(blob)
    shapes = list(layout["matrices"].values())
    base_steps = BASE_STEP_BYTES * len(shapes)
    rows_and_columns = sum(map(sum, shapes))
    section_bytes = {
        "header": payload.find(b"\n") + 1,
        "step sizes": base_steps + rows_and_columns,
        "spreads": rows_and_columns,
        "small parameters": SMALL_PARAMETER_BYTES * layout["small_parameters"],
    }
    header_end, _, spreads_end, symbols_start = itertools.accumulate(section_bytes.values())
    weights = sum(rows * columns for rows, columns in shapes)
    require(0 < weights <= 2 * (len(payload) - symbols_start), MISFIT)
    classes = classes_of(shapes, payload[header_end + base_steps : spreads_end])
    symbols = symbols_of(payload[symbols_start:], classes)
    return Contents(section_bytes, entropy_by_kind(layout, classes, symbols))


def file_offsets(blob: bytes, payload_offsets: Sequence[int]) -> list[int]:
    """How much of a file must be read to reach each of some rising offsets in its payload."""
    is_zstd = prefix_of(blob).is_zstd
    feed = zstandard.ZstdDecompressor().decompressobj().decompress if is_zstd else brotli.Decompressor().process
    read = PREFIX.size
    produced = 0
    offsets = []
    for offset in payload_offsets:
        while produced < offset and read < len(blob):
            produced += len(feed(blob[read : read + 1]))
            read += 1
        offsets.append(read)
    return offsets


def divide_bytes(blob: bytes, contents: Contents) -> dict[str, int]:
    """Each section ends a compressed block, so its size is exact. Matrices share theirs, and are divided by entropy."""
    section_ends = file_offsets(blob, list(itertools.accumulate(contents.section_bytes.values())))
    symbols_start = section_ends[-1]
    shares = np.cumsum([size + 1 for size in contents.entropy_bytes.values()])  # zeros have no entropy to divide by
    kind_ends = np.rint(symbols_start + (len(blob) - symbols_start) * shares / shares[-1]).astype(int)
    sizes = np.diff([0, *section_ends, *kind_ends]).tolist()
    return dict(zip([*contents.section_bytes, *contents.entropy_bytes], sizes, strict=True))


def model_byte_breakdown(blob: bytes) -> dict[str, int]:
    """Bytes by what they hold, summing to the file's size. A damaged file is a UserError."""
    from train_elt import layout_of, load_model

    return divide_bytes(blob, read_contents(blob, layout_of(load_model(blob))))
