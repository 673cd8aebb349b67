"""A stand-in network that costs almost nothing, for timing the mixer."""

from __future__ import annotations

import numpy as np
import torch

from train_elt import PROPOSALS, TARGET_LOG_PROB, network_evidence, require

MOST_TOKENS = 16384
ROWS = 256  # whose evidence is worked out at once


class Bigrams:
    """The bigrams of a text. Its candidates are its own favourites, whatever is proposed."""

    def __init__(self, tokens: np.ndarray, vocab_size: int) -> None:
        too_large = f"the stand-in network is a table of {vocab_size}^2 numbers: use a smaller vocabulary"
        require(vocab_size <= MOST_TOKENS, too_large)
        counts = np.full((vocab_size, vocab_size), 0.01, np.float32)
        np.add.at(counts, (tokens[:-1], tokens[1:]), 1)
        counts /= counts.sum(1, keepdims=True)
        self.log_probs = np.log(counts, out=counts)
        rows = []
        for log_probs in torch.from_numpy(self.log_probs).split(ROWS):
            nothing = torch.zeros(len(log_probs), PROPOSALS, dtype=torch.int64)
            rows.append(network_evidence(log_probs, nothing, nothing[:, 0]))
        self.rows = torch.cat(rows).numpy()

    def evidence(self, tokens: np.ndarray) -> np.ndarray:
        """For each token but the first."""
        rows = self.rows.take(tokens[:-1], 0)
        rows[:, TARGET_LOG_PROB] = self.log_probs[tokens[:-1], tokens[1:]]
        return rows
