"""Which script a command is to train with."""

from pathlib import Path

from eltkit.errors import require
from eltkit.runs.launcher import SCRIPT


def chosen_script(name: str) -> Path:
    """The file that SCRIPT= names. By default the installed script, unless the user may well mean an edited copy."""
    here = Path(SCRIPT.name)
    if not name and here.is_file():
        choice = f"say which to run, with SCRIPT={here} or SCRIPT={SCRIPT}"
        require(here.read_bytes() == SCRIPT.read_bytes(), f"./{here} is not the installed script: {choice}")
    path = Path(name).expanduser() if name else SCRIPT
    require(path.is_file(), f"SCRIPT={name} is no file")
    return path
