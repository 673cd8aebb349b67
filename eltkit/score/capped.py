"""What a model loses when our quantizer fits it into a cap in bytes."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eltkit.score.network import Network
from eltkit.score.pretrained import Pretrained
from eltkit.score.proof import prove_causal
from eltkit.score.quantize import check_cap, quantize_model
from eltkit.score.scorer import Predictions, Result, Tally
from eltkit.score.text import Text
from train_elt import require

OPENING_TOKENS = 256  # from each document, since the embedding's rare rows need many topics
LONGEST_ROW = 1024


class Cap(NamedTuple):
    model_bytes: int
    recipe: str
    calibration_tokens: int


class Loss(NamedTuple):
    """In bits per byte of text."""

    float_nn_bpb: float
    quantization_loss_bpb: float
    kl_bpb: float
    model_bytes: int
    bits_per_weight: float


def calibration_rows(network: Network, text: Text, count: int) -> list[Tensor]:
    """Up to `count` tokens from the openings of training documents. Each row starts as a document does."""
    vocabulary = network.vocabulary

    def tokens() -> Iterator[int]:
        for document in text.training_samples(4 * count // OPENING_TOKENS + 1):
            yield from vocabulary.encode(document)[:OPENING_TOKENS]
            yield vocabulary.opener

    rows = torch.tensor(list(itertools.islice(tokens(), count))).split(min(network.window, LONGEST_ROW) - 1)
    return [torch.cat([torch.tensor([vocabulary.opener]), row]) for row in rows]


def score_capped(model: Any, wrap: Callable[[Any], Network], text: Text, cap: Cap) -> tuple[Network, Result, Loss]:
    """The quantized network, its score and its loss. `wrap` makes a network of a model."""
    quantized = copy.deepcopy(model).float()
    exact = wrap(model)

    # All that can be refused is refused before the long work.
    require(isinstance(exact, Pretrained), f"{exact.vocabulary.name} has no linear head, which the quantizer needs")
    check_cap(quantized, cap.model_bytes)
    rows = calibration_rows(exact, text, cap.calibration_tokens)
    prove_causal(exact, max(len(row.tokens) for row in Predictions(exact, text).rows()))

    model_bytes = len(quantize_model(quantized.to(exact.device), rows, cap.model_bytes, cap.recipe))
    weights = sum(parameter.numel() for parameter in quantized.parameters())
    network = wrap(quantized)

    before = Tally(Predictions(exact, text), mixes=False)
    after = Tally(Predictions(network, text), mixes=True)
    kl_nats = 0.0
    for first, second in zip(before, after, strict=True):
        kl_nats += torch.linalg.vecdot(first.log_probs.exp(), first.log_probs - second.log_probs).sum().item()
    result = after.result()
    loss = Loss(
        float_nn_bpb=before.result().nn_bpb,
        quantization_loss_bpb=result.nn_bpb - before.result().nn_bpb,
        kl_bpb=kl_nats / math.log(2) / result.val_bytes,
        model_bytes=model_bytes,
        bits_per_weight=8 * model_bytes / weights,
    )
    return network, result, loss
