"""Run the stages of a TOML file in order, after checking them all.

A finished stage is skipped unless its command or inputs have changed, and one that was stopped goes on.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from eltkit.errors import user_error, user_error_class
from eltkit.pipeline.ledger import Ledger, open_ledger
from eltkit.pipeline.plan import read_stages
from eltkit.pipeline.process import run_process, say, show
from eltkit.pipeline.stages import Stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.toml", help="the stages; their paths start at its folder")
    parser.add_argument("--out", type=Path, metavar="DIR", help="holds a folder for each stage (runs/FILE)")
    parser.add_argument("--dry-run", action="store_true", help="only check the file, and say what would run and why")


@contextlib.contextmanager
def working_in(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def forecast(stages: Sequence[Stage], ledger: Ledger) -> dict[str, str]:
    """Why each stage may have to run, or "" if it need not."""
    reasons: dict[str, str] = {}
    for stage in stages:
        waits_for = [name for name in stage.sources if reasons[name]]
        is_open = waits_for and ledger.is_finished(stage)
        reasons[stage.name] = f"if {waits_for[0]} changes its inputs" if is_open else ledger.reason_to_run(stage)
    return reasons


def check_stages(stages: Sequence[Stage], file: Path) -> None:
    """Every stage that cannot work is named, and not only the first."""
    problems = []
    for stage in stages:
        try:
            stage.check()
        except user_error_class() as error:
            problems.append(f"{file}, [{stage.name}]: {error}")
    if problems:
        raise user_error("\n".join(problems))


def run_stage(stage: Stage, ledger: Ledger, title: str) -> int:
    reason = ledger.reason_to_run(stage)
    say(f"{title}: {reason or 'finished already'}")
    if not reason:
        if not ledger.entries[stage.name].files:  # what it printed is all that it made
            show(stage.log.read_bytes())
        return 0
    started = time.monotonic()
    ledger.begin(stage)
    status = run_process(stage.launch(), stage.log, ledger.lock)
    if status:
        print(f"error: [{stage.name}] ended with status {status}; the same command goes on from it", file=sys.stderr)
    else:
        ledger.finish(stage)
        say(f"{title}: finished in {time.monotonic() - started:.1f} s")
    return status


def run(args: argparse.Namespace) -> int:
    file = args.file
    out = (args.out or Path("runs", file.stem)).resolve()
    source = file.read_bytes()
    with working_in(file.parent):
        stages = read_stages(source, file, out)
        preview = Ledger(out)
        reasons = forecast(stages, preview)
        check_stages([stage for stage in stages if reasons[stage.name]], file)
        if args.dry_run:
            for name, reason in reasons.items():
                print(f"{name}: {f'would run ({reason})' if reason else 'finished already'}")
            return 0
        with open_ledger(preview) as ledger:
            for number, stage in enumerate(stages, 1):
                if status := run_stage(stage, ledger, f"[{number}/{len(stages)}] {stage.name}"):
                    return status
    return 0
