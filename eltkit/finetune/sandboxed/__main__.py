"""The sandbox's first process, which forks two more for each job: one for the response, and one for its tests.

A job is a line of JSON on the standard input, after one byte that announces it. The verdict is a line on the standard
output. This process never reads a job, so its forks inherit nothing of any test.
"""

from __future__ import annotations

import gc
import importlib
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Any

from eltkit.finetune.sandboxed.limits import Limits
from eltkit.finetune.sandboxed.sides import FAILED, examine, respond

# What solutions often import, so that no fork waits for it.
PRELOADED = "bisect cmath copy dataclasses functools hashlib heapq itertools math re statistics string typing"


def fork(work: Callable[..., None], *arguments: Any) -> int:
    if child := os.fork():
        return child
    try:
        work(*arguments)
    finally:
        os._exit(1)


def verdict_of_next_job(limits: Limits) -> bytes:
    requests_in, requests_out = os.pipe()
    replies_in, replies_out = os.pipe()
    verdict_in, verdict_out = os.pipe()
    children = [
        fork(respond, limits, requests_in, replies_out),
        fork(examine, limits, replies_in, requests_out, verdict_out),
    ]
    for descriptor in requests_in, requests_out, replies_in, replies_out, verdict_out:
        os.close(descriptor)
    in_time, _, _ = select.select([verdict_in], [], [], limits.wall_seconds)
    verdict = os.read(verdict_in, select.PIPE_BUF) if in_time else b""
    os.close(verdict_in)
    for child in children:
        os.kill(child, signal.SIGKILL)
    for child in children:
        os.waitpid(child, 0)
    return verdict or FAILED


def main() -> None:
    limits = Limits(*map(int, sys.argv[1:]))
    for name in PRELOADED.split():
        importlib.import_module(name)
    gc.freeze()  # or a collection in a fork would copy every page
    while os.read(0, 1):
        os.write(1, verdict_of_next_job(limits) + b"\n")


main()
