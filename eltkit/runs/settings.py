"""Which runs repeat one setting over seeds, and in what settings differ.

A setting is all but the seed that decides a run's scores: its knobs, its script and its data.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

from eltkit.runs.folder import Row, StoredRun

Setting = dict[str, str]  # values as they are typed, under the variables' names

NAMING_KNOBS = {"run_id", "out_dir", "resume"}  # these differ between any two runs
PER_SEED_KNOBS = {"seed", "artifact", "replay"}
LOGGING_KNOBS = {"checkpoint_seconds", "checkpoint_keep", "train_log_every", "val_loss_every", "save_nll"}
PLACE_KNOBS = {"data_dir", "data_path", "tokenizer_path"}  # the hashes say what was there
DIGITS = 8  # of a hash, as a setting shows it


def as_typed(value: object) -> str:
    """A stored knob's value as it is written on a command line."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value)


def as_words(setting: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())


def script_of(figures: Row) -> Setting:
    """Until a result names the script, config.json does. Version 0.1.0 named it nowhere."""
    digest = figures.get("script_sha256") or figures.get("begun_by")
    return {"SCRIPT": str(digest)[:DIGITS]} if digest else {}


def setting_of(figures: Row) -> Setting:
    """The setting that a result.json, or a part of one, describes."""
    setting = script_of(figures)
    left_out = NAMING_KNOBS | PER_SEED_KNOBS | LOGGING_KNOBS
    if hashes := figures.get("hashes"):
        setting["DATA"] = hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:DIGITS]
        left_out |= PLACE_KNOBS
    knobs = figures.get("config", {})
    return setting | {name.upper(): as_typed(value) for name, value in knobs.items() if name not in left_out}


def differing_knobs(settings: Sequence[Setting]) -> list[str]:
    """Records and other scripts lack some knobs, so a missing value is not a difference."""
    values = defaultdict(set)
    for setting in settings:
        for name, value in setting.items():
            values[name].add(value)
    return [name for name in values if len(values[name]) > 1]


def repeats_a_seed(runs: Sequence[StoredRun]) -> bool:
    return len({run.get("config.seed") for run in runs}) < len(runs)


def seed_groups(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """The runs of each setting, in order of appearance. A record is a group of its own.

    A seed that repeats hints at a difference that no file shows, so such runs are divided by their parent folder.
    """
    alike = defaultdict(list)
    for run in runs:
        record = None if run.record_seed is None else str(run.folder)
        alike[json.dumps([setting_of(run.figures), run.get("finetune"), record], sort_keys=True)].append(run)
    groups: list[list[StoredRun]] = []
    for group in alike.values():
        is_divided = repeats_a_seed(group)
        parts = defaultdict(list)
        for run in group:
            parts[run.folder.parent if is_divided else None].append(run)
        groups += parts.values()
    return groups


def names_by_place(groups: Sequence[Sequence[str]]) -> list[str]:
    """For groups of runs' paths: the folder that holds each group, or its first run if groups share folders."""
    names = [os.path.commonpath(group) for group in groups]
    if all(names) and len(set(names)) == len(names):
        return names
    return [group[0] for group in groups]
