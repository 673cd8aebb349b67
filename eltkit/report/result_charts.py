"""The charts of what a run achieved. A chart for which no run has data is None."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from eltkit.report.charts import Bar, Bars, Chart, Plot, Point, Series, bars, finite, plot
from eltkit.report.history import History
from eltkit.runs.folder import Row

STAGES = {
    "pre_quant_bpb": "float model",
    "quant_bpb": "quantized",
    "nn_bpb": "quantized, sliding",
    "ttt_bpb": "test-time training",
    "val_bpb": "mixer and cache",
}
MICROSECONDS = 1e6  # in a second


def stages(runs: Sequence[History]) -> Bars | None:
    rows: dict[str, list[Bar]] = {name: [] for name in STAGES.values()}
    for number, run in enumerate(runs):
        before = None
        for key, name in STAGES.items():
            bpb = run.figures.get(key)
            is_off = bpb == before and key != "quant_bpb"  # a stage that is off repeats the last score
            if is_off or not finite(bpb):
                continue
            if before is None:
                rows[name].append(Bar(number, bpb, bpb, f"{bpb:.4f}"))
            else:
                rows[name].append(Bar(number, before, bpb, f"{bpb:.4f}", f"{bpb - before:+.4f}"))
            before = bpb
    return bars("From the float model to the headline", "bits per byte", rows)


def scored_depths(run: History) -> list[tuple[int, Row]]:
    return [(loops, row) for loops, row in sorted(run.anytime.items()) if finite(row.get("bpb"))]


def depth_label(run: History, loops: int) -> str:
    return f"L={loops}*" if loops > run.config.get("l_max", loops) else f"L={loops}"


def with_footnote(caption: str, series: Sequence[Series]) -> str:
    has_star = any(label.endswith("*") for each in series for label in each.labels.values())
    return f"{caption}; * an untrained depth" if has_star else caption


def layers_run(config: Row, loops: int) -> int | None:
    """For a run of version 0.1.0, which did not log it."""
    if not {"num_layers", "loop_start", "loop_end", "l_max"} <= config.keys():
        return None
    layers = config["num_layers"]
    looped_layers = config["loop_end"] - config["loop_start"] + 1 if config["l_max"] > 1 else layers
    return layers + (loops - 1) * looped_layers


def quality_against_depth(runs: Sequence[History]) -> Plot | None:
    series = []
    for number, run in enumerate(runs):
        labels: dict[Point, str] = {}
        for loops, row in scored_depths(run):
            if layers := row.get("layers_run") or layers_run(run.config, loops):
                labels[layers, row["bpb"]] = depth_label(run, loops)
        series.append(Series([number], list(labels), style="marked", labels=labels))
    caption = with_footnote("bits per byte, network alone", series)
    return plot("Quality against depth", caption, "layers run for a token", series)


def quality_against_latency(runs: Sequence[History]) -> Plot | None:
    """Only for runs that timed their depths in turn. Version 0.1.0 timed each once, which is mostly noise.

    A point is the lower quartile, since other work on the machine only ever adds time. The median jumps when the
    machine is busy for about half of the batches.
    """
    series = []
    for number, run in enumerate(runs):
        labels = {}
        whiskers = []
        for loops, row in scored_depths(run):
            quartiles = row.get("seconds_per_token")
            if quartiles and all(map(finite, quartiles)):
                lower, _, upper = ((seconds * MICROSECONDS, row["bpb"]) for seconds in quartiles)
                labels[lower] = depth_label(run, loops)
                whiskers.append((lower, upper))
        series.append(Series([number], list(labels), style="marked", labels=labels, whiskers=whiskers))
    caption = "bits per byte; dot and bar: lower to upper quartile"
    return plot("Quality against latency", with_footnote(caption, series), "microseconds a token, in batches", series)


def byte_shares(runs: Sequence[History]) -> Bars | None:
    rows = defaultdict(list)
    for number, run in enumerate(runs):
        parts = dict(run.model_parts)
        if parts and "bytes_code" in run.figures:
            parts["code"] = run.figures["bytes_code"]
        total = sum(parts.values())
        for name, size in parts.items():
            rows[name].append(Bar(number, 0, size, f"{size:,}", f"{size / total:.1%}"))

    def largest(name: str) -> float:
        return max(bar.end for bar in rows[name])

    largest_first = {name: rows[name] for name in sorted(rows, key=largest, reverse=True)}
    return bars("Where the bytes went", "bytes on disk", largest_first, from_zero=True)


def result_charts(runs: Sequence[History]) -> list[Chart | None]:
    return [stages(runs), quality_against_depth(runs), quality_against_latency(runs), byte_shares(runs)]
