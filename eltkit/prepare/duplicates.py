"""Finding the documents that share text.

A passage is a run of 30 letters and digits, whatever their case and whatever stands between them. sourmash hashes every
passage and keeps those whose hash is in a fixed share of the range (FracMinHash). The same passages are thus kept
wherever they stand, so the sample tells how much of a short document lies in a long one, which plain MinHash cannot.
"""

from __future__ import annotations

import functools
import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from eltkit.prepare.spool import Spool

PASSAGE_CHARS = 30
SLICE_CHARS = 1 << 16  # a sketch's time grows with the square of its size
RESIDUES = b"ACDEFGHIKLMNPQRSTVWY"  # sourmash reads proteins. A passage in these letters still has 130 bits
MOST_SAMPLING_STEP = 32
LINKING_SHARE = 0.25  # of the shorter document's passages
MOST_HOLDERS = 100

SCHEMA = """
CREATE TABLE passages (hash INTEGER, document INTEGER);
CREATE TABLE lengths (document INTEGER PRIMARY KEY, passages INTEGER);
CREATE TABLE boilerplate (hash INTEGER PRIMARY KEY);
"""


@functools.cache
def is_letter() -> np.ndarray:
    """For each UTF-16 code unit, whether it is a letter or a digit, or half of a rarer character."""
    return np.array([chr(unit).isalnum() or 0xD800 <= unit < 0xE000 for unit in range(1 << 16)])


def sample_passages(text: str, step: int) -> set[int]:
    """The hashes of about one passage in `step`. A text that gives none is one passage."""
    import sourmash  # this takes a second

    hashes: set[int] = set()
    for start in range(0, len(text), SLICE_CHARS):
        folded = unicodedata.normalize("NFKC", text[start : start + SLICE_CHARS]).casefold()
        units = np.frombuffer(folded.encode("utf-16-le"), "<u2")
        letters = units[is_letter()[units]]
        if not len(letters):  # a text of symbols
            letters = units
        sketch = sourmash.MinHash(0, PASSAGE_CHARS, is_protein=True, scaled=step)
        sketch.add_protein(np.frombuffer(RESIDUES, np.uint8)[letters % len(RESIDUES)].tobytes())
        hashes.update(sketch.hashes)
    if not hashes:
        hashes.add(sourmash.minhash.hash_murmur(letters.tobytes().hex()))
    return {value >> 1 for value in hashes}  # SQLite's integers have a sign


def sampling_step(spool: Spool) -> int:
    """A small corpus can afford a denser sample, and short documents need one."""
    mean_bytes = spool.text_bytes // spool.documents
    return max(1, min(spool.text_bytes // 100_000, mean_bytes // 16, MOST_SAMPLING_STEP))


@dataclass
class Overlap:
    """Where else the sampled passages of one document stand."""

    passages: set[int]
    boilerplate: int  # how many of them stand in too many documents to say that two are related
    holders: list[set[int]]  # for each of the rest that is shared, the other documents that hold it

    def share_in(self, counts: Callable[[int], bool]) -> float:
        """The share of the passages that are boilerplate, or are held by a document that `counts`."""
        held = sum(any(map(counts, documents)) for documents in self.holders)
        return (self.boilerplate + held) / len(self.passages)


class PassageIndex:
    """The sampled passages of all documents, on disk beside them."""

    def __init__(self, spool: Spool, advance: Callable[[int], object]) -> None:
        self.spool = spool
        self.database = spool.database
        self.step = sampling_step(spool)
        self.database.executescript(SCHEMA)
        for document, data in self.database.execute("SELECT id, text FROM documents"):
            passages = sample_passages(data.decode(), self.step)
            self.database.execute("INSERT INTO lengths VALUES (?, ?)", (document, len(passages)))
            rows = "INSERT INTO passages SELECT value, ? FROM json_each(?)"
            self.database.execute(rows, (document, json.dumps(list(passages))))
            advance(len(data))
        self.database.execute("CREATE INDEX by_hash ON passages (hash, document)")
        most_holders = max(10, min(spool.documents // 10, MOST_HOLDERS))
        common = "INSERT INTO boilerplate SELECT hash FROM passages GROUP BY hash HAVING count(*) > ?"
        self.database.execute(common, (most_holders,))

    def overlap(self, document: int) -> Overlap:
        passages = sample_passages(self.spool.text(document), self.step)
        query = "SELECT value FROM json_each(?) WHERE value NOT IN boilerplate"
        rare = self.database.execute(query, (json.dumps(list(passages)),)).fetchall()
        holders = []
        for (passage,) in rare:
            rows = self.database.execute("SELECT document FROM passages WHERE hash = ?", (passage,))
            if others := {holder for (holder,) in rows} - {document}:
                holders.append(others)
        return Overlap(passages, len(passages) - len(rare), holders)

    def relatives(self, overlap: Overlap) -> Iterator[int]:
        """The documents that are near duplicates of one, that contain it, or that it contains."""
        shared = Counter(document for documents in overlap.holders for document in documents)
        for document, count in shared.items():
            [length] = self.database.execute("SELECT passages FROM lengths WHERE document = ?", (document,)).fetchone()
            if count >= LINKING_SHARE * min(length, len(overlap.passages)):
                yield document

    def containing(self, overlap: Overlap, share: float) -> list[int]:
        """The documents that hold this share of one's passages, boilerplate included."""
        query = """SELECT document FROM passages WHERE hash IN (SELECT value FROM json_each(?))
                   GROUP BY document HAVING count(*) >= ?"""
        rows = self.database.execute(query, (json.dumps(list(overlap.passages)), share * len(overlap.passages)))
        return [document for (document,) in rows]
