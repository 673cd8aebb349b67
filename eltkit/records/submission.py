"""A record's folder: its files, its tracks, and the figures of its submission.json."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from eltkit.runs.folder import FORMAT_KEY, SUBMISSION, read_submission  # noqa: F401

README = "README.md"
PACKED = "train_gpt.py"
SOURCE = "train_elt.py"
MAX_CODE_BYTES = 35_000


class Limits(NamedTuple):
    bytes_total: float = math.inf
    bytes_model: float = math.inf
    train_seconds: float = math.inf
    eval_seconds: float = math.inf


CHALLENGE = "10min_16mb"
TRACKS = {
    CHALLENGE: Limits(16_000_000, math.inf, 600, 600),
    "cpu": Limits(16_000_000, 300_000, 300, 300),
    "demo": Limits(16_000_000, 300_000, 120, 120),
    "open": Limits(),
}


def configured_limits(config: Mapping[str, Any]) -> Limits:
    """The limits that a run's own settings impose."""
    optional = (config[knob] or math.inf for knob in ("max_model_bytes", "max_wallclock_seconds"))
    return Limits(config["max_artifact_bytes"], *optional)


def headline(results: Mapping[str, Any]) -> dict[str, Any]:
    """The figures at the top of submission.json, from those of each seed."""
    runs = list(results.values())
    scores = [run["val_bpb"] for run in runs]
    machines = ("{device}; ranks: {ranks}; threads: {threads}".format(**run["hardware"]) for run in runs)
    return {
        "val_loss": statistics.fmean(run["val_loss"] for run in runs),
        "val_bpb": statistics.fmean(scores),
        "val_bpb_std": statistics.stdev(scores) if len(scores) > 1 else None,
        "seeds": list(map(int, results)),
        "bytes_total": max(run["bytes_total"] for run in runs),
        "bytes_code": max(run["bytes_code"] for run in runs),
        "hardware": " and ".join(sorted(set(machines))),
        "pytorch_version": " and ".join(sorted({run["versions"]["torch"] for run in runs})),
    }
