"""Where the bytes went in an artifact of format 1, for a run that does not state its `model_bytes`.

Opening an artifact takes torch, which a report does not wait for. So this module describes version 0.1.0's models
and file by themselves. It is frozen: a file that the description does not fit is reported in one piece.
"""

from __future__ import annotations

import itertools
import struct
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import brotli
import numpy as np
import zstandard

PREFIX = struct.Struct("<3sBI??8sI")  # magic, version, CRC-32 of the rest, zstd, trellis, tokenizer, payload bytes
CHECKED_FROM = 8  # where the checksum's bytes begin
MOST_PAYLOAD_PER_BYTE = 32
ESCAPE = 15  # the nibble that stands for a symbol which is stored as a whole byte
Knobs = Mapping[str, str]


class Matrix(NamedTuple):
    kind: str
    rows: int
    columns: int


# ---- The model ----


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",") if word]


def attention_layers(knobs: Knobs) -> list[int]:
    return [layer for layer in range(int(knobs["num_layers"])) if layer not in numbers(knobs["mlp_only_layers"])]


def matrices_of(knobs: Knobs) -> list[Matrix]:
    """In the file's order, which is that of their names."""
    dim = int(knobs["model_dim"])
    hidden = int(float(knobs["mlp_mult"]) * dim)
    kv_dim = int(knobs["num_kv_heads"]) * (dim // int(knobs["num_heads"]))
    named = {"embed": Matrix("embedding", int(knobs["vocab_size"]), dim)}
    if int(knobs["bigram_vocab_size"]):
        named["bigram"] = Matrix("bigram table", int(knobs["bigram_vocab_size"]), int(knobs["bigram_dim"]))
        named["bigram_out"] = Matrix("bigram table", dim, int(knobs["bigram_dim"]))
    for layer in range(int(knobs["num_layers"])):
        named[f"blocks.{layer}.up"] = Matrix("MLP", hidden, dim)
        named[f"blocks.{layer}.down"] = Matrix("MLP", dim, hidden)
    for layer in attention_layers(knobs):
        named[f"blocks.{layer}.attention.qkv"] = Matrix("attention", dim + 2 * kv_dim, dim)
        named[f"blocks.{layer}.attention.out"] = Matrix("attention", dim, dim)
    return [named[name] for name in sorted(named)]


def small_parameters_of(knobs: Knobs) -> int:
    dim = int(knobs["model_dim"])
    layers = int(knobs["num_layers"])
    looped_layers = int(knobs["loop_end"]) - int(knobs["loop_start"]) + 1
    passes = layers + (int(knobs["l_max"]) - 1) * looped_layers
    query_heads = len(attention_layers(knobs)) * int(knobs["num_heads"])
    ngram_heads = len(numbers(knobs["ngram_heads"]))
    skip_vectors = {"off": 0, "add": 1, "gated": 2}[knobs["unet"]]

    count = 2 * layers * dim  # branch scales
    count += query_heads  # their gains
    count += layers // 2 * skip_vectors * dim
    if ngram_heads:
        count += ngram_heads * (dim + ngram_heads + 2) + 2 * dim
    added_by = {
        "pass_scales": 2 * (passes - layers) * dim,
        "reinject": 2 * layers * dim,
        "token_shift": 2 * layers * dim,
        "attn_gate": query_heads * min(dim, 16),
        "bigram_vocab_size": 1,
        "head_gain": dim,
        "smear_gate": dim,
        "layer_grain": 1 + passes,
    }
    return count + sum(size for knob, size in added_by.items() if int(knobs[knob]))


# ---- The file ----


def is_damaged(blob: bytes) -> bool:
    if len(blob) <= PREFIX.size or not blob.startswith(b"ELT"):
        return True
    _, version, checksum, *_ = PREFIX.unpack_from(blob)
    return version == 1 and zlib.crc32(blob[CHECKED_FROM:]) != checksum


def payload_of(blob: bytes) -> bytes:
    _, version, _, is_zstd, _, _, size = PREFIX.unpack_from(blob)
    if version != 1 or size > MOST_PAYLOAD_PER_BYTE * len(blob) + 2**20:
        raise ValueError("not a file of format 1")
    if is_zstd:
        return zstandard.ZstdDecompressor().stream_reader(blob[PREFIX.size :]).read(size)
    return brotli.Decompressor().process(blob[PREFIX.size :], output_buffer_limit=size + 1)


def file_offsets(blob: bytes, payload_offsets: Sequence[int]) -> list[int]:
    """How much of a file must be read to reach each of some rising offsets in its payload."""
    _, _, _, is_zstd, *_ = PREFIX.unpack_from(blob)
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


def spread_classes_of(matrices: Sequence[Matrix], scales: bytes) -> np.ndarray:
    """For every weight, the class that its symbol is stored with. Each kind of scale lists every matrix in turn."""
    rows = [matrix.rows for matrix in matrices]
    columns = [matrix.columns for matrix in matrices]
    parts = np.split(np.frombuffer(scales, np.int8), np.cumsum(rows + columns + rows + columns)[:-1])
    classes = []
    for index in range(len(matrices)):
        _, column_steps, row_spreads, column_spreads = parts[index :: len(matrices)]
        classes.append(np.add.outer(row_spreads, column_spreads - column_steps).ravel() >> 1)
    return np.concatenate(classes)


def symbols_of(stored: bytes, classes: np.ndarray) -> np.ndarray:
    """Every weight's symbol. The file has them class by class, two to a byte, and then those that escaped."""
    pairs, escaped = np.split(np.frombuffer(stored, np.uint8), [(len(classes) + 1) // 2])
    by_class = np.stack([pairs >> 4, pairs & 15], 1).ravel()[: len(classes)]
    if len(escaped) != np.count_nonzero(by_class == ESCAPE):
        raise ValueError("the symbols do not fill the file")
    by_class[by_class == ESCAPE] = escaped
    symbols = np.empty_like(by_class)
    symbols[classes.argsort(kind="stable")] = by_class
    return symbols


def entropy_by_kind(matrices: Sequence[Matrix], classes: np.ndarray, symbols: np.ndarray) -> dict[str, float]:
    """The bytes of each kind's symbols, under the frequencies of their classes in the whole file."""
    cells = classes.view(np.uint8).astype(np.uint16) << 8 | symbols
    counts = np.bincount(cells, minlength=2**16).reshape(256, 256)  # [class, symbol]
    bits = np.log2(counts.sum(1, keepdims=True).clip(1) / counts.clip(1)).ravel()
    entropies: dict[str, float] = defaultdict(lambda: 1.0)  # a file of zeros has no entropy to divide by
    start = 0
    for kind, rows, columns in matrices:
        entropies[kind] += bits[cells[start : start + rows * columns]].sum() / 8
        start += rows * columns
    return entropies


def divide(blob: bytes) -> dict[str, int]:
    """Each section ends a compressed block, so its size is exact. Matrices share theirs, and are divided by entropy."""
    payload = payload_of(blob)
    header = payload[: payload.index(b"\n")]
    knobs = dict(word.split("=") for word in header.decode().split())
    matrices = matrices_of(knobs)
    if sum(matrix.rows * matrix.columns for matrix in matrices) > 2 * len(payload):
        raise ValueError("the file is too short for its shape")
    base_steps = 4 * len(matrices)
    rows_and_columns = sum(matrix.rows + matrix.columns for matrix in matrices)
    sections = {
        "header": len(header) + 1,
        "step sizes": base_steps + rows_and_columns,
        "spreads": rows_and_columns,
        "small parameters": 2 * small_parameters_of(knobs),
    }
    payload_ends = list(itertools.accumulate(sections.values()))
    header_end, _, spreads_end, symbols_start = payload_ends

    classes = spread_classes_of(matrices, payload[header_end + base_steps : spreads_end])
    entropies = entropy_by_kind(matrices, classes, symbols_of(payload[symbols_start:], classes))
    ends = file_offsets(blob, payload_ends)
    sections_end = ends[-1]
    for entropy in itertools.accumulate(entropies.values()):
        ends.append(sections_end + round((len(blob) - sections_end) * entropy / sum(entropies.values())))
    return dict(zip([*sections, *entropies], np.diff([0, *ends]).tolist(), strict=True))


def model_bytes(blob: bytes) -> dict[str, int]:
    """Bytes by what they hold, summing to the size of a sound file. Another version's model is left in one piece."""
    try:
        return divide(blob)
    except (KeyError, ValueError, ZeroDivisionError, brotli.error, zstandard.ZstdError):
        return {"model": len(blob)}
