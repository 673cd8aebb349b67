"""The charts of how training went. A chart for which no run has data is None.

`x` is the key of a logged row that gives its place on the horizontal axis.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from eltkit.report.charts import Bar, Chart, Plot, Point, Series, bars, finite, plot
from eltkit.report.history import History, seed_groups
from eltkit.report.smoothing import Reading, moving_mean, spread
from eltkit.runs.folder import Row

Runs = Sequence[History]
X_LABELS = {"step": "step", "seconds": "seconds of training"}
TERMS = {"teacher": "Teacher's loss", "student": "Student's loss", "distill": "Distillation", "loss": "Total loss"}
GAUGES = {
    "lr_scale": ("Learning rate", "share of its peak"),
    "ilsd_lambda": ("λ", "the student's weight on the true token"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "peak_memory_mb": ("Memory", "peak MB of rank 0"),
}


def points_of(rows: Sequence[Row], x: str, key: str, table: str = "") -> list[Point]:
    """The values of a key of some rows, or of a key of a table in each."""
    points = []
    for row in rows:
        values = row.get(table, {}) if table else row
        if x in row and key in values:
            points.append((row[x], values[key]))
    return points


def mean_series(numbers: Sequence[int], curves: Sequence[Sequence[Point]], name: str) -> Series:
    lowest, mean, highest = spread(curves)
    return Series(numbers, mean, name, style="mean", band=lowest + highest[::-1])


def line(number: int, curves: Sequence[Sequence[Point]], name: str = "") -> Series:
    """A run's curve, or the mean and range of a setting's."""
    if len(curves) == 1:
        return Series([number], curves[0], name)
    drawable = [[(x, y) for x, y in curve if finite(x) and finite(y)] for curve in curves]
    return mean_series([number], drawable, name) if all(drawable) else Series([number], [])


def lines(runs: Runs, x: str, key: str, table: str = "", event: str = "step", name: str = "") -> list[Series]:
    """A line for each run."""
    return [
        line(number, [points_of(member.rows[event], x, key, table) for member in run.members], name)
        for number, run in enumerate(runs)
    ]


def dots(runs: Runs, x: str, key: str, event: str, name: str = "") -> Iterator[Series]:
    """The values above zero."""
    for number, run in enumerate(runs):
        rows = [row for member in run.members for row in member.rows[event] if row.get(key)]
        yield Series([number], points_of(rows, x, key), name, style="dots")


def keys_in(runs: Runs, table: str) -> list[str]:
    """Every key that a table of the runs' steps has had, in order of appearance."""
    rows = (row for run in runs for member in run.members for row in member.rows["step"])
    return list(dict.fromkeys(key for row in rows for key in row.get(table, {})))


# ---- Losses ----


def readings_of(run: History, x: str, term: str) -> list[Reading]:
    """A term's means since each row before. Version 0.1.0 logged only the last batch.

    A mean is placed at the middle of its steps. At their end, a run that logs seldom would seem to lag.
    """
    readings = []
    previous_x = 0
    for row in run.rows["step"]:
        if x not in row or "step" not in row:
            continue
        terms = row.get("mean_terms") or row.get("terms", {})
        batches = row.get("averaged_steps") or 1
        step_width = (row[x] - previous_x) / batches
        middle = row[x] if batches == 1 else row[x] - step_width * (batches - 1) / 2
        if term in terms:
            readings.append(Reading(row["step"], middle, terms[term], batches))
        previous_x = row[x]
    return readings


def smoothed(readings: Sequence[Reading]) -> list[Point]:
    return moving_mean([reading for reading in readings if finite(reading.loss) and finite(reading.x)])


def loss_series(group: Sequence[int], readings: Sequence[Sequence[Reading]]) -> Iterator[Series]:
    """For runs that differ only in seed: what each logged, each one's moving mean, and the spread of those means."""
    curves = {}
    for number in group:
        logged = [(reading.x, reading.loss) for reading in readings[number]]
        curve = smoothed(readings[number])
        if curve != logged:
            yield Series([number], logged, "as logged", style="batches")
        if curve:
            curves[number] = curve
    for number, curve in curves.items():
        yield Series([number], curve, style="seed" if len(curves) > 1 else "line")
    if len(curves) > 1:
        yield mean_series(list(curves), list(curves.values()), "and its other seeds, mean")


