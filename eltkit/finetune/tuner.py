"""What both kinds of fine-tuning share: settings, the folder, the loop of steps, and the export.

A step depends only on the weights, the seed and its number, so a resumed run repeats an unbroken one exactly.
"""

from __future__ import annotations

import dataclasses
import fcntl
import itertools
import json
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eltkit.finetune.batches import Batch, Example, batches
from eltkit.runs import Run, is_record
from eltkit.sample import generate
from train_elt import (
    FREE_ON_RESUME,
    FREE_UNTIL,
    KNOBS,
    Config,
    Corpus,
    Log,
    Stream,
    Trainer,
    UserError,
    World,
    calibrate,
    check_config,
    export_model,
    model_cap,
    parse_knob,
    rate_scale,
    read_config,
    require,
    show,
    smallest_model_bytes,
    write_file,
    write_json,
)

RATES = ("matrix_lr", "tied_embed_lr", "scalar_lr")
# A short run from trained weights: nothing decays them, momentum is short, and the student sees every row.
# fmt: off
DEFAULTS: dict[str, Any] = dict(
    artifact="", replay="", compile=False, max_wallclock_seconds=0.0, enable_looping_at=0.0, train_log_every=10,
    val_loss_every=0, muon_wd=0.0, embed_wd=0.0, adam_wd=0.0, muon_momentum=0.9, muon_ramp_frac=0.0, warmdown_frac=0.7,
    min_lr=0.1, grad_clip_norm=1.0, ilsd_every=1, ilsd_weight=1.0, calibration_tokens=32_768,
)
SETTABLE = {
    *RATES, "precision", "activation_checkpointing", "micro_batch_tokens", "checkpoint_seconds",
    "checkpoint_keep", "train_log_every", "muon_momentum", "muon_wd", "embed_wd", "adam_wd", "beta1", "beta2",
    "warmdown_frac", "min_lr", "grad_clip_norm", "ema_decay", "max_artifact_bytes", "max_model_bytes", "quant_recipe",
    "matrix_bits", "embed_bits", "compressor", "calibration_tokens",
}
# fmt: on
FREE_TEXT_TOKENS = 256  # in a row of the text that the starting model writes for calibration


class Step(NamedTuple):
    terms: dict[str, Tensor]
    tokens: int
    values: dict[str, Any]  # further keys of its row in metrics.jsonl
    text: str  # its part of the line in train.log


def stored_options(folder: Path) -> dict[str, Any]:
    """What config.json says of the fine-tuning in a folder: nothing, for a run of the script."""
    return {} if is_record(folder) else json.loads((folder / "config.json").read_bytes()).get("finetune", {})


def pretraining_rates(run: Run) -> dict[str, float]:
    """A fine-tuned folder hands these on, so that one --lr-scale does not multiply the next."""
    return stored_options(run.folder).get("pretraining_rates") or {name: getattr(run.cfg, name) for name in RATES}


def tuning_config(base: Run, lr_scale: float, knobs: Mapping[str, str], settable: set[str], **fields: Any) -> Config:
    """The starting run's settings, under the defaults of fine-tuning, under `fields`, under the user's knobs."""
    require(base.tokenizer.bos_id >= 0, f"the tokenizer of {base.folder} has no BOS token to end a response with")
    for name in knobs:
        choices = ", ".join(sorted(settable)).upper()
        require(name.lower() in settable, f"{name} cannot be set in this fine-tuning; these can: {choices}")
    rates: dict[str, Any] = {name: rate * lr_scale for name, rate in pretraining_rates(base).items()}
    given = {name.lower(): parse_knob(name.lower(), text) for name, text in knobs.items()}
    cfg = dataclasses.replace(base.cfg, **(DEFAULTS | rates | fields | given))
    check_config(cfg)
    cap, least = model_cap(cfg), smallest_model_bytes(cfg)
    require(cap >= least, f"MAX_ARTIFACT_BYTES and MAX_MODEL_BYTES leave {cap} bytes, and this model needs {least}")
    return cfg


