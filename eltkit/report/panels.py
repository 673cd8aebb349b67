"""Which charts the page has, and what goes into each. A chart for which no run has data is None."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from eltkit.report.charts import Bar, Bars, Plot, Series, bars, finite, plot
from eltkit.report.history import History, Row

Runs = Sequence[History]
X_LABELS = {"step": "step", "seconds": "seconds of training"}
TERMS = {"teacher": "Teacher's loss", "student": "Student's loss", "distill": "Distillation", "loss": "Total loss"}
CURVES = {
    "lr_scale": ("Learning rate", "share of its peak"),
    "ilsd_lambda": ("λ", "the student's weight on the true token"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "peak_memory_mb": ("Memory", "peak MB of rank 0"),
}
STAGES = {
    "pre_quant_bpb": "float model",
    "quant_bpb": "quantized",
    "nn_bpb": "quantized, sliding",
    "ttt_bpb": "test-time training",
    "val_bpb": "mixer and cache",
}

# ---- The result ----


def stages(runs: Runs) -> Bars | None:
    rows: dict[str, list[Bar]] = {name: [] for name in STAGES.values()}
    for number, run in enumerate(runs):
        before = None
        for key, name in STAGES.items():
            bpb = run.figures.get(key)
            if finite(bpb) and (bpb != before or key == "quant_bpb"):  # a stage that is off repeats the last score
                change = "" if before is None else f"{bpb - before:+.4f}"
                rows[name].append(Bar(number, bpb if before is None else before, bpb, f"{bpb:.4f}", change))
                before = bpb
    return bars("From the float model to the headline", "bits per byte", rows)


def quality_against_latency(runs: Runs) -> Plot | None:
    series = []
    for number, run in enumerate(runs):
        rows = {
            f"L={loops}": (1e6 / row["tokens_per_second"], row["bpb"])
            for loops, row in sorted(run.anytime.items())
            if finite(row.get("bpb")) and row.get("tokens_per_second")
        }
        series.append(Series(number, list(rows.values()), labels=list(rows)))
    return plot("Quality against latency", "bits per byte, network alone", "microseconds a token", series)


def byte_shares(runs: Runs) -> Bars | None:
    rows = defaultdict(list)
    for number, run in enumerate(runs):
        code = {"code": run.figures["bytes_code"]} if run.model_bytes and "bytes_code" in run.figures else {}
        parts = run.model_bytes | code
        for name, size in parts.items():
            rows[name].append(Bar(number, 0, size, f"{size:,}", f"{size / sum(parts.values()):.1%}"))
    largest_first = sorted(rows.items(), key=lambda item: -max(bar.end for bar in item[1]))
    return bars("Where the bytes went", "bytes on disk", dict(largest_first), from_zero=True)


# ---- Training ----


def curve(number: int, rows: Sequence[Row], x: str, value: Callable[[Row], Any], **style: Any) -> Series:
    return Series(number, [(row[x], y) for row in rows if x in row and (y := value(row)) is not None], **style)


def curves(runs: Runs, x: str, key: str, inside: str = "", event: str = "step", **style: Any) -> list[Series]:
    """Every run's values of a key of its rows, or of a table inside them."""
    return [
        curve(number, run.rows[event], x, lambda row: (row.get(inside, {}) if inside else row).get(key), **style)
        for number, run in enumerate(runs)
    ]


def keys(runs: Runs, inside: str) -> list[str]:
    return list(dict.fromkeys(key for run in runs for row in run.rows["step"] for key in row.get(inside, {})))


def losses(runs: Runs, x: str) -> Iterator[Plot | None]:
    for term in dict.fromkeys([*TERMS, *keys(runs, "terms")]):
        title = TERMS.get(term, f"Loss term: {term}")
        yield plot(title, "nats a token" if term in TERMS else "", X_LABELS[x], curves(runs, x, term, "terms"))
    yield plot("Validation", "bits per byte", X_LABELS[x], curves(runs, x, "bpb", event="validation"))


def recent_speed(number: int, run: History, x: str) -> Series:
    """Tokens a second since the row before. The script logs the mean since step 1, which would hide a slowdown."""
    if "finetune" in run.figures:  # its steps differ in size, so it logs each stretch's own speed
        return curve(number, run.rows["step"], x, lambda row: row.get("tokens_per_second"))
    rows = [row for row in run.rows["step"] if {x, "seconds", "tokens_per_second"} <= row.keys()]
    totals = [(0, 0), *((row["seconds"], row["seconds"] * row["tokens_per_second"]) for row in rows)]
    spans = zip(rows, itertools.pairwise(totals), strict=True)
    return Series(number, [(row[x], (n - m) / (t - s)) for row, ((s, m), (t, n)) in spans if t > s])


def depths(runs: Runs, x: str) -> Iterator[Series]:
    yield from curves(runs, x, "loops", name="teacher")
    for number, run in enumerate(runs):  # a depth of 0 is a step with no student
        yield curve(
            number, run.rows["step"], x, lambda row: row.get("student_depth") or None, name="student", joined=False
        )


def optimization(runs: Runs, x: str) -> Iterator[Plot | None]:
    label, (other,) = X_LABELS[x], X_LABELS.keys() - {x}
    for key, (title, unit) in CURVES.items():
        yield plot(title, unit, label, curves(runs, x, key), zero=True)
    yield plot("Throughput", "tokens a second", label, [recent_speed(*pair, x) for pair in enumerate(runs)], zero=True)
    yield plot("Depths", "line: the teacher's passes; dots: the student's", label, depths(runs, x), zero=True)
    saved = curves(runs, x, other, event="checkpoint", joined=False)
    yield plot("Checkpoints", X_LABELS[other], label, saved, zero=True)


def rollouts(runs: Runs, x: str) -> Iterator[Plot | None]:
    for key in keys(runs, "rollouts"):
        title = key.replace("_", " ").capitalize()
        yield plot(title, "mean over a step's samples", X_LABELS[x], curves(runs, x, key, "rollouts"))


def layer_grain(runs: Runs, x: str) -> Iterator[Plot | Bars | None]:
    rows = defaultdict(list)
    for number, run in enumerate(runs):
        for name, weight in run.last_step.get("layer_grain", {}).items():
            if finite(weight):
                rows[name].append(Bar(number, 1, weight, f"{weight:.3f}"))
    yield bars("Layer-grain weights", "at the last logged step; each starts at 1", rows)
    lines = (line for name in keys(runs, "layer_grain") for line in curves(runs, x, name, "layer_grain", name=name))
    yield plot("Layer-grain weights in training", "a line for each layer and pass", X_LABELS[x], lines)


def sections(runs: Runs, x: str) -> dict[str, list[Plot | Bars]]:
    charts: dict[str, list[Any]] = {
        "Result": [stages(runs), quality_against_latency(runs), byte_shares(runs)],
        "Rollouts": list(rollouts(runs, x)),
        "Training": [*losses(runs, x), *optimization(runs, x)],
        "Layer grain": list(layer_grain(runs, x)),
    }
    return {title: drawn for title, section in charts.items() if (drawn := list(filter(None, section)))}
