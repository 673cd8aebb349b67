"""Supervised fine-tuning on prompts and responses: the script's own loss, ILSD included, on the responses alone."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from eltkit.finetune.batches import Example, draw, response_text
from eltkit.finetune.records import Pair
from eltkit.finetune.settings import SETTABLE
from eltkit.finetune.tuner import Tuner
from eltkit.hub_tokenizer import HubTokenizer
from eltkit.runs import Run
from eltkit.sample import prompt_tokens
from train_elt import KNOBS, Batch, Config, Model, Step, Tokenizer, require

SFT_SETTABLE = SETTABLE | {"l_min", "val_loss_every"} | {n for n in KNOBS if n.startswith("ilsd_")} - {"ilsd_every"}
MOST_AGAINST_PAIRS = 0.01  # of the examples; with more, the fine-tuned model goes without canonical pairs
ENCODED_TOGETHER = 256
CASEOPS_ESCAPE = chr(0xE004)  # before a letter it spells nothing, and ends a word of capitals


def detached(tokenizer: Tokenizer, prompt: list[int], response: list[int]) -> list[int]:
    """A response that was encoded alone, made to spell the same text after the prompt."""
    if tokenizer.decode(prompt + response) == tokenizer.decode(prompt) + tokenizer.decode(response):
        return response
    return [tokenizer.processor.piece_to_id(CASEOPS_ESCAPE), *response]


def encode_pairs(tokenizer: Tokenizer | HubTokenizer, pairs: Sequence[Pair]) -> list[Example]:
    """A prompt is encoded alone, as a sampler will meet it.

    Its response is encoded after it, since most tokenizers add or strip a space at the start of a text. Only where a
    token would span the two is the response encoded alone.
    """
    if isinstance(tokenizer, HubTokenizer):
        return [Example(*tokenizer.pair_tokens(*pair)) for pair in pairs]
    joined = tokenizer.encode([prompt + response for prompt, response in pairs])
    apart = tokenizer.encode([response for _, response in pairs])
    examples = []
    for (text, _), whole, alone in zip(pairs, joined, apart, strict=True):
        opening = prompt_tokens(tokenizer, text)
        prompt = opening[1:]  # without BOS
        response = whole[len(prompt) :] if whole[: len(prompt)] == prompt else detached(tokenizer, prompt, alone)
        examples.append(Example(opening, [*response, tokenizer.bos_id]))
    return examples


def encode_each(tokenizer: Tokenizer | HubTokenizer, pairs: Sequence[Pair]) -> Iterator[Example]:
    """Tokens take ten times the memory of their text, so a file's are never all kept."""
    for at in range(0, len(pairs), ENCODED_TOGETHER):
        yield from encode_pairs(tokenizer, pairs[at : at + ENCODED_TOGETHER])


@dataclass
class Survey:
    """Counts over the examples."""

    response_tokens: int = 0
    long: int = 0  # beyond the attention window
    changed: int = 0  # by a lossy tokenizer
    against_pairs: int = 0  # the response must open with a token that CANONICAL_PAIRS all but rules out


def survey(tokenizer: Tokenizer, pairs: Sequence[Pair], cfg: Config) -> Survey:
    found = Survey()
    for (prompt, response), example in zip(pairs, encode_each(tokenizer, pairs), strict=True):
        found.response_tokens += len(example.response)
        found.long += example.length - 1 > cfg.window
        found.changed += response_text(tokenizer, prompt, example.response).strip() != response.strip()
        if cfg.canonical_pairs:
            found.against_pairs += bool(tokenizer.forbidden_pairs[example.prompt[-1], example.response[0]])
    return found


def coded_bytes(tokenizer: Tokenizer | HubTokenizer, pairs: Sequence[Pair]) -> int:
    """The bytes that the responses' tokens stand for, which are fewer than the file's if the tokenizer is lossy."""
    if isinstance(tokenizer, HubTokenizer):
        return sum(len(tokenizer.text_after(*example).encode()) for example in encode_each(tokenizer, pairs))
    total = 0
    for (_, text), (prompt, response) in zip(pairs, encode_each(tokenizer, pairs), strict=True):
        require(
            tokenizer.processor.unk_id() not in response,
            f"--val: this model's tokenizer turns part of the response {reprlib.repr(text)} into UNK, which codes "
            "no text, so there can be no score: remove such examples, or leave out --val",
        )
        total += int(tokenizer.byte_counts(np.array(prompt + response))[-len(response) :].sum())
    require(total or not pairs, "--val: this model's tokenizer drops all the text of the responses")
    return total