def loss_chart(runs: Runs, x: str, term: str) -> Plot | None:
    readings = [readings_of(run, x, term) for run in runs]
    if any(run.seeds for run in runs):
        curves = [[smoothed(readings_of(member, x, term)) for member in run.members] for run in runs]
        series = [line(number, of_setting) for number, of_setting in enumerate(curves)]
    else:
        series = [each for group in seed_groups(runs) for each in loss_series(group, readings)]
    styles = {each.style for each in series if each.points}
    caption = ["nats a token"] if term in TERMS else []
    if "batches" in styles:
        averaged = any(reading.batches > 1 for of_run in readings for reading in of_run)
        caption.append("dots: as logged" if averaged else "dots: single batches")
        caption.append("lines: their moving mean")
    if "mean" in styles:
        caption.append("bold line and band: the seeds' mean and range")
    title = TERMS.get(term, f"Loss term: {term}")
    return plot(title, "; ".join(caption), X_LABELS[x], series, "after opening")


def loss_charts(runs: Runs, x: str) -> Iterator[Plot | None]:
    for term in dict.fromkeys([*TERMS, *keys_in(runs, "mean_terms"), *keys_in(runs, "terms")]):
        yield loss_chart(runs, x, term)
    yield plot("Validation", "bits per byte", X_LABELS[x], lines(runs, x, "bpb", event="validation"))


# ---- The optimizer and the machine ----


def recent_speeds(run: History, x: str) -> list[Point]:
    """Tokens a second since the row before. The script logs the mean since step 1, which would hide a slowdown."""
    if "finetune" in run.figures:  # its steps differ in size, so it logs each stretch's own speed
        return points_of(run.rows["step"], x, "tokens_per_second")
    speeds = []
    seconds_before = 0
    tokens_before = 0
    for row in run.rows["step"]:
        if {x, "seconds", "tokens_per_second"} <= row.keys() and row["seconds"] > seconds_before:
            tokens = row["seconds"] * row["tokens_per_second"]
            speeds.append((row[x], (tokens - tokens_before) / (row["seconds"] - seconds_before)))
            seconds_before = row["seconds"]
            tokens_before = tokens
    return speeds


def throughput_chart(runs: Runs, x: str) -> Plot | None:
    series = [line(number, [recent_speeds(member, x) for member in run.members]) for number, run in enumerate(runs)]
    return plot("Throughput", "tokens a second", X_LABELS[x], series, "from zero")


def depth_chart(runs: Runs, x: str) -> Plot | None:
    series = [*lines(runs, x, "loops", name="teacher"), *dots(runs, x, "student_depth", "step", "student")]
    return plot("Depths", "line: the teacher's passes; dots: the student's", X_LABELS[x], series, "from zero")


def checkpoint_chart(runs: Runs, x: str) -> Plot | None:
    y = "seconds" if x == "step" else "step"
    return plot("Checkpoints", X_LABELS[y], X_LABELS[x], dots(runs, x, y, "checkpoint"), "from zero")


# ---- The page's sections ----


def training_charts(runs: Runs, x: str) -> Iterator[Chart | None]:
    yield from loss_charts(runs, x)
    for key, (title, caption) in GAUGES.items():
        yield plot(title, caption, X_LABELS[x], lines(runs, x, key), "from zero")
    yield throughput_chart(runs, x)
    yield depth_chart(runs, x)
    yield checkpoint_chart(runs, x)


def rollout_charts(runs: Runs, x: str) -> Iterator[Chart | None]:
    for key in keys_in(runs, "rollouts"):
        title = key.replace("_", " ").capitalize()
        yield plot(title, "mean over a step's samples", X_LABELS[x], lines(runs, x, key, "rollouts"))


def layer_grain_charts(runs: Runs, x: str) -> Iterator[Chart | None]:
    latest = defaultdict(list)
    for number, run in enumerate(runs):
        for name, weight in run.last_step.get("layer_grain", {}).items():
            if finite(weight):
                latest[name].append(Bar(number, 1, weight, f"{weight:.3f}"))
    yield bars("Layer-grain weights", "at the last logged step; each starts at 1", latest)

    series = []
    for name in keys_in(runs, "layer_grain"):
        series += lines(runs, x, name, "layer_grain", name=name)
    yield plot("Layer-grain weights in training", "a line for each layer and pass", X_LABELS[x], series)
