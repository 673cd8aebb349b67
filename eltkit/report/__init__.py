"""Write one self-contained HTML page for some runs: training curves, scores at each depth, and where the bytes went.

With --tensorboard, write their metrics as TensorBoard events instead.
"""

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
from eltkit.report.history import History, read_histories
from eltkit.report.means import by_setting
from eltkit.report.page import SIGNATURE, render
from eltkit.report.training_charts import X_LABELS
from eltkit.runs import find_runs, is_finished
from eltkit.runs.folder import FAILURE, RUN_FILES

HEAD_BYTES = 200  # a report's signature lies within these


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run, finished or not, a record, or a folder of them")
    output = parser.add_mutually_exclusive_group().add_argument
    output("--out", type=Path, default=Path("report.html"), metavar="FILE", help="the page (%(default)s)")
    output("--tensorboard", type=Path, metavar="DIR", help="write events there, in a folder for each run, and no page")
    add("--by-setting", action="store_true", help="show each setting's mean over its seeds, and no single runs")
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


def write_page(
    runs: Sequence[History], out: Path, x: str, reload_seconds: float | None = None, comparison: object = None
) -> None:
    page = render(runs, x, reload_seconds, comparison)
    with staged(out, lambda: check_output(out)) as file:
        file.write_bytes(page.encode(errors="replace"))  # a folder's name need not be UTF-8


def write_output(folders: Sequence[Path], args: argparse.Namespace, watching: bool) -> list[str]:
    """Returns what was wrong with the runs' files."""
    runs = read_histories(folders)
    if args.tensorboard:
        from eltkit.report.events import write_events  # a page needs no TensorBoard

        write_events(runs, args.tensorboard)
    else:
        shown = by_setting(runs) if args.by_setting else runs
        write_page(shown, args.out, args.x, reload_seconds=args.interval if watching else None)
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
    """Write the output whenever a run's files change. Ends when all runs have finished."""
    viewer = (
        f"run `tensorboard --logdir {args.tensorboard}`" if args.tensorboard else f"open {args.out.absolute().as_uri()}"
    )
    print(f"watching; {viewer}", flush=True)
    for path in args.runs:
        if not find_runs(path):
            print(f"waiting for a run in {path}", flush=True)
    shown_versions = None
    while True:
        folders = expected_runs(args.runs)
        if all(is_finished(folder) or (folder / FAILURE).exists() for folder in folders):
            return
        versions = file_versions(folders)
        if versions != shown_versions:
            write_output(folders, args, watching=True)
            shown_versions = versions
        time.sleep(args.interval)


def run(args: argparse.Namespace) -> None:
    require(0.05 <= args.interval <= 3600, f"--interval {args.interval}: give 0.05 to 3600 seconds")
    for path in args.runs:
        awaited = args.watch and not path.is_file()
        require(awaited or find_runs(path), f"{path} holds no run: name a folder with metrics.jsonl or result.json")
    if args.tensorboard:
        require(not args.by_setting, "--by-setting is for the page: events are written for each run")
    else:
        check_output(args.out)
    if args.watch:
        with suppress(KeyboardInterrupt):
            watch(args)
    problems = write_output(expected_runs(args.runs), args, watching=False)  # the last page does not reload itself
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
    print(args.tensorboard or args.out)
