"""A frozen base that loops, with what is trained beside it.

    x = prelude(embedding(tokens))
    x = span(x), L times with the same adapters
    logits = head(coda(x))

In each pass after the first, a layer adds its two branches times gains of that pass, one for each channel. The gains
and the adapters start at zero, so every L starts as the base. Both fold into the base's matrices.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from eltkit.pretrained.contexts import LoopedCache, PrefixTree
from train_elt import Shape

# The adapted matrices, and where each is in a layer.
MATRICES = {f"{name}_proj": f"self_attn.{name}_proj" for name in "qkvo"}
MATRICES |= {f"{name}_proj": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
BRANCH_ENDS = "o_proj", "down_proj"


class Frozen:
    """Transformers' model. It is no part of the looped model's state, and all copies of that share it."""

    def __init__(self, network: Any) -> None:
        self.network = network

    def __deepcopy__(self, memo: object) -> Frozen:
        return self


class Reading(NamedTuple):
    """What the layers need to know of N tokens."""

    cos: Tensor  # [N, 1, d]
    sin: Tensor
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.addcmul(x * self.cos, torch.cat([-second, first], -1), self.sin)


class LowRank(nn.Module):
    """A matrix's change, in units of the length of its rows, so that one rate suits bases of any scale."""

    unit: Tensor

    def __init__(self, matrix: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Linear(matrix.in_features, rank, bias=False)
        self.up = nn.Linear(rank, matrix.out_features, bias=False)
        nn.init.normal_(self.down.weight, std=matrix.in_features**-0.5)
        nn.init.zeros_(self.up.weight)
        self.register_buffer("unit", matrix.weight.float().norm(dim=1).mean())

    def factors(self) -> tuple[Tensor, Tensor]:
        """LoRA's A and B. The change is B @ A."""
        return self.down.weight, self.unit * self.up.weight


def normed(x: Tensor, norm: Any, dtype: torch.dtype) -> Tensor:
    """RMSNorm, in float32."""
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.variance_epsilon).to(dtype)


class Block(nn.Module):
    """What is trained in one layer, and how that layer runs. The stream is float32."""

    level: Tensor  # None where there are no gains

    def __init__(self, layer: Any, rank: int, further_passes: int) -> None:
        super().__init__()
        self.adapters: Any = nn.ModuleDict()
        for name, path in MATRICES.items() if rank else ():
            self.adapters[name] = LowRank(layer.get_submodule(path), rank)
        # [pass, branch, D]. By this name the script's optimizer knows them for gains.
        self.scales = nn.Parameter(torch.zeros(further_passes, 2, layer.hidden_size)) if further_passes else None
        self.register_buffer("level", torch.zeros(()) if further_passes else None)  # added to all gains

    def gains(self, loop: int) -> Tensor | None:
        """[2, D] for pass `loop`, from 0. A pass beyond the trained ones is the last one again."""
        if self.scales is None or not loop:
            return None
        return self.level + self.scales[min(loop, len(self.scales)) - 1]

    def project(self, owner: Any, name: str, x: Tensor) -> Tensor:
        matrix = getattr(owner, name)
        y = F.linear(x, matrix.weight.to(x.dtype), None if matrix.bias is None else matrix.bias.to(x.dtype))
        if not self.adapters:
            return y
        down, up = self.adapters[name].factors()
        return y.addmm_(F.linear(x, down.to(x.dtype)), up.to(x.dtype).T)

    def attention(self, base: Any, x: Tensor, reading: Reading) -> Tensor:
        q, k, v = (self.project(base, f"{name}_proj", x).unflatten(1, (-1, base.head_dim)) for name in "qkv")
        if hasattr(base, "q_norm"):  # Qwen3
            q = normed(q, base.q_norm, x.dtype)
            k = normed(k, base.k_norm, x.dtype)
        return self.project(base, "o_proj", reading.attend(reading.rotate(q), reading.rotate(k), v).flatten(1))

    def mlp(self, base: Any, x: Tensor) -> Tensor:
        gate = base.act_fn(self.project(base, "gate_proj", x))
        return self.project(base, "down_proj", gate * self.project(base, "up_proj", x))

    def forward(self, layer: Any, x: Tensor, loop: int, reading: Reading) -> Tensor:
        gains = self.gains(loop)
        dtype = reading.cos.dtype
        branch = self.attention(layer.self_attn, normed(x, layer.input_layernorm, dtype), reading)
        x = x + (branch if gains is None else gains[0] * branch)
        branch = self.mlp(layer.mlp, normed(x, layer.post_attention_layernorm, dtype))
        return x + (branch if gains is None else gains[1] * branch)


