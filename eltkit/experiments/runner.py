"""Running a sweep's runs side by side, and saying how they are doing. Each ends with a result or a failure.json."""

from __future__ import annotations

import functools
import math
import re
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from eltkit.experiments.in_forks import CheckedArm, run_script
from eltkit.experiments.slots import Slot
from eltkit.experiments.sweep_folder import SCRIPTS, run_folder, write, write_object
from eltkit.runs.folder import FAILURE, MODEL, read_run
from eltkit.runs.launcher import fork

OUTPUT = "output.log"  # all that a run printed, its errors too
QUIET_SECONDS = 30  # the longest time without a line of progress
DIVERGENCE = re.compile(r"diverged|NaN or infinity|not finite")  # in the script's errors


@dataclass(frozen=True)
class Job:
    """One run."""

    checked: CheckedArm
    seed: int
    out: Path

    def __str__(self) -> str:
        return f"{self.checked.arm.name}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return run_folder(self.out, self.checked.arm, self.seed)

    @property
    def script(self) -> Path:
        """The sweep's own copy, so that the user can go on editing theirs."""
        return self.out.absolute() / SCRIPTS / f"{self.checked.script.sha256[:12]}.py"

    @property
    def trained_in(self) -> Path:
        return run_folder(self.out, self.checked.arm.rescores or self.checked.arm, self.seed)

    @property
    def env(self) -> dict[str, str]:
        artifact = {"ARTIFACT": str(self.trained_in / MODEL)} if self.checked.arm.rescores else {}
        return self.checked.env | artifact | {"SEED": str(self.seed), "OUT_DIR": str(self.folder), "RESUME": "1"}

    @property
    def is_over(self) -> bool:
        """A run that diverged would do so again. Any other failure may have been the machine's."""
        return read_run(self.folder).status in ("finished", "diverged")


class Started(NamedTuple):
    job: Job
    slot: Slot
    process: BaseProcess
    at: float
    output_bytes: int  # that earlier starts printed


# ---- One run ----


def start(job: Job, slot: Slot) -> Started:
    job.folder.mkdir(parents=True, exist_ok=True)
    (job.folder / FAILURE).unlink(missing_ok=True)
    output = job.folder / OUTPUT
    output.touch()
    output_bytes = output.stat().st_size
    process = fork(functools.partial(run_script, job.script, slot, output), job.env | slot.env, output, slot.threads)
    return Started(job, slot, process, time.monotonic(), output_bytes)


def cause_of_end(printed: str, status: int) -> str:
    """The script's own error, or the last line of a traceback, or else the status."""
    if errors := re.findall(r"^error: (.*)", printed, re.MULTILINE):
        return errors[-1]
    if status < 0:
        return f"ended by a signal ({signal.strsignal(-status)})"
    raised = re.findall(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", printed, re.MULTILINE)
    return raised[0] if raised else f"ended with status {status} and no result"


def conclude(started: Started) -> str:
    """Note why an ended run has no score, if it has none. Returns its outcome in words."""
    job = started.job
    run = read_run(job.folder)
    bpb = run.get("val_bpb")
    if run.finished and isinstance(bpb, float) and math.isfinite(bpb):
        return f"val_bpb {bpb:.4f} after {duration(time.monotonic() - started.at)}"
    printed = (job.folder / OUTPUT).read_bytes()[started.output_bytes :].decode(errors="replace")
    cause = "val_bpb is not finite" if run.finished else cause_of_end(printed, started.process.exitcode or 0)
    failure = "diverged" if DIVERGENCE.search(cause) else "failed"
    known = {key: job.checked.figures[key] for key in ("script_sha256", "hashes")}
    config = job.checked.figures["config"] | {"seed": job.seed}
    write_object(job.folder / FAILURE, {"failure": failure, "cause": cause, **known, "config": config})
    return f"{failure}: {cause}"


def stop(running: Sequence[Started]) -> None:
    """SIGTERM lets a run end its step and save a checkpoint."""
    for started in running:
        started.process.terminate()
    for started in running:
        started.process.join()


# ---- Progress ----


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def share_trained(job: Job) -> float:
    steps = read_run(job.folder).read_metrics().rows["step"]
    return steps[-1].get("progress", 0) if steps else 0


@dataclass
class Progress:
    total: int
    done: int
    seconds: list[float]  # that each run of this start took

    def time_left(self, running: Sequence[Started], slots: int) -> str:
        if not self.seconds or self.done == self.total:
            return ""
        each = sum(self.seconds) / len(self.seconds)
        spent = sum(min(time.monotonic() - started.at, each) for started in running)
        left = self.total - self.done
        return f" (about {duration((each * left - spent) / min(slots, left))} left)"

    def say(self, text: str, running: Sequence[Started], slots: int) -> None:
        print(f"[{self.done}/{self.total}] {text}{self.time_left(running, slots)}", flush=True)


# ---- All runs ----


def copy_scripts(jobs: Sequence[Job]) -> None:
    for path, source in {job.script: job.checked.script.source for job in jobs}.items():
        path.parent.mkdir(exist_ok=True)
        write(path, source)


def next_job(waiting: Sequence[Job], running: Sequence[Started]) -> Job | None:
    """One that scores another's artifact has to wait for it."""
    busy = {started.job.folder for started in running}
    return next((job for job in waiting if job.trained_in not in busy), None)


def run_jobs(jobs: Sequence[Job], slots: Sequence[Slot], after_each: Callable[[], None]) -> None:
    """Run those that are not over, in order. No run outlives the call."""
    waiting = [job for job in jobs if not job.is_over]
    progress = Progress(len(jobs), len(jobs) - len(waiting), [])
    if progress.done:
        progress.say("done already", [], len(slots))
    copy_scripts(waiting)
    free = list(slots)
    running: list[Started] = []
    try:
        while waiting or running:
            while free and (job := next_job(waiting, running)):
                waiting.remove(job)
                running.append(start(job, free.pop(0)))
            if not wait([started.process.sentinel for started in running], QUIET_SECONDS):
                shares = (f"{started.job}: {share_trained(started.job):.0%} trained" for started in running)
                progress.say("; ".join(shares), running, len(slots))
            for started in [started for started in running if not started.process.is_alive()]:
                running.remove(started)
                free.append(started.slot)
                progress.done += 1
                progress.seconds.append(time.monotonic() - started.at)
                progress.say(f"{started.job}: {conclude(started)}", running, len(slots))
                after_each()
    finally:
        stop(running)