def check_resume(folder: Path, cfg: Config, options: Mapping[str, Any]) -> None:
    def settings(cfg: Config, options: Mapping[str, Any]) -> dict[str, str]:
        knobs = {name.upper(): show(getattr(cfg, name)) for name in KNOBS if name not in free}
        return {name: repr(value) for name, value in options.items()} | knobs

    free = FREE_ON_RESUME.union(() if (folder / "model.elt").exists() else FREE_UNTIL["model.elt"])
    before, stored = read_config(folder), stored_options(folder)
    require(stored.get("method") == options["method"], f"--out {folder} holds no `elt finetune {options['method']}`")
    old, new = settings(before, stored), settings(cfg, options)
    changes = [f"{name} was {old.get(name)} and is now {new[name]}" for name in new if old.get(name) != new[name]]
    require(not changes, f"--resume needs the settings and data that {folder} began with: {'; '.join(changes)}")


@contextmanager
def claimed(folder: Path, cfg: Config, options: Mapping[str, Any]) -> Iterator[None]:
    """Lock a folder that is empty, or that holds this same fine-tuning to resume."""
    require(folder.is_dir() or not folder.exists(), f"--out {folder} is a file: name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    if cfg.resume and (folder / "config.json").exists():
        check_resume(folder, cfg, options)
    else:
        empty = all(path.name in (".lock", "config.json.partial") for path in folder.iterdir())
        require(empty, f"--out {folder} is not empty: name a new folder" + ", or add --resume" * (not cfg.resume))
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"--out {folder} holds a live run: name a new folder") from None
        yield


