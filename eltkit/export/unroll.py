"""A looped model at one L, as a stock Qwen3 with a layer for each layer and pass.

With the right knobs a block is Qwen3's. What remains goes into the weights:

    the embedding's norm     into the rows of the input table, so the head is no longer tied to it
    the branch scales        into the rows of the two output matrices, which therefore differ between passes
    the query gain           into the query's norm
    RoPE's direction         ours turns the other way, so the two halves of each query and key change places
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, Qwen3Config

from eltkit.export.conventions import LONGEST_TEXT, token_ids
from eltkit.export.stock_tokenizer import tokenizer_obstacles
from eltkit.kvcache import TOLERANCE, trial_text
from eltkit.runs import Run
from train_elt import Model, Shape, UserError, require, show

NORM_EPSILON = 1e-6
MOST_LAYERS = 512  # llama.cpp's limit
MOST_CHECKED = 2**36  # parameters times passes times tokens, which is a few seconds
# The knobs of pieces that Qwen3 lacks.
NEED_ZERO = """
    canonical_pairs layer_grain token_shift xsa_last_n attn_gate reinject smear_gate input_smear bigram_vocab_size
    logit_softcap
"""
NEED_NONE = "short_layers mlp_only_layers ngram_heads"


class Stock(NamedTuple):
    """A model of one of Transformers' own architectures. Its weights come one at a time, as all may not fit."""

    title: str
    config: PreTrainedConfig
    weight: Callable[[str], Tensor]  # by its name in Transformers

    def skeleton(self) -> Any:
        """The model with its names and shapes, and no values."""
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config)


def knobs_in_the_way(shape: Shape, loops: int = 1) -> list[str]:
    """Each knob whose value Qwen3 cannot express, with a value that it can. A run's own script may lack some."""
    own = vars(shape)
    shape = Shape(**{name: own[name] for name in vars(Shape()) if name in own})
    rules = [(name, not getattr(shape, name), "0") for name in NEED_ZERO.split()]
    rules += [(name, not getattr(shape, name), "none") for name in NEED_NONE.split()]
    rules += [
        ("gated_mlp", shape.gated_mlp, "1"),
        ("shared_query_gain", shape.shared_query_gain or shape.num_heads == 1, "1"),
        ("rope_dims", 2 * shape.rotary_pairs == shape.head_dim, "0"),
        ("parallel_start", not 0 <= shape.parallel_start < shape.num_layers, "-1"),
        ("lane_start", not 0 < shape.lane_start < shape.num_layers, "0"),
        ("recall_after", shape.recall_after < 0, "-1"),
        ("unet", shape.unet == "off", "off"),
        ("overrun_step", shape.overrun_step == 1 or loops <= shape.l_max, f"1, or --loops of at most {shape.l_max}"),
    ]
    broken = [(name, value) for name, holds, value in rules if name in own and not holds]
    return [f"{name.upper()}={show(own[name])} (needs {value})" for name, value in broken]


class Place(NamedTuple):
    """A layer of the unrolled model."""

    layer: int  # of the looped one
    loop: int  # from 0


def places_of(model: Any, loops: int) -> list[Place]:
    """For the script's Model, or a pretrained base that loops."""
    passes = [Place(layer, loop) for loop in range(loops) for layer in model.core]
    return [Place(layer, 0) for layer in model.prelude] + passes + [Place(layer, 0) for layer in model.coda]


def layer_order(model: Model, loops: int) -> list[tuple[int, int]]:
    """Each layer that runs, with the pass whose scales it takes."""
    shape = model.shape
    last_scales = shape.l_max - 1 if shape.pass_scales else 0
    return [(layer, min(loop, last_scales)) for layer, loop in places_of(model, loops)]


