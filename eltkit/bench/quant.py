"""Both quantization recipes at the same size: KL divergence from the float model at every exit, fill and overhead.

A RUN is a folder with a checkpoint, which holds the float weights. With none, a looped and a flat model are first
trained on the demo corpus, under runs/bench-quant.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import train_elt as elt
from eltkit.artifact import divide_bytes, read_contents
from eltkit.runs import add_run_script, launch, parse_settings
from eltkit.runs.folder import read_settings
from eltkit.runs.model import other_model, script_for, sign_in_config
from eltkit.scripts import Script, script_of
from eltkit.tables import table

# A fixed number of steps makes the same models on a fast machine and a slow one.
DEMO_RUN = (
    "PRESET=demo ITERATIONS=400 MAX_WALLCLOCK_SECONDS=0 CALIBRATION_TOKENS=8192 PPM_ENABLED=0 VAL_MAX_TOKENS=4096"
)
DEMO_MODELS = {"looped": "L_MAX=3", "flat": "L_MAX=1 MODEL_DIM=64"}
BATCH_TOKENS = 4096
MOST_TOKENS = 10_000_000
NO_TOKENIZER = "0" * 64  # in place of its hash


class Measures(NamedTuple):
    kl_bpb: np.ndarray  # from the float model, at each exit
    side_bytes: int  # all but the matrices' symbols
    over_entropy: float  # what the compressor spends on those symbols, as a share


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--bits", type=float, nargs="+", default=[3.5], help="file sizes, in bits a parameter")
    parser.add_argument("--tokens", type=int, default=32768, help="validation tokens behind each KL divergence")
    parser.add_argument("--set", nargs="+", default=[], metavar="KNOB=VALUE", help="such as CALIBRATION_TOKENS=8192")
    parser.add_argument("--full-size", action="store_true", help="only time the export and load of the golf shape")
    add_run_script(parser)


def configured(cfg: elt.Config, settings: list[str]) -> elt.Config:
    knobs = {name.lower(): elt.parse_knob(name.lower(), text) for name, text in parse_settings(settings).items()}
    cfg = dataclasses.replace(cfg, **knobs)
    elt.check_config(cfg)
    return cfg


def float_model(folder: Path, tokenizer: elt.Tokenizer, script: Script = elt) -> elt.Model:
    checkpoint = elt.read_checkpoint(folder)
    elt.require(checkpoint, f"{folder} holds no checkpoint, and so no float weights: name a training run's folder")
    cfg = script.config_from_json(read_settings(folder))
    model = script.Model(cfg)
    state = checkpoint["optimizer"]
    if "compact" in state:  # the average of its matrices has to be worked out
        optimizer = elt.CompactOptimizer(model, dataclasses.replace(cfg, optimizer_state="compact"), elt.World())
        optimizer.restore(state)
        model = optimizer.average
    else:
        model.load_state_dict(state["average"])
    model.use_tokenizer(tokenizer)
    return model.requires_grad_(False)


def batches(stream: elt.Stream, cfg: elt.Config, tokens: int, device: torch.device) -> tuple[Tensor, ...]:
    length = min(cfg.train_seq_len, len(stream) - 1)
    rows = elt.read_rows(stream, cfg.seed + 1, length, range(math.ceil(tokens / length)), device)
    return rows.split(max(BATCH_TOKENS // length, 1))


@torch.no_grad()
def divergence_nats(model: elt.Model, other: elt.Model, rows: Tensor) -> np.ndarray:
    """KL(model, other) at each exit, summed over the targets of rows [B, T + 1]."""
    tokens = rows[:, :-1]
    context = model.context(tokens)

    def exits(m: elt.Model) -> list[Tensor]:
        states = m.exits(tokens, m.shape.l_max, context)
        return [m.logits(m.finish(state, context), tokens).log_softmax(-1) for state in states]

    return np.array([(p.exp() * (p - q)).sum().item() for p, q in zip(exits(model), exits(other), strict=True)])


def measure(blob: bytes, model: elt.Model, corpus: elt.Corpus, validation: tuple[Tensor, ...]) -> Measures:
    script = script_of(model)
    loaded = script.load_model(blob).to(model.embed.weight.device)
    loaded.use_tokenizer(corpus.tokenizer)
    text_bytes = sum(corpus.tokenizer.byte_counts(row).sum() for rows in validation for row in rows.cpu().numpy())
    nats = np.sum([divergence_nats(model, loaded, rows) for rows in validation], 0)
    contents = read_contents(blob, script.layout_of(model))
    sizes = divide_bytes(blob, contents)
    side_bytes = sum(sizes[name] for name in contents.section_bytes)
    entropy_bytes = max(sum(contents.entropy_bytes.values()), 1)
    return Measures(nats / math.log(2) / text_bytes, side_bytes, (len(blob) - side_bytes) / entropy_bytes - 1)


def compare(folder: Path, args: argparse.Namespace, world: elt.World) -> None:
    script = script_for(folder, args.run_script)
    stored = script.config_from_json(read_settings(folder))
    if sign := sign_in_config(script, folder, stored):
        raise other_model(folder, sign, args.run_script)
    cfg = configured(stored, args.set)
    corpus = elt.load_corpus(cfg)
    model = float_model(folder, corpus.tokenizer, script).to(world.device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    validation = batches(corpus.val, cfg, args.tokens, world.device)
    training = batches(corpus.train, cfg, cfg.calibration_tokens, world.device)
    recipes = [dataclasses.replace(cfg, quant_recipe=recipe) for recipe in ("rowwise", "fisher")]
    calibrations = [script.calibrate(model, training, recipe, world) for recipe in recipes]
    print(f"\n{folder}: {parameters:,} parameters, L_MAX={cfg.l_max}, {cfg.calibration_tokens:,} calibration tokens\n")
    rows = []
    for bits in args.bits:
        cap = int(parameters * bits / 8)
        kl_bpb = {}
        for recipe, calibration in zip(recipes, calibrations, strict=True):
            blob = script.export_model(model, calibration, recipe, corpus.tokenizer.sha256, cap, world, elt.Log())
            found = measure(blob, model, corpus, validation)
            kl_bpb[recipe.quant_recipe] = found.kl_bpb
            sizes = f"{len(blob):,}", f"{len(blob) / cap:.2%}", f"{found.side_bytes:,}", f"{found.over_entropy:.2%}"
            rows.append([bits, recipe.quant_recipe, *sizes, *(f"{kl:.5f}" for kl in found.kl_bpb)])
        ratios = kl_bpb["fisher"] / kl_bpb["rowwise"]
        rows.append([bits, "fisher / rowwise", "", "", "", "", *(f"{ratio:.2f}" for ratio in ratios)])
    exits = [f"KL in bpb at L = {loops}" for loops in range(1, model.shape.l_max + 1)]
    print(table(["bits", "recipe", "bytes", "of cap", "side", "over entropy", *exits], rows), flush=True)


def time_full_size(settings: list[str], world: elt.World) -> None:
    """Time does not depend on training, so the weights are random and one row of random tokens calibrates."""
    cfg = configured(elt.load_config({"PRESET": "golf", "CANONICAL_PAIRS": "0"}), settings)  # no tokenizer
    model = elt.new_model(dataclasses.replace(cfg, zero_init=False, ortho_init=False)).to(world.device)
    rows = torch.randint(cfg.vocab_size, (1, min(cfg.train_seq_len, 512) + 1), device=world.device)
    calibration = elt.calibrate(model, [rows], cfg, world)
    cap = elt.model_cap(cfg)
    started = time.perf_counter()

    class Printer(elt.Log):
        def __call__(self, line: str) -> None:
            print(f"{time.perf_counter() - started:6.1f}s {line}", flush=True)

    blob = elt.export_model(model, calibration, cfg, NO_TOKENIZER, cap, world, Printer())
    exported = time.perf_counter()
    elt.load_model(blob)
    print(
        f"{sum(p.numel() for p in model.parameters()):,} parameters in {len(blob):,} bytes, {len(blob) / cap:.2%} of "
        f"the cap: export {exported - started:.1f}s, load {time.perf_counter() - exported:.1f}s"
    )


def run(args: argparse.Namespace) -> None:
    elt.require(args.tokens > 0 and all(0 < bits < 64 for bits in args.bits), "--tokens and --bits must be positive")
    elt.require(args.tokens <= MOST_TOKENS, f"--tokens {args.tokens} is over the limit of {MOST_TOKENS:,}")
    world = elt.World.join({})
    if args.full_size:
        return time_full_size(args.set, world)
    folders = args.runs or [Path("runs/bench-quant", name) for name in DEMO_MODELS]
    if not args.runs:
        for folder, knobs in zip(folders, DEMO_MODELS.values(), strict=True):
            launch(folder, parse_settings(f"{DEMO_RUN} {knobs}".split()))
    for folder in folders:
        compare(folder, args, world)
