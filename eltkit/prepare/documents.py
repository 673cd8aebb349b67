"""Reading documents from a user's files, as a stream. Every refusal names the file, the place and the cause."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from eltkit.textfiles import DECOMPRESSORS, as_text, check_text, field_text, json_records, missing_field, opened
from train_elt import UserError, require

WHOLE_CHARS = 1_000_000  # plain text that is longer than this is taken for many documents
PIECE_CHARS = 8192
BLOCK_CHARS = 1 << 16
RANKED_CHARS = 32
BREAKS = [re.compile(pattern) for pattern in (r"\n\n+", r"\n", r"\S(?= )")]  # the best kind first

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}
NOT_PROSE = {".csv", ".tsv", ".tar", ".tgz", ".zip", ".pdf", ".docx", ".xlsx", ".arrow"}


@dataclass(frozen=True)
class Reading:
    """How files become documents."""

    format: str | None = None  # None: by each file's extension
    text_field: str = "text"
    separator: str | None = None  # ends a document in plain text
    whole_chars: int = WHOLE_CHARS  # plain text up to this length stays in one piece
    piece_chars: int = PIECE_CHARS


def extension(path: Path) -> str:
    """The extension that tells the format: that of `A.JSONL.GZ` is `.jsonl`."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files under a folder in order of name, without hidden ones. Links are followed, but not in circles."""
    if (real := folder.resolve()) not in above:
        for path in sorted(folder.iterdir()):
            if not path.name.startswith("."):
                yield from walk(path, above | {real}) if path.is_dir() else [path]


def find_files(paths: Sequence[Path], patterns: Sequence[str] = ()) -> tuple[list[Path], Counter[str]]:
    """The files to read, and how many of each extension the folders hold besides."""
    files: list[Path] = []
    passed_over: Counter[str] = Counter()
    for path in paths:
        require(path.exists(), f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
            continue
        before = len(files)
        for file in walk(path):
            if any(map(file.match, patterns)) if patterns else extension(file) in FORMATS:
                files.append(file)
            else:
                passed_over[extension(file) or "no extension"] += 1
        wanted = " ".join(patterns or FORMATS)
        require(len(files) > before, f"{path} holds no {wanted} file: pick its files with, say, --glob '*.py'")
    return files, passed_over


def read_documents(path: Path, reading: Reading, advance: Callable[[int], object] = lambda _: None) -> Iterator[str]:
    """A file's documents. `advance` hears how many more bytes of the file have been read."""
    require(
        reading.format or extension(path) not in NOT_PROSE,
        f"{path} is not plain text, JSON Lines or Parquet: convert or unpack it, or give --format text",
    )
    with opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        done = 0
        for document in parse(path, file, reading):
            yield document
            if file.seekable() and (position := file.tell()) > done:
                advance(position - done)
                done = position
        advance(max(size - done, 0))


def parse(path: Path, file: IO[bytes], reading: Reading) -> Iterator[str]:
    kind = reading.format or FORMATS.get(extension(path), "text")
    if kind == "parquet":
        require(path.suffix.lower() not in DECOMPRESSORS, f"{path} is Parquet inside a compressed file: unpack it")
        yield from read_parquet(path, file, reading.text_field)
        return
    text = as_text(path, file)  # held to the end, since dropping it closes the file
    if kind == "jsonl":
        yield from (field_text(place, record, reading.text_field) for place, record in json_records(path, text))
    else:
        yield from split_text(read_blocks(path, text), reading)


def read_parquet(path: Path, file: IO[bytes], field: str) -> Iterator[str]:
    import pyarrow  # only Parquet pays for this import
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if field not in table.schema_arrow.names:
            raise missing_field(str(path), field, table.schema_arrow.names)
        batches = table.iter_batches(256, columns=[field], use_threads=False)
        for number, cell in enumerate((cell for batch in batches for cell in batch.column(0)), 1):
            try:
                value = cell.as_py()
                text = value.decode() if isinstance(value, bytes) else value
            except UnicodeDecodeError as error:
                raise UserError(f"{path}, row {number}: invalid UTF-8 ({error.reason})") from None
            if not isinstance(text, str | None):
                raise UserError(f"{path}, row {number}: field {field!r} is of type {cell.type}, not a string")
            yield text or ""
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


# ---- Plain text ----


def read_blocks(path: Path, text: IO[str]) -> Iterator[str]:
    """Blocks and not lines, since a file may be one line."""
    line = 1
    while block := text.read(BLOCK_CHARS):
        check_text(path, block, line)
        line += block.count("\n")
        yield block


def split_text(blocks: Iterable[str], reading: Reading) -> Iterator[str]:
    """The documents of a plain text: what lies between separators, whole or in pieces."""
    pending = ""
    is_long = False  # whether pieces of the pending document have been given already
    for block in blocks:
        pending += block
        if reading.separator:
            *ended, pending = pending.split(reading.separator)
            for text in ended:
                if is_long or len(text) > reading.whole_chars:
                    yield from cut(text, reading.piece_chars)
                else:
                    yield text
                is_long = False
        is_long = is_long or len(pending) > reading.whole_chars
        if is_long:
            *pieces, pending = cut(pending, reading.piece_chars)
            yield from pieces
    yield pending


def best_break(window: str) -> int:
    """Of the best kind of break after the window's first quarter, the one whose preceding text has the least hash."""

    def rank(end: int) -> int:
        return zlib.crc32(window[max(end - RANKED_CHARS, 0) : end].encode())

    for pattern in BREAKS:
        ends = [match.end() for match in pattern.finditer(window, len(window) // 4)]
        if ends:
            return min(ends, key=rank)
    return len(window)


def cut(text: str, most: int) -> Iterator[str]:
    """Pieces of at most `most` characters that join up to the text.

    The text before each break decides which is taken, and its position does not. So a long passage that occurs twice
    soon falls into the same pieces both times, and those are removed as duplicates.
    """
    start = 0
    while len(text) - start > most:
        window = text[start : start + most]
        length = best_break(window)
        yield window[:length]
        start += length
    yield text[start:]
