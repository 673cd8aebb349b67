"""Distinct documents and their splits, kept on disk so that memory does not grow with the corpus."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -16000;
CREATE TABLE documents (id INTEGER PRIMARY KEY, hash BLOB UNIQUE, size INTEGER, text BLOB);
CREATE TABLE settled (id INTEGER PRIMARY KEY, split TEXT);
"""


class Spool:
    """A document is for training until it is settled in "train", "val" or "dropped".

    Choices go by the order of the documents' hashes, which is random, repeatable and blind to the files' order.
    """

    def __init__(self, path: Path) -> None:
        self.database = sqlite3.connect(path)
        self.database.executescript(SCHEMA)
        self.documents = 0
        self.text_bytes = 0
        self.duplicates = 0
        self.empty = 0

    def close(self) -> None:
        self.database.close()

    def add(self, text: str, split: str | None = None) -> None:
        if not text or text.isspace():
            self.empty += 1
            return
        data = text.encode()
        row = hashlib.sha256(data).digest()[:16], len(data), data
        added = self.database.execute("INSERT OR IGNORE INTO documents VALUES (NULL, ?, ?, ?)", row)
        if not added.rowcount:
            self.duplicates += 1
            return
        self.documents += 1
        self.text_bytes += len(data)
        if split:
            self.settle([self.documents], split)

    def settle(self, documents: Iterable[int], split: str) -> None:
        self.database.executemany("INSERT OR IGNORE INTO settled VALUES (?, ?)", ((id, split) for id in documents))

    def unsettle(self, split: str) -> None:
        self.database.execute("DELETE FROM settled WHERE split = ?", (split,))

    def split_of(self, document: int) -> str | None:
        row = self.database.execute("SELECT split FROM settled WHERE id = ?", (document,)).fetchone()
        return row[0] if row else None

    def size(self, document: int) -> int:
        return self.database.execute("SELECT size FROM documents WHERE id = ?", (document,)).fetchone()[0]

    def text(self, document: int) -> str:
        return self.database.execute("SELECT text FROM documents WHERE id = ?", (document,)).fetchone()[0].decode()

    def ids(self, split: str, order: str = "id") -> Iterator[int]:
        """The documents of a split, by default in the order in which they were added."""
        query = "SELECT id FROM documents LEFT JOIN settled USING (id) WHERE coalesce(split, 'train') = ? ORDER BY "
        for (document,) in self.database.execute(query + order, (split,)):
            yield document

    def texts(self, split: str, order: str = "id") -> Iterator[str]:
        return map(self.text, self.ids(split, order))

    def bytes_in(self, split: str) -> int:
        return sum(map(self.size, self.ids(split)))
