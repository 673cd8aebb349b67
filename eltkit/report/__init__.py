"""Write one self-contained HTML page for some runs: training curves, scores at each depth, and where the bytes went."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from eltkit.errors import require
from eltkit.outputs import staged
from eltkit.report.history import read_histories
from eltkit.report.page import SIGNATURE, render
from eltkit.report.training_charts import X_LABELS
from eltkit.runs import find_runs, is_finished
from eltkit.runs.folder import RUN_FILES

HEAD_BYTES = 200  # a report's signature lies within these


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run, finished or not, a record, or a folder of them")
    add("--out", type=Path, default=Path("report.html"), metavar="FILE", help="the page (%(default)s)")
    add("--x", choices=list(X_LABELS), default="step", help="the horizontal axis of training curves (%(default)s)")
    add("--watch", action="store_true", help="keep the page up to date until every run has finished")
    add("--interval", type=float, default=2.0, metavar="SECONDS", help="between two looks with --watch (%(default)s)")


def check_output(out: Path) -> None:
    require(out.parent.is_dir(), f"--out {out}: the folder {out.parent} does not exist")
    if not os.path.lexists(out):
        return
    require(out.is_file() and not out.is_symlink(), f"{out} exists and is no plain file: choose another --out")
    with out.open("rb") as file:
        head = file.read(HEAD_BYTES)
    require(not head or SIGNATURE.encode() in head, f"{out} exists and is no report: choose another --out")


def expected_runs(paths: Sequence[Path]) -> list[Path]:
    """The runs under some paths, each once. A path with none stands for a run that is yet to start."""
    folders = {}
    for path in paths:
        for folder in find_runs(path) or [path]:
            folders[folder.resolve()] = folder
    return list(folders.values())


def write_page(folders: Sequence[Path], args: argparse.Namespace, watching: bool) -> list[str]:
    """Returns what was wrong with the runs' files."""
    runs = read_histories(folders)
    page = render(runs, args.x, reload_seconds=args.interval if watching else None)
    with staged(args.out, lambda: check_output(args.out)) as file:
        file.write_bytes(page.encode(errors="replace"))  # a folder's name need not be UTF-8
    return [f"{run.name}: {problem}" for run in runs for problem in run.problems]


def file_versions(folders: Sequence[Path]) -> dict[Path, tuple[int, int]]:
    """The time of the last change and the size, for each file of some runs."""
    versions = {}
    for folder in folders:
        for name in RUN_FILES:
            with suppress(FileNotFoundError):
                status = (folder / name).stat()
                versions[folder / name] = status.st_mtime_ns, status.st_size
    return versions


def watch(args: argparse.Namespace) -> None:
    """Write the page whenever a run's files change. Ends when all runs have finished."""
    print(f"watching; open {args.out.absolute().as_uri()}", flush=True)
    for path in args.runs:
        if not find_runs(path):
            print(f"waiting for a run in {path}", flush=True)
    shown_versions = None
    while True:
        folders = expected_runs(args.runs)
        if all(map(is_finished, folders)):
            return
        versions = file_versions(folders)
        if versions != shown_versions:
            write_page(folders, args, watching=True)
            shown_versions = versions
        time.sleep(args.interval)


def run(args: argparse.Namespace) -> None:
    require(0.05 <= args.interval <= 3600, f"--interval {args.interval}: give 0.05 to 3600 seconds")
    for path in args.runs:
        awaited = args.watch and not path.is_file()
        require(awaited or find_runs(path), f"{path} holds no run: name a folder with metrics.jsonl or result.json")
    check_output(args.out)
    if args.watch:
        with suppress(KeyboardInterrupt):
            watch(args)
    problems = write_page(expected_runs(args.runs), args, watching=False)  # the last page does not reload itself
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
    print(args.out)
