"""What a run's folder says so far. The run may be writing to it, or may have died at any point."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eltkit.records.submission import FORMAT_KEY, SUBMISSION, read_submission
from eltkit.report import legacy
from train_elt import UserError, require

RUN_FILES = ("config.json", "metrics.jsonl", "training.json", "model.elt", "result.json")
LOGGED_SCORES = {"quantized": "quant_bpb", "quantized_ttt": "ttt_bpb"}  # a record has these only in its metrics
TABLES = ("config", "hashes", "anytime", "model_bytes")  # the figures that are no numbers
NAMING_KNOBS = {"run_id", "out_dir", "resume"}  # these differ between any two runs
Row = dict[str, Any]


@dataclass
class History:
    name: str
    finished: bool
    rows: defaultdict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))  # metrics.jsonl by event
    figures: Row = field(default_factory=dict)  # as much of result.json as is known
    model_bytes: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    @property
    def config(self) -> Row:
        return self.figures.get("config", {})

    @property
    def last_step(self) -> Row:
        return (self.rows["step"] or [{}])[-1]

    @property
    def anytime(self) -> dict[int, Row]:
        """The metrics for each L. A run that was resumed at scoring has logged some twice."""
        logged = {row["loops"]: row for row in self.rows["anytime"] if "loops" in row}
        return logged | {int(loops): row for loops, row in self.figures.get("anytime", {}).items()}

    @property
    def status(self) -> str:
        if self.finished:
            return "finished"
        if self.model_bytes or self.rows["anytime"]:
            return "exported, no score yet"
        if "progress" in self.last_step:
            return f"{self.last_step['progress']:.0%} trained"
        return "training" if self.last_step else "no step yet"


def seed_groups(runs: Sequence[History]) -> list[list[int]]:
    """The runs' numbers, with those together that differ only in seed."""
    alike = defaultdict(list)
    for number, run in enumerate(runs):
        knobs = {name: value for name, value in run.config.items() if name != "seed" and name not in NAMING_KNOBS}
        settings = [knobs, run.figures.get("hashes"), run.figures.get("finetune")]
        alike[json.dumps(settings, sort_keys=True)].append(number)
    groups = []
    for numbers in alike.values():
        seeds = {runs[number].config.get("seed") for number in numbers}
        if len(seeds) == len(numbers):
            groups.append(numbers)
        else:  # a seed that repeats hints at a difference that no knob shows, such as an edited script
            groups += [[number] for number in numbers]
    return groups


def read_object(data: bytes) -> Row | None:
    with suppress(ValueError):
        return value if isinstance(value := json.loads(data), dict) else None
    return None


def is_run(folder: Path) -> bool:
    started = (folder / "config.json").is_file() and (folder / "train.log").is_file()
    return started or any((folder / name).is_file() for name in ("metrics.jsonl", "result.json", SUBMISSION))


def is_finished(folder: Path) -> bool:
    """A run ends with its result. Fine-tuning has none, and ends with its model."""
    with suppress(FileNotFoundError):
        if "finetune" in (read_object((folder / "config.json").read_bytes()) or {}):
            return (folder / "model.elt").exists()
    return (folder / "result.json").exists() or (folder / SUBMISSION).exists()


def find_runs(path: Path) -> list[Path]:
    """The run or record at a path, or those up to two folders below it."""
    if path.name in RUN_FILES and path.is_file():
        path = path.parent
    return [path] if is_run(path) else sorted(filter(is_run, [*path.glob("*/"), *path.glob("*/*/")]))


def last_changes(folders: Sequence[Path]) -> dict[Path, tuple[int, int]]:
    changes = {}
    for path in (folder / name for folder in folders for name in RUN_FILES):
        with suppress(FileNotFoundError):
            changes[path] = (status := path.stat()).st_mtime_ns, status.st_size
    return changes


def read_metrics(run: History, data: bytes) -> None:
    lines, damaged = data.split(b"\n"), []
    for number, line in enumerate(lines, 1):
        if (row := read_object(line)) and isinstance(row.get("event"), str):
            run.rows[row["event"]].append(row)
        elif line.strip() and number < len(lines):  # a line with no end is still being written
            damaged.append(number)
    if damaged:
        run.problems.append(f"metrics.jsonl: left out {len(damaged)} damaged line(s), from line {damaged[0]} on")


@functools.lru_cache(64)
def breakdown(path: Path, changed_ns: int) -> dict[str, int]:
    """Cached, since it decodes the whole model and --watch asks again and again."""
    blob = path.read_bytes()
    require(not legacy.is_damaged(blob), "the artifact is truncated or damaged")
    return legacy.model_bytes(blob)


def read_files(run: History, metrics: Path, model: Path | None) -> History:
    with suppress(FileNotFoundError):
        read_metrics(run, metrics.read_bytes())
    for row in run.rows["score"]:
        if row.get("label") in LOGGED_SCORES:
            run.figures.setdefault(LOGGED_SCORES[row["label"]], row.get("bpb"))
    if "model_bytes" in run.figures:
        run.model_bytes = run.figures["model_bytes"]
    elif model and model.exists():
        try:
            run.model_bytes = breakdown(model.resolve(), model.stat().st_mtime_ns)
        except UserError as error:
            run.problems.append(f"model.elt: {error}")
    return run


def read_run(folder: Path, name: str) -> Iterator[History]:
    run = History(name, is_finished(folder))
    for file in ("config.json", "training.json", "result.json"):
        with suppress(FileNotFoundError):
            figures = read_object((folder / file).read_bytes())
            if figures is not None and all(isinstance(figures.get(key, {}), dict) for key in TABLES):
                run.figures |= figures
            else:
                run.problems.append(f"{file} is damaged, and is left out")
    yield read_files(run, folder / "metrics.jsonl", folder / "model.elt")


def read_record(folder: Path, name: str) -> Iterator[History]:
    """A run for each seed. The record keeps the artifact of only one."""
    record = read_submission(folder)
    require(FORMAT_KEY in record, f"{folder} is another project's record: `elt verify` reads those")
    try:
        config, kept = record["config"], record["artifact_seed"]
        seeds = {int(seed): {"config": {**config, "seed": seed}, **run} for seed, run in record["seed_results"].items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{folder / SUBMISSION} is damaged: `elt verify` says how") from None
    for seed, figures in seeds.items():
        run, model = History(f"{name}/seed{seed}", True, figures=figures), folder / "model.elt"
        yield read_files(run, folder / f"metrics_seed{seed}.jsonl", model if seed == kept else None)


def read_histories(folders: Sequence[Path]) -> list[History]:
    """Each run is named by what its path does not share with the others'."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    shared, runs = os.path.commonpath([path.parent for path in paths]), list[History]()
    for path in paths:
        runs += (read_record if (path / SUBMISSION).exists() else read_run)(path, str(path.relative_to(shared)))
    return runs
