"""Making an output appear whole or not at all, and never over something of the user's."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from eltkit.errors import require, user_error


@contextmanager
def staged(path: Path, check: Callable[[], None]) -> Iterator[Path]:
    """A name beside `path` that becomes it if the block ends well. A place that cannot be written fails at once."""
    check()
    try:
        folder = tempfile.TemporaryDirectory(prefix=".elt-", dir=path.parent)
    except OSError as error:
        raise user_error(f"{path} cannot be written: {error.strerror}") from None
    with folder:
        yield Path(folder.name, "output")
        check()  # the work may have taken hours
        Path(folder.name, "output").replace(path)


@contextmanager
def staged_file(path: Path, force: bool) -> Iterator[Path]:
    def check() -> None:
        if os.path.lexists(path):
            require(path.is_file() and not path.is_symlink(), f"{path} exists already and is no plain file")
            require(force, f"{path} exists already: name another file, or add --force")

    with staged(path, check) as file:
        yield file


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    def check() -> None:
        is_free = not path.exists() or path.is_dir() and not any(path.iterdir())
        require(is_free, f"{path} exists already and is no empty folder: name another")
        require(path != Path.cwd(), f"{path} is the current folder, which cannot be replaced: name one within it")

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path, check) as folder:
        folder.mkdir()
        yield folder
