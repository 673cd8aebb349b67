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
from typing import Any

import numpy as np
import torch
from torch import Tensor

import train_elt as elt
from eltkit.artifact import ideal_bytes, model_byte_breakdown
from eltkit.runs import launch, parse_settings

# A fixed number of steps makes the same models on a fast machine and a slow one.
DEMO_RUN = (
    "PRESET=demo ITERATIONS=400 MAX_WALLCLOCK_SECONDS=0 CALIBRATION_TOKENS=8192 PPM_ENABLED=0 VAL_MAX_TOKENS=4096"
)
DEMO_MODELS = {"looped": "L_MAX=3", "flat": "L_MAX=1 MODEL_DIM=64"}
BATCH_TOKENS = 4096
SIDE_INFORMATION = "header", "step sizes", "spreads", "small parameters"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--bits", type=float, nargs="+", default=[3.5], help="file sizes, in bits a parameter")
    parser.add_argument("--tokens", type=int, default=32768, help="validation tokens behind each KL divergence")
    parser.add_argument("--set", nargs="+", default=[], metavar="KNOB=VALUE", help="such as CALIBRATION_TOKENS=8192")
    parser.add_argument("--full-size", action="store_true", help="only time the export and load of the golf shape")


def configured(cfg: elt.Config, settings: list[str]) -> elt.Config:
    knobs = {name.lower(): elt.parse_knob(name.lower(), text) for name, text in parse_settings(settings).items()}
    elt.check_config(cfg := dataclasses.replace(cfg, **knobs))
    return cfg


def float_model(folder: Path) -> elt.Model:
    checkpoint = elt.read_checkpoint(folder)
    elt.require(checkpoint, f"{folder} holds no checkpoint, and so no float weights: name a training run's folder")
    model = elt.Model(elt.read_config(folder)).requires_grad_(False)
    model.load_state_dict(checkpoint["optimizer"]["average"])
    return model


def batches(stream: elt.Stream, cfg: elt.Config, tokens: int, device: torch.device) -> tuple[Tensor, ...]:
    length = min(cfg.train_seq_len, len(stream) - 1)
    rows = elt.read_rows(stream, cfg.seed + 1, length, range(-(-tokens // length)), device)
    return rows.split(max(BATCH_TOKENS // length, 1))


@torch.no_grad()
def divergence_nats(model: elt.Model, other: elt.Model, rows: Tensor) -> np.ndarray:
    """KL(model, other) at each exit, summed over the targets of rows [B, T + 1]."""
    tokens = rows[:, :-1]
    context = model.context(tokens)

    def exits(m: elt.Model) -> list[Tensor]:
        return [m.logits(m.finish(x, context)).log_softmax(-1) for x in m.exits(tokens, m.shape.l_max, context)]

    return np.array([(p.exp() * (p - q)).sum().item() for p, q in zip(exits(model), exits(other), strict=True)])


def measure(blob: bytes, model: elt.Model, corpus: elt.Corpus, validation: tuple[Tensor, ...]) -> dict[str, Any]:
    loaded = elt.load_model(blob).to(model.embed.weight.device)
    text_bytes = sum(corpus.tokenizer.byte_counts(row).sum() for rows in validation for row in rows.cpu().numpy())
    nats = np.sum([divergence_nats(model, loaded, rows) for rows in validation], 0)
    side = sum(size for name, size in model_byte_breakdown(blob).items() if name in SIDE_INFORMATION)
    entropy = ideal_bytes(elt.unpack(*elt.read_payload(blob, None))[0]).sum()
    return {"kl": nats / math.log(2) / text_bytes, "side": side, "excess": (len(blob) - side) / max(entropy, 1) - 1}


def compare(folder: Path, args: argparse.Namespace, world: elt.World) -> None:
    model, cfg = float_model(folder).to(world.device), configured(elt.read_config(folder), args.set)
    corpus, parameters = elt.load_corpus(cfg), sum(p.numel() for p in model.parameters())
    validation = batches(corpus.val, cfg, args.tokens, world.device)
    rows = batches(corpus.train, cfg, cfg.calibration_tokens, world.device)
    recipes = [dataclasses.replace(cfg, quant_recipe=recipe) for recipe in ("rowwise", "fisher")]
    calibrations = [elt.calibrate(model, rows, recipe, world) for recipe in recipes]
    print(f"\n{folder}: {parameters:,} parameters, L_MAX={cfg.l_max}, {cfg.calibration_tokens:,} calibration tokens")
    print("bits  recipe        bytes   of cap      side  over entropy  KL in bpb at L = 1, 2, ...")
    for bits in args.bits:
        cap, divergences = int(parameters * bits / 8), []
        for recipe, calibration in zip(recipes, calibrations, strict=True):
            blob = elt.export_model(model, calibration, recipe, corpus.tokenizer.sha256, cap, world, elt.Log())
            row = measure(blob, model, corpus, validation)
            divergences.append(row["kl"])
            sizes = f"{len(blob):10,} {len(blob) / cap:8.2%} {row['side']:9,} {row['excess']:13.2%}"
            print(f"{bits:<5} {recipe.quant_recipe:8} {sizes} ", *(f"{kl:.5f}" for kl in row["kl"]), flush=True)
        print(f"{bits:<5} {'fisher / rowwise':52} ", *(f"{ratio:7.2f}" for ratio in divergences[1] / divergences[0]))


def time_full_size(settings: list[str], world: elt.World) -> None:
    """Time does not depend on training, so the weights are random and one row of random tokens calibrates."""
    cfg = configured(elt.load_config({"PRESET": "golf"}), settings)
    model = elt.new_model(dataclasses.replace(cfg, zero_init=False, ortho_init=False)).to(world.device)
    model.dtype = elt.compute_dtype(cfg, world.device)
    rows = torch.randint(cfg.vocab_size, (1, min(cfg.train_seq_len, 512) + 1), device=world.device)
    calibration, cap, started = elt.calibrate(model, [rows], cfg, world), elt.model_cap(cfg), time.perf_counter()

    class Printer(elt.Log):
        def __call__(self, line: str) -> None:
            print(f"{time.perf_counter() - started:6.1f}s {line}", flush=True)

    blob = elt.export_model(model, calibration, cfg, elt.sha256(b""), cap, world, Printer())
    exported = time.perf_counter()
    elt.load_model(blob)
    print(
        f"{sum(p.numel() for p in model.parameters()):,} parameters in {len(blob):,} bytes, {len(blob) / cap:.2%} of "
        f"the cap: export {exported - started:.1f}s, load {time.perf_counter() - exported:.1f}s"
    )


def run(args: argparse.Namespace) -> None:
    elt.require(args.tokens > 0 and all(0 < bits < 64 for bits in args.bits), "--tokens and --bits must be positive")
    world = elt.World.join({})
    if args.full_size:
        return time_full_size(args.set, world)
    folders = args.runs or [Path("runs/bench-quant", name) for name in DEMO_MODELS]
    if not args.runs:
        for folder, knobs in zip(folders, DEMO_MODELS.values(), strict=True):
            launch(folder, parse_settings(f"{DEMO_RUN} {knobs}".split()))
    for folder in folders:
        compare(folder, args, world)
