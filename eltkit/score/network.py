"""What the scorer asks of a network, and the network that any function makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eltkit.score.cache import Cache
from eltkit.score.vocabulary import Vocabulary, vocabulary_of
from train_elt import UserError, require

ROUNDING_NOISE = 1e-3  # the most that a function's logit may move between two calls on the same row


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Network(nn.Module):
    """It turns tokens into states, which are small enough to keep, and each state alone into logits."""

    size: int  # of its logits, which may be more than its tokenizer's
    width: int  # of a state

    def __init__(self, vocabulary: Vocabulary, window: int, stride: int, device: torch.device) -> None:
        super().__init__()
        require(window >= 2, f"a window of {window} is too short: give at least 2 tokens")
        require(0 <= stride <= window, f"a stride of {stride} does not suit a window of {window}: give 1 to {window}")
        self.vocabulary = vocabulary
        self.window = window
        self.stride = stride or window // 2
        self.device = device
        self.dtype = torch.float32  # of its products
        self.cache: Cache | None = None
        self.proved_length = 0  # of the longest rows on which it has been shown to be causal

    def states(self, tokens: Tensor) -> Tensor:
        """[B, T] -> [B, T, D]"""
        raise NotImplementedError

    def logits(self, states: Tensor) -> Iterator[Tensor]:
        """[n, D] -> [n, V], in parts that fit in a GPU's memory or in a CPU's cache."""
        for part in states.split(self.part_rows):
            yield part.float()

    @contextmanager
    def ready_for_float64(self) -> Iterator[None]:
        """Within it the network rounds nothing, and uses only kernels that take float64."""
        yield

    @property
    def part_rows(self) -> int:
        most_logits = 2**27 if self.device.type == "cuda" else 2**19
        return max(most_logits // self.size, 1)

    def require_logit_for_each_token(self) -> None:
        """Special tokens that were added later need none, unless they open or end documents."""
        vocabulary = self.vocabulary
        in_use = [token for token, piece in enumerate(vocabulary.pieces) if piece]
        needed = max(vocabulary.opener, vocabulary.ender, *in_use) + 1
        require(needed <= self.size, f"{vocabulary.name} gives {self.size} logits, and its tokenizer needs {needed}")


class Function(Network):
    """Any function or module from tokens [1, window] to the logits [1, window, V] of the tokens that follow them.

    `tokenizer` is a SentencePiece model or its path, or a Transformers tokenizer. Rows are padded after the text, so
    that their length cannot tell the function where a document ends.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        tokenizer: Any,
        window: int,
        stride: int = 0,
        device: torch.device | str = "cpu",
        name: str = "the function",
    ) -> None:
        super().__init__(vocabulary_of(tokenizer, name), window, stride, torch.device(device))
        self.function = function
        with torch.no_grad():
            first, second = self.states(torch.full((2, 1), self.vocabulary.opener, device=self.device))
        repeats = first.allclose(second, atol=ROUNDING_NOISE, equal_nan=True)
        require(repeats, f"{name} gives other logits each time: turn off its dropout, and whatever it learns")
        self.size = self.width = first.size(1)
        self.require_logit_for_each_token()

    def states(self, tokens: Tensor) -> Tensor:
        length = tokens.size(1)
        rows = F.pad(tokens, (0, self.window - length), value=self.vocabulary.ender)
        return torch.cat([self.call(row[None])[:, :length].clone() for row in rows])

    def call(self, row: Tensor) -> Tensor:
        logits = self.function(row)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != row.shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UserError(f"{self.vocabulary.name} must give logits [1, {self.window}, V], and gave {found}")
        return logits
