"""Format 1's test-time training, and the attention over whole rows that only it uses."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eltkit.codec.legacy.context import Followers, rotary_tables
from eltkit.codec.legacy.model import Model
from eltkit.codec.legacy.settings import Settings

MICRO_BATCH_TOKENS = 4096  # where the knob is 0
MOST_UNFUSED_KEYS = 512


def in_blocks(x: Tensor, block: int, back: int) -> Tensor:
    """[B, T, ...] to [B, blocks, (back + 1) * block, ...]: each block after the `back` before it, wrapping round."""
    if spare := -x.size(1) % block:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare))
    blocks = x.unflatten(1, (-1, block))
    return torch.cat([*(blocks.roll(back - i, 1) for i in range(back)), blocks], 2) if back else blocks


def band_bias(length: int, window: int) -> Tensor:
    """[1, blocks, queries, keys]: 0 where a key is in its query's window, and -inf elsewhere."""
    block = length if length <= window else max(window // 2, 1)
    back = 0 if length <= window else math.ceil((window - 1) / block)
    keys = torch.arange(-back * block, block)
    distance = keys[-block:, None] - keys
    exists = torch.arange(0, length, block)[:, None, None] + keys >= 0
    return torch.where((distance >= 0) & (distance < window) & exists, 0.0, -math.inf)[None]


def banded_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attention block by block. All are [B, T, H, head]."""
    rows, length = q.shape[:2]
    block, keys = bias.shape[2:]
    groups = q.size(2) // k.size(2)
    q = in_blocks(q, block, 0).transpose(2, 3)  # [B, blocks, H, block, head]
    k, v = (in_blocks(x, block, keys // block - 1).transpose(2, 3) for x in (k, v))
    if keys <= MOST_UNFUSED_KEYS:
        scores = q.unflatten(2, (-1, groups)).flatten(3, 4) @ k.mT
        scores = scores.unflatten(3, (groups, block)) * q.size(-1) ** -0.5 + bias[:, :, None, None]
        y = (scores.softmax(-1).flatten(3, 4) @ v).view(q.shape)
    else:
        k, v = (x.repeat_interleave(groups, 2).flatten(0, 1) for x in (k, v))
        mask = bias.expand(rows, -1, -1, -1).flatten(0, 1)[:, None]
        y = F.scaled_dot_product_attention(q.flatten(0, 1), k, v, mask).unflatten(0, (rows, -1))
    return y.transpose(2, 3).flatten(1, 2)[:, :length]


class RowsContext:
    """The context of some rows [B, T] that are read at once."""

    def __init__(self, settings: Settings, tokens: Tensor) -> None:
        self.settings = settings
        positions = torch.arange(tokens.size(1))
        self.cos, self.sin = rotary_tables(settings, positions)
        self.continues = positions > 0
        found = []
        for row in tokens.tolist():
            followers = Followers(settings.ngram_heads, settings.window)
            found.append([followers.read(token) for token in row])
        self.followers = torch.tensor(found, dtype=torch.int64)

    def previous(self, x: Tensor) -> Tensor:
        return x.roll(1, 1) * self.continues.view(-1, *[1] * (x.ndim - 2)).to(x.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, short: bool) -> Tensor:
        window = self.settings.short_window if short else self.settings.window
        return banded_attention(q, k, v, band_bias(q.size(1), window))


class Learner:
    """It changes the model that it is given."""

    def __init__(self, model: Model) -> None:
        self.model = model.requires_grad_(True)
        rate = model.settings.ttt_lr
        momentum = model.settings.ttt_momentum
        self.optimizer: torch.optim.Optimizer
        if model.settings.ttt_optimizer == "adam":
            self.optimizer = torch.optim.Adam(model.parameters(), rate, (momentum, 0.99), fused=True)
        else:
            self.optimizer = torch.optim.SGD(model.parameters(), rate, momentum)

    @torch.enable_grad()
    def learn(self, tokens: np.ndarray) -> None:
        """Train on a chunk: its targets, after the token before them."""
        settings = self.model.settings
        length = min(settings.train_seq_len, len(tokens) - 1)
        spare = (len(tokens) - 1) % length
        rows = torch.from_numpy(tokens[spare:].astype(np.int64)).unfold(0, length + 1, length)
        batch_rows = max((settings.micro_batch_tokens or MICRO_BATCH_TOKENS) // settings.train_seq_len, 1)
        weight = torch.tensor(1 / (len(rows) * length))
        for _ in range(settings.ttt_epochs):
            for parameter in self.model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            for batch in rows.split(batch_rows):
                logits = self.model(batch[:, :-1], RowsContext(settings, batch[:, :-1]))
                nats = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="none")
                (nats * weight).sum().backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
            self.optimizer.step()
