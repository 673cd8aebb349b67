"""Reading documents from a user's files, as a stream. Every refusal names the file, the place and the cause."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import zstandard

from train_elt import UserError, require

WHOLE_CHARS = 1_000_000  # plain text that is longer than this is taken for many documents
PIECE_CHARS = 8192
BLOCK_CHARS = 1 << 16
BREAKS = [re.compile(pattern) for pattern in (r"\n\n+", r"\n", r"\S(?= )")]  # the best kind first

FORMATS = {
    ".txt": "text", ".text": "text", ".md": "text", ".rst": "text",
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet",
}  # fmt: skip
NOT_PROSE = {".csv", ".tsv", ".tar", ".tgz", ".zip", ".pdf", ".docx", ".xlsx", ".arrow"}


class ZstdReader(io.RawIOBase):
    """Every frame of a file. zstandard's own reader takes a truncated file for a whole one."""

    def __init__(self, file: IO[bytes]) -> None:
        self.chunks, self.ready = self.decompress(file), memoryview(b"")

    @staticmethod
    def decompress(file: IO[bytes]) -> Iterator[bytes]:
        decompressor, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
        while data := file.read(4096):
            while data:
                frame = frame or decompressor.decompressobj()
                if chunk := frame.decompress(data):
                    yield chunk
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            raise EOFError("the file ends inside a zstd frame")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ready = self.ready or memoryview(next(self.chunks, b""))
        count = min(len(buffer), len(ready))
        buffer[:count], self.ready = ready[:count], ready[count:]
        return count


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open, ".zst": ZstdReader, ".zstd": ZstdReader, ".bz2": bz2.open, ".xz": lzma.open,
}  # fmt: skip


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
        done, size = 0, os.fstat(file.fileno()).st_size
        for document in parse(path, file, reading):
            yield document
            if file.seekable() and (position := file.tell()) > done:
                advance(position - done)
                done = position
        advance(max(size - done, 0))


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file, each after its place: "FILE, line N"."""
    with opened(path) as file:
        yield from json_records(path, as_text(path, file))


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        try:
            yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise UserError(f"{path} is damaged, or not what its extension says: {error}") from None


def as_text(path: Path, file: IO[bytes]) -> IO[str]:
    """Invalid bytes come through as surrogates, so that check_text can tell on which line they are."""
    decompressor = DECOMPRESSORS.get(path.suffix.lower())
    return io.TextIOWrapper(decompressor(file) if decompressor else file, "utf-8-sig", "surrogateescape")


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


def check_text(path: Path, text: str, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        at, cause = error.start, f"invalid UTF-8 (byte 0x{ord(text[error.start]) & 0xFF:02X})"
    else:
        at, cause = text.find("\0"), "a NUL byte, as in binary or UTF-16 files"
    if at >= 0:
        line = first_line + text.count("\n", 0, at)
        raise UserError(f"{path}, line {line}: {cause}: save the file as UTF-8 text")


# ---- Records ----


def missing_field(place: str, field: str, present: Iterable[str], option: str = "--text-field") -> UserError:
    names = ", ".join(map(repr, present)) or "none"
    return UserError(f"{place}: no field {field!r}; its fields are {names}: name the right one with {option}")


def json_records(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        check_text(path, line, number)
        if line := line.removeprefix("\ufeff").rstrip():  # files joined by `cat` keep their byte-order marks
            place = f"{path}, line {number}"
            yield place, json_object(place, line)


def json_object(place: str, line: str) -> dict[str, Any]:
    rule = "JSON Lines has one whole object on each line"
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: broken JSON ({error.msg}: column {error.colno}); {rule}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: JSON that cannot be read ({error})") from None
    require(isinstance(record, dict), f"{place}: a {type(record).__name__}, not an object; {rule}")
    return record


def field_text(place: str, record: dict[str, Any], field: str, option: str = "--text-field") -> str:
    """A field's string, with null as empty. `option` is the flag that names the field."""
    if field not in record:
        raise missing_field(place, field, record, option)
    text = "" if record[field] is None else record[field]
    require(isinstance(text, str), f"{place}: field {field!r} is of type {type(text).__name__}, not a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise UserError(f"{place}: {half} is half of a surrogate pair, and has no UTF-8 form: remove it") from None
    return text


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
                text = value.decode() if isinstance(value, bytes) else "" if value is None else value
            except UnicodeDecodeError as error:
                raise UserError(f"{path}, row {number}: invalid UTF-8 ({error.reason})") from None
            if not isinstance(text, str):
                raise UserError(f"{path}, row {number}: field {field!r} is of type {cell.type}, not a string")
            yield text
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
    pending, cutting = "", False
    for block in blocks:
        *ended, pending = (pending + block).split(reading.separator) if reading.separator else [pending + block]
        for text in ended:
            yield from cut(text, reading.piece_chars) if cutting or len(text) > reading.whole_chars else [text]
            cutting = False
        if cutting := cutting or len(pending) > reading.whole_chars:
            *pieces, pending = cut(pending, reading.piece_chars)
            yield from pieces
    yield pending


def cut(text: str, most: int) -> Iterator[str]:
    """Pieces of at most `most` characters that join up to the text.

    The text before each break decides which is taken, and its position does not. So a long passage that occurs twice
    soon falls into the same pieces both times, and those are removed as duplicates.
    """
    start = 0
    while len(text) - start > most:
        window = text[start : start + most]
        kinds = ([match.end() for match in pattern.finditer(window, most // 4)] for pattern in BREAKS)
        ranked = [
            (zlib.crc32(window[max(end - 32, 0) : end].encode()), end) for end in next(filter(None, kinds), [most])
        ]
        length = min(ranked)[1]
        yield window[:length]
        start += length
    yield text[start:]
