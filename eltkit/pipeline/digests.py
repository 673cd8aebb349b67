"""Hashes of a stage's inputs. A file is read again only when its size or times have changed."""

from __future__ import annotations

import fnmatch
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

# Nothing reads these from another stage, and a user may well delete them.
PASSED_OVER = ".*", "__pycache__", "*.ckpt"
BLOCK_BYTES = 2**20


def counts(name: str) -> bool:
    return not any(fnmatch.fnmatch(name, pattern) for pattern in PASSED_OVER)


def files_in(folder: Path, outside: Path | None = None) -> Iterator[Path]:
    """In a fixed order. The folder `outside` is not entered."""
    seen = {outside}
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        folders[:] = [] if real in seen else sorted(filter(counts, folders))
        if real not in seen:
            yield from filter(Path.is_file, (Path(parent, name) for name in sorted(filter(counts, files))))
        seen.add(real)


def file_sha256(path: Path) -> str:
    """Not by the script, whose import of torch would take far longer than a pipeline with nothing to do."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


class Digests:
    def __init__(self, out: Path, known: dict[str, list[str]]) -> None:
        self.out = out  # an input that holds the pipeline's own folder would otherwise never be the same twice
        self.known = known  # a file's stamp and hash, by its path

    def of_file(self, path: Path) -> str:
        status = path.stat()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        key = str(path.absolute())
        if self.known.get(key, [])[:1] != [stamp]:
            self.known[key] = [stamp, file_sha256(path)]
        return self.known[key][1]

    def of(self, path: Path) -> str:
        if path.is_file():
            return self.of_file(path)
        listing = [(str(file.relative_to(path)), self.of_file(file)) for file in files_in(path, self.out)]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()
