"""Starting a script in a process of its own, with exactly the knobs that are given.

`launch` starts a new interpreter, as the challenge does. Importing torch takes that some seconds, so callers with many
short runs use `fork`, which copies a server that has imported torch and has done nothing else.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import ForkServerContext
from multiprocessing.process import BaseProcess
from pathlib import Path

from eltkit.errors import require
from eltkit.runs.folder import Row, read_run

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def installed_script() -> Path:
    spec = importlib.util.find_spec("train_elt")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("No module named 'train_elt'", name="train_elt")
    return Path(spec.origin)


SCRIPT = installed_script()


def knob_variables() -> dict[str, str]:
    """Every variable that sets a knob, with that knob's own variable."""
    from train_elt import KNOBS, SYNONYMS

    return {name.upper(): name.upper() for name in KNOBS} | SYNONYMS


def parse_settings(words: Iterable[str]) -> dict[str, str]:
    """KNOB=VALUE words from a command line, under the knobs' own names. A repeated word takes its last value."""
    variables = knob_variables()
    given = {}
    for word in words:
        name, equals, value = word.partition("=")
        is_knob = equals and name.upper() in variables
        require(is_knob, f"{name} is no KNOB=VALUE: `python -m train_elt --help` lists them")
        given[name.upper()] = value
    settings = {}
    for name, value in given.items():
        knob = variables[name]
        require(given.get(knob, value) == value, f"{name} and {knob} are one knob, and differ: set one")
        settings[knob] = value
    return settings


def clean_environment(knobs: Mapping[str, object], other_knobs: Iterable[str] = ()) -> dict[str, str]:
    """This process's environment with exactly these knobs set, so that none leaks in from the shell.

    `other_knobs` names the knobs of a script other than the installed one, which must not leak in either.
    """
    from train_elt import show

    dropped = {name.upper() for name in (*knob_variables(), *other_knobs)}
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {name.upper(): show(value) for name, value in knobs.items()}


def launch_command(script: Path = SCRIPT, ranks: int = 1) -> list[str]:
    torchrun = [*TORCHRUN, f"--nproc_per_node={ranks}"] if ranks > 1 else []
    return [sys.executable, *torchrun, str(script)]


def launch(
    folder: Path,
    knobs: Mapping[str, object],
    script: Path = SCRIPT,
    ranks: int = 1,
    quiet: bool = False,
    cwd: Path = Path(),
    other_knobs: Iterable[str] = (),
) -> Row:
    """Run a script into a folder, or go on with the run that is there, and return what its result.json holds.

    Relative paths in `folder` and `knobs` start at `cwd`.
    """
    env = clean_environment({**knobs, "OUT_DIR": folder, "RESUME": 1}, other_knobs)
    command = launch_command(script.absolute(), ranks)
    status = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.DEVNULL if quiet else None).returncode
    require(status == 0, f"the run in {cwd / folder} ended with status {status}")
    run = read_run(cwd / folder)
    require(run.finished and not run.damaged_files, f"the run in {run} ended without a result")
    return run.figures


# ---- Forks ----


def fork_server() -> ForkServerContext:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # which torch's optimizers import
    return context


def adopt(env: Mapping[str, str], threads: int) -> None:
    """Make this fork what a new interpreter with these variables would be."""
    import torch

    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = []
    torch.set_num_threads(threads)  # OMP_NUM_THREADS was read when the server started


def follow_parent() -> None:
    """Leave Ctrl-C to the process that asked for this fork, and get SIGTERM when that is gone, even by SIGKILL."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def work_in_fork(work: Callable[[], None], env: Mapping[str, str], output: Path, threads: int) -> None:
    adopt(env, threads)
    with output.open("a") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    work()


def fork(work: Callable[[], None], env: Mapping[str, str], output: Path, threads: int = 1) -> BaseProcess:
    """Start `work`, which must be picklable, in a process with these variables. What it prints is added to `output`."""
    process = fork_server().Process(target=work_in_fork, args=(work, env, output, threads))
    process.start()
    return process
