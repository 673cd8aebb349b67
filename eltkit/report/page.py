"""The page's tables, colours and cautions, and its rendering. The template escapes every value."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import jinja2

from eltkit.report import charts
from eltkit.report.charts import Chart, finite
from eltkit.report.history import History, seed_groups
from eltkit.report.result_charts import result_charts
from eltkit.report.training_charts import layer_grain_charts, rollout_charts, training_charts
from eltkit.runs.settings import NAMING_KNOBS, as_typed, differing_knobs, script_of

SIGNATURE = '<meta name="generator" content="elt report">'
HUES = [218, 26, 158, 332, 262, 48, 190, 0]  # in degrees, for the first groups of seeds
GOLDEN_ANGLE = 137.5  # keeps any number of further hues apart
COLUMNS = {
    "val_bpb": ".4f",
    "nn_bpb": ".4f",
    "bytes_total": ",",
    "parameters": ",",
    "steps": ",",
    "train_tokens": ",",
    "train_seconds": ".1f",
    "eval_seconds": ".1f",
}
MISSING = "–"


def colors(runs: Sequence[History]) -> dict[int, tuple[int, int]]:
    """Each run's hue and lightness. Runs that differ only in seed are shades of one hue."""
    result = {}
    for index, group in enumerate(seed_groups(runs)):
        hue = HUES[index] if index < len(HUES) else round(index * GOLDEN_ANGLE) % 360
        for rank, number in enumerate(group):
            lightness = 20 + 56 * (rank + 0.5) / len(group)
            result[number] = hue, round(lightness)
    return result


def summary(run: History) -> list[str]:
    so_far = {"steps": run.last_step.get("step"), "train_seconds": run.last_step.get("seconds")}
    figures = so_far | run.figures
    return [format(figures[key], spec) if finite(figures.get(key)) else MISSING for key, spec in COLUMNS.items()]


def knobs_of(run: History) -> dict[str, str]:
    knobs = {name.upper(): as_typed(value) for name, value in run.config.items() if name not in NAMING_KNOBS}
    return script_of(run.figures) | knobs


def knob_table(runs: Sequence[History]) -> dict[str, list[str]]:
    knobs = [knobs_of(run) for run in runs]
    return {name: [each.get(name, MISSING) for each in knobs] for name in differing_knobs(knobs)}


def limits(run: History) -> Iterator[str]:
    """What a run's scores do not cover."""
    targets: int = run.figures.get("val_tokens", 0)
    if run.figures.get("val_split") == "train":
        yield f"scored on {targets:,} targets held out from the training data."
    elif run.figures.get("val_subset"):
        yield f"scored on a subset of the validation split, {targets:,} targets."
    fewest = min((row.get("tokens") or targets for row in run.anytime.values()), default=targets)
    if fewest < targets:
        yield f"the scores for each L cover {fewest:,} of the headline's {targets:,} targets."


def cautions(runs: Sequence[History]) -> Iterator[str]:
    if len({run.config.get("val_split") == "train" for run in runs if run.config}) > 1:
        yield "Only some of these runs are scored on text held out from the training data. Their scores do not compare."
    elif len({run.figures["hashes"].get("val") for run in runs if "hashes" in run.figures}) > 1:
        yield "These runs have different validation tokens. Their scores compare only if the text is the same."
    for run in runs:
        for problem in run.problems:
            yield f"{run.name}: {problem}"
    names = defaultdict(list)
    for run in runs:
        for limit in limits(run):
            names[limit].append(run.name)
    scored = sum("val_bpb" in run.figures for run in runs)
    for limit, limited in names.items():
        yield f"{'Every run' if len(limited) == scored > 1 else ', '.join(limited)}: {limit}"


def sections(runs: Sequence[History], x: str) -> dict[str, list[Chart]]:
    """The charts under their headings, without those that have nothing to show."""
    candidates: dict[str, Iterable[Chart | None]] = {
        "Result": result_charts(runs),
        "Rollouts": rollout_charts(runs, x),
        "Training": training_charts(runs, x),
        "Layer grain": layer_grain_charts(runs, x),
    }
    drawn = {heading: [chart for chart in section if chart] for heading, section in candidates.items()}
    return {heading: section for heading, section in drawn.items() if section}


def render(runs: Sequence[History], x: str, reload_seconds: float | None, comparison: object = None) -> str:
    """A sweep's `comparison` opens the page. It has `header`, `rows`, `notes` and `verdicts`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("eltkit.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        runs=runs,
        colors=colors(runs),
        columns=COLUMNS,
        summary=summary,
        cautions=list(cautions(runs)),
        sections=sections(runs, x),
        knobs=knob_table(runs),
        comparison=comparison,
        frame=charts,
        reload_seconds=reload_seconds,
        written=time.strftime("%Y-%m-%d %H:%M:%S"),
    )
