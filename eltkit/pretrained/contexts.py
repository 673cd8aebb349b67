"""The two ways in which a looped model's tokens see those before them: within a batch, and through a cache.

Both give the model its tokens as one list of N, with their `positions` [N], and `attend` on heads [N, H, d].
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from eltkit.kvcache import Cache


class PrefixTree:
    """Rows [B, T] as their distinct prefixes, so that nothing is computed for padding, or twice for a shared prompt.

    A node is the last token of a prefix. A row ends at its last `wanted` position. Only attention sees rows.
    """

    def __init__(self, rows: Tensor, wanted: Tensor) -> None:
        width = rows.size(1)
        lengths = width - wanted.flip(1).int().argmax(1)
        nodes: dict[tuple[int, int], int] = {}  # by their parent and their token
        homes: list[int] = []  # where each node first stands, in the flattened rows
        paths = []
        for number, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
            node = -1
            for position, token in enumerate(row[:length]):
                node = nodes.setdefault((node, token), len(nodes))
                paths.append(node)
                if node == len(homes):
                    homes.append(number * width + position)
            paths += [node] * (width - length)

        self.paths = rows.new_tensor(paths).view_as(rows)  # [B, T]: the node at each place
        self.homes = rows.new_tensor(homes)
        self.tokens = rows.flatten()[self.homes]
        self.positions = self.homes % width
        self.wanted = self.paths[wanted]

    def in_rows(self, x: Tensor) -> Tensor:
        """[B, H, T, d]"""
        return x.index_select(0, self.paths.flatten()).unflatten(0, self.paths.shape).transpose(1, 2)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype = q.dtype if q.is_cuda else torch.float32  # on a CPU, this kernel's gradient is slow in bfloat16
        queries, keys, values = (self.in_rows(x.to(dtype)) for x in (q, k, v))
        y = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(0, 1).index_select(0, self.homes).to(q.dtype)


class LoopedCache(Cache):
    """Each run of a layer has its own keys and values, as each layer of the unrolled model does."""

    def place_angles(self, tokens: Tensor) -> None:
        self.grid = tokens.shape
        self.positions = torch.arange(tokens.size(1), device=tokens.device).add(self.length).repeat(len(tokens))

    def bias(self, window: int, q: Tensor) -> Tensor | None:
        return super().bias(window, q[:, : self.grid[1]])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, short: bool = False) -> Tensor:
        k, v = (x.unflatten(0, self.grid) for x in (k, v))
        if self.grid[1] > 1:
            return super().attend(q.unflatten(0, self.grid), k, v, short).flatten(0, 1)
        # The heads that share their keys go as the queries of one head, which is several times as fast in bfloat16.
        queries = q.unflatten(1, (k.size(2), -1)).transpose(1, 2)
        return super().attend(queries, k, v, short).transpose(1, 2).flatten(1, 2)
