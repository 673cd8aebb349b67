"""Turning a user's file into text: its compression, its encoding and its line ends.

Every refusal names the file, the place and the cause.
"""

from __future__ import annotations

import argparse
import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import webencodings

from eltkit.errors import require, user_error

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 << 16
MOST_RECORD_CHARS = 50_000_000  # in one line or record. The longest novels have a fifth of that


def open_zstd(file: IO[bytes]) -> Any:
    """Large dumps are made with `zstd --long=31`, which the default window cannot read."""
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".zst": open_zstd,
    ".zstd": open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def encoding_name(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"{name!r} is no known encoding: give one such as cp1252") from None
    return name


def add_encoding(parser: argparse.ArgumentParser) -> None:
    text = "of files with no byte-order mark, such as cp1252 (%(default)s)"
    parser.add_argument("--encoding", type=encoding_name, default="utf-8", metavar="NAME", help=text)


def read_bytes(path: Path) -> Iterator[bytes]:
    decompressor = DECOMPRESSORS.get(path.suffix.lower())
    with path.open("rb") as file:
        stream = decompressor(file) if decompressor else file
        try:
            while block := stream.read(BLOCK_BYTES):
                yield block
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise user_error(f"{path} is damaged, or not what its extension says: {error}") from None


def read_text(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """A file's text in blocks, since it may be one line. Every line end is LF, and a byte-order mark decides first."""
    advice = "if it is text, name its encoding with --encoding, such as cp1252 or utf-16-le"
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        unmarked = webencodings.Encoding(encoding, codecs.lookup(encoding))
        blocks, _ = webencodings.iter_decode(read_bytes(path), unmarked, "strict")
        for block in map(newlines.decode, blocks):
            if "\0" in block:
                line += block.count("\n", 0, block.index("\0"))
                raise user_error(f"{path}, line {line}: a NUL byte, as in a binary file: {advice}")
            line += block.count("\n")
            yield block
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        cause = f"byte 0x{error.object[error.start]:02X} is not valid {error.encoding.upper()}"
        raise user_error(f"{path}, line {line}: {cause}: {advice}") from None
    except UnicodeError as error:
        raise user_error(f"{path} is not {encoding} ({error}): {advice}") from None
    yield newlines.decode("", final=True)


def too_long(place: str) -> Exception:
    return user_error(f"{place}: a record may have at most {MOST_RECORD_CHARS:,} characters: divide this one")


def split_lines(path: Path, blocks: Iterable[str]) -> Iterator[str]:
    """Lines with their ends. Only LF ends one."""
    unended: list[str] = []
    unended_chars = 0
    for block in blocks:
        *lines, rest = block.split("\n")
        for line in lines:
            yield "".join([*unended, line, "\n"])
            unended.clear()
            unended_chars = 0
        unended.append(rest)
        unended_chars += len(rest)
        if unended_chars > MOST_RECORD_CHARS:
            raise too_long(str(path))
    if unended_chars:
        yield "".join(unended)


# ---- The readers that eltkit.recordfiles replaces ----


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        try:
            yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise user_error(f"{path} is damaged, or not what its extension says: {error}") from None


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
        raise user_error(f"{path}, line {line}: {cause}: save the file as UTF-8 text")


# ---- JSON Lines ----


def missing_field(place: str, field: str, present: Iterable[str], option: str = "--text-field") -> Exception:
    names = ", ".join(map(repr, present)) or "none"
    return user_error(f"{place}: no field {field!r}; its fields are {names}: name the right one with {option}")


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
        raise user_error(f"{place}: broken JSON ({error.msg}: column {error.colno}); {rule}") from None
    except (ValueError, RecursionError) as error:
        raise user_error(f"{place}: JSON that cannot be read ({error})") from None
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
        raise user_error(f"{place}: {half} is half of a surrogate pair, and has no UTF-8 form: remove it") from None
    return text


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file, each after its place: "FILE, line N"."""
    with opened(path) as file:
        yield from json_records(path, as_text(path, file))
