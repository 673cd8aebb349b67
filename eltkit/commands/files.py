"""What `elt compress` and `elt decompress` share: their arguments, and turning one file into another."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from eltkit.errors import require, user_error
from eltkit.outputs import staged_file
from eltkit.runs import Run, add_run_script, open_run


def add_file_arguments(parser: argparse.ArgumentParser, source: str, target: str) -> argparse.Action:
    """Returns OUT."""
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run")
    parser.add_argument("input", metavar="IN", type=Path, help=source)
    output = parser.add_argument("output", metavar="OUT", type=Path, help=target)
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    add_run_script(parser)
    return output


def read_input(path: Path, most_bytes: int) -> bytes:
    too_long = f"IN={path} has more than the limit of {most_bytes:,} bytes"
    try:
        require(path.stat().st_size <= most_bytes, too_long)
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)  # a pipe states no size
    except OSError as error:
        raise user_error(f"IN={path} cannot be read: {error.strerror}") from None
    require(len(data) <= most_bytes, too_long)
    return data


def convert_file(args: argparse.Namespace, source: bytes, convert: Callable[[Run, bytes, bool], bytes]) -> int:
    """Turn IN's bytes into OUT, and give its size."""
    from train_elt import write_file

    require(not (args.output.exists() and args.output.samefile(args.input)), "IN and OUT are the same file")
    with staged_file(args.output, args.force) as path:
        result = convert(open_run(args.run, args.run_script), source, True)
        write_file(path, result)
    return len(result)
