"""Runs as the page sees them: named, with their logged rows, their bytes, and what is wrong with their files."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from eltkit.artifact import LAYOUT_KEYS, Layout, divide_bytes, is_damaged, read_contents
from eltkit.errors import require, user_error_class
from eltkit.report import legacy
from eltkit.runs import StoredRun, is_record, read_runs, read_submission
from eltkit.runs.folder import FORMAT_KEY, METRICS, MODEL, Row

LOGGED_SCORES = {"quantized": "quant_bpb", "quantized_ttt": "ttt_bpb"}  # a record has these only in its metrics
NAMING_KNOBS = {"run_id", "out_dir", "resume"}  # these differ between any two runs


@dataclass(frozen=True)
class History:
    name: str
    finished: bool
    rows: defaultdict[str, list[Row]]  # metrics.jsonl by event
    figures: Row  # as much of result.json as is known
    model_parts: dict[str, int]  # the artifact's bytes, by what they hold
    problems: list[str]

    @property
    def config(self) -> Row:
        return self.figures.get("config", {})

    @property
    def last_step(self) -> Row:
        return self.rows["step"][-1] if self.rows["step"] else {}

    @property
    def anytime(self) -> dict[int, Row]:
        """The metrics for each L. A run that was resumed at scoring has logged some twice."""
        logged = {row["loops"]: row for row in self.rows["anytime"] if "loops" in row}
        final = {int(loops): row for loops, row in self.figures.get("anytime", {}).items()}
        return logged | final

    @property
    def status(self) -> str:
        if self.finished:
            return "finished"
        if self.model_parts or self.rows["anytime"]:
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


def layout_of(figures: Row) -> Layout:
    if "matrices" in figures:
        return {key: figures[key] for key in LAYOUT_KEYS}
    return legacy.layout_of(figures["config"])


@functools.lru_cache(64)
def parts_of(path: Path, changed_ns: int, figures_json: str) -> dict[str, int] | None:
    """Cached, since it decodes the whole model and --watch asks again and again."""
    blob = path.read_bytes()
    if is_damaged(blob):
        return None
    try:
        return divide_bytes(blob, read_contents(blob, layout_of(json.loads(figures_json))))
    except (user_error_class(), KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        return {"model": len(blob)}  # the run's figures do not describe this file


def model_parts(run: StoredRun) -> dict[str, int] | None:
    """The artifact's bytes by what they hold. None if it is damaged."""
    if run.model_path is None:
        return {}
    return parts_of(run.model_path.resolve(), run.model_path.stat().st_mtime_ns, json.dumps(run.figures))


def history_of(run: StoredRun, name: str) -> History:
    rows, damaged_lines = run.read_metrics()
    parts = model_parts(run)
    scores = {LOGGED_SCORES[row["label"]]: row.get("bpb") for row in rows["score"] if row.get("label") in LOGGED_SCORES}

    problems = [f"{file} is damaged, and is left out" for file in run.damaged_files]
    if damaged_lines:
        problems.append(f"{METRICS}: left out {len(damaged_lines)} damaged line(s), from line {damaged_lines[0]} on")
    if parts is None:
        problems.append(f"{MODEL}: the artifact is truncated or damaged")
    return History(name, run.finished, rows, scores | run.figures, parts or {}, problems)


def read_histories(folders: Sequence[Path]) -> list[History]:
    """Each run is named by what its path does not share with the others', and a record's by its seed as well."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    histories = []
    for path in paths:
        is_foreign = is_record(path) and FORMAT_KEY not in read_submission(path)
        require(not is_foreign, f"{path} is another project's record: `elt verify` reads those")
        for run in read_runs(path):
            name = path.relative_to(shared)
            if run.record_seed is not None:
                name /= f"seed{run.record_seed}"
            histories.append(history_of(run, str(name)))
    return histories
