"""Where the bytes of a model file went."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import brotli
import numpy as np
import zstandard

from train_elt import (
    PAYLOAD_START,
    Codes,
    matrices_of,
    read_payload,
    read_prefix,
    small_parameters_of,
    spread_classes,
    unpack,
)

# A matrix is of the first kind whose word is in its name.
KINDS = {"embed": "embedding", "bigram": "bigram table", "attention": "attention", "blocks": "MLP"}
SMALL_PARAMETER_BYTES = 2


class Contents(NamedTuple):
    section_bytes: dict[str, int]  # of all that precedes the symbols in the payload, in order and uncompressed
    entropy_bytes: dict[str, float]  # of the symbols, by the kind of their matrix


def ideal_bytes(matrices: Sequence[Codes]) -> np.ndarray:
    """For each matrix, the entropy of its symbols under the frequencies of their spread classes in the whole file."""
    classes = spread_classes(matrices).view(np.uint8).astype(np.uint16)
    symbols = np.concatenate([matrix.symbols.ravel() for matrix in matrices])
    cells = classes << 8 | symbols
    counts = np.bincount(cells, minlength=2**16).reshape(256, 256)  # [class, symbol]
    bits_of_cell = np.log2(counts.sum(1, keepdims=True).clip(1) / counts.clip(1)).ravel()
    ends = np.cumsum([matrix.symbols.size for matrix in matrices])
    return np.array([bits_of_cell[part].sum() / 8 for part in np.split(cells, ends[:-1])])


def read_contents(blob: bytes) -> Contents:
    knobs, body = read_payload(blob)
    matrices, model = unpack(knobs, body)
    names = matrices_of(model)
    small = small_parameters_of(model)
    payload_bytes = read_prefix(blob).payload_bytes
    section_bytes = {
        "header": payload_bytes - len(body),
        "step sizes": sum(m.base.nbytes + m.rows.nbytes + m.columns.nbytes for m in matrices),
        "spreads": sum(m.row_spreads.nbytes + m.column_spreads.nbytes for m in matrices),
        "small parameters": SMALL_PARAMETER_BYTES * sum(parameter.numel() for parameter in small),
    }
    entropy_bytes: dict[str, float] = {}
    for name, size in zip(names, ideal_bytes(matrices), strict=True):
        kind = next((kind for word, kind in KINDS.items() if word in name), "other matrices")
        entropy_bytes[kind] = entropy_bytes.get(kind, 0) + size
    return Contents(section_bytes, entropy_bytes)


def file_offsets(blob: bytes, payload_offsets: Sequence[int]) -> list[int]:
    """How much of a file must be read to reach each of some rising offsets in its payload."""
    is_zstd = read_prefix(blob).is_zstd
    feed = zstandard.ZstdDecompressor().decompressobj().decompress if is_zstd else brotli.Decompressor().process
    read = PAYLOAD_START
    produced = 0
    offsets = []
    for offset in payload_offsets:
        while produced < offset and read < len(blob):
            produced += len(feed(blob[read : read + 1]))
            read += 1
        offsets.append(read)
    return offsets


def divide_bytes(blob: bytes, contents: Contents) -> dict[str, int]:
    section_ends = file_offsets(blob, np.cumsum(list(contents.section_bytes.values())).tolist())
    symbols_start = section_ends[-1]
    shares = np.cumsum([size + 1 for size in contents.entropy_bytes.values()])  # zeros have no entropy to divide by
    kind_ends = np.rint(symbols_start + (len(blob) - symbols_start) * shares / shares[-1]).astype(int)
    sizes = np.diff([0, *section_ends, *kind_ends]).tolist()
    return dict(zip([*contents.section_bytes, *contents.entropy_bytes], sizes, strict=True))


def model_byte_breakdown(blob: bytes) -> dict[str, int]:
    """Bytes by what they hold, summing to the file's size. A damaged file is a UserError.

    Matrices share compressed blocks, so their bytes are divided by entropy. The other entries are exact.
    """
    return divide_bytes(blob, read_contents(blob))