class LoopedModel(nn.Module):
    """It offers what the script's trainer and the kit's sampler ask of a Model. Its parameters are the trained ones."""

    grain = None
    compiles = False

    def __init__(self, network: Any, shape: Shape, rank: int, adapted: range) -> None:
        super().__init__()
        self.frozen = Frozen(network)
        self.shape = shape
        layers = range(shape.num_layers)
        self.prelude = layers[: shape.loop_start]
        self.core = layers[shape.loop_start : shape.loop_end + 1]
        self.coda = layers[shape.loop_end + 1 :]
        self.blocks: Any = nn.ModuleList()
        for number, layer in enumerate(network.model.layers):
            further_passes = shape.l_max - 1 if number in self.core else 0
            self.blocks.append(Block(layer, rank if number in adapted else 0, further_passes))
        self.dtype = torch.float32
        self.recomputes = False

    @property
    def network(self) -> Any:
        return self.frozen.network

    @property
    def embed(self) -> nn.Embedding:
        return self.network.model.embed_tokens

    def forward(self, tokens: Tensor, loops: int = 0, cache: LoopedCache | None = None) -> Tensor:
        """The coda's output [B, T, D] after `loops` passes, by default L_MAX. Pass it to `logits`."""
        depths = [loops or self.shape.l_max]
        if cache:
            [hidden] = self.outputs(tokens.flatten(), depths, cache)
        else:
            [hidden] = self.read(tokens, torch.ones_like(tokens, dtype=torch.bool), depths)
        return hidden.unflatten(0, tokens.shape)

    def read(self, rows: Tensor, wanted: Tensor, depths: Sequence[int]) -> list[Tensor]:
        """For each depth, the coda's output [R, D] at the R positions of rows [B, T] that are `wanted`."""
        tree = PrefixTree(rows, wanted)
        return [hidden.index_select(0, tree.wanted) for hidden in self.outputs(tree.tokens, depths, tree)]

    def outputs(self, tokens: Tensor, depths: Sequence[int], context: PrefixTree | LoopedCache) -> list[Tensor]:
        """The coda's output [N, D] at each of some rising depths. A shallow pass is the start of a deeper one."""
        x = self.embed(tokens).float()
        cos, sin = (table[0, :, None] for table in self.network.model.rotary_emb(x, context.positions[None]))
        reading = Reading(cos.to(self.dtype), sin.to(self.dtype), context.attend)
        x = self.run(x, self.prelude, 0, reading)
        outputs = []
        for loop in range(depths[-1]):
            x = self.run(x, self.core, loop, reading)
            if loop + 1 in depths:
                outputs.append(self.run(x, self.coda, 0, reading))
        return outputs

    def run(self, x: Tensor, layers: range, loop: int, reading: Reading) -> Tensor:
        for number in layers:
            block = self.blocks[number]
            inputs = self.network.model.layers[number], x, loop, reading
            x = checkpoint(block, *inputs, use_reentrant=False) if self.recomputes else block(*inputs)
        return x

    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Float32 logits [..., V] from the coda's output."""
        x = normed(hidden, self.network.model.norm, self.dtype)
        return F.linear(x, self.network.lm_head.weight.to(self.dtype)).float()

    def raise_level(self, by: float, most: float) -> None:
        """A gain's gradient is mostly noise, so by themselves the gains would stay around zero, and passes idle."""
        for block in self.blocks:
            if block.level is not None:
                block.level += (most - block.level).clamp(0, by)

    # The rest decides how the model runs, and holds none of its equations.

    def place(self, device: torch.device, dtype: torch.dtype) -> LoopedModel:
        """Compute on this device, in this precision. The rotary frequencies stay float32."""
        self.dtype = dtype
        for weight in self.network.parameters():
            weight.data = weight.data.to(device, dtype)
        self.network.to(device)
        return self.to(device)

    def autocast(self, dtype: torch.dtype) -> Any:
        return contextlib.nullcontext()

    def own_cache(self, loops: int, window: int) -> LoopedCache:
        return LoopedCache(self, loops, window)  # type: ignore[arg-type]
