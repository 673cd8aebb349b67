"""Turning a user's files into documents, as a stream."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from eltkit.errors import require
from eltkit.recordfiles import RECORD_FORMATS, extension, read_records
from eltkit.textfiles import read_text

WHOLE_CHARS = 1_000_000  # plain text that is longer than this is taken for many documents
PIECE_CHARS = 8192
RANKED_CHARS = 32
BREAKS = [re.compile(pattern) for pattern in (r"\n\n+", r"\n", r"\S(?= )")]  # the best kind first
JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')
MARKUP = {".md", ".rst"}  # prose, even if it opens with a piece of JSON
NOT_PROSE = {".tar", ".tgz", ".zip", ".pdf", ".docx", ".xlsx"}


@dataclass
class Reader:
    """How files become documents."""

    format: str | None = None  # None: by each file's extension
    encoding: str = "utf-8"
    text_field: str = "text"
    separator: str | None = None  # ends a document in plain text
    piece_chars: int | None = None  # cut every document to this length
    separators_met: int = 0

    def documents(self, path: Path, is_alone: bool = False) -> Iterator[str]:
        """A file's documents. A plain file is one, but one that `is_alone` has to be cut to give both splits."""
        format = self.format or RECORD_FORMATS.get(extension(path), "text")
        if format == "text":
            cut_all = is_alone and not self.separator
            whole_chars = self.piece_chars or (PIECE_CHARS if cut_all else WHOLE_CHARS)
            yield from self.split_text(self.plain_text(path), whole_chars)
            return
        for record in read_records(path, self.encoding, format, only=self.text_field):
            text = record.text(self.text_field, "--text-field")
            yield from cut(text, self.piece_chars or len(text))

    def plain_text(self, path: Path) -> Iterator[str]:
        """A file's blocks. What is clearly no prose takes `--format text` to be read as such."""
        require(
            self.format or extension(path) not in NOT_PROSE,
            f"{path} is an archive or an office file: unpack it, save it as text or CSV, or give --format text",
        )
        blocks = read_text(path, self.encoding)
        first = next(blocks)
        require(
            self.format or extension(path) in MARKUP or not JSON_OPENING.match(first),
            f"{path} opens like JSON: give --format json to read its records, or --format text to train on its syntax",
        )
        yield first
        yield from blocks

    def split_text(self, blocks: Iterable[str], whole_chars: int) -> Iterator[str]:
        """What lies between separators: whole if it is at most `whole_chars` long, and else in pieces."""
        piece_chars = self.piece_chars or PIECE_CHARS
        pending = ""
        is_long = False  # whether pieces of the pending document have been given already

        def ending(text: str) -> Iterator[str]:
            return cut(text, piece_chars if is_long or len(text) > whole_chars else whole_chars)

        for block in blocks:
            pending += block
            if self.separator:
                *ended, pending = pending.split(self.separator)
                self.separators_met += len(ended)
                for text in ended:
                    yield from ending(text)
                    is_long = False
            certain = max(len(pending) - len(self.separator or ""), 0)  # the rest may be the start of a separator
            is_long = is_long or certain > whole_chars
            if is_long:
                *pieces, last = cut(pending[:certain], piece_chars)
                pending = last + pending[certain:]
                yield from pieces
        yield from ending(pending)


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
