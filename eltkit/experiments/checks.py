"""Checking every arm of a sweep before its first run. Each is checked by its own script, in a fork that has torch."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from eltkit.errors import require, user_error
from eltkit.experiments.comparison import text_difference, token_problem
from eltkit.experiments.grid import Arm
from eltkit.experiments.in_forks import CheckedArm, Refusal, Script, check_arm, count_gpus, start_fork, variables_of
from eltkit.runs import SCRIPT, StoredRun
from eltkit.runs.folder import CONFIG, METRICS, read_figures
from eltkit.runs.launcher import fork_server
from eltkit.runs.script import chosen_script
from eltkit.runs.settings import as_words

SOURCE = "train_elt.py"
USE_VALIDATION = "add VAL_SPLIT=val to score on the validation split"


def forks(count: int, env: Mapping[str, str]) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, fork_server(), start_fork, (dict(env),))


def gpus_present() -> int:
    with forks(1, os.environ) as pool:
        return pool.submit(count_gpus).result()


def read_script(name: str) -> Script:
    path = chosen_script(name)
    return Script(path, path.read_bytes())


def check_names(arms: Sequence[Arm], variables: Sequence[set[str]]) -> None:
    """Each knob must be known to the script of some arm that sets it. Holding text out must be known to all."""
    for arm, known in zip(arms, variables, strict=True):
        problem = f"SCRIPT={arm.knobs.get('SCRIPT')} has no knob VAL_SPLIT, so it cannot hold text out of its training"
        require("VAL_SPLIT" in known or arm.knobs["VAL_SPLIT"] == "val", f"{problem} data: {USE_VALIDATION}")
    for name in sorted({name for arm in arms for name in arm.knobs} - {"SCRIPT", "VAL_SPLIT"}):
        known = set().union(*(known for arm, known in zip(arms, variables, strict=True) if name in arm.knobs))
        near = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {near[0]}?" if near else "the script's --help lists them"
        require(name in known, f"{name} is no knob: {hint}")


def fitted(arm: Arm, variables: set[str]) -> Arm:
    """An arm has no place on an axis that its script lacks."""
    varied = {name: value for name, value in arm.varied.items() if name in variables or name == "SCRIPT"}
    return dataclasses.replace(arm, varied=varied)


def notes(arms: Sequence[Arm], variables: Sequence[set[str]]) -> Iterator[str]:
    """What the user gave, and a run will not get."""
    for arm, known in zip(arms, variables, strict=True):
        if lacking := sorted(arm.knobs.keys() - known - {"SCRIPT", "VAL_SPLIT"}):
            yield f"SCRIPT={arm.knobs.get('SCRIPT', SCRIPT)} runs without {', '.join(lacking)}, which it does not have."
    if exported := {name: os.environ[name] for name in sorted(set().union(*variables) & os.environ.keys())}:
        yield f"The environment's {as_words(exported)} is not used: a sweep takes knobs from its command line."


def check_unseen(checked: CheckedArm) -> None:
    """A stored model has learnt the held-out text, unless its own run held out the same."""
    artifact = checked.figures["config"]["artifact"]
    if artifact and checked.figures["val_split"] == "train":
        its_run = read_figures(Path(artifact).with_name(CONFIG)) or {}
        problem = (
            f"ARTIFACT={artifact} was not trained with VAL_SPLIT=train on this data, so it may know the held-out text"
        )
        require(its_run.get("hashes") == checked.figures["hashes"], f"{problem}: {USE_VALIDATION}")


def check_together(checked: Sequence[CheckedArm], metric: str) -> None:
    for first, second in itertools.combinations(checked, 2):
        pair = f"{first.arm.name} and {second.arm.name}"
        require(first.figures != second.figures, f"{pair} are the same setting of the same script: drop one")
        is_apart = first.arm.folder.lower() != second.arm.folder.lower()
        require(is_apart, f"{pair} would share the folder {first.arm.folder}: rename one")
        a, b = (StoredRun(Path(), False, each.figures, Path(METRICS), None) for each in (first, second))
        hint = f". If they share one, {USE_VALIDATION}" if a.get("val_split") == b.get("val_split") == "train" else ""
        difference = text_difference(a, b)
        require(not difference, f"{pair} would be scored on different text: {difference}{hint}")
        require(not token_problem(a, b, metric), f"{pair} have different tokenizers, so use val_bpb, not {metric}")


def check_each(pool: ProcessPoolExecutor, arms: Mapping[str, tuple[Arm, Script]], seed: int) -> list[CheckedArm]:
    """Names every arm that cannot work, and not only the first."""
    futures = {name: pool.submit(check_arm, arm, script, seed) for name, (arm, script) in arms.items()}
    causes: dict[str, list[str]] = {}
    for name, future in futures.items():
        if error := future.exception():
            causes.setdefault(str(error), []).append(name)
    lines = [cause if len(names) == len(arms) else f"{names[0]}: {cause}" for cause, names in causes.items()]
    require(not lines, "\n".join(lines))
    return [future.result() for future in futures.values()]


def check_arms(arms: Sequence[Arm], seed: int, metric: str, jobs: int, gpus: int) -> list[CheckedArm]:
    """The arms that are to run. Those that differ only in a knob that their script lacks become one."""
    scripts = {name: read_script(name) for name in dict.fromkeys(arm.knobs.get("SCRIPT", "") for arm in arms)}
    arm_scripts = [scripts[arm.knobs.get("SCRIPT", "")] for arm in arms]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if gpus else {}  # or a script would refuse to be checked on the CPU
    pool = forks(min(jobs, len(arms)), os.environ | hidden)
    try:
        variables = list(pool.map(variables_of, arm_scripts))
        check_names(arms, variables)
        for note in dict.fromkeys(notes(arms, variables)):
            print(note, flush=True)
        distinct = {}
        for arm, script, known in zip(arms, arm_scripts, variables, strict=True):
            distinct[fitted(arm, known).name] = fitted(arm, known), script
        checked = check_each(pool, distinct, seed)
    except Refusal as refusal:
        raise user_error(str(refusal)) from None
    finally:
        pool.shutdown(cancel_futures=True)
    for each in checked:
        check_unseen(each)
    check_together(checked, metric)
    return checked
