"""The ablations behind the docs: a sweep at equal steps, and then each arm's step timed apart.

They suit a small looped preset, such as `cpu` or `elastic`. The timing needs an idle machine, and the sweep does not.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from eltkit.arguments import add_number
from eltkit.bench.step import mean_step_seconds, warm_trainer
from eltkit.experiments.comparison import Groups, compare_groups, scored
from eltkit.experiments.grid import Arm, Knobs, parse_words
from eltkit.experiments.sweep import add_run_options, budget_knobs, sweep
from eltkit.runs import StoredRun
from eltkit.tables import number, table
from train_elt import PRESETS, Config, World, keep_freed_memory, load_config, model_cap, require, show


class Ablation(NamedTuple):
    knobs: Mapping[str, object]
    against: str = "base"
    trains: bool = True  # if not, it scores the base's artifacts


def ablations_of(cfg: Config) -> dict[str, Ablation]:
    width = 2 * cfg.num_heads * 8  # keeps the heads' size a multiple of 16
    third = dict(MAX_MODEL_BYTES=model_cap(cfg) // 3, MODEL_DIM=max(cfg.model_dim // 2 // width, 1) * width)
    half = dict(ITERATIONS=cfg.iterations // 2)
    cpu_ttt = {name.upper(): value for name, value in PRESETS["cpu"].items() if name.startswith("ttt_")}
    return {
        "base": Ablation({}),
        "no-ilsd": Ablation(dict(ILSD_WEIGHT=0)),
        "flat": Ablation(dict(L_MAX=1)),
        "no-ngram-heads": Ablation(dict(NGRAM_HEADS="")),
        "no-recall": Ablation(dict(RECALL_AFTER=-1)),
        "layer-grain": Ablation(dict(LAYER_GRAIN=1)),
        "half-steps": Ablation(half),
        "third": Ablation(third, "third"),
        "third-flat": Ablation(third | dict(L_MAX=1), "third"),
        "third-layer-grain": Ablation(third | dict(LAYER_GRAIN=1), "third"),
        "third-half-steps": Ablation(third | half, "third"),
        "xsa": Ablation(dict(XSA_LAST_N=cfg.num_layers)),
        "bigram-hash": Ablation(dict(BIGRAM_VOCAB_SIZE=2048, BIGRAM_DIM=32)),
        "smear-gate": Ablation(dict(SMEAR_GATE=1)),
        "u-net": Ablation(dict(UNET="add")),
        "no-ortho-init": Ablation(dict(ORTHO_INIT=0)),
        "bigram-cache": Ablation(dict(CACHE_ENABLED=1), trains=False),
        "ttt": Ablation(cpu_ttt, trains=False),
    }


def chosen(ablations: Mapping[str, Ablation], asked: Sequence[str] | None) -> dict[str, Ablation]:
    """Those that were asked for, with those that they are compared against."""
    for name in asked or ():
        require(name in ablations, f"--arms {name}: choose from {', '.join(ablations)}")
    wanted = {"base", *(asked or ablations)}
    wanted |= {ablations[name].against for name in wanted}
    return {name: ablation for name, ablation in ablations.items() if name in wanted}


def arms_of(ablations: Mapping[str, Ablation], shared: Knobs) -> Iterator[Arm]:
    base = Arm(shared, "base")
    for name, ablation in ablations.items():
        own = {knob: show(value) for knob, value in ablation.knobs.items()}
        yield Arm(shared | own, name, rescores=None if ablation.trains else base)


def steps_worth(full: float, halved: float, reached: float) -> float:
    """The steps in which a base would reach a score, over its own, taking the score as linear in log steps."""
    return 2 ** ((full - reached) / (halved - full)) if halved > full else math.nan


def half_steps_of(base: str) -> str:
    return "half-steps" if base == "base" else f"{base}-half-steps"


def timed(arms: Sequence[Arm], repeats: int) -> dict[str, float]:
    """The seconds of each arm's mean step."""
    keep_freed_memory()
    world = World.join({})
    trainers = {arm.name: warm_trainer(arm.knobs, world) for arm in arms}
    return mean_step_seconds(trainers, repeats)


def worth_table(ablations: Mapping[str, Ablation], groups: Groups, seconds: Mapping[str, float], metric: str) -> str:
    """The effective speed-up is the base's time to reach an arm's score, over the arm's time."""
    score = defaultdict(lambda: math.nan)
    for name, runs in groups.items():
        if len(scored(runs)) == len(runs):
            score[name] = statistics.fmean(run.get(metric) for run in runs)
    rows = []
    for name, step_seconds in seconds.items():
        base = ablations[name].against
        worth = steps_worth(score[base], score[half_steps_of(base)], score[name])
        speed_up = worth * seconds[base] / step_seconds
        rows.append([name, number(score[name], ".4f"), f"{1000 * step_seconds:.1f}", number(speed_up, ".2f")])
    return table(["arm", metric, "ms a step", "effective speed-up"], rows)


def mean_grain(runs: Sequence[StoredRun]) -> str:
    last = [run.read_metrics().rows["step"][-1]["layer_grain"] for run in runs]
    return ", ".join(f"{key} {statistics.fmean(row[key] for row in last):.2f}" for key in last[0])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = " ".join(ablations_of(Config()))
    parser.add_argument("settings", nargs="*", metavar="KNOB=VALUE", help="for every arm, such as DATA_PATH=DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/ablate"), help="default: %(default)s")
    parser.add_argument("--arms", nargs="+", metavar="ARM", help=f"default: all of {names}")
    add_number(parser, "--steps", 2000, 2, "of training in each run")
    add_number(parser, "--repeats", 20, 1, "timed steps of each kind in each arm")
    add_number(parser, "--held-out", 100_000, 1, "most tokens to score")
    add_run_options(parser)


def run(args: argparse.Namespace) -> None:
    shared = {"PRESET": "cpu", "TTT_ENABLED": "0", "VAL_SPLIT": "train", "VAL_MAX_TOKENS": str(args.held_out)}
    shared |= parse_words(args.settings) | budget_knobs(args.steps, None)
    require("SCRIPT" not in shared, "only the installed script's steps can be timed: give SCRIPT to `elt sweep`")
    ablations = chosen(ablations_of(load_config(shared)), args.arms)
    arms = list(arms_of(ablations, shared))
    groups = sweep(arms, args)
    if smaller := [name for name, ablation in ablations.items() if ablation.against == "third"]:
        print(f"\n{compare_groups({name: groups[name] for name in smaller}, args.metric)}")

    whole_runs = [arm for arm in arms if not arm.rescores and arm.knobs["ITERATIONS"] == shared["ITERATIONS"]]
    print(f"\n{worth_table(ablations, groups, timed(whole_runs, args.repeats), args.metric)}")
    for name in "layer-grain", "third-layer-grain":
        if runs := scored(groups.get(name, ())):
            print(f"\n{name}, mean λ: {mean_grain(runs)}.")