class Tuner(Trainer):
    """The script's trainer, for its optimizer and checkpoints, starting from an artifact and taking other steps."""

    def __init__(self, base: Run, cfg: Config, **options: Any) -> None:
        """`options` are all that decides the weights besides the knobs, with "method" and the hash of the "data"."""
        folder, no_text = Path(cfg.out_dir), Corpus(base.tokenizer, Stream({}), Stream({}))
        super().__init__(cfg, no_text, World.join({}), Log(folder), folder)
        self.base = base
        self.options = options | dict(base_model=base.model_sha256, pretraining_rates=pretraining_rates(base))
        for model in (self.model, self.optimizer.average):
            model.load_state_dict(base.model.state_dict())

    def notes(self) -> Iterator[str]:
        """Lines about the data, to open the log."""
        raise NotImplementedError

    def learn(self, step: int, progress: float) -> Step:
        """Take step `step`, from 0. A UserError must come before the weights change."""
        raise NotImplementedError

    def calibration_examples(self, number: int) -> Sequence[Example]:
        """A batch of the task's text."""
        raise NotImplementedError

    def validate(self) -> None:
        """Score the averaged weights, where the method has something to score them on."""

    def batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        return batches(examples, self.micro_rows * self.cfg.train_seq_len, self.world.device)

    def log_step(self, taken: Step, tokens_per_second: float) -> None:
        cfg, schedule, grain = self.cfg, self.schedule, self.model.grain
        step, progress, seconds = len(schedule.progress), schedule.progress[-1], schedule.seconds
        self.log(f"step:{step}/{cfg.iterations} {taken.text} train_time:{1000 * seconds:.0f}ms "
                 f"step_avg:{1000 * seconds / step:.2f}ms left:{seconds * (1 - progress) / progress:.0f}s")  # fmt: skip
        self.log.metric(
            "step", step=step, seconds=seconds, progress=progress, lr_scale=rate_scale(cfg, progress),
            terms={name: term.item() for name, term in taken.terms.items()}, **taken.values,
            tokens_per_second=tokens_per_second, peak_memory_mb=self.world.peak_memory_mb(),
            layer_grain={} if grain is None else dict(zip(self.model.grain_names, grain.tolist(), strict=True)),
        )  # fmt: skip

    def take_steps(self) -> None:
        cfg, schedule = self.cfg, self.schedule
        saved_at = logged_at = schedule.seconds
        tokens = 0
        while not schedule.finished:
            step, started = len(schedule.progress) + 1, self.world.now()
            try:
                taken = self.learn(step - 1, step / cfg.iterations)
            except UserError as error:
                self.save()
                raise UserError(f"{error}; once that is mended, --resume goes on from step {step}") from None
            schedule.progress.append(step / cfg.iterations)
            schedule.seconds += self.world.now() - started
            tokens, stopping = tokens + taken.tokens, self.terminated
            self.check_finite(step)
            saving = schedule.finished or stopping or 0 < cfg.checkpoint_seconds <= schedule.seconds - saved_at
            if saving or step == 1 or step % cfg.train_log_every == 0:
                self.log_step(taken, tokens / (schedule.seconds - logged_at))
                tokens, logged_at = 0, schedule.seconds
            if schedule.finished or (cfg.val_loss_every and step % cfg.val_loss_every == 0):
                self.validate()
            if saving:
                self.save()
                saved_at = schedule.seconds
            if stopping:
                self.log(f"stopped by SIGTERM after step {step}; --resume goes on from there")
                raise SystemExit(128 + signal.SIGTERM)

    def calibration_batches(self) -> Iterator[Tensor]:
        """Half the task's text and half the starting model's own, so that rounding also spares what it knew before."""
        cfg, device = self.cfg, self.world.device
        half, width = -(-cfg.calibration_tokens // 2), min(cfg.train_seq_len, FREE_TEXT_TOKENS)
        task = (batch.rows for n in itertools.count() for batch in self.batches(self.calibration_examples(n)))
        tokens = 0
        while tokens < half:
            yield (rows := next(task))
            tokens += rows.numel()
        openings, generator = [[cfg.bos_id]] * -(-half // width), torch.Generator().manual_seed(cfg.seed)
        texts = generate(self.base.model.to(device), openings, width, generator=generator)
        yield from (batch.rows for batch in self.batches([Example([cfg.bos_id], text) for text in texts]))

    def export(self) -> None:
        cfg, average, started = self.cfg, self.optimizer.average, self.world.now()
        calibration = calibrate(average, self.calibration_batches(), cfg, self.world)
        blob = export_model(average, calibration, cfg, self.base.tokenizer.sha256, model_cap(cfg), self.world, self.log)
        figures = dict(steps=cfg.iterations, train_seconds=self.schedule.seconds, bytes_model=len(blob))
        write_json(self.folder / "training.json", figures | {"export_seconds": self.world.now() - started})
        write_file(self.folder / "model.elt", blob)
        self.log(f"{self.folder / 'model.elt'}: {len(blob):,} bytes of at most {model_cap(cfg):,}")

    def tune(self) -> None:
        """Leave model.elt in the folder, doing only what an earlier start has not."""
        cfg, tokenizer = self.cfg, self.base.tokenizer
        with claimed(self.folder, cfg, self.options):
            if (self.folder / "model.elt").exists():
                print(f"{self.folder} is already finished")
                return
            hashes = dict(tokenizer=tokenizer.sha256, train=self.options["data"], val="")
            stored = dict(config=dataclasses.asdict(cfg), hashes=hashes, finetune=self.options)
            write_json(self.folder / "config.json", stored)
            write_file(self.folder / "tokenizer.model", tokenizer.proto)
            self.log(f"{self.options['method']} from {self.base.folder}, steps:{cfg.iterations} seed:{cfg.seed} "
                     f"matrix_lr:{cfg.matrix_lr:.3g} device:{self.world.device.type} folder:{self.folder}")  # fmt: skip
            for line in self.notes():
                self.log(line)
            if cfg.resume:
                self.restore()
            before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
            try:
                self.take_steps()
            finally:
                signal.signal(signal.SIGTERM, before)
            self.export()
