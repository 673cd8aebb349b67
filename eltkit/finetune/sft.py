"""Supervised fine-tuning on prompts and responses: the script's own loss, ILSD included, on the responses alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch

from eltkit.finetune.batches import Example, draw, response_log_probs, response_text
from eltkit.finetune.records import Pair
from eltkit.finetune.settings import SETTABLE
from eltkit.finetune.tuner import Tuner
from eltkit.runs import Run
from eltkit.sample import prompt_tokens
from train_elt import KNOBS, Batch, Config, Step, Tokenizer

SFT_SETTABLE = SETTABLE | {"l_min", "val_loss_every"} | {n for n in KNOBS if n.startswith("ilsd_")} - {"ilsd_every"}
MOST_AGAINST_PAIRS = 0.01  # of the examples; with more, the fine-tuned model goes without canonical pairs
CASEOPS_ESCAPE = chr(0xE004)  # before a letter it spells nothing, and ends a word of capitals


def detached(tokenizer: Tokenizer, prompt: list[int], response: list[int]) -> list[int]:
    """A response that was encoded alone, made to spell the same text after the prompt."""
    if tokenizer.decode(prompt + response) == tokenizer.decode(prompt) + tokenizer.decode(response):
        return response
    return [tokenizer.processor.piece_to_id(CASEOPS_ESCAPE), *response]


def encode_pairs(tokenizer: Tokenizer, pairs: Sequence[Pair]) -> list[Example]:
    """A prompt is encoded alone, as a sampler will meet it.

    Its response is encoded after it, since most tokenizers add or strip a space at the start of a text. Only where a
    token would span the two is the response encoded alone.
    """
    joined = tokenizer.encode([prompt + response for prompt, response in pairs])
    apart = tokenizer.encode([response for _, response in pairs])
    examples = []
    for (text, _), whole, alone in zip(pairs, joined, apart, strict=True):
        opening = prompt_tokens(tokenizer, text)
        prompt = opening[1:]  # without BOS
        response = whole[len(prompt) :] if whole[: len(prompt)] == prompt else detached(tokenizer, prompt, alone)
        examples.append(Example(opening, [*response, tokenizer.bos_id]))
    return examples


def count_against_pairs(tokenizer: Tokenizer, examples: Sequence[Example]) -> int:
    """The examples whose response must open with a token that CANONICAL_PAIRS all but rules out."""
    return sum(bool(tokenizer.forbidden_pairs[prompt[-1], response[0]]) for prompt, response in examples)


class Supervised(Tuner):
    def __init__(self, base: Run, cfg: Config, pairs: Sequence[Pair], batch: int, held_out: Sequence[Pair] = ()):
        self.examples = encode_pairs(base.tokenizer, pairs)
        self.against_pairs = count_against_pairs(base.tokenizer, self.examples) if cfg.canonical_pairs else 0
        if self.against_pairs > MOST_AGAINST_PAIRS * len(pairs):
            cfg = dataclasses.replace(cfg, canonical_pairs=False)
        super().__init__(base, cfg, "sft", pairs, batch=batch)
        self.batch = batch
        self.pairs = pairs
        self.held_out_pairs = held_out
        self.held_out = encode_pairs(base.tokenizer, held_out)

    def notes(self) -> Iterator[str]:
        examples, window = self.examples, self.cfg.window
        yield f"examples:{len(examples)} response_tokens:{sum(len(example.response) for example in examples)}"
        if long := sum(example.length - 1 > window for example in examples):
            yield f"warning: {long} examples exceed the {window}-token window, so their ends cannot see their starts"
        changed = sum(
            response_text(self.tokenizer, prompt, example.response).strip() != response.strip()
            for (prompt, response), example in zip(self.pairs, examples, strict=True)
        )
        if changed:
            yield f"warning: this tokenizer is lossy, and it changes the text of {changed} responses"
        if self.against_pairs:
            outcome = "they will be learned slowly" if self.cfg.canonical_pairs else "CANONICAL_PAIRS is turned off"
            yield (
                f"warning: {self.against_pairs} prompts end within a token, so {outcome}; "
                "end a prompt with a whole word, and put the space in its response"
            )
        if seen := len({prompt for prompt, _ in self.pairs} & {prompt for prompt, _ in self.held_out_pairs}):
            yield f"warning: {seen} prompts of --val are also trained on"

    def drawn(self, seed: int, step: int) -> list[Example]:
        return [self.examples[number] for number in draw(seed, step, self.batch, len(self.examples))]

    def calibration_examples(self, number: int) -> list[Example]:
        return self.drawn(self.cfg.seed + 1, number)

    def learn(self, step: int, progress: float) -> Step:
        examples = self.drawn(self.cfg.seed, step)
        targets = sum(len(example.response) for example in examples)
        batches = [Batch(rows, mask / targets, mask / targets) for _, rows, mask in self.batches(examples)]
        return self.descend(batches, step, progress, tokens=sum(example.length for example in examples))

    @torch.no_grad()
    def validate(self) -> None:
        if not self.held_out:
            return
        model = self.optimizer.average
        nats = -sum(response_log_probs(model, batch).sum().item() for batch in self.batches(self.held_out))
        loss = nats / sum(len(example.response) for example in self.held_out)
        bpb = nats / math.log(2) / max(sum(len(response.encode()) for _, response in self.held_out_pairs), 1)
        self.report_validation(loss, bpb)
