"""A record's folder: its files, its tracks, and the figures of its submission.json."""

import json
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from train_elt import UserError, require

FORMAT_KEY, FORMAT = "elt_format", 1  # what tells our submission.json from other projects'
SUBMISSION, README = "submission.json", "README.md"
PACKED, SOURCE, MODEL, TOKENIZER = "train_gpt.py", "train_elt.py", "model.elt", "tokenizer.model"
MAX_CODE_BYTES = 35_000

Submission = Mapping[str, Any]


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


def log_name(seed: int | str) -> str:
    return f"train_seed{int(seed)}.log"


def schedule_name(seed: int | str) -> str:
    return f"schedule_seed{int(seed)}.json"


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


def read_submission(folder: Path, parse_float: Any = float) -> Submission:
    path = folder / SUBMISSION
    require(path.is_file(), f"{folder} holds no {SUBMISSION}: name a record's folder")
    try:
        submission = json.loads(path.read_bytes(), parse_float=parse_float)
    except ValueError as error:
        raise UserError(f"{path} is no JSON: {error}") from None
    require(isinstance(submission, dict), f"{path} holds no JSON object")
    require(submission.get(FORMAT_KEY, FORMAT) == FORMAT, f"{path} has another {FORMAT_KEY} than {FORMAT}: update elt")
    return submission
