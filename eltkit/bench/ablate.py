"""The ablations behind the docs, as a sweep at equal wall clock. They suit a small looped preset, such as `cpu`."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from eltkit.arguments import add_number
from eltkit.experiments.comparison import Groups, compare_groups, scored
from eltkit.experiments.grid import Arm, Knobs, parse_words
from eltkit.experiments.sweep import add_run_options, sweep
from eltkit.runs import StoredRun
from train_elt import Config, load_config, model_cap, require, show


class Ablation(NamedTuple):
    knobs: Mapping[str, object]
    against: str = "base"
    trains: bool = True  # if not, it scores the base's artifacts


def ablations_of(cfg: Config, seconds: float) -> dict[str, Ablation]:
    width = 2 * cfg.num_heads * 8  # keeps the heads' size a multiple of 16
    third = dict(MAX_MODEL_BYTES=model_cap(cfg) // 3, MODEL_DIM=max(cfg.model_dim // 2 // width, 1) * width)
    half = dict(MAX_WALLCLOCK_SECONDS=seconds / 2)
    return {
        "base": Ablation({}),
        "no-ilsd": Ablation(dict(ILSD_WEIGHT=0)),
        "flat": Ablation(dict(L_MAX=1)),
        "no-ngram-heads": Ablation(
            dict(NGRAM_HEADS="", ATTN_WINDOW=256, TRAIN_SEQ_LEN=256, SHORT_LAYERS=cfg.short_layers[:-1])
        ),
        "layer-grain": Ablation(dict(LAYER_GRAIN=1)),
        "half-time": Ablation(half),
        "third": Ablation(third),
        "third-flat": Ablation(third | dict(L_MAX=1), "third"),
        "third-layer-grain": Ablation(third | dict(LAYER_GRAIN=1), "third"),
        "third-half-time": Ablation(third | half, "third"),
        "xsa": Ablation(dict(XSA_LAST_N=cfg.num_layers)),
        "bigram-hash": Ablation(dict(BIGRAM_VOCAB_SIZE=2048, BIGRAM_DIM=32)),
        "smear-gate": Ablation(dict(SMEAR_GATE=1)),
        "u-net": Ablation(dict(UNET="add")),
        "no-ortho-init": Ablation(dict(ORTHO_INIT=0)),
        "bigram-cache": Ablation(dict(CACHE_ENABLED=1), trains=False),
        "ttt": Ablation(dict(TTT_ENABLED=1), trains=False),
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


def effective_speed_up(full: float, halved: float, reached: float) -> float:
    """The base's time to reach a variant's score over the variant's time, taking the score as linear in log time."""
    return 2 ** ((full - reached) / (halved - full)) if halved > full else float("nan")


def mean_grain(runs: Sequence[StoredRun]) -> str:
    last = [run.read_metrics().rows["step"][-1]["layer_grain"] for run in runs]
    return ", ".join(f"{key} {statistics.fmean(row[key] for row in last):.2f}" for key in last[0])


def layer_grain_notes(groups: Groups) -> Iterator[str]:
    for base, prefix in ("base", ""), ("third", "third-"):
        grain = f"{prefix}layer-grain"
        trio = [scored(groups.get(name, ())) for name in (base, f"{prefix}half-time", grain)]
        if all(trio):
            speed_up = effective_speed_up(*(statistics.fmean(run.get("nn_bpb") for run in runs) for runs in trio))
            yield f"{grain}: effective speed-up {speed_up:.2f}×; mean λ: {mean_grain(trio[-1])}."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = " ".join(ablations_of(Config(), 1))
    parser.add_argument("settings", nargs="*", metavar="KNOB=VALUE", help="for every arm, such as DATA_PATH=DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/ablate"), help="default: %(default)s")
    parser.add_argument("--arms", nargs="+", metavar="ARM", help=f"default: all of {names}")
    add_number(parser, "--seconds", 60.0, 0.1, "of training in each run")
    add_number(parser, "--held-out", 100_000, 1, "most tokens to score")
    add_run_options(parser)


def run(args: argparse.Namespace) -> None:
    shared = {"PRESET": "cpu", "TTT_ENABLED": "0", "VAL_SPLIT": "train", "VAL_MAX_TOKENS": str(args.held_out)}
    shared |= parse_words(args.settings) | {"MAX_WALLCLOCK_SECONDS": str(args.seconds)}
    ablations = chosen(ablations_of(load_config(shared), args.seconds), args.arms)
    groups = sweep(list(arms_of(ablations, shared)), args)
    if smaller := [name for name, ablation in ablations.items() if ablation.against == "third"]:
        print(f"\n{compare_groups({name: groups[name] for name in ['third', *smaller]}, args.metric)}")
    for note in layer_grain_notes(groups):
        print(f"\n{note}")
