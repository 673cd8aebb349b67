"""What a sweep's forks do with a script: check an arm, or run it.

Every fork imports this module anew, so it must not import SciPy or anything else that is slow to import.
"""

from __future__ import annotations

import dataclasses
import fcntl
import functools
import hashlib
import os
import runpy
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from eltkit.experiments.grid import Arm
from eltkit.experiments.slots import Slot
from eltkit.runs import clean_environment, launch_command
from eltkit.runs.folder import Row
from eltkit.runs.launcher import adopt, follow_parent


@dataclass(frozen=True)
class Script:
    """A script as it was when the sweep began. Its user may be editing the file by now."""

    path: Path
    source: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()


@dataclass(frozen=True)
class CheckedArm:
    arm: Arm
    script: Script
    env: dict[str, str]  # all that its runs' environment has, but for their seeds and places
    figures: Row  # as much of result.json as is known before a run

    @property
    def is_timed(self) -> bool:
        return self.figures["config"]["max_wallclock_seconds"] > 0


class Refusal(Exception):
    """A fork's word that a script or an arm cannot work."""


# ---- Checking ----


def start_fork(env: Mapping[str, str]) -> None:
    follow_parent()
    adopt(env, threads=1)


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def describe(error: BaseException) -> str:
    """Each script has its own class of UserError. Any other error is a fault in the script, so it keeps its place."""
    if type(error).__name__ == "UserError":
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"


@functools.cache
def module_of(script: Script) -> Any:
    module = ModuleType(f"script_{script.sha256}")
    module.__file__ = str(script.path)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    try:
        exec(compile(script.source, script.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise Refusal(f"SCRIPT={script.path} cannot be loaded: {describe(error)}") from None
    for name in "KNOBS", "World", "Log", "Validation", "prepare":
        if not hasattr(module, name):
            raise Refusal(f"SCRIPT={script.path} has no `{name}`: name a copy of train_elt.py")
    return module


def variables_of(script: Script) -> set[str]:
    module = module_of(script)
    return {*(name.upper() for name in module.KNOBS), *getattr(module, "SYNONYMS", ())}


def check_arm(arm: Arm, script: Script, seed: int) -> CheckedArm:
    """All that the script checks before step 1, and the text that it would score."""
    module = module_of(script)
    variables = variables_of(script)
    env = clean_environment({name: arm.knobs[name] for name in arm.knobs.keys() & variables}, variables)
    world = module.World()
    try:
        cfg, corpus, hashes = module.prepare(env | {"SEED": str(seed)}, world)
        byte_counts = module.Validation(cfg, corpus, world, module.Log()).byte_counts
    except (Exception, SystemExit) as error:
        raise Refusal(describe(error)) from None
    figures = {
        "script_sha256": script.sha256,
        "config": dataclasses.asdict(cfg),
        "hashes": hashes,
        "val_split": getattr(cfg, "val_split", "val"),
        "val_bytes": int(byte_counts.sum()),
        "val_tokens": len(byte_counts),
        "val_subset": len(byte_counts) < len(corpus.val) - 1,
    }
    return CheckedArm(arm, script, env, figures)


# ---- Running ----


def run_in_new_interpreter(script: Path, ranks: int) -> None:
    """CUDA does not survive a fork, and several ranks need torchrun."""
    process = subprocess.Popen(launch_command(script, ranks))
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
    sys.exit(status if status >= 0 else 128 - status)


def run_script(script: Path, slot: Slot, output: Path) -> None:
    follow_parent()
    if slot.cores:
        os.sched_setaffinity(0, slot.cores)
    # The lock is never released, and ends with the process. A run of a killed sweep may still be saving its checkpoint.
    fcntl.flock(os.open(output, os.O_RDONLY), fcntl.LOCK_EX)
    if slot.gpus or slot.ranks > 1:
        run_in_new_interpreter(script, slot.ranks)
    else:
        runpy.run_path(str(script), run_name="__main__")
