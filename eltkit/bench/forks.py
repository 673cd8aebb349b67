"""The ranks of a run on the CPU, as forks that a benchmark or a test can reach into and signal."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch.distributed as dist

import train_elt
from eltkit.runs import clean_environment
from eltkit.runs.launcher import fork

PATIENCE_SECONDS = 900  # only a hang takes this long


def become_rank(setup: Callable[[], None] | None) -> None:
    if setup:
        setup()
    train_elt.main()


def loopback_store() -> dist.TCPStore:
    """What torchrun's agent serves to its ranks, and keeps over restarts."""
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@contextmanager
def forked(
    ranks: Sequence[Mapping[str, object]],
    output: Path,
    setup: Callable[[], None] | None = None,
    store: dist.TCPStore | None = None,
) -> Iterator[list[BaseProcess]]:
    """Start one process for each table of variables, appending what they print to `output`. None outlives the block.

    Each calls `setup`, which must be picklable, before the script's `main`.
    """
    group: dict[str, object] = dict(CUDA_VISIBLE_DEVICES="")
    if len(ranks) > 1:
        store = store or loopback_store()
        group |= dict(WORLD_SIZE=len(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=store.port)
        group |= dict(TORCHELASTIC_USE_AGENT_STORE="True")
    processes: list[BaseProcess] = []
    try:
        for rank, knobs in enumerate(ranks):
            env = clean_environment({**group, "RANK": rank, **knobs})
            processes.append(fork(functools.partial(become_rank, setup), env, output))
        yield processes
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
            process.join()


def statuses(processes: Sequence[BaseProcess]) -> list[int | None]:
    """Wait for each process. A negative status is the signal that ended it, and None is a hang."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    return [process.exitcode for process in processes]
