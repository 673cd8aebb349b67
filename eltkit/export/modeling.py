"""An Elastic Looped Transformer for Hugging Face Transformers.

`elt export` writes this file: the model as train_elt.py defines it, then its cache, then the classes that wrap them.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from eltkit.kvcache import Cache
from train_elt import Model, Shape

# Transformers renamed `past_key_values` in the course of version 5.
CACHE_NAME = "cache" if "cache" in {f.name for f in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"


class EltConfig(PreTrainedConfig):
    """`shape` holds the fields of a Shape, and `L` is the number of passes where a call names none."""

    model_type = "elt"

    def __init__(self, shape: dict[str, Any] | None = None, L: int = 1, **kwargs: Any) -> None:
        self.shape, self.L = shape or {}, L
        super().__init__(**kwargs)


class EltCache(Cache):
    """A Cache under the names that `generate` calls."""

    is_compileable = is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select(beam_idx)


def left_padding(attention_mask: Tensor | None, past: int, count: int) -> Tensor | None:
    """Which of the last `count` positions are real, if a row starts with padding. Padding after a text is harmless."""
    if attention_mask is None:
        return None
    if attention_mask.ndim != 2 or attention_mask.size(1) != past + count:
        raise ValueError(f"attention_mask must be [rows, {past + count}]: the cached positions and the new ones")
    real = attention_mask.bool()
    if ((real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0] > 1).any():
        raise ValueError("attention_mask has padding within a text: pad on the left to generate")
    return None if real[:, 0].all() else real[:, past:]


class EltForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = EltConfig
    base_model_prefix = "model"
    _is_stateful = True  # refuses assisted generation, which crops caches at will

    def __init__(self, config: EltConfig) -> None:
        super().__init__(config)
        shape = Shape(**config.shape)
        self.model = Model(shape)
        if shape.canonical_pairs:  # the table is saved with the weights, so the model needs no tokenizer
            self.model.forbidden = torch.zeros(shape.vocab_size, shape.vocab_size, dtype=torch.bool)
        for module in self.model.modules():  # loading builds a model with no values, and fills only what was saved
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        L: int | None = None,
        use_cache: bool | None = None,
        cache: EltCache | None = None,
        past_key_values: EltCache | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Logits [B, T, V] after L passes through the looped layers."""
        model, cache = self.model, past_key_values if cache is None else cache
        loops = L if L is not None else cache.loops if isinstance(cache, EltCache) else self.config.L
        if not isinstance(loops, int) or loops < 1 or loops > 1 == model.shape.l_max:
            raise ValueError(f"L={loops!r} is impossible: give a whole number from 1, and only 1 to a flat model")
        if cache is not None and not (isinstance(cache, EltCache) and cache.loops == loops):
            raise ValueError(f"the cache must be one that this model returned at L={loops}")
        for name in ("inputs_embeds", "output_attentions", "output_hidden_states"):
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ValueError(f"{name} is not supported")
        model.dtype = model.embed.weight.dtype
        real = left_padding(attention_mask, cache.length if cache else 0, input_ids.size(1))
        if cache or use_cache or real is not None:
            cache = cache or EltCache(model, loops)
            hidden = cache.feed(input_ids, real)
        else:
            hidden = model(input_ids, loops)
        logits = model.logits(hidden[:, -logits_to_keep:], input_ids[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, model.shape.vocab_size, **kwargs)
        outputs: dict[str, Any] = {"loss": loss, "logits": logits, CACHE_NAME: None if use_cache is False else cache}
        return CausalLMOutputWithPast(**outputs)
