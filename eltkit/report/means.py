"""One history for each setting, which stands for all its seeds."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from eltkit.report.charts import finite
from eltkit.report.history import History, seed_groups
from eltkit.runs.settings import names_by_place


def mean_of(values: Sequence[Any]) -> Any:
    """Numbers are averaged, also within tables and lists. Whole numbers stay whole, and all else is the first value."""
    first = values[0]
    if all(value == first for value in values):
        return first
    if all(map(finite, values)):
        mean = statistics.fmean(values)
        return round(mean) if all(isinstance(value, int) for value in values) else mean
    if all(isinstance(value, dict) for value in values):
        return {key: mean_of([value[key] for value in values]) for key in first if all(key in v for v in values)}
    if all(isinstance(value, list) and len(value) == len(first) for value in values):
        return [mean_of(column) for column in zip(*values, strict=True)]
    return first


def mean_history(name: str, runs: Sequence[History]) -> History:
    """Runs that ended without a score are counted, and not drawn: their curves stop early, and may leave any chart."""
    statuses = Counter(run.status for run in runs)
    figures = {
        "status": ", ".join(f"{count} {status}" for status, count in statuses.items()),
        "config": {knob: value for knob, value in runs[0].config.items() if knob != "seed"},
    }
    problems = [f"{run.name}: {problem}" for run in runs for problem in run.problems]
    alive = [run for run in runs if "failure" not in run.figures]
    if not alive:
        return History(name, False, defaultdict(list), figures, {}, problems, name)
    finished = [run for run in alive if run.finished] or alive
    figures = mean_of([run.figures for run in finished]) | figures
    parts = mean_of([run.model_parts for run in finished if run.model_parts] or [{}])
    rows = defaultdict(list, step=[mean_of([run.last_step for run in finished])])  # each curve comes from the seeds
    return History(name, all(run.finished for run in runs), rows, figures, parts, problems, name, alive)


def by_setting(runs: Sequence[History]) -> list[History]:
    groups = [[runs[number] for number in numbers] for numbers in seed_groups(runs)]
    names = names_by_place([[run.name for run in group] for group in groups])
    return [mean_history(name, group) for name, group in zip(names, groups, strict=True)]
