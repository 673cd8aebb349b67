"""Running a stage's process, which ends with the pipeline's."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

PR_SET_PDEATHSIG = 1


class Launch(NamedTuple):
    command: list[str]
    env: Mapping[str, str] = os.environ


def follow_parent() -> None:
    """Get SIGTERM, on which a run saves a checkpoint, even if the pipeline is ended by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def show(output: bytes) -> None:
    with contextlib.suppress(OSError):  # a closed or full output must not end a pipeline
        os.write(1, output)


def say(line: str) -> None:
    show(os.fsencode(line + "\n"))


def copy_output(child: Any, log: Path) -> None:
    with log.open("ab", buffering=0) as file:
        while block := child.stdout.read1():
            file.write(block)
            show(block)


def run_process(launch: Launch, log: Path, lock: int) -> int:
    """Returns its status, as a shell gives it. It shares `lock`, which is thus held for as long as it lives."""
    child = subprocess.Popen(
        launch.command,
        env={**launch.env, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        pass_fds=[lock],
        preexec_fn=follow_parent,
    )
    received = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        child.terminate()

    handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        with child:
            copy_output(child, log)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        return 128 + received[0]
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
