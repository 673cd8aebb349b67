"""What changes in SFT and GRPO when the model is a pretrained base with adapters."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import train_elt
from eltkit.finetune.batches import Batch, Example, batch_of
from eltkit.finetune.grpo import Reinforced
from eltkit.finetune.sft import Supervised
from eltkit.finetune.tuner import Tuner, TuningFolder
from eltkit.pretrained import Adapted, LoopedModel
from eltkit.pretrained.folder import result_files
from eltkit.runs.folder import ADAPTER_WEIGHTS, CONFIG
from train_elt import Config, Plan, Step, World, compute_dtype, keep_freed_memory, require, student_terms, token_nats

# Knobs of the tables, of the artifact and of the memory of whole matrices, none of which is trained or stored here.
NOT_SETTABLE = {
    *("tied_embed_lr", "embed_wd", "optimizer_state", "max_artifact_bytes", "max_model_bytes", "compressor"),
    *("quant_recipe", "matrix_bits", "embed_bits", "calibration_tokens"),
}
FIXED_ON_RESUME = "base_sha256", "first_adapted", "last_adapted", "level", "rank", "chat_template"  # besides the knobs
LEVEL_STEP = 0.01  # by which a step of SFT raises the gains
PASS_TOKENS = 1024  # computed in one forward and backward pass, unless MICRO_BATCH_TOKENS is set
PADDED_OVER_COMPUTED = 8  # attention still sees whole rows


class AdapterFolder(TuningFolder):
    @contextlib.contextmanager
    def claimed(self, cfg: Config, hashes: Mapping[str, str], last_file: str, **sections: Any) -> Iterator[None]:
        """The script does not define this model, so the folder gets no fingerprint and no copy of the script."""
        settings = {"config": dataclasses.asdict(cfg), "hashes": hashes, **sections}
        with contextlib.ExitStack() as held:
            self.lock(held)
            if cfg.resume and self.has(CONFIG):
                self.require_same_run(settings)
            else:
                self.require_no_run()
                self.write_json(CONFIG, settings)
            yield


class ResponseObjective(nn.Module):
    """The script's Objective, with logits only for the targets that have a weight."""

    def __init__(self, model: Any, cfg: Config) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg

    def depths(self, plan: Plan) -> Sequence[int]:
        cfg = self.cfg
        if not plan.depth:
            return [plan.loops]
        reads_every_exit = cfg.ilsd_floor_weight or cfg.ilsd_entropy_curvature or cfg.ilsd_logit_curvature
        return range(1, plan.loops + 1) if reads_every_exit else [plan.depth, plan.loops]

    def forward(self, batch: train_elt.Batch, plan: Plan) -> dict[str, Tensor]:
        wanted = batch.weights > 0
        targets = batch.rows[:, 1:][wanted][None]  # [1, R], as one row
        weights = batch.weights[wanted]
        depths = self.depths(plan)
        exits = [self.model.logits(hidden[None]) for hidden in self.model.read(batch.rows[:, :-1], wanted, depths)]
        teacher = (token_nats(exits[-1], targets) * weights).sum()
        if not plan.depth:
            return {"loss": teacher, "teacher": teacher}
        student = exits[depths.index(plan.depth)]
        each = student_terms(self.cfg, student, exits, targets, torch.tensor(plan.lam))
        terms = {name: (term * weights).sum() for name, term in each.items()}
        return {"loss": teacher + self.cfg.ilsd_weight * terms.pop("ilsd"), "teacher": teacher} | terms


def parts_by_prompt(examples: Sequence[Example], most_tokens: int) -> Iterator[list[int]]:
    """The examples' numbers, in parts that cost at most `most_tokens` or have one row. Equal prompts cost once."""
    part: list[int] = []
    cost = width = 0
    for number in sorted(range(len(examples)), key=lambda number: (len(examples[number].prompt), examples[number])):
        example = examples[number]
        shares_prompt = part and examples[part[-1]].prompt == example.prompt
        cost += len(example.response) if shares_prompt else example.length
        width = max(width, example.length)
        if part and max(cost, (len(part) + 1) * width / PADDED_OVER_COMPUTED) > most_tokens:
            yield part
            part = []
            cost = width = example.length
        part.append(number)
    yield part


