"""Ablations at equal wall clock with paired seeds, scored on text held out from the training data.

The same command goes on after an interruption. The arms suit a small looped preset, such as `cpu`.
"""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from eltkit import stats
from eltkit.arguments import add_seeds
from eltkit.prepare.shards import append_tokens
from eltkit.runs import clean_environment, launch, parse_settings, read_runs
from eltkit.tables import number, table
from train_elt import Config, Corpus, World, check_config, load_config, model_cap, prepare, require, write_file

Results = dict[int, Any]  # result.json by seed


class Arm(NamedTuple):
    knobs: Mapping[str, object]
    against: str = "base"
    trains: bool = True  # if not, it scores the artifact of the arm that it is against


def arms_of(cfg: Config, seconds: float) -> dict[str, Arm]:
    width = 2 * cfg.num_heads * 8  # keeps the heads' size a multiple of 16
    third = dict(MAX_MODEL_BYTES=model_cap(cfg) // 3, MODEL_DIM=max(cfg.model_dim // 2 // width, 1) * width)
    half = dict(MAX_WALLCLOCK_SECONDS=seconds / 2)
    return {
        "base": Arm({}),
        "no-ilsd": Arm(dict(ILSD_WEIGHT=0)),
        "flat": Arm(dict(L_MAX=1)),
        "no-ngram-heads": Arm(
            dict(NGRAM_HEADS="", ATTN_WINDOW=256, TRAIN_SEQ_LEN=256, SHORT_LAYERS=cfg.short_layers[:-1])
        ),
        "layer-grain": Arm(dict(LAYER_GRAIN=1)),
        "half-time": Arm(half),
        "third": Arm(third),
        "third-flat": Arm(third | dict(L_MAX=1), "third"),
        "third-layer-grain": Arm(third | dict(LAYER_GRAIN=1), "third"),
        "third-half-time": Arm(third | half, "third"),
        "xsa": Arm(dict(XSA_LAST_N=cfg.num_layers)),
        "bigram-hash": Arm(dict(BIGRAM_VOCAB_SIZE=2048, BIGRAM_DIM=32)),
        "smear-gate": Arm(dict(SMEAR_GATE=1)),
        "u-net": Arm(dict(UNET="add")),
        "no-ortho-init": Arm(dict(ORTHO_INIT=0)),
        "bigram-cache": Arm(dict(CACHE_ENABLED=1), trains=False),
        "ttt": Arm(dict(TTT_ENABLED=1), trains=False),
    }


def hold_out(corpus: Corpus, tokens: int, folder: Path) -> None:
    """Write a dataset whose validation split is the last documents of the training split."""
    last = corpus.train.shards[-1]
    ours = sorted(folder.glob("held_*.bin"))
    is_source = any(Path(name).parent.resolve() == folder.resolve() for name in corpus.val.names)
    is_free = ours or not any(folder.glob("*"))
    require(is_free and not is_source, f"{folder} holds data that the held-out split would replace: name another --out")
    require(len(last) > 2 * tokens, f"--held-out {tokens} is over half of the last training shard: lower it")
    starts = np.flatnonzero(last[: len(last) - tokens + 1] == corpus.tokenizer.bos_id)
    cut = starts[-1] if len(starts) and starts[-1] >= len(last) // 2 else len(last) - tokens
    folder.mkdir(parents=True, exist_ok=True)
    for old in ours:
        old.unlink()
    for index, name in enumerate(corpus.train.names[:-1]):
        (folder / f"held_train_{index:06d}.bin").symlink_to(Path(name).resolve())
    append_tokens(folder / f"held_train_{len(corpus.train.names) - 1:06d}.bin", last[:cut], cut)
    append_tokens(folder / "held_val_000000.bin", last[cut:], len(last) - cut)
    write_file(folder / "tokenizer.model", corpus.tokenizer.proto)


def take_cores(shares: list[np.ndarray]) -> None:
    """Keep this thread's runs on cores of their own, so that one run's compiler never slows another's steps."""
    if hasattr(os, "sched_setaffinity"):  # only Linux has it
        os.sched_setaffinity(0, shares.pop().tolist())


def sample(results: Results, *keys: str) -> dict[int, float]:
    return {seed: result[keys[0]][keys[1]] if keys[1:] else result[keys[0]] for seed, result in results.items()}


def mean(results: Results, *keys: str) -> float:
    return statistics.fmean(sample(results, *keys).values())


def arm_row(name: str, arm: Arm, results: Mapping[str, Results]) -> list[str]:
    runs = results[name]
    steps = f"{mean(runs, 'steps'):.0f}" if arm.trains else ""
    scores = [f"{bpb:.4f}" for bpb in (mean(runs, "bpb_by_loops", "1"), mean(runs, "nn_bpb"), mean(runs, "val_bpb"))]
    if name == arm.against:
        return [name, steps, *scores, "", "", ""]
    change = stats.difference(sample(results[arm.against], "val_bpb"), sample(runs, "val_bpb"))
    with_error = f"{change.mean:+.4f} ± {number(change.standard_error, '.4f')}"
    return [name, steps, *scores, arm.against, with_error, number(change.p_nonzero(), ".3f")]


def arms_table(arms: Mapping[str, Arm], results: Mapping[str, Results]) -> str:
    header = "arm", "steps", "at L = 1", "nn_bpb", "val_bpb", "against", "change ± s.e.", "paired p"
    return table(header, [arm_row(name, arms[name], results) for name in results])


def effective_speed_up(base: Results, halved: Results, variant: Results) -> float:
    """The base's time to reach the variant's score over the variant's time, taking the score as linear in log time."""
    full, half, reached = (mean(results, "nn_bpb") for results in (base, halved, variant))
    return 2 ** ((full - reached) / (half - full)) if half > full else float("nan")


def layer_grain_notes(results: Mapping[str, Results], out: Path) -> list[str]:
    notes = []
    for base, prefix in ("base", ""), ("third", "third-"):
        if {f"{prefix}half-time", name := f"{prefix}layer-grain"} <= results.keys():
            speed_up = effective_speed_up(results[base], results[f"{prefix}half-time"], results[name])
            runs = [run for seed in results[name] for run in read_runs(out / name / f"seed{seed}")]
            last = [run.read_metrics().rows["step"][-1]["layer_grain"] for run in runs]
            weights = ", ".join(f"{key} {statistics.fmean(row[key] for row in last):.2f}" for key in last[0])
            notes.append(f"\n{name}: effective speed-up {speed_up:.2f}×; mean λ: {weights}.")
    return notes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KNOB=VALUE", help="for every arm, such as DATA_PATH=DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/ablate"), help="default: %(default)s")
    parser.add_argument("--arms", nargs="+", metavar="ARM", help=f"default: all of {' '.join(arms_of(Config(), 1))}")
    add_seeds(parser, "1,2,3", "every arm is run with each")
    parser.add_argument("--seconds", type=float, default=60, help="of training in each run (default: %(default)s)")
    parser.add_argument("--held-out", type=int, default=100_000, help="tokens to score (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the cores equally (default: 1)")


def chosen_arms(arms: Mapping[str, Arm], asked: list[str] | None) -> dict[str, Arm]:
    """Those that were asked for, with those that they are compared against."""
    for name in asked or ():
        require(name in arms, f"--arms {name}: choose from {', '.join(arms)}")
    wanted = {"base", *(asked or arms)}
    wanted |= {arms[name].against for name in wanted}
    return {name: arm for name, arm in arms.items() if name in wanted}


def run_arms(
    arms: Mapping[str, Arm], knobs: Mapping[str, object], cores: list[int], args: argparse.Namespace
) -> dict[str, Results]:
    shares = np.split(np.array(cores[len(cores) % args.jobs :]), args.jobs)
    threads = {"OMP_NUM_THREADS": len(shares[0])} if args.jobs > 1 else {}

    def run_one(job: tuple[str, int]) -> Any:
        name, seed = job
        arm = arms[name]
        settings = {**knobs, **threads, **arm.knobs, "SEED": seed}
        if not arm.trains:
            settings["ARTIFACT"] = args.out / arm.against / f"seed{seed}" / "model.elt"
        result = launch(args.out / name / f"seed{seed}", settings, quiet=True)
        print(f"{name}, seed {seed}: nn_bpb {result['nn_bpb']:.4f}, val_bpb {result['val_bpb']:.4f}", flush=True)
        return result

    results: dict[str, Results] = {name: {} for name in arms}
    with ThreadPoolExecutor(args.jobs, initializer=take_cores, initargs=(shares,)) as pool:
        for trains in True, False:  # the others need these artifacts
            jobs = [(name, seed) for seed in args.seeds for name, arm in arms.items() if arm.trains == trains]
            for (name, seed), result in zip(jobs, pool.map(run_one, jobs), strict=True):
                results[name][seed] = result
    return results


def run(args: argparse.Namespace) -> None:
    require(min(args.seconds, args.held_out, args.jobs) > 0, "--seconds, --held-out and --jobs must be positive")
    cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    require(args.jobs <= len(cores), f"--jobs {args.jobs} is over the {len(cores)} cores here: lower it")
    knobs: dict[str, Any] = {"PRESET": "cpu", "TTT_ENABLED": "0", **parse_settings(args.settings)}
    cfg, corpus, _ = prepare(knobs, World())
    arms = chosen_arms(arms_of(cfg, args.seconds), args.arms)
    knobs |= dict(DATA_PATH=args.out / "data", TOKENIZER_PATH="", MAX_WALLCLOCK_SECONDS=args.seconds)
    for arm in arms.values():  # now, and not when its turn comes
        check_config(load_config(clean_environment({**knobs, **arm.knobs})))
    hold_out(corpus, args.held_out, args.out / "data")
    results = run_arms(arms, knobs, cores, args)
    print("", arms_table(arms, results), *layer_grain_notes(results, args.out), sep="\n")
