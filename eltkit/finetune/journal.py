"""The work of a distillation so far, in a file beside its output: a line of settings, and one for each batch."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from eltkit.errors import require, user_error
from eltkit.runs.folder import json_object

SUFFIX = ".elt-progress"


def journal_path(out: Path) -> Path:
    return out.with_name(out.name + SUFFIX)


class Journal:
    def __init__(self, file: IO[bytes], settings: Mapping[str, Any]) -> None:
        """Read what is there. Only a last line with no end, which a kill may leave, is dropped."""
        self.file = file
        self.outcomes: Counter[str] = Counter()  # of all responses so far
        self.kept: list[tuple[int, str]] = []  # each response after its prompt's number
        file.seek(0)
        *lines, torn = file.read().split(b"\n")
        if len(lines) > 1:
            self.require_same(json_object(lines[0]) or {}, settings)
            for number, line in enumerate(lines[1:], 2):
                self.count_line(number, line)
            file.truncate(file.tell() - len(torn))
        else:
            file.truncate(0)
            self.write(settings)

    def require_same(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        require(old.keys() == new.keys(), f"{self.file.name}, line 1 is damaged: remove the file, to start again")
        changes = [f"{name} was {old[name]} and is now {new[name]}" for name in new if old[name] != new[name]]
        require(not changes, f"--resume needs the settings that {self.file.name} began with: {'; '.join(changes)}")

    def count_line(self, number: int, line: bytes) -> None:
        try:
            self.count(**json.loads(line))
        except (ValueError, TypeError):
            advice = "remove it and the lines after it, to go on from there"
            raise user_error(f"{self.file.name}, line {number} is damaged: {advice}") from None

    def count(self, outcomes: Mapping[str, int], kept: list[tuple[int, str]]) -> None:
        self.outcomes.update(outcomes)
        self.kept += [(number, response) for number, response in kept]

    def write(self, line: Mapping[str, Any]) -> None:
        self.file.write(json.dumps(line).encode() + b"\n")
        self.file.flush()
        os.fsync(self.file.fileno())

    def add(self, outcomes: Mapping[str, int], kept: list[tuple[int, str]]) -> None:
        self.write({"outcomes": outcomes, "kept": kept})
        self.count(outcomes, kept)


@contextlib.contextmanager
def open_journal(out: Path, settings: Mapping[str, Any]) -> Iterator[Journal]:
    out.parent.mkdir(parents=True, exist_ok=True)
    with journal_path(out).open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise user_error(f"--out {out} is being written by another command: wait for it") from None
        journal = Journal(file, settings)
        try:
            yield journal
        finally:
            if not journal.outcomes:
                journal_path(out).unlink()
