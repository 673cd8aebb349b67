"""What `elt compress` and `elt decompress` share: their arguments, and turning one file into another."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from eltkit.outputs import staged_file
from eltkit.runs import Run, add_run_script, open_run
from train_elt import UserError, require, write_file


def add_file_arguments(parser: argparse.ArgumentParser, source: str, target: str) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run")
    parser.add_argument("input", metavar="IN", type=Path, help=source)
    parser.add_argument("output", metavar="OUT", type=Path, help=target)
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    add_run_script(parser)


def read_input(path: Path, most_bytes: int) -> bytes:
    too_long = f"IN={path} has more than the limit of {most_bytes:,} bytes"
    try:
        require(path.stat().st_size <= most_bytes, too_long)
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)  # a pipe states no size
    except OSError as error:
        raise UserError(f"IN={path} cannot be read: {error.strerror}") from None
    require(len(data) <= most_bytes, too_long)
    return data


def convert_file(
    args: argparse.Namespace, convert: Callable[[Run, bytes, bool], bytes], most_bytes: int
) -> tuple[int, int]:
    """Turn IN into OUT, and give their sizes."""
    source = read_input(args.input, most_bytes)
    require(not (args.output.exists() and args.output.samefile(args.input)), "IN and OUT are the same file")
    with staged_file(args.output, args.force) as path:
        result = convert(open_run(args.run, args.run_script), source, True)
        write_file(path, result)
    return len(source), len(result)
