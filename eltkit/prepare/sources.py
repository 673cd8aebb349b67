"""Which files to read, and which of them the user has set apart for validation."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from eltkit.errors import require, user_error_class
from eltkit.prepare.documents import Reader
from eltkit.recordfiles import RECORD_FORMATS, extension, is_saved, read_records, saved_files
from eltkit.textfiles import read_text

EXTENSIONS = [".txt", ".text", ".md", ".rst", *RECORD_FORMATS]
OFTEN_NO_CORPUS = {".json", ".csv", ".tsv"}  # settings and tables lie among people's notes
OUR_FOLDERS = [("prepare.json", "tokenizer.model"), ("config.json", "metrics.jsonl")]  # prepared data, and a run
SPLIT_WORDS = {"train": "train", "validation": "val", "valid": "val", "val": "val", "dev": "val", "test": "test"}


class Finder:
    """Finds the files with text, and counts the others by kind."""

    def __init__(self, reader: Reader, patterns: Sequence[str]) -> None:
        self.reader = reader
        self.patterns = patterns
        self.passed_over = Counter[str]()

    def files(self, paths: Sequence[Path]) -> list[Path]:
        found = []
        for path in paths:
            require(path.exists(), f"{path} does not exist")
            found += self.files_in(path) if path.is_dir() else [path]
        return found

    def files_in(self, folder: Path) -> list[Path]:
        taken = []
        tables = []  # with many records, but no text field
        for file in self.walk(folder):
            if not self.is_wanted(file):
                self.passed_over[extension(file) or "with no extension"] += 1
            elif (records := self.records_without_text(file)) is None:
                taken.append(file)
            else:
                self.passed_over[f"{extension(file)} with no field {self.reader.text_field!r}"] += 1
                if records > 1:
                    tables.append(file)
        if total_bytes(tables) > total_bytes(taken):  # those are the corpus, and reading one names its fields
            taken = tables + taken
        wanted = " ".join(self.patterns or EXTENSIONS)
        require(taken, f"{folder} holds no {wanted} file with text: pick its files with, say, --glob '*.py'")
        return taken

    def walk(self, folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
        """The files under a folder in order of name, without hidden ones. Links are followed, but not in circles."""
        if is_saved(folder):
            yield from saved_files(folder)
        elif above and any(all((folder / name).exists() for name in names) for names in OUR_FOLDERS):
            self.passed_over["folder of earlier output"] += 1
        elif (real := folder.resolve()) not in above:
            for path in sorted(folder.iterdir()):
                if not path.name.startswith("."):
                    yield from self.walk(path, above | {real}) if path.is_dir() else [path]

    def is_wanted(self, file: Path) -> bool:
        return any(map(file.match, self.patterns)) if self.patterns else extension(file) in EXTENSIONS

    def records_without_text(self, file: Path) -> int | None:
        """None if a folder's file is to be read. Else its number of records, counted up to two."""
        if self.patterns or self.reader.format or extension(file) not in OFTEN_NO_CORPUS:
            return None
        field = self.reader.text_field
        try:
            records = list(itertools.islice(read_records(file, self.reader.encoding), 2))
        except user_error_class():  # settings with comments, or else a broken corpus, which must not go unnoticed
            opening = next(read_text(file, self.reader.encoding))
            return None if re.search(rf'(^|[",;\t]){re.escape(field)}([",;\t]|$)', opening, re.MULTILINE) else 0
        return None if any(record.spelling(field) for record in records) else len(records)


def total_bytes(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def named_split(file: Path) -> str | None:
    """The split that a word of the file's name gives, or else the name of its folder."""
    named = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", file.name.lower()) if word in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else SPLIT_WORDS.get(file.parent.name.lower())


def own_split(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The training and validation files of a dataset that comes split. Other files are all for training.

    Test files stand in for missing validation files, and are otherwise left out. Notes may have any name, so plain
    files count as split only if each of them names a split.
    """
    telling = [file for file in files if extension(file) in RECORD_FORMATS]
    if not telling and all(map(named_split, files)):
        telling = list(files)
    splits = {file: named_split(file) for file in telling}
    val = [file for file in telling if splits[file] == "val"] or [file for file in telling if splits[file] == "test"]
    if not val or "train" not in splits.values():
        return list(files), []
    return [file for file in files if splits.get(file) not in ("val", "test")], val
