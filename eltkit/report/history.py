"""Runs as the page sees them: named, with their logged rows, their bytes, and what is wrong with their files."""

from __future__ import annotations

import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eltkit.artifact import LAYOUT_KEYS, Layout, divide_bytes, is_damaged, read_contents
from eltkit.errors import require, user_error_class
from eltkit.report import legacy
from eltkit.runs import StoredRun, is_record, read_runs, read_submission, settings
from eltkit.runs.folder import FORMAT_KEY, METRICS, MODEL, Row

LOGGED_SCORES = {"quantized": "quant_bpb", "quantized_ttt": "ttt_bpb"}  # a record has these only in its metrics


@dataclass(frozen=True)
class History:
    name: str
    finished: bool
    rows: defaultdict[str, list[Row]]  # metrics.jsonl by event
    figures: Row  # as much of result.json as is known
    model_parts: dict[str, int]  # the artifact's bytes, by what they hold
    problems: list[str]
    group: str  # runs that differ only in seed have the same
    seeds: Sequence[History] = ()  # if this stands for a setting, the runs that it is the mean of

    @property
    def members(self) -> Sequence[History]:
        """The runs whose curves are drawn for this one."""
        return self.seeds or [self]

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
        if status := self.figures.get("failure") or self.figures.get("status"):
            return status
        if self.finished:
            return "finished"
        if self.model_parts or self.rows["anytime"]:
            return "exported, no score yet"
        if "progress" in self.last_step:
            return f"{self.last_step['progress']:.0%} trained"
        return "training" if self.last_step else "no step yet"


def seed_groups(runs: Sequence[History]) -> list[list[int]]:
    """The runs' numbers, with those together that differ only in seed."""
    groups = defaultdict(list)
    for number, run in enumerate(runs):
        groups[run.group].append(number)
    return list(groups.values())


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


def with_nans(value: Any) -> Any:
    """JSON has no NaN or infinity, so the script logs them as null."""
    if isinstance(value, dict):
        return {key: with_nans(inner) for key, inner in value.items()}
    return math.nan if value is None else value


def history_of(run: StoredRun, name: str, group: str) -> History:
    rows, damaged_lines = run.read_metrics()
    for event in "step", "validation":
        rows[event] = list(map(with_nans, rows[event]))
    parts = model_parts(run)
    scores = {LOGGED_SCORES[row["label"]]: row.get("bpb") for row in rows["score"] if row.get("label") in LOGGED_SCORES}

    problems = [f"{file} is damaged, and is left out" for file in run.damaged_files]
    if damaged_lines:
        problems.append(f"{METRICS}: left out {len(damaged_lines)} damaged line(s), from line {damaged_lines[0]} on")
    if parts is None:
        problems.append(f"{MODEL}: the artifact is truncated or damaged")
    return History(name, run.finished, rows, scores | run.figures, parts or {}, problems, group)


def group_names(runs: Sequence[StoredRun]) -> dict[str, str]:
    """For each run, the first of its setting. Runs that repeat a seed may differ in any way, so each stands alone."""
    names: dict[str, str] = {}
    for group in settings.seed_groups(runs):
        stand_alone = settings.repeats_a_seed(group)
        names |= {str(run): str(run if stand_alone else group[0]) for run in group}
    return names


def read_histories(folders: Sequence[Path]) -> list[History]:
    """Each run is named by what its path does not share with the others', and a record's by its seed as well."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    runs = []
    for path in paths:
        is_foreign = is_record(path) and FORMAT_KEY not in read_submission(path)
        require(not is_foreign, f"{path} is another project's record: `elt verify` reads those")
        runs += read_runs(path)
    groups = group_names(runs)
    histories = []
    for run in runs:
        name = run.folder.relative_to(shared)
        if run.record_seed is not None:
            name /= f"seed{run.record_seed}"
        histories.append(history_of(run, str(name), groups[str(run)]))
    return histories
