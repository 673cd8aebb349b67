"""A sandbox that judges one program after another. The package `sandboxed` is what runs in it.

bubblewrap gives it no network, no environment, no other process and nothing to write to. Its only files are Python,
without installed packages, and the system's libraries.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eltkit.errors import require, user_error

PACKAGE = "eltkit.finetune.sandboxed"
KIT = "/kit"  # where the sandbox imports that from
SYSTEM_LIBRARIES = "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"
PYTHON = Path(vars(sys)["_base_executable"]).resolve()  # not that of a virtual environment
PYTHON_HOME = Path(sys.base_prefix).resolve()
PYTHON_LIBRARIES = PYTHON_HOME / sys.platlibdir
VARIABLES = {"PYTHONHOME": PYTHON_HOME, "LD_LIBRARY_PATH": PYTHON_LIBRARIES, "PYTHONHASHSEED": 0, "PYTHONUTF8": 1}
REFUSAL = "--verifier python never runs a response outside a sandbox"


def mounts() -> Iterator[str]:
    for path in map(str, (*SYSTEM_LIBRARIES, PYTHON_LIBRARIES, PYTHON)):
        yield from ("--ro-bind-try", path, path)
    for path in filter(os.path.isdir, site.getsitepackages([str(PYTHON_HOME)])):
        yield from ("--tmpfs", path, "--remount-ro", path)
    yield from ("--ro-bind", str(Path(__file__).with_name("sandboxed")), str(Path(KIT, *PACKAGE.split("."))))
    yield from ("--dev-bind", os.devnull, os.devnull)
    yield from ("--remount-ro", "/")


def command_line(seconds: int, megabytes: int) -> list[str]:
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise user_error(f"{REFUSAL}, which needs Linux and bubblewrap: install it, as by `apt install bubblewrap`")
    isolation = "--unshare-all --unshare-user --cap-drop ALL --hostname sandbox --new-session --die-with-parent"
    variables = [word for name, value in VARIABLES.items() for word in ("--setenv", name, str(value))]
    program = [str(PYTHON), "-S", "-B", "-m", PACKAGE, str(seconds), str(megabytes)]
    return [bwrap, *isolation.split(), *mounts(), *variables, "--chdir", KIT, *program]


class Sandbox:
    """It ends with the thread that made it."""

    def __init__(self, seconds: int, megabytes: int) -> None:
        self.process: Any = subprocess.Popen(
            command_line(seconds, megabytes),
            env={},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # a signal that asks the trainer to finish its step must spare it
        )

    def verdict(self, job: str) -> str:
        """The word passed or failed, or why the job's tests can judge no response."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"!{job}\n".encode())
            self.process.stdin.flush()
        if line := self.process.stdout.readline():
            return line.decode().strip()
        complaint = self.process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise user_error(f"{REFUSAL}, and its sandbox does not work: {complaint or 'it was killed'}")

    def check(self) -> None:
        job = json.dumps({"programs": ["one = 1"], "names": ["one"], "preamble": "", "tests": "assert one == 1"})
        problem = "its limits cannot be set there: it needs a kernel with seccomp, and a --memory-limit within `ulimit`"
        require(self.verdict(job) == "passed", f"{REFUSAL}, and {problem}")

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
