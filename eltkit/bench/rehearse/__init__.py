"""Rehearse a whole run as rank 0 of 8 on a null GPU, whose kernels do nothing, and write a JSON report.

It needs a CUDA build of torch and no GPU. It fails on a crash, a recompile on the clock or a sync in a plain step.
Knobs come from the environment too. Without DATA_PATH it uses the demo corpus, cut to the lengths of web pages.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from eltkit.bench.gpu import CHALLENGE_GPUS, DEMO_KNOBS
from eltkit.bench.rehearse import driver
from eltkit.bench.rehearse.report import REPORT, summary
from eltkit.outputs import staged_file
from eltkit.runs import parse_settings
from train_elt import require

KNOBS = dict(
    PRESET="golf",
    ITERATIONS="60",  # enough for several steps of every kind
    MAX_WALLCLOCK_SECONDS="3600",  # so that a busy machine takes the same steps
    KEEP_BEST="0",  # the challenge's text never repeats, so no step of its run stops for a check
    ORTHO_INIT="0",  # it takes seconds, and no value matters
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KNOB=VALUE", help="such as PRESET=sp8192-ppm")
    parser.add_argument(
        "--out", type=Path, default=Path(time.strftime("runs/gpu-rehearse-%Y%m%d-%H%M%S.json")), help="the report"
    )
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path("runs/gpu-rehearse-cache"),
        help="where the graphs of training are kept; scoring always compiles anew (default: %(default)s)",
    )
    parser.add_argument("--steps-only", action="store_true", help="stop after the last step of training")


def run_environment(args: argparse.Namespace) -> dict[str, str]:
    given = {name: value for name, value in os.environ.items() if value} | parse_settings(args.settings)
    given.pop("CUDA_VISIBLE_DEVICES", None)
    require(not (args.steps_only and given.get("ARTIFACT")), "ARTIFACT takes no step: unset it, or drop --steps-only")
    fixed = dict(
        WORLD_SIZE=str(CHALLENGE_GPUS),
        LOCAL_WORLD_SIZE=str(CHALLENGE_GPUS),
        OMP_NUM_THREADS="1",  # as torchrun sets it
        TORCHINDUCTOR_COMPILE_THREADS="1",
        # What was tuned on the null GPU must stay out of a real one's caches.
        TORCHINDUCTOR_CACHE_DIR=str(args.cache.absolute()),
        TRITON_CACHE_DIR=str(args.cache.absolute() / "triton"),
    )
    return KNOBS | ({} if given.get("DATA_PATH") else DEMO_KNOBS) | given | fixed


def rehearse(environment: dict[str, str], steps_only: bool) -> bytes:
    """The report. The run's folder is not kept: its weights and scores are not real, and must not pass for a run's."""
    command = [sys.executable, "-m", f"{__name__}.rank", *(["--steps-only"] if steps_only else [])]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        preloading = driver.build(folder)
        print("The null GPU computes nothing, so every loss and score below means nothing.", flush=True)
        status = subprocess.run(command, env=environment | preloading | {"OUT_DIR": str(folder / "run")}).returncode
        require(status == 0, f"the rehearsal ended with status {status} and wrote no report")
        return (folder / "run" / REPORT).read_bytes()


def run(args: argparse.Namespace) -> None:
    environment = run_environment(args)
    driver.require_cuda_build()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with staged_file(args.out, args.force) as file:
        file.write_bytes(rehearse(environment, args.steps_only))
    report = json.loads(args.out.read_bytes())
    print(f"\n{summary(report)}\nThe report is in {args.out}.")
    require(not report["failures"], "; ".join(report["failures"]))
