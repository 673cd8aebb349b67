"""Format 1's model. Its parameters keep their order, which decides how the norm of their gradients rounds."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eltkit.codec.legacy.context import Context
from eltkit.codec.legacy.settings import Settings


def blank(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size), requires_grad=False)


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def rotate(x: Tensor, context: Context) -> Tensor:
    partners = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return x * context.cos + partners * context.sin


class Matrix(nn.Module):
    """A linear map, or a table of embeddings."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = blank(rows, columns)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)

    def look_up(self, rows: Tensor) -> Tensor:
        return F.embedding(rows, self.weight)


class Attention(nn.Module):
    def __init__(self, settings: Settings, layer: int) -> None:
        super().__init__()
        dim = settings.model_dim
        kv_dim = settings.num_kv_heads * settings.head_dim
        self.head_dim = settings.head_dim
        self.parts = dim, kv_dim, kv_dim
        self.qkv = Matrix(sum(self.parts), dim)
        self.out = Matrix(dim, dim)
        self.query_gain = blank(settings.num_heads, 1)
        self.gate = blank(settings.num_heads, min(dim, 16)) if settings.attn_gate else None
        self.short = layer in settings.short_layers
        self.exclusive = layer >= settings.num_layers - settings.xsa_last_n

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in self.qkv(x).split(self.parts, -1))
        q = norm(q) * self.query_gain
        k = norm(k)
        y = context.attend(rotate(q, context), rotate(k, context), v, self.short)
        if self.exclusive:
            own = F.normalize(v, dim=-1, eps=1e-6)[..., None, :]
            y = y.unflatten(2, (v.size(2), -1))
            y = (y - (y * own).sum(-1, keepdim=True) * own).flatten(2, 3)
        if self.gate is not None:
            y = y * 2 * F.linear(x[..., : self.gate.size(1)], self.gate).sigmoid()[..., None]
        return self.out(y.flatten(2))


