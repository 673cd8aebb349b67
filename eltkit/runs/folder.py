"""What the files of a run's folder or of a record say. A run may be writing them, or may have died at any point.

Settings are given as they were stored. Only the script's `config_from_json` knows what they mean today.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from eltkit.errors import require, user_error

CONFIG = "config.json"
LOG = "train.log"
METRICS = "metrics.jsonl"
SCHEDULE = "schedule.json"
TRAINING = "training.json"
MODEL = "model.elt"
TOKENIZER = "tokenizer.model"
RESULT = "result.json"
ADAPTER = "adapter.json"  # in place of a model, a fine-tuning of a Hugging Face model leaves these two
ADAPTER_WEIGHTS = "adapter.safetensors"
FAILURE = "failure.json"  # a sweep leaves it in a run that ended without a score
RUN_FILES = (FAILURE, CONFIG, METRICS, TRAINING, MODEL, RESULT)  # all that the reader opens in a run's folder

SUBMISSION = "submission.json"
FORMAT_KEY = "elt_format"  # what tells our submission.json from other projects'
FORMAT = 1

NESTED_FIGURES = ("config", "hashes", "anytime")

Row = dict[str, Any]
Submission = Mapping[str, Any]


class Metrics(NamedTuple):
    rows: defaultdict[str, list[Row]]  # by event
    damaged_lines: list[int]  # from 1


@dataclass(frozen=True)
class StoredRun:
    """One training run: that of a run's folder, or one seed of a record."""

    folder: Path
    finished: bool
    figures: Row  # as much of result.json as is known, with the settings under "config"
    metrics_path: Path  # which need not exist
    model_path: Path | None  # None before the export, and for the seeds whose artifact a record does not keep
    record_seed: int | None = None
    damaged_files: list[str] = field(default_factory=list)  # these are left out of `figures`

    def __str__(self) -> str:
        return str(self.folder) if self.record_seed is None else f"{self.folder} (seed {self.record_seed})"

    def get(self, key: str) -> Any:
        """The figure at a dotted key such as `hashes.val` or `config.seed`, or None."""
        value: Any = self.figures
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    @property
    def status(self) -> str:
        """One of finished, unfinished, diverged and failed."""
        return self.figures.get("failure") or ("finished" if self.finished else "unfinished")

    def read_metrics(self) -> Metrics:
        metrics = Metrics(defaultdict(list), [])
        lines = self.metrics_path.read_bytes().split(b"\n") if self.metrics_path.exists() else []
        for number, line in enumerate(lines, 1):
            row = json_object(line)
            is_being_written = number == len(lines)  # it has no end yet
            if row and isinstance(row.get("event"), str):
                metrics.rows[row["event"]].append(row)
            elif line.strip() and not is_being_written:
                metrics.damaged_lines.append(number)
        return metrics


def json_object(data: bytes) -> Row | None:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def name_in_record(name: str, seed: int | str) -> str:
    """What a record calls one seed's copy of a run's file: train.log becomes train_seed7.log."""
    stem, extension = name.split(".")
    return f"{stem}_seed{int(seed)}.{extension}"


# ---- Finding runs ----


def is_record(folder: Path) -> bool:
    return (folder / SUBMISSION).exists()


def is_run(folder: Path) -> bool:
    """Many other folders have a config.json or a train.log, so neither is enough alone."""
    has_started = (folder / CONFIG).is_file() and (folder / LOG).is_file()
    return has_started or any((folder / name).is_file() for name in (METRICS, RESULT, FAILURE, SUBMISSION))


def is_adapter(path: Path | str) -> bool:
    """Whether it names a fine-tuning of a Hugging Face model, finished or not."""
    folder = folder_of(Path(path))
    if not folder.is_dir():
        return False
    has_files = (folder / ADAPTER).exists() or (folder / ADAPTER_WEIGHTS).exists()
    return has_files or read_run(folder).get("finetune.base_sha256") is not None


def is_finished(folder: Path) -> bool:
    """A run ends with its result. Fine-tuning has none, and ends with its model."""
    if "finetune" in (read_figures(folder / CONFIG) or {}):
        return (folder / MODEL).exists() or (folder / ADAPTER_WEIGHTS).exists()
    return (folder / RESULT).exists() or is_record(folder)


