"""A record's folder: its files, its tracks, and the figures of its submission.json."""

import hashlib
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

README = "README.md"
PACKED = "train_gpt.py"
SOURCE = "train_elt.py"
REQUIREMENTS = "requirements.txt"

FINEWEB_LEAST_BYTES = 151_000_000  # of its whole validation split; each tokenizer counts a few more
MOST_RANKS = 64  # each is a process


class Limits(NamedTuple):
    bytes_total: float = math.inf
    bytes_model: float = math.inf
    train_seconds: float = math.inf
    eval_seconds: float = math.inf


CHALLENGE = "10min_16mb"
TRACKS = {
    CHALLENGE: Limits(16_000_000, math.inf, 600, 600),
    "cpu": Limits(16_000_000, 300_000, 300, 300),
    "elastic": Limits(16_000_000, 100_000),
    "demo": Limits(16_000_000, 300_000, 120, 120),
    "open": Limits(),
}


def sha256(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def configured_limits(config: Mapping[str, Any]) -> Limits:
    """The limits that a run's own settings impose."""
    return Limits(
        bytes_total=config["max_artifact_bytes"] or math.inf,
        bytes_model=config["max_model_bytes"] or math.inf,
        train_seconds=config["max_wallclock_seconds"] or math.inf,
    )


def pinned_requirements(versions: Mapping[str, str], data: Mapping[str, Any]) -> list[str]:
    """The packages that a run used at their versions, and SymPy if its sources were the text."""
    packages = {name: version for name, version in versions.items() if name != "python"}
    if "sympy" in data:
        packages["sympy"] = data["sympy"]
    # A build's label, as in 2.9.1+cu128, is unknown to PyPI.
    return [f"{name}=={version.partition('+')[0]}" for name, version in packages.items()]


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


# The SHA-256 of each train_gpt.py that this project has released: that of its records, and two of version 0.1.0.
RELEASED_SCRIPTS = {
    "cbf37edab9ecff5567e120fe6272cef5e992acbfeeb3eed13164ffd2aca3bc32",
    "0c67f2bebbaffecc01c50e3587e1cb10f97bfbd528c6aefbc359a4e8f6ed5785",
    "d3a4e0eca25d1cc8a00a76e690e68d182b24401d2b9217650e8107f8c8f8be2a",
}


def is_released(record: Path) -> bool:
    """Whether the record's packed script is this project's own code, byte for byte, and so is safe to run."""
    return sha256((record / PACKED).read_bytes()) in RELEASED_SCRIPTS
