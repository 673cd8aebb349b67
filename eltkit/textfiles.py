"""Reading a user's text and JSON Lines, compressed or not. Every refusal names the file, the place and the cause."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import zstandard

from train_elt import UserError, require


class ZstdReader(io.RawIOBase):
    """Every frame of a file. zstandard's own reader takes a truncated file for a whole one."""

    def __init__(self, file: IO[bytes]) -> None:
        self.chunks = self.decompress(file)
        self.ready = memoryview(b"")

    @staticmethod
    def decompress(file: IO[bytes]) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        frame = None  # between two frames
        while data := file.read(4096):
            while data:
                frame = frame or decompressor.decompressobj()
                if chunk := frame.decompress(data):
                    yield chunk
                if not frame.eof:
                    break
                data = frame.unused_data
                frame = None
        if frame:
            raise EOFError("the file ends inside a zstd frame")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ready = self.ready or memoryview(next(self.chunks, b""))
        count = min(len(buffer), len(ready))
        buffer[:count] = ready[:count]
        self.ready = ready[count:]
        return count


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".zst": ZstdReader,
    ".zstd": ZstdReader,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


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


def check_text(path: Path, text: str, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        at = error.start
        cause = f"invalid UTF-8 (byte 0x{ord(text[at]) & 0xFF:02X})"
    else:
        at = text.find("\0")
        cause = "a NUL byte, as in binary or UTF-16 files"
    if at >= 0:
        line = first_line + text.count("\n", 0, at)
        raise UserError(f"{path}, line {line}: {cause}: save the file as UTF-8 text")


# ---- JSON Lines ----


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


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file, each after its place: "FILE, line N"."""
    with opened(path) as file:
        yield from json_records(path, as_text(path, file))
