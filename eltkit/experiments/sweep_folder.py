"""A sweep's folder. sweep.json says what each arm was begun with, so that no arm ever mixes runs of two settings.

sweep.json  sweep.csv  report.html  ARM/seed1/  ARM/seed2/  .scripts/
"""

from __future__ import annotations

import csv
import fcntl
import io
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from eltkit.errors import require, user_error
from eltkit.experiments.comparison import Groups, numeric_keys
from eltkit.experiments.grid import Arm
from eltkit.outputs import staged_file
from eltkit.runs.folder import MODEL, RESULT, Row, StoredRun, read_figures, read_run
from eltkit.runs.settings import Setting, differing_knobs

PLAN = "sweep.json"
TABLE = "sweep.csv"
REPORT = "report.html"
SCRIPTS = ".scripts"
WORK = ("*.ckpt", MODEL, RESULT)  # what a run has to lose
COSTS = ("steps", "train_tokens", "train_seconds", "eval_seconds", "parameters", "bytes_model", "bytes_total")


class Entry(NamedTuple):
    """An arm in sweep.json, which lists it under its folder."""

    name: str
    setting: Setting


def run_folder(out: Path, arm: Arm, seed: int) -> Path:
    return out / arm.folder / f"seed{seed}"


def run_folders(arm_folder: Path) -> list[Path]:
    return sorted(path for path in arm_folder.glob("seed[0-9]*") if path.is_dir())


def write(path: Path, data: bytes) -> None:
    with staged_file(path, force=True) as file:
        file.write_bytes(data)


def write_object(path: Path, value: Row) -> None:
    write(path, json.dumps(value, indent=1).encode() + b"\n")


# ---- sweep.json ----


def is_sweep(folder: Path) -> bool:
    return (folder / PLAN).is_file()


def read_plan(out: Path) -> tuple[dict[str, Entry], int | None]:
    """The arms so far, and how many runs went side by side."""
    if not is_sweep(out):
        return {}, None
    try:
        plan = read_figures(out / PLAN) or {}
        return {folder: Entry(**entry) for folder, entry in plan["arms"].items()}, int(plan["jobs"])
    except (KeyError, TypeError, ValueError, AttributeError):
        raise user_error(f"{out / PLAN} is damaged, or was not written by `elt sweep`") from None


def read_groups(out: Path) -> Groups:
    """Every arm that has begun, in the sweep's order."""
    entries, _ = read_plan(out)
    groups = {entry.name: [read_run(run) for run in run_folders(out / folder)] for folder, entry in entries.items()}
    require(any(groups.values()), f"the sweep in {out} has no runs yet")
    return {name: runs for name, runs in groups.items() if runs}


@contextmanager
def locked(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    with (out / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise user_error(f"--out {out} holds a live sweep or run: wait for it, or name another folder") from None
        yield


def changes(old: Setting, new: Setting) -> list[str]:
    return [f"{name} was {old[name]} and is now {new[name]}" for name in differing_knobs([old, new])]


def holds_work(arm_folder: Path) -> bool:
    return any(any(run.glob(pattern)) for run in run_folders(arm_folder) for pattern in WORK)


def claim(out: Path, entries: Mapping[str, Entry], jobs: int) -> None:
    """Add arms to the folder's plan. One whose setting has changed starts again, but only if it has nothing to lose."""
    old, _ = read_plan(out)
    new_names = [*([] if is_sweep(out) else [TABLE, REPORT, SCRIPTS]), *(entries.keys() - old.keys())]
    for name in new_names:
        require(not (out / name).exists(), f"{out / name} exists, and this sweep did not make it: name another --out")
    changed = {name: changes(old[name].setting, entries[name].setting) for name in entries if name in old}
    stale = [name for name in changed if changed[name]]
    for name in stale:
        problem = f"{out / name} holds runs of another setting: {'; '.join(changed[name])}"
        require(not holds_work(out / name), f"{problem}. Name another --out, or delete that folder")
    for name in stale:
        for run in run_folders(out / name):
            shutil.rmtree(run)
    in_order = {**entries, **old, **entries}  # the latest command's baseline comes first
    write_object(out / PLAN, {"jobs": jobs, "arms": {name: entry._asdict() for name, entry in in_order.items()}})


# ---- sweep.csv ----


def score_keys(runs: Sequence[StoredRun]) -> list[str]:
    keys = (key for run in runs for key in numeric_keys(run.figures) if not key.startswith("anytime"))
    return list(dict.fromkeys(["val_bpb", "nn_bpb", *(key for key in keys if "bpb" in key), "val_loss"]))


def write_table(out: Path, arms: Sequence[Arm], seeds: Sequence[int]) -> list[StoredRun]:
    """A row for each run, and returns the runs. One without a result has its status, and empty scores."""
    places = [(arm, seed, read_run(run_folder(out, arm, seed))) for arm in arms for seed in seeds]
    runs = [run for _, _, run in places]
    label = ["arm"] if any(arm.label for arm in arms) else []
    varied = dict.fromkeys(name for arm in arms for name in arm.varied)
    keys = [*score_keys(runs), *COSTS, "val_bytes", "val_split"]
    text = io.StringIO()
    columns = ["seed", *label, *varied, "status", *keys, "folder"]
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for arm, seed, run in places:
        row = {
            "seed": seed,
            "arm": arm.label,
            **arm.varied,
            "status": run.status,
            "folder": run.folder.relative_to(out),
        }
        if run.status == "finished":
            row |= {key: run.get(key) for key in keys}
        writer.writerow(row)
    write(out / TABLE, text.getvalue().encode(errors="surrogateescape"))
    return runs
