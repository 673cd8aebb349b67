"""Which files to read, and which of them the user has set apart for validation."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from eltkit.errors import require, user_error_class
from eltkit.prepare.documents import Reader
from eltkit.recordfiles import RECORD_FORMATS, extension, is_saved, read_records, saved_files
from eltkit.textfiles import read_text

EXTENSIONS = [".txt", ".text", ".md", ".rst", *RECORD_FORMATS]
OFTEN_NO_CORPUS = {".json", ".csv", ".tsv"}  # settings and tables lie among people's notes
OUR_FOLDERS = [("prepare.json", "tokenizer.model"), ("config.json", "metrics.jsonl")]  # prepared data, and a run
SPLIT_WORDS = {"train": "train", "test": "test"} | dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "val")
DATASET_PAPERS = ("readme", "license", "licence")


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
        try:
            records = list(itertools.islice(read_records(file, self.reader.encoding), 2))
        except user_error_class():  # settings with comments, or else a broken corpus, which must not go unnoticed
            return None if self.opens_with_text_field(file) else 0
        has_text = any(record.spelling(self.reader.text_field) for record in records)
        return None if has_text else len(records)

    def opens_with_text_field(self, file: Path) -> bool:
        """Whether the field's name stands near the start of a file that cannot be parsed, as a key or a header."""
        field = self.reader.text_field
        encoding = "latin-1" if field.isascii() else self.reader.encoding  # the fault may be the file's encoding
        as_a_name = re.compile(rf'(^|[",;\t]) *{re.escape(field)} *([",;\t]|$)', re.MULTILINE | re.IGNORECASE)
        return bool(as_a_name.search(next(read_text(file, encoding))))


def total_bytes(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def split_by_name(file: Path) -> str | None:
    """The split that the words of a file's name give, if they agree."""
    named = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", file.name.lower()) if word in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def splits_by_folder(files: Sequence[Path]) -> dict[Path, str | None]:
    """For each file, the split that its outermost folder with such a name gives. A folder above them all gives none."""
    folders = [Path(os.path.abspath(file.parent)) for file in files]
    shared = os.path.commonpath(folders)
    splits = {}
    for file, folder in zip(files, folders, strict=True):
        names = map(str.lower, folder.relative_to(shared).parts)
        splits[file] = next((SPLIT_WORDS[name] for name in names if name in SPLIT_WORDS), None)
    return splits


def telling_files(splits: Mapping[Path, str | None]) -> list[Path]:
    """The files whose names count. Notes may have any name, so plain files count only if each names a split."""
    if tables := [file for file in splits if extension(file) in RECORD_FORMATS]:
        return tables
    texts = [file for file in splits if not file.name.lower().startswith(DATASET_PAPERS)]
    return texts if all(splits[file] for file in texts) else []


def own_split(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The training and validation files of a dataset that comes split. Other files are all for training.

    Test files stand in for missing validation files, and are otherwise left out. Folders decide before the files' names
    do, so that `train/dev-blog.jsonl` is for training.
    """
    by_folder = splits_by_folder(files)
    by_name = {file: split_by_name(file) or by_folder[file] for file in files}
    for splits in by_folder, by_name:
        groups = defaultdict(list)
        for file in telling_files(splits):
            groups[splits[file]].append(file)
        if groups["train"] and (val := groups["val"] or groups["test"]):
            set_apart = {*groups["val"], *groups["test"]}
            return [file for file in files if file not in set_apart], val
    return list(files), []