def folder_of(path: Path) -> Path:
    """A run or a record may be named by one of its files."""
    is_ours = path.name in (*RUN_FILES, SUBMISSION, ADAPTER, ADAPTER_WEIGHTS)
    return path.parent if is_ours and not path.is_dir() else path


def find_runs(path: Path, depth: int = 2) -> list[Path]:
    """The folder of the run or record at a path, or else of those up to `depth` folders below it."""
    folder = folder_of(path) if path.exists() else path
    if is_run(folder):
        return [folder]
    below = (inner for level in range(1, depth + 1) for inner in folder.glob("*/" * level))
    return sorted(filter(is_run, below))


# ---- Reading them ----


def read_figures(path: Path) -> Row | None:
    """One JSON file of a run: empty if it is yet to be written, and None if it is damaged."""
    try:
        figures = json_object(path.read_bytes())
    except FileNotFoundError:
        return {}
    if figures is None or not all(isinstance(figures.get(key, {}), dict) for key in NESTED_FIGURES):
        return None
    return figures


def read_run(folder: Path) -> StoredRun:
    """The run of a folder that is no record."""
    finished = is_finished(folder)  # asked first, so that a run that ends meanwhile is not finished without its result
    figures: Row = {}
    damaged_files = []
    for name in FAILURE, CONFIG, TRAINING, RESULT:
        found = read_figures(folder / name)
        if found is None:
            damaged_files.append(name)
        else:
            figures |= found
    model_path = folder / MODEL if (folder / MODEL).exists() else None
    return StoredRun(folder, finished, figures, folder / METRICS, model_path, damaged_files=damaged_files)


def read_submission(folder: Path) -> Submission:
    path = folder / SUBMISSION
    require(path.is_file(), f"{folder} holds no {SUBMISSION}: name a record's folder")
    try:
        submission = json.loads(path.read_bytes())
    except ValueError as error:
        raise user_error(f"{path} is no JSON: {error}") from None
    require(isinstance(submission, dict), f"{path} holds no JSON object")
    require(submission.get(FORMAT_KEY, FORMAT) == FORMAT, f"{path} has another {FORMAT_KEY} than {FORMAT}: update elt")
    return submission


def record_seed(folder: Path, submission: Submission, seed: int, result: Row) -> StoredRun:
    """Of another project's record, only the seed and its results are understood."""
    is_ours = FORMAT_KEY in submission
    settings = submission["config"] if is_ours else {}
    layout = submission.get("layout", {}) if is_ours else {}  # version 0.1.0 kept none
    has_model = is_ours and seed == submission["artifact_seed"] and (folder / MODEL).exists()
    return StoredRun(
        folder,
        finished=True,
        figures={**layout, **result, "config": {**settings, "seed": seed}},
        metrics_path=folder / name_in_record(METRICS, seed),
        model_path=folder / MODEL if has_model else None,
        record_seed=seed,
    )


def read_runs(folder: Path) -> list[StoredRun]:
    """The run of a folder, or a run for each seed of a record."""
    if not is_record(folder):
        return [read_run(folder)]
    submission = read_submission(folder)
    try:
        results = submission["seed_results"]
        return [record_seed(folder, submission, int(seed), result) for seed, result in results.items()]
    except (KeyError, TypeError, ValueError, AttributeError):
        lack = 'has no "seed_results" with a result for each seed'
        problem = "is damaged: `elt verify` says how" if FORMAT_KEY in submission else lack
        raise user_error(f"{folder / SUBMISSION} {problem}") from None


def read_settings(folder: Path) -> Row:
    """The settings of a run, or those that the seeds of a record share."""
    path = folder / (SUBMISSION if is_record(folder) else CONFIG)
    require(path.is_file(), f"{folder} holds no {CONFIG}: name the folder of a run")
    stored = read_submission(folder) if is_record(folder) else read_figures(path)
    if not stored or not isinstance(stored.get("config"), dict):
        raise user_error(f"{path} is damaged")
    return stored["config"]