def halves_swapped(matrix: Tensor, head_dim: int) -> Tensor:
    return matrix.unflatten(0, (-1, 2, head_dim // 2)).flip(1).flatten(0, 2)


def layer_weights(block: Any, loop: int) -> dict[str, Tensor]:
    attention = block.attention
    q, k, v = attention.qkv.weight.split(attention.qkv.parts)
    attention_scale, mlp_scale = block.scales[loop, :, :, None]
    norm_gain = block.norm_gain.expand(len(mlp_scale))
    return {
        "input_layernorm": norm_gain,
        "self_attn.q_proj": halves_swapped(q, attention.head_dim),
        "self_attn.k_proj": halves_swapped(k, attention.head_dim),
        "self_attn.v_proj": v,
        "self_attn.q_norm": attention.query_gain[0].expand(attention.head_dim),
        "self_attn.k_norm": torch.ones(attention.head_dim),
        "self_attn.o_proj": attention_scale * attention.out.weight,
        "post_attention_layernorm": norm_gain,
        "mlp.gate_proj": block.mlp_gate.weight,
        "mlp.up_proj": block.up.weight,
        "mlp.down_proj": mlp_scale * block.down.weight,
    }


def end_weights(model: Model) -> dict[str, Tensor]:
    table = model.embed.weight
    return {
        "model.embed_tokens": F.rms_norm(table, table.shape[1:], eps=NORM_EPSILON),
        "model.norm": torch.ones(table.size(1)) if model.head_gain is None else model.head_gain,
        "lm_head": table,
    }


def qwen3_config(run: Run, layers: int) -> PreTrainedConfig:
    shape = run.model.shape
    settings: dict[str, Any] = dict(
        architectures=["Qwen3ForCausalLM"],
        dtype="float32",
        vocab_size=shape.vocab_size,
        num_hidden_layers=layers,
        hidden_size=shape.model_dim,
        intermediate_size=shape.mlp_dim,
        num_attention_heads=shape.num_heads,
        num_key_value_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        rms_norm_eps=NORM_EPSILON,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_base},
        max_position_embeddings=max(LONGEST_TEXT, shape.window),
        use_sliding_window=True,
        sliding_window=shape.window,
        max_window_layers=0,  # the first layer whose window slides
        tie_word_embeddings=False,
        **token_ids(run.tokenizer),
    )
    return Qwen3Config(**settings)


def as_qwen3(run: Run, loops: int) -> Stock:
    model = run.model
    order = layer_order(model, loops)
    ends = end_weights(model)

    @functools.lru_cache(1)
    def weights_at(place: int) -> dict[str, Tensor]:
        layer, loop = order[place]
        return layer_weights(model.blocks[layer], loop)

    def weight(name: str) -> Tensor:
        module = name.removesuffix(".weight")
        if module in ends:
            return ends[module]
        place, part = module.removeprefix("model.layers.").split(".", 1)
        return weights_at(int(place))[part]

    title = f"An Elastic Looped Transformer at L = {loops}, unrolled into {len(order)} layers"
    return Stock(title, qwen3_config(run, len(order)), weight)


def stock_logits(stock: Stock, tokens: Tensor) -> Tensor:
    """By Transformers' own code. Each module holds its weights only while it runs."""
    model = stock.skeleton().eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(stock.config)

    def fill(name: str, module: nn.Module, _: Any) -> None:
        module.load_state_dict({own: stock.weight(f"{name}.{own}") for own in module.state_dict()}, assign=True)

    def empty(module: nn.Module, *_: Any) -> None:
        module.to("meta")

    for name, module in model.named_modules():
        if hasattr(module, "weight"):
            module.register_forward_pre_hook(functools.partial(fill, name))
            module.register_forward_hook(empty)
    return model(tokens, use_cache=False).logits


def relative_error(theirs: Tensor, ours: Tensor) -> float:
    return ((theirs - ours).abs() / (1 + ours.abs())).max().item()


@torch.no_grad()
def logit_error(stock: Stock, model: Model, loops: int) -> float:
    """On one document that outgrows the attention window, if the model is small enough for that."""
    affordable = MOST_CHECKED // (loops * sum(parameter.numel() for parameter in model.parameters()))
    length = max(min(model.shape.window + 16, affordable, 2048), 32)
    text = trial_text(model, 2 * length)
    tokens = text[:, -length:]  # which leaves out its BOS
    return relative_error(stock_logits(stock, tokens), model.logits(model(tokens, loops), tokens))


def check_expressible(run: Run, loops: int) -> None:
    shape = run.model.shape
    obstacles = "".join(f"\n  {line}" for line in knobs_in_the_way(shape, loops) + tokenizer_obstacles(run.tokenizer))
    advice = "The presets 10m, 100m, 300m and 1b can be unrolled, and --format looped writes any model"
    require(not obstacles, f"a stock runtime cannot express {run.folder}, because of:{obstacles}\n{advice}")
    require_unrollable(shape, loops)


def require_unrollable(shape: Shape, loops: int) -> None:
    require(loops == 1 or shape.l_max > 1, f"--loops {loops}: this model is flat, so it has one pass")
    layers = shape.layers_run(loops)
    require(layers <= MOST_LAYERS, f"--loops {loops} makes {layers} layers, and the limit is {MOST_LAYERS}: lower it")


def unroll(run: Run, loops: int | None = None) -> Stock:
    """The run's model after `loops` passes, by default L_MAX. It is refused unless it gives the run's own logits."""
    loops = loops or run.model.shape.l_max
    check_expressible(run, loops)
    refusal = "so nothing was written. An edit of the model that Qwen3 lacks needs --format looped"
    try:
        stock = as_qwen3(run, loops)
        error = logit_error(stock, run.model, loops)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as failure:  # an edit has other weights
        raise UserError(f"the model does not fit Qwen3 ({type(failure).__name__}: {failure}), {refusal}") from None
    require(error <= TOLERANCE, f"as Qwen3, the model's logits are off by {error:.2g}, {refusal}")
    return stock
