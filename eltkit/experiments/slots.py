"""Dividing this machine into slots, each of which holds one run at a time."""

from __future__ import annotations

import os
from dataclasses import dataclass

import joblib

from eltkit.errors import require
from eltkit.tables import counted


@dataclass(frozen=True)
class Slot:
    threads: int  # of each rank
    ranks: int
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    cores: tuple[int, ...]  # that its run is kept to; none: any

    def __str__(self) -> str:
        if self.gpus:
            return counted(len(self.gpus), "GPU")
        threads = counted(self.threads, "thread")
        return threads if self.ranks == 1 else f"{self.ranks} ranks of {threads}"

    @property
    def env(self) -> dict[str, str]:
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        return {"OMP_NUM_THREADS": str(self.threads), **visible}


def cores_present() -> int:
    """Within this process's affinity and its container's quota."""
    return joblib.cpu_count()


def most_jobs(gpus: int, ranks: int) -> int:
    """The runs that fit at once with no two on one GPU, or without GPUs on one core."""
    require(not gpus or ranks <= gpus, f"--ranks {ranks} is over the {counted(gpus, 'GPU')} here: lower it")
    return max((gpus or cores_present()) // ranks, 1)


def gpu_names(gpus: int) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")][:gpus] if visible else list(map(str, range(gpus)))


def divide_machine(jobs: int, ranks: int, gpus: int, is_timed: bool) -> list[Slot]:
    """Equal slots. Timed runs get cores of their own, so that one's compiler never slows another's steps."""
    most = most_jobs(gpus, ranks)
    problem = f"--jobs {jobs} is over the {most} that fit here, and runs with a time limit would slow one another"
    require(jobs <= most or not is_timed, f"{problem}: lower it, or compare at equal --steps")
    threads = max(cores_present() // (jobs * ranks), 1)
    names = gpu_names(gpus)
    cores = sorted(os.sched_getaffinity(0)) if is_timed and hasattr(os, "sched_getaffinity") else []  # only on Linux
    share = len(cores) // jobs
    slots = []
    for number in range(jobs):
        first_gpu = number % most * ranks
        own_gpus = names[first_gpu : first_gpu + ranks]
        own_cores = cores[number * share : (number + 1) * share]
        slots.append(Slot(threads, ranks, tuple(own_gpus), tuple(own_cores)))
    return slots
