"""Where the bytes of a model file went."""

from __future__ import annotations

from collections.abc import Sequence

import brotli
import numpy as np
import zstandard

from train_elt import PREFIX, Codes, load_model, read_payload, split_parameters, spread_classes, unpack

KINDS = {"embed": "embedding", "bigram": "bigram table", "attention": "attention", "blocks": "MLP"}


def ideal_bytes(matrices: Sequence[Codes]) -> np.ndarray:
    """For each matrix, the entropy of its symbols under the frequencies of their spread classes in the whole file."""
    classes = spread_classes(matrices)
    cells = classes.view(np.uint8).astype(np.uint16) << 8 | np.concatenate([m.symbols.ravel() for m in matrices])
    counts = np.bincount(cells, minlength=2**16).reshape(256, 256)  # [class, symbol]
    bits = np.log2(counts.sum(1, keepdims=True).clip(1) / counts.clip(1)).ravel()
    parts = np.split(cells, np.cumsum([m.symbols.size for m in matrices])[:-1])
    return np.array([bits[part].sum() / 8 for part in parts])


def file_offsets(blob: bytes, payload_offsets: Sequence[int]) -> list[int]:
    """How much of a file must be read to reach each of some rising offsets in its payload."""
    is_zstd = PREFIX.unpack_from(blob)[3]
    feed = zstandard.ZstdDecompressor().decompressobj().decompress if is_zstd else brotli.Decompressor().process
    read, produced, offsets = PREFIX.size, 0, []
    for offset in payload_offsets:
        while produced < offset and read < len(blob):
            produced, read = produced + len(feed(blob[read : read + 1])), read + 1
        offsets.append(read)
    return offsets


def model_byte_breakdown(blob: bytes) -> dict[str, int]:
    """Bytes by what they hold, summing to the file's size. Matrices share compressed blocks, so their bytes are
    divided by entropy; the other entries are exact. A damaged file is a UserError."""
    names, small = split_parameters(load_model(blob))
    knobs, body = read_payload(blob, None)
    matrices = unpack(knobs, body)[0]
    sections = {
        "header": PREFIX.unpack_from(blob)[-1] - len(body),
        "step sizes": sum(m.base.nbytes + m.rows.nbytes + m.columns.nbytes for m in matrices),
        "spreads": sum(m.row_spreads.nbytes + m.column_spreads.nbytes for m in matrices),
        "small parameters": 2 * sum(parameter.numel() for parameter in small),
    }
    ends = file_offsets(blob, np.cumsum(list(sections.values())).tolist())
    entropies: dict[str, float] = {}
    for name, size in zip(names, ideal_bytes(matrices), strict=True):
        kind = next(kind for word, kind in KINDS.items() if word in name)
        entropies[kind] = entropies.get(kind, 1) + size  # from 1, since a file of zeros has no entropy to divide by
    shares = np.cumsum(list(entropies.values()))
    ends += np.rint(ends[-1] + (len(blob) - ends[-1]) * shares / shares[-1]).astype(int).tolist()
    return dict(zip([*sections, *entropies], np.diff([0, *ends]).tolist(), strict=True))
