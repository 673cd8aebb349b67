"""Time a training step flat, looped, and looped with ILSD, and the wait from launch to the first step."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from eltkit.runs import clean_environment, launch_command, parse_settings
from eltkit.tables import table
from train_elt import Log, Plan, Pretrainer, RunFolder, Validation, World, keep_freed_memory, prepare, require


def warm_trainer(knobs: Mapping[str, str], world: World) -> Pretrainer:
    require(not knobs.get("ARTIFACT"), "ARTIFACT takes no training step: unset it")
    cfg, corpus, _ = prepare(knobs, world)
    folder = RunFolder(Path(), world)  # it saves nothing, since it is never told to train
    folder.log = Log()
    trainer = Pretrainer(cfg, folder, corpus, Validation(cfg, corpus, world, folder.log))
    trainer.warm_up()
    return trainer


def take_step(trainer: Pretrainer, step: int, plan: Plan) -> float:
    """The seconds of one whole step: reading rows, both passes, the optimizers and the average."""
    started = trainer.world.now()
    trainer.backward(trainer.batches(step), plan)
    trainer.optimizer.step(step, 0.5)
    return trainer.world.now() - started


def step_seconds(trainer: Pretrainer, repeats: int) -> dict[str, float]:
    """The median for each kind of step. The kinds take turns, so that a drift in the machine's speed reaches all."""
    times: dict[str, list[float]] = {}
    for step in range(repeats):
        last = trainer.plan(step, 1)._replace(lam=0.5)
        plans = {"flat": last._replace(loops=1, depth=0)}
        if last.loops > 1:
            plans["looped"] = last._replace(depth=0)
        if last.depth:
            plans["looped with ILSD"] = last
        for name, plan in plans.items():
            times.setdefault(name, []).append(take_step(trainer, step, plan))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def shares_of_plans(trainer: Pretrainer) -> dict[Plan, float]:
    """How often a run of ITERATIONS steps takes each kind."""
    steps = trainer.cfg.iterations
    counts = Counter(trainer.drawn_plan(step, (step + 1) / steps)._replace(lam=0.5) for step in range(steps))
    return {plan: count / steps for plan, count in counts.items()}


def mean_step_seconds(trainers: Mapping[str, Pretrainer], repeats: int) -> dict[str, float]:
    """Over each trainer's whole run, from the median of each kind of step. Here too, all take turns."""
    shares = {name: shares_of_plans(trainer) for name, trainer in trainers.items()}
    times = defaultdict(list)
    for step in range(repeats):
        for name, trainer in trainers.items():
            for plan in shares[name]:
                times[name, plan].append(take_step(trainer, step, plan))
    return {
        name: sum(share * statistics.median(times[name, plan]) for plan, share in shares[name].items())
        for name in trainers
    }


def seconds_to_first_step(knobs: Mapping[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started, env = time.perf_counter(), clean_environment({**knobs, "OUT_DIR": folder})
        with subprocess.Popen(launch_command(), env=env, stdout=subprocess.PIPE, text=True) as process:
            stepped = any(line.startswith("step:1/") for line in process.stdout or ())
            seconds = time.perf_counter() - started
            process.kill()
    require(stepped, "the run ended before its first step")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KNOB=VALUE", help="such as PRESET=cpu DATA_PATH=DIR")
    parser.add_argument("--repeats", type=int, default=30, help="steps of each kind (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    require(args.repeats > 0, f"--repeats {args.repeats}: give at least 1")
    keep_freed_memory()
    knobs = parse_settings(args.settings)
    trainer = warm_trainer(knobs, World.join({}))
    seconds = step_seconds(trainer, args.repeats)
    tokens = trainer.schedule.batch_tokens
    rows = [[kind, f"{1000 * each:.1f}", f"{tokens / each:,.0f}"] for kind, each in seconds.items()]
    print(table(["step", "ms", "tokens/s"], rows))
    if "looped with ILSD" in seconds:
        added = seconds["looped with ILSD"] / seconds["looped"] - 1
        on_average = added * trainer.cfg.ilsd_share
        print(f"\nILSD adds {added:.1%} to a step that has a student, and {on_average:.1%} to the mean step at L_MAX.")
    print(f"Launch to the end of step 1, with a warm compile cache: {seconds_to_first_step(knobs):.1f} s.")