class LoraTuner(Tuner):
    base: Adapted
    last_file = ADAPTER_WEIGHTS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.objective = ResponseObjective(self.model, self.cfg)
        design = dataclasses.asdict(self.base.design)
        self.options |= {name: design[name] for name in FIXED_ON_RESUME}
        keep_freed_memory()

    def open_folder(self, path: Path) -> TuningFolder:
        return AdapterFolder(path, World.join({}))

    def model_to_train(self, cfg: Config) -> Any:
        device = self.world.device
        model: LoopedModel = copy.deepcopy(self.base.model).requires_grad_()
        model.recomputes = cfg.activation_checkpointing
        return model.place(device, compute_dtype(cfg, device))

    def hashes(self) -> dict[str, str]:
        return {"train": self.options["data"]}

    def keep_tokenizer(self) -> None:
        """The base has it."""

    def notes(self) -> Iterator[str]:
        design = self.base.design
        trained = sum(parameter.numel() for parameter in self.model.parameters())
        layers = f"span:{design.first}-{design.last} adapted:{design.first_adapted}-{design.last_adapted}"
        yield f"{layers} l_max:{design.loops} rank:{design.rank} trained_parameters:{trained}"
        yield f"chat_template:{int(self.base.tokenizer.chats)}"
        yield from super().notes()

    def batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        for numbers in parts_by_prompt(examples, self.cfg.micro_batch_tokens or PASS_TOKENS):
            yield batch_of(examples, numbers, self.world.device)

    @staticmethod
    def response_log_probs(model: Any, batch: Batch, loops: int = 0, temperature: float = 1.0) -> Tensor:
        wanted = batch.mask > 0
        [hidden] = model.read(batch.rows[:, :-1], wanted, [loops or model.shape.l_max])
        logits = model.logits(hidden)
        nats = token_nats(logits if temperature == 1 else logits / temperature, batch.rows[:, 1:][wanted])
        return torch.zeros_like(batch.mask).masked_scatter(wanted, -nats)

    def write_model(self) -> None:
        self.folder.write_json("training.json", {"steps": self.schedule.steps, "train_seconds": self.schedule.seconds})
        average: Any = self.optimizer.average
        for name, data in result_files(average, self.base.design).items():
            self.folder.write(name, data)
        path = self.folder.path / ADAPTER_WEIGHTS
        self.log(f"{path}: {path.stat().st_size:,} bytes")


class LoraSupervised(LoraTuner, Supervised):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        problem = f"{self.found.long} examples exceed the {self.cfg.window:,} tokens that {self.base.design.base} reads"
        require(not self.found.long, f"{problem}: shorten them")

    def learn(self, step: int, progress: float) -> Step:
        taken = super().learn(step, progress)
        models: list[Any] = [self.model, self.optimizer.average]
        for model in models:
            model.raise_level(LEVEL_STEP, self.base.design.level)
        return taken

    def write_model(self) -> None:
        super().write_model()
        if self.held_out:  # on a task that needs no depth, fewer passes score better
            for loops in range(1, self.cfg.l_max):
                loss, bpb = self.score(self.optimizer.average, loops)
                self.log(f"at L={loops} val_loss:{loss:.4f} val_bpb:{bpb:.4f}")


class LoraReinforced(LoraTuner, Reinforced):
    """Its reference is a copy of the first adapters, on the same base."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        most_tokens = self.reward.max_tokens
        long = sum(len(prompt) + most_tokens - 1 > self.cfg.window for prompt in self.prompts)
        problem = f"{long} prompts leave no room for {most_tokens:,} more of the {self.cfg.window:,} tokens"
        require(not long, f"{problem} that {self.base.design.base} reads: shorten them, or lower --max-tokens")