class Block(nn.Module):
    def __init__(self, settings: Settings, layer: int, passes: int) -> None:
        super().__init__()
        dim = settings.model_dim
        hidden = int(settings.mlp_mult * dim)
        self.attention = None if layer in settings.mlp_only_layers else Attention(settings, layer)
        self.up = Matrix(hidden, dim)
        self.down = Matrix(dim, hidden)
        self.scales = blank(passes if settings.pass_scales else 1, 2, dim)  # [pass, attention or MLP, D]
        self.mix = blank(2, dim) if settings.reinject else None
        self.shift = blank(2, dim) if settings.token_shift else None
        self.source = 2 * (settings.num_layers // 2) - 1 - layer  # of its U-Net skip
        has_skip = settings.unet != "off" and 0 <= self.source < layer
        self.skip_weight = blank(dim) if has_skip else None
        self.skip_gate = blank(dim) if has_skip and settings.unet == "gated" else None
        self.norm_gain: Tensor
        self.register_buffer("norm_gain", torch.tensor((layer + 1) ** -0.5 if settings.ln_scale else 1.0), False)
        self.slope = settings.leaky_slope
        self.parallel = 0 <= settings.parallel_start <= layer

    def forward(self, x: Tensor, x0: Tensor, outputs: Mapping[int, Tensor], scales: Tensor, context: Context) -> Tensor:
        if self.skip_weight is not None:
            skip = outputs[self.source] * self.skip_weight
            x = x + skip if self.skip_gate is None else torch.lerp(skip, x, self.skip_gate.sigmoid())
        if self.mix is not None:
            x = x * self.mix[0] + x0 * self.mix[1]
        attended = x
        if self.attention:
            attended = x + scales[0] * self.attention(self.read(x, 0, context), context)
        hidden = F.leaky_relu(self.up(self.read(x if self.parallel else attended, 1, context)), self.slope)
        return attended + scales[1] * self.down(hidden * hidden)

    def read(self, x: Tensor, branch: int, context: Context) -> Tensor:
        x = norm(x) * self.norm_gain
        return x if self.shift is None else x + self.shift[branch] * context.previous(x)


class NgramHeads(nn.Module):
    def __init__(self, heads: int, dim: int) -> None:
        super().__init__()
        self.gate = blank(heads, dim)
        self.agreement = blank(heads, heads)
        self.bias = blank(heads)
        self.fit = blank(heads)
        self.query = blank(dim)
        self.out = blank(dim)

    def forward(self, x: Tensor, ids: Tensor, values: Tensor) -> Tensor:
        """Add to x [B, T, D] the embeddings [B, T, heads, D] of the tokens [B, T, heads] that the heads found."""
        state = norm(x)
        fit = ((state * self.query)[..., None, :] * values).mean(-1)
        agreement = ((ids[..., None] == ids[..., None, :]) * self.agreement).sum(-1)
        gates = F.linear(state, self.gate) * 0.1 + fit * self.fit * 4 + agreement + self.bias
        gates = F.softplus(gates, 2) / 2 * (ids >= 0)
        return x + (gates[..., None] * values).sum(-2) * self.out


class Model(nn.Module):
    """It holds a copy of the weights, and takes the passes that its settings score."""

    def __init__(self, settings: Settings, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.settings = settings
        dim = settings.model_dim
        layers = range(settings.num_layers)
        core = range(settings.loop_start, settings.loop_end + 1) if settings.l_max > 1 else layers
        passes = [settings.l_max if layer in core else 1 for layer in layers]
        # A visit is a layer and its pass. A pass beyond L_MAX counts as the last.
        self.visits = [(layer, 0) for layer in layers[: core.start]]
        self.visits += [(layer, min(loop, settings.l_max - 1)) for loop in range(settings.loops) for layer in core]
        self.visits += [(layer, 0) for layer in layers[core.stop :]]
        self.first_grains = [1 + sum(passes[:layer]) for layer in layers]  # the embedding's comes before them all

        self.embed = Matrix(settings.vocab_size, dim)
        self.blocks = nn.ModuleList(Block(settings, layer, passes[layer]) for layer in layers)
        if settings.bigram_vocab_size:
            self.bigram = Matrix(settings.bigram_vocab_size, settings.bigram_dim)
            self.bigram_out = Matrix(dim, settings.bigram_dim)
            self.bigram_scale = blank(1)
        self.ngrams = NgramHeads(len(settings.ngram_heads), dim) if settings.ngram_heads else None
        self.head_gain = blank(dim) if settings.head_gain else None
        self.smear = blank(dim) if settings.smear_gate else None
        self.grain = blank(1 + sum(passes)) if settings.layer_grain else None
        self.load_state_dict({name: weights[name] for name in self.state_dict()})

    def embedding(self, tokens: Tensor, context: Context) -> Tensor:
        x = self.embed.look_up(tokens)
        if self.settings.bigram_vocab_size:
            slots = (tokens * 36313 ^ context.previous(tokens + 1) * 27191) % self.settings.bigram_vocab_size
            x = x + self.bigram_scale * self.bigram_out(self.bigram.look_up(slots))
        x = norm(x)
        if self.smear is not None:
            x = torch.lerp(x, context.previous(x), self.smear.sigmoid())
        return x

    def through_blocks(self, x0: Tensor, context: Context) -> Tensor:
        x = x0
        outputs: dict[int, Tensor] = {}  # each layer's latest
        if self.grain is not None:
            reweighted = (self.grain[0] - 1) * x0
        for layer, loop in self.visits:
            block = self.blocks[layer]
            scales = block.get_parameter("scales")[loop if self.settings.pass_scales else 0]
            outputs[layer] = block(x, x0, outputs, scales, context)
            if self.grain is not None:
                reweighted = reweighted + (self.grain[self.first_grains[layer] + loop] - 1) * (outputs[layer] - x)
            x = outputs[layer]
        return x if self.grain is None else x + reweighted

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        """Logits [B, T, V] for tokens [B, T]."""
        x = self.through_blocks(self.embedding(tokens, context), context)
        if self.ngrams is not None:
            values = F.embedding(context.followers.clamp(min=0), norm(self.embed.weight.detach()))
            x = self.ngrams(x, context.followers, values)
        logits = self.embed(norm(x) if self.head_gain is None else norm(x) * self.head_gain)
        cap = self.settings.logit_softcap
        return cap * torch.tanh(logits / cap) if cap else logits
