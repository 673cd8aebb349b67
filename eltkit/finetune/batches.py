"""Examples as tokens, their order, and rows of them for the model.

An example is one document as pretraining saw it: BOS, the prompt, the response, and the BOS that ends it.
A Hugging Face model has its own tokens in their places.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eltkit.hub_tokenizer import HubTokenizer
from eltkit.sample import Continuation, generate, prompt_tokens
from train_elt import Model, Tokenizer

SAMPLED_TOKENS = 32_768  # in the rows that are sampled together, which bounds their cache


class Example(NamedTuple):
    prompt: list[int]  # opens with BOS
    response: list[int]  # closes with BOS, unless it is a rollout that was cut off

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)


class Batch(NamedTuple):
    numbers: list[int]  # each row's place among the examples that were given
    rows: Tensor  # [B, T + 1]
    mask: Tensor  # [B, T]: 1 where the target is a token of the response


def response_text(tokenizer: Tokenizer | HubTokenizer, prompt: str, response: Sequence[int]) -> str:
    """As `elt sample` prints it. Under CaseOps the prompt's last word may go on in capitals."""
    if isinstance(tokenizer, HubTokenizer):
        return tokenizer.text_after(tokenizer.prompt_tokens(prompt), response)
    continuation = Continuation(tokenizer, prompt, prompt_tokens(tokenizer, prompt))
    return "".join(map(continuation.add, response)) + continuation.end()


def response_log_probs(model: Model, batch: Batch, loops: int = 0, temperature: float = 1.0) -> Tensor:
    """[B, T]: of each token of a response, and 0 elsewhere."""
    tokens = batch.rows[:, :-1]
    logits = model.logits(model(tokens, loops), tokens) / temperature
    return logits.log_softmax(-1).gather(-1, batch.rows[:, 1:, None])[..., 0] * batch.mask


def respond(model: Model, prompts: Sequence[list[int]], max_tokens: int, **options: Any) -> list[list[int]]:
    """`generate`, some rows at a time."""
    rows = max(SAMPLED_TOKENS // (max(map(len, prompts)) + max_tokens), 1)
    parts = (prompts[at : at + rows] for at in range(0, len(prompts), rows))
    return [response for part in parts for response in generate(model, part, max_tokens, **options)]


@functools.lru_cache(2)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def draw(seed: int, step: int, size: int, count: int) -> list[int]:
    """The `size` items of a step, out of `count`. Each epoch takes every item once, in an order of its own."""
    return [int(epoch_order(seed, n // count, count)[n % count]) for n in range(step * size, (step + 1) * size)]


def batch_of(examples: Sequence[Example], numbers: list[int], device: torch.device) -> Batch:
    width = max(examples[number].length for number in numbers)
    rows = np.empty((len(numbers), width), np.int64)
    mask = np.zeros((len(numbers), width), np.float32)
    for row, number in enumerate(numbers):
        prompt, response = example = examples[number]
        # No loss sees the padding, but calibration does, so a short row repeats itself and stays real text.
        rows[row] = np.resize(prompt + response, width)
        mask[row, len(prompt) : example.length] = 1
    return Batch(numbers, torch.from_numpy(rows).to(device), torch.from_numpy(mask).to(device)[:, 1:])


def batches(examples: Sequence[Example], most_tokens: int, device: torch.device) -> Iterator[Batch]:
    """Examples of like length together, in batches of at most `most_tokens` or of one row."""
    order = sorted(range(len(examples)), key=lambda number: -examples[number].length)
    at = 0
    while at < len(order):
        numbers = order[at : at + max(most_tokens // examples[order[at]].length, 1)]
        yield batch_of(examples, numbers, device)
        at += len(numbers)
