"""The page's tables and cautions, and its rendering. The template escapes every value."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

import jinja2

from eltkit.report import charts
from eltkit.report.history import History
from eltkit.report.panels import sections
from train_elt import show

SIGNATURE = '<meta name="generator" content="elt report">'
COLORS = ["#2f6fdb", "#e0701a", "#1a9c6b", "#c9427f", "#8660d1", "#a88a00", "#1599b3", "#7d8590"]
COLUMNS = {
    "val_bpb": ".4f", "nn_bpb": ".4f", "bytes_total": ",", "parameters": ",", "steps": ",", "train_tokens": ",",
    "train_seconds": ".1f", "eval_seconds": ".1f",
}  # fmt: skip
NAMING_KNOBS = {"run_id", "out_dir", "resume"}  # these differ between any two runs


def color(number: int) -> str:
    return COLORS[number] if number < len(COLORS) else f"hsl({number * 137.5 % 360:.0f} 55% 50%)"


def summary(run: History) -> list[str]:
    figures = {"steps": run.last_step.get("step"), "train_seconds": run.last_step.get("seconds"), **run.figures}
    return [format(figures[key], spec) if charts.finite(figures.get(key)) else "–" for key, spec in COLUMNS.items()]


def differing_knobs(runs: Sequence[History]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for run in runs for name in run.config if name not in NAMING_KNOBS)
    table = {name: [show(run.config.get(name, "–")) for run in runs] for name in names}
    return {
        name.upper(): values
        for name, values in table.items()
        if len({value for value, run in zip(values, runs, strict=True) if run.config}) > 1
    }


def cautions(runs: Sequence[History]) -> Iterator[str]:
    if len({run.figures["hashes"].get("val") for run in runs if "hashes" in run.figures}) > 1:
        yield "These runs have different validation tokens. Their scores compare only if the text is the same."
    for run in runs:
        yield from (f"{run.name}: {problem}" for problem in run.problems)
        targets: int = run.figures.get("val_tokens", 0)
        if run.figures.get("val_subset"):
            yield f"{run.name}: scored on a subset of the validation split, {targets:,} targets."
        if (fewest := min((row.get("tokens") or targets for row in run.anytime.values()), default=targets)) < targets:
            yield f"{run.name}: the scores for each L cover {fewest:,} of the headline's {targets:,} targets."


def render(runs: Sequence[History], x: str, reload_seconds: float | None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("eltkit.report", "."), autoescape=True, undefined=jinja2.StrictUndefined,
        trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    return templates.get_template("page.html").render(
        runs=runs, columns=COLUMNS, summary=summary, knobs=differing_knobs(runs), cautions=list(cautions(runs)),
        sections=sections(runs, x), frame=charts, color=color, reload_seconds=reload_seconds,
        written=time.strftime("%Y-%m-%d %H:%M:%S"),
    )  # fmt: skip
