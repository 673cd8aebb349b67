"""Run every phase at the challenge's shape on the GPUs present, and write a JSON report.

It also compares compiled gradients with eager ones. It uses FineWeb if `make data` has fetched it, with CaseOps if
that is there. Otherwise it uses the demo corpus, whose score means nothing.
"""

from __future__ import annotations

import argparse
import re
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from eltkit.bench.step import step_seconds, take_step, warm_trainer
from eltkit.runs import launch, parse_settings
from train_elt import Linear, Model, Pretrainer, World, data_folder, load_config, require, write_json

PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}  # dense bfloat16
CHALLENGE_TARGETS = 47_851_520  # of the CaseOps split
CHALLENGE_GPUS = 8
KNOBS = dict(PRESET="golf", MAX_WALLCLOCK_SECONDS="40", VAL_MAX_TOKENS="2000000")
DEMO_KNOBS = dict(DEMO_BYTES="12000000", CASEOPS_ENABLED="1")
# A compiled gradient may be this far from the reference, or this many times as far as rounding puts the eager one.
GRADIENT_TOLERANCE = 0.1
TIMES_ROUNDING = 4


def flops_per_token(model: Model, loops: int) -> float:
    """Of the teacher's forward and backward passes. Attention counts as causal over its window, documents aside."""
    shape = model.shape

    def weights(part: nn.Module) -> int:
        return sum(module.weight.numel() for module in part.modules() if isinstance(module, Linear))

    def attention(window: int) -> float:
        window = min(window, shape.train_seq_len)
        keys = window - window * (window - 1) / 2 / shape.train_seq_len
        return 2 * keys * shape.model_dim

    total = float(model.embed.weight.numel())
    for layer, block in enumerate(model.blocks):
        products = float(weights(block))
        if block.attention:
            products += attention(shape.short_window if layer in shape.short_layers else shape.window)
        if model.recall and layer == shape.recall_after:
            products += weights(model.recall) + model.recall.gates.numel() + attention(shape.window)
        total += products * (loops if layer in model.core else 1)
    return 6 * total


def attention_kernels(trainer: Pretrainer) -> list[str]:
    with torch.profiler.profile() as profile:
        take_step(trainer, 0, trainer.plan(0, 0))
    return sorted({event.key[:100] for event in profile.key_averages() if re.search("attention|flash|fmha", event.key)})


def gradients(trainer: Pretrainer, compiles: bool, dtype: torch.dtype) -> dict[str, Tensor]:
    """Of one batch, in the last kind of step that the run takes."""
    model = trainer.model
    model.compiles = compiles
    model.dtype = dtype
    model.recomputes = trainer.cfg.activation_checkpointing or not compiles  # eager, a batch needs far more memory
    model.zero_grad()
    trainer.backward(trainer.batches(0)[:1], trainer.plan(0, 1)._replace(lam=0.5))
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def relative_errors(found: dict[str, Tensor], reference: dict[str, Tensor]) -> dict[str, float]:
    """A gradient that is missing counts as zero."""
    return {
        name: float((found.get(name, 0) - wanted).norm() / wanted.norm().clamp(min=1e-30))
        for name, wanted in reference.items()
    }


def compare_gradients(trainer: Pretrainer) -> dict[str, Any]:
    """Each parameter's compiled and eager gradients against eager float32. This spoils the trainer's model.

    A compiler can leave a gradient unwritten with no error, and training then only ends a little worse.
    """
    dtype = trainer.model.dtype
    with torch.no_grad():
        for parameter in trainer.model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)  # a new model's zeros hide most gradients
    reference = gradients(trainer, compiles=False, dtype=torch.float32)
    eager = relative_errors(gradients(trainer, compiles=False, dtype=dtype), reference)
    compiled = relative_errors(gradients(trainer, compiles=trainer.cfg.compile, dtype=dtype), reference)
    limits = {name: max(GRADIENT_TOLERANCE, TIMES_ROUNDING * error) for name, error in eager.items()}
    return dict(
        wrong=[name for name, error in compiled.items() if not error <= limits[name]],
        errors={name: dict(compiled=compiled[name], eager=eager[name]) for name in reference},
    )


def one_device(trainer: Pretrainer, peak_tflops: float) -> dict[str, Any]:
    """Each kind of step on the first device alone."""
    steps = {}
    for name, seconds in step_seconds(trainer, 5).items():
        speed = trainer.schedule.batch_tokens / seconds
        flops = speed * flops_per_token(trainer.model, 1 if name == "flat" else trainer.cfg.l_max)
        utilisation = flops / peak_tflops / 1e12 if peak_tflops else None
        steps[name] = dict(tokens_per_second=speed, flop_utilisation=utilisation)
    return dict(steps_on_one_device=steps, attention_kernels=attention_kernels(trainer))


def run_figures(result: dict[str, Any], whole_seconds: float) -> dict[str, Any]:
    """What the run's result.json says of speed."""
    phases = {name: result[f"{name}_seconds"] for name in ("train", "calibration", "export", "pre_quant", "eval")}
    config = result["config"]
    # The network's share of the headline divides among GPUs, and the mixer's, which runs beside it, does not.
    network_speed = result["anytime"][str(config["eval_l"] or config["l_max"])]["tokens_per_second"]
    speed_on_eight = network_speed / result["hardware"]["ranks"] * CHALLENGE_GPUS
    copied = ("hardware", "versions", "precision", "recompiles", "batch_tokens", "bytes_total")
    return dict(
        {name: result[name] for name in copied},
        tokens_per_second=result["train_tokens"] / (phases["train"] - phases["calibration"]),
        peak_memory_mb=result["train_peak_memory_mb"],
        phase_seconds=dict(phases, headline=result["headline_seconds"], whole_run=whole_seconds),
        projected_seconds_for_the_challenge_split=dict(
            network_on_eight=CHALLENGE_TARGETS / speed_on_eight,
            headline_on_these_devices=result["headline_seconds"] * CHALLENGE_TARGETS / result["val_tokens"],
        ),
    )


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
    has_fineweb = data_folder(load_config({"PRESET": "golf"})).is_dir()
    given = parse_settings(args.settings)
    has_data = args.cpu or has_fineweb or "DATA_PATH" in given
    knobs = KNOBS | ({} if has_data else DEMO_KNOBS) | given
    require("ARTIFACT" not in knobs, "ARTIFACT skips the phases that this checks: unset it")
    started = time.perf_counter()
    result = launch(args.out, knobs, ranks=max(gpus, 1))

    # The report is written after each part, so that a failure in the next loses none of it.
    path = args.out / "gpu-check.json"
    report = run_figures(result, time.perf_counter() - started)
    write_json(path, report)
    device = result["hardware"]["device"]
    peak = args.peak_tflops or next((tflops for name, tflops in PEAK_TFLOPS.items() if name in device), 0)
    trainer = warm_trainer(knobs, World.join({}))
    report |= one_device(trainer, peak)
    write_json(path, report)
    print(path.read_text(), end="")
    report["gradients"] = compare_gradients(trainer)
    write_json(path, report)
    print(f"written to {path}, with the error of each gradient")
    wrong = report["gradients"]["wrong"]
    require(not wrong, f"the compiled gradients of {', '.join(wrong)} are wrong: try another torch, or COMPILE=0")
    require(not result["recompiles"], f"{result['recompiles']} graphs were compiled on the clock")
