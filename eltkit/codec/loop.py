"""The loop that an encoder and a decoder share. They differ only in where the next token comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from eltkit.codec.networks import Network

NextToken = Callable[[np.ndarray], int]  # is given a token's distribution [V], and gives that token


class Mixing(Protocol):
    def predict(self, logits: np.ndarray) -> np.ndarray: ...

    def update(self, token: int) -> None: ...


def blank_document(bos_id: int, count: int) -> np.ndarray:
    """Room for `count` tokens, after the one that opens them."""
    tokens = np.zeros(count + 1, np.int64)
    tokens[0] = max(bos_id, 0)
    return tokens


def span_logits(network: Network, windows: Any, span: int, tokens: np.ndarray, fed: int) -> Iterator[np.ndarray]:
    """For each target that is new to a span of the script's Windows. It reads `fed` tokens at a time, when asked."""
    first = windows.first(span)
    stop = windows.first(span + 1)
    network.restart(tokens[span * windows.stride : first])
    for start in range(first, stop, fed):
        yield from network.feed(tokens[start : min(start + fed, stop)])


def fill(
    tokens: np.ndarray, all_logits: Iterator[np.ndarray], mixing: Mixing, next_token: NextToken, bar: bool
) -> None:
    """Each token is written into the document before the logits that follow it are asked for."""
    places = tqdm(range(1, len(tokens)), unit=" tokens", delay=2, leave=False, disable=None if bar else True)
    for place, logits in zip(places, all_logits, strict=False):
        token = next_token(mixing.predict(logits))
        mixing.update(token)
        tokens[place] = token
