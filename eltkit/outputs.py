"""Making an output appear whole or not at all, and never over something of the user's."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from eltkit.errors import require, user_error, user_error_class


@contextmanager
def staged(path: Path, check: Callable[[], None]) -> Iterator[Path]:
    """A name beside `path` that becomes it if the block ends well. A place that cannot be written fails at once.

    The name is in a new hidden folder, which is all that is ever removed.
    """
    check()
    try:
        folder = Path(tempfile.mkdtemp(prefix=".elt-", dir=path.parent))
    except OSError as error:
        raise user_error(f"{path} cannot be written: {error.strerror}") from None
    output = folder / "output"
    try:
        yield output
    except BaseException:
        shutil.rmtree(folder)
        raise
    try:
        check()  # the work may have taken hours
        output.replace(path)
    except (user_error_class(), OSError) as error:
        raise user_error(f"{error}. The finished work is kept as {output}") from None
    shutil.rmtree(folder)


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
        require(not os.path.ismount(path), f"{path} is a mount point, which cannot be replaced: name one within it")

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path, check) as folder:
        folder.mkdir()
        yield folder