def unseen(held_out: Sequence[Pair], trained: Sequence[Pair]) -> list[Pair]:
    """The held-out pairs that are not trained on, whatever their spacing."""

    def words(pair: Pair) -> tuple[str, ...]:
        return tuple(" ".join(text.split()) for text in pair)

    fresh = set(map(words, held_out))
    if fresh:
        fresh.difference_update(map(words, trained))
    return [pair for pair in held_out if words(pair) in fresh]


class Supervised(Tuner):
    def __init__(self, base: Run, cfg: Config, pairs: Sequence[Pair], batch: int, held_out: Sequence[Pair] = ()):
        fresh = unseen(held_out, pairs)
        self.leaked = len(held_out) - len(fresh)
        self.scores_training = not fresh
        self.held_out = fresh or held_out
        self.held_out_bytes = coded_bytes(base.tokenizer, self.held_out)
        self.found = survey(base.tokenizer, pairs, cfg)
        if self.found.against_pairs > MOST_AGAINST_PAIRS * len(pairs):
            cfg = dataclasses.replace(cfg, canonical_pairs=False)
        super().__init__(base, cfg, "sft", pairs, batch=batch)
        self.batch = batch
        self.pairs = pairs

    def notes(self) -> Iterator[str]:
        found, window = self.found, self.cfg.window
        yield f"examples:{len(self.pairs)} response_tokens:{found.response_tokens}"
        yield f"first example: {self.pairs[0][0][-200:]!a} -> {self.pairs[0][1][:200]!a}"
        if found.long:
            yield f"warning: the ends of {found.long} examples cannot see their starts, in a window of {window} tokens"
        if found.changed:
            yield f"warning: this tokenizer is lossy, and it changes the text of {found.changed} responses"
        if found.against_pairs:
            outcome = "they will be learned slowly" if self.cfg.canonical_pairs else "CANONICAL_PAIRS is turned off"
            yield (
                f"warning: {found.against_pairs} prompts end within a token, so {outcome}; "
                "end a prompt with a whole word, and put the space in its response"
            )
        if self.held_out:
            yield f"val_examples:{len(self.held_out)} val_bytes:{self.held_out_bytes}"
        if self.leaked and self.scores_training:
            yield "warning: every example of --val is trained on, so its score is a training loss"
        elif self.leaked:
            yield f"{self.leaked} examples of --val are trained on, and so are left out of its score"

    def drawn(self, seed: int, step: int) -> list[Example]:
        numbers = draw(seed, step, self.batch, len(self.pairs))
        return encode_pairs(self.tokenizer, [self.pairs[number] for number in numbers])

    def calibration_examples(self, number: int) -> list[Example]:
        return self.drawn(self.cfg.seed + 1, number)

    def learn(self, step: int, progress: float) -> Step:
        examples = self.drawn(self.cfg.seed, step)
        targets = sum(len(example.response) for example in examples)
        batches = [Batch(rows, mask / targets, mask / targets) for _, rows, mask in self.batches(examples)]
        return self.descend(batches, step, progress, tokens=sum(example.length for example in examples))

    @torch.no_grad()
    def score(self, model: Model, loops: int = 0) -> tuple[float, float]:
        """Nats a token and bits a byte, on the held-out responses."""
        examples = list(encode_each(self.tokenizer, self.held_out))
        nats = -sum(self.response_log_probs(model, batch, loops).sum().item() for batch in self.batches(examples))
        return nats / sum(len(example.response) for example in examples), nats / math.log(2) / self.held_out_bytes

    def validate(self) -> None:
        if self.held_out:
            self.report_validation(*self.score(self.optimizer.average))

    def write_model(self) -> None:
        super().write_model()
        if self.held_out:  # rounding to the cap costs something, and this is the model that the user gets
            model = self.base.script.open_model(self.folder.read("model.elt"), self.cfg, self.tokenizer)
            loss, bpb = self.score(model.to(self.world.device))
            self.log(f"model.elt val_loss:{loss:.4f} val_bpb:{bpb:.4f}")
