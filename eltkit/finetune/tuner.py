"""What both kinds of fine-tuning add to the script's trainer: a start from an artifact, and a folder of their own.

A step depends only on the weights, the seed and its number, so a resumed run repeats an unbroken one exactly.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eltkit.finetune.batches import Batch, Example, batches, respond, response_log_probs
from eltkit.finetune.settings import pretraining_rates, stored_options
from eltkit.runs import Run
from eltkit.scripts import with_own_base
from train_elt import Config, RunFolder, Trainer, require

FREE_TEXT_TOKENS = 256  # in a row of the text that the starting model writes for calibration


def json_sha256(data: object) -> str:
    """Piece by piece, as the data may fill much of the memory. A table's dates and bytes count as their text."""
    digest = hashlib.sha256()
    for piece in json.JSONEncoder(default=str).iterencode(data):
        digest.update(piece.encode())
    return digest.hexdigest()


class TuningFolder(RunFolder):
    option = "--out "
    resume_option = "--resume"
    elsewhere = "name a new folder"

    def require_room(self, method: str, resume: bool) -> None:
        """It must be absent or empty, or hold a fine-tuning of this kind to resume."""
        path = self.path
        if not path.exists():
            return
        require(path.is_dir(), f"--out {path} is a file: name a new folder")
        if resume and self.has("config.json"):
            require(stored_options(path).get("method") == method, f"--out {path} holds no `elt finetune {method}`")
        else:
            empty = all(file.name in (".lock", "config.json.elt-partial") for file in path.iterdir())
            advice = "name a new folder" if resume else "name a new folder, or add --resume"
            require(empty, f"--out {path} is not empty: {advice}")


class Tuner(Trainer):
    """A subclass gives `learn`, `notes` and `calibration_examples`."""

    folder: TuningFolder
    last_file = "model.elt"
    response_log_probs = staticmethod(response_log_probs)

    def __init__(self, base: Run, cfg: Config, method: str, data: object, **options: Any) -> None:
        """`data` and `options` are, as JSON, all that decides the weights besides the knobs."""
        self.base = base
        super().__init__(cfg, self.open_folder(Path(cfg.out_dir)), base.tokenizer)
        self.options: dict[str, Any] = {
            "method": method,
            "data": json_sha256(data),
            **options,
            "base_model": base.model_sha256,
            "pretraining_rates": pretraining_rates(base),
        }
        for model in self.model, self.optimizer.average:
            model.load_state_dict(base.model.state_dict())

    def open_folder(self, path: Path) -> TuningFolder:
        script = self.base.script
        folder = with_own_base(TuningFolder, RunFolder, script.RunFolder)  # which keeps that script
        return folder(path, script.World.join({}))

    def hashes(self) -> dict[str, str]:
        return {"tokenizer": self.tokenizer.sha256, "train": self.options["data"], "val": ""}

    def keep_tokenizer(self) -> None:
        self.folder.write("tokenizer.model", self.tokenizer.proto)

    def notes(self) -> Iterator[str]:
        """Lines about the data, to open the log."""
        raise NotImplementedError

    def calibration_examples(self, number: int) -> Sequence[Example]:
        """A batch of the task's text."""
        raise NotImplementedError

    def validate(self) -> None:
        """Score the averaged weights, where the method has something to score them on."""

    def batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        return batches(examples, self.micro_rows * self.cfg.train_seq_len, self.world.device)

    def tokens_per_second(self) -> float:
        """Since the last row, as steps differ in size."""
        return self.interval.tokens / (self.schedule.seconds - self.interval.opened_at)

    def calibration_batches(self) -> Iterator[Tensor]:
        """Half the task's text and half the starting model's own, so that rounding also spares what it knew before."""
        cfg = self.cfg
        half = math.ceil(cfg.calibration_tokens / 2)
        task_rows = (batch.rows for n in itertools.count() for batch in self.batches(self.calibration_examples(n)))
        tokens = 0
        while tokens < half:
            rows = next(task_rows)
            yield rows
            tokens += rows.numel()

        width = min(cfg.train_seq_len, FREE_TEXT_TOKENS)
        openings = [[cfg.bos_id]] * math.ceil(half / width)
        generator = torch.Generator().manual_seed(cfg.seed)
        texts = respond(self.base.model.to(self.world.device), openings, width, generator=generator)
        for batch in self.batches([Example([cfg.bos_id], text) for text in texts]):
            yield batch.rows

    def write_model(self) -> None:
        started = self.world.now()
        script = self.base.script
        calibration = {}
        if self.cfg.has_cap:
            calibration = script.calibrate(self.optimizer.average, self.calibration_batches(), self.cfg, self.world)
        artifact = self.export(calibration)
        figures = {
            "steps": self.schedule.steps,
            "train_seconds": self.schedule.seconds,
            "bytes_model": len(artifact),
            "export_seconds": self.world.now() - started,
            **script.layout_of(self.model),
        }
        self.folder.write_json("training.json", figures)
        self.folder.write("model.elt", artifact)
        self.log(f"{self.folder.path / 'model.elt'}: {len(artifact):,} bytes")

    def tune(self) -> None:
        """Leave the model in the folder, doing only what an earlier start has not."""
        cfg, folder = self.cfg, self.folder
        folder.require_room(self.options["method"], cfg.resume)
        with folder.claimed(cfg, self.hashes(), last_file=self.last_file, finetune=self.options):
            if folder.has(self.last_file):
                print(f"{folder.path} is already finished")
                return
            self.keep_tokenizer()
            self.log(
                f"{self.options['method']} from {self.base.folder}, steps:{cfg.iterations} seed:{cfg.seed} "
                f"matrix_lr:{cfg.matrix_lr:.3g} device:{self.world.device.type} folder:{folder.path}"
            )
            for line in self.notes():
                self.log(line)
            if cfg.resume:
                self.restore()
            self.train()
            if not self.is_validation_step():
                self.validate()
            self.write_model()
