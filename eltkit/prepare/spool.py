"""Distinct documents, kept on disk so that memory does not grow with the corpus."""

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
CREATE TABLE held_out (id INTEGER PRIMARY KEY);
"""


class Spool:
    """Choices go by the order of the documents' hashes, which is random, repeatable and blind to the files' order."""

    def __init__(self, path: Path) -> None:
        self.database = sqlite3.connect(path)
        self.database.executescript(SCHEMA)
        self.documents = self.text_bytes = self.duplicates = self.empty = 0

    def close(self) -> None:
        self.database.close()

    def add(self, documents: Iterable[str]) -> None:
        for text in documents:
            if not text or text.isspace():
                self.empty += 1
                continue
            data = text.encode()
            row = hashlib.sha256(data).digest()[:16], len(data), data
            if self.database.execute("INSERT OR IGNORE INTO documents VALUES (NULL, ?, ?, ?)", row).rowcount:
                self.documents += 1
                self.text_bytes += len(data)
            else:
                self.duplicates += 1

    def hold_out(self, wanted_bytes: float) -> None:
        """Move whole documents to the validation split until it has that many bytes, but never over half of all."""
        held = 0
        for number, size in self.database.execute("SELECT id, size FROM documents ORDER BY hash"):
            if 2 * (held + size) <= self.text_bytes:
                self.database.execute("INSERT INTO held_out VALUES (?)", (number,))
                held += size
                if held >= wanted_bytes:
                    return

    def texts(self, split: str, shuffled: bool = False) -> Iterator[str]:
        """The documents of "train" or "val", by default in the order in which they were added."""
        where, order = {"train": "NOT IN", "val": "IN"}[split], "hash" if shuffled else "id"
        for (data,) in self.database.execute(f"SELECT text FROM documents WHERE id {where} held_out ORDER BY {order}"):
            yield data.decode()
