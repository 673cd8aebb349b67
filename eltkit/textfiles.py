"""Turning a user's file into text: its compression, its encoding and its line ends.

Every refusal names the file, the place and the cause.
"""

from __future__ import annotations

import argparse
import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import webencodings

from eltkit.errors import user_error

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
        name = encoding if error.encoding == "charmap" else error.encoding  # Python's name for every code page
        cause = f"byte 0x{error.object[error.start]:02X} is not valid {name.upper()}"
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
