"""The knobs of a fine-tuning: those of the run that it starts from, suited to a short run on trained weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eltkit.runs import Run, is_record
from eltkit.runs.folder import read_run
from eltkit.sample import ends_of
from train_elt import Config, require

RATES = ("matrix_lr", "tied_embed_lr", "scalar_lr")
DEFAULTS: dict[str, Any] = {
    # Steps alone limit it, and its batches vary in shape.
    "artifact": "",
    "replay": "",
    "compile": False,
    "max_wallclock_seconds": 0.0,
    "train_log_every": 10,
    "val_loss_every": 0,
    "calibration_tokens": 32_768,
    # It has its whole window and loops from the start, and the student sees every row.
    "train_seq_schedule": "",
    "enable_looping_at": 0.0,
    "shallow_share": 0.0,
    "ilsd_every": 1,
    "ilsd_share": 1.0,
    "ilsd_weight": 1.0,
    # Nothing decays the weights, and momentum is short.
    "muon_wd": 0.0,
    "embed_wd": 0.0,
    "adam_wd": 0.0,
    "muon_momentum": 0.9,
    "muon_ramp_frac": 0.0,
    "warmdown_frac": 0.7,
    "final_lr": 0.1,
    "min_lr": 0.0,
    "grad_clip_norm": 1.0,
}
SETTABLE = {
    *RATES,
    *("precision", "activation_checkpointing", "optimizer_state", "micro_batch_tokens"),
    *("checkpoint_seconds", "checkpoint_keep", "train_log_every"),
    *("muon_momentum", "muon_wd", "embed_wd", "adam_wd", "beta1", "beta2"),
    *("warmdown_frac", "final_lr", "min_lr", "grad_clip_norm", "ema_decay"),
    *("max_artifact_bytes", "max_model_bytes", "compressor"),
    *("quant_recipe", "matrix_bits", "embed_bits", "calibration_tokens"),
}


def stored_options(folder: Path) -> dict[str, Any]:
    """What config.json says of the fine-tuning in a folder: nothing, for a run of the script."""
    return {} if is_record(folder) else read_run(folder).figures.get("finetune", {})


def pretraining_rates(run: Run) -> dict[str, float]:
    """A fine-tuned folder hands these on, so that one --lr-scale does not multiply the next."""
    return stored_options(run.folder).get("pretraining_rates") or {name: getattr(run.cfg, name) for name in RATES}


def require_settable(knobs: Mapping[str, str], settable: set[str]) -> None:
    choices = ", ".join(sorted(settable)).upper()
    for name in knobs:
        require(name.lower() in settable, f"{name} cannot be set in this fine-tuning; these can: {choices}")


def tuning_config(base: Run, lr_scale: float, knobs: Mapping[str, str], settable: set[str], **fields: Any) -> Config:
    """The starting run's settings, under the defaults of fine-tuning, under `fields`, under the user's knobs."""
    can_end = min(ends_of(base.tokenizer)) >= 0
    require(can_end, f"the tokenizer of {base.folder} has no BOS token to end a response with")
    require_settable(knobs, settable)
    rates: dict[str, Any] = {name: rate * lr_scale for name, rate in pretraining_rates(base).items()}
    cfg = dataclasses.replace(base.cfg, **(DEFAULTS | rates | fields | base.script.given_knobs(knobs)))
    base.script.check_config(cfg)
    if cfg.has_cap:
        base.script.check_cap(cfg)
    return cfg
