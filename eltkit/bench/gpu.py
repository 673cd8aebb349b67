"""Run every phase at the challenge's shape on the GPUs present, and write a JSON report.

It uses FineWeb if `make data` has fetched it. Otherwise it uses the demo corpus, whose score means nothing.
"""

from __future__ import annotations

import argparse
import re
import time
from pathlib import Path
from typing import Any

import torch

from eltkit.bench.step import step_seconds, take_step, warm_trainer
from eltkit.runs import launch, parse_settings
from train_elt import DATASETS, Linear, Model, Pretrainer, World, require, write_json

PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}  # dense bfloat16
CHALLENGE_TARGETS = 47_851_520  # of the CaseOps split
CHALLENGE_GPUS = 8


def flops_per_token(model: Model, loops: int) -> float:
    """Of the teacher's forward and backward passes. Attention counts as causal over its window, documents aside."""
    shape, total = model.shape, float(model.embed.weight.numel())
    for layer, block in enumerate(model.blocks):
        window = min(shape.short_window if layer in shape.short_layers else shape.window, shape.train_seq_len)
        keys = window - window * (window - 1) / 2 / shape.train_seq_len if block.attention else 0
        weights = sum(module.weight.numel() for module in block.modules() if isinstance(module, Linear))
        total += (weights + 2 * keys * shape.model_dim) * (loops if layer in model.core else 1)
    return 6 * total


def attention_kernels(trainer: Pretrainer) -> list[str]:
    with torch.profiler.profile() as profile:
        take_step(trainer, 0, 1, 0)
    return sorted({event.key[:100] for event in profile.key_averages() if re.search("attention|flash|fmha", event.key)})


def one_device(knobs: dict[str, str], peak_tflops: float) -> dict[str, Any]:
    """Each kind of step on the first device alone."""
    trainer = warm_trainer(knobs, World.join({}))
    steps = {}
    for name, seconds in step_seconds(trainer, 5).items():
        speed = trainer.schedule.batch_tokens / seconds
        flops = speed * flops_per_token(trainer.model, 1 if name == "flat" else trainer.cfg.l_max)
        steps[name] = dict(
            tokens_per_second=speed, flop_utilisation=flops / peak_tflops / 1e12 if peak_tflops else None
        )
    return dict(steps_on_one_device=steps, attention_kernels=attention_kernels(trainer))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KNOB=VALUE", help="such as PRESET=sp8192-ppm")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/gpu-check-%Y%m%d-%H%M%S")))
    parser.add_argument(
        "--peak-tflops", type=float, default=0, help="of one device, if it is not an A100, H100 or H200"
    )
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU; give a small PRESET")


def run(args: argparse.Namespace) -> None:
    gpus = torch.cuda.device_count()
    require(
        gpus or args.cpu, "no CUDA GPU is visible; `elt bench gpu --cpu PRESET=tiny` rehearses the check without one"
    )
    knobs = {"PRESET": "golf", "MAX_WALLCLOCK_SECONDS": "40", "TARGET_STEPS": "250", "VAL_MAX_TOKENS": "2000000"}
    if not args.cpu and not (DATASETS / "fineweb10B_sp8192").is_dir():
        knobs["DEMO_BYTES"] = "12000000"
    knobs |= parse_settings(args.settings)
    require("ARTIFACT" not in knobs, "ARTIFACT skips the phases that this checks: unset it")
    started = time.perf_counter()
    result = launch(args.out, knobs, ranks=max(gpus, 1))
    phases = {name: result[f"{name}_seconds"] for name in ("train", "calibration", "export", "pre_quant", "eval")}
    device = result["hardware"]["device"]
    peak = args.peak_tflops or next((tflops for name, tflops in PEAK_TFLOPS.items() if name in device), 0)
    # The network's share of the headline divides among GPUs, and the mixer's, which runs beside it, does not.
    network = result["anytime"][str(result["config"]["eval_l"] or result["config"]["l_max"])]["tokens_per_second"]
    report = {
        name: result[name] for name in ("hardware", "versions", "precision", "recompiles", "batch_tokens")
    } | dict(
        tokens_per_second=result["train_tokens"] / (phases["train"] - phases["calibration"]),
        peak_memory_mb=result["train_peak_memory_mb"],
        phase_seconds=phases | dict(headline=result["headline_seconds"], whole_run=time.perf_counter() - started),
        projected_seconds_for_the_challenge_split=dict(
            network_on_eight=CHALLENGE_TARGETS / (network / max(gpus, 1) * CHALLENGE_GPUS),
            headline_on_these_devices=result["headline_seconds"] * CHALLENGE_TARGETS / result["val_tokens"],
        ),
        bytes_total=result["bytes_total"],
    )
    write_json(path := args.out / "gpu-check.json", report)  # first, so that a failure below loses none of it
    write_json(path, report | one_device(knobs, peak))
    print(path.read_text(), f"written to {path}", sep="")
    require(not result["recompiles"], f"{result['recompiles']} graphs were compiled on the clock")
