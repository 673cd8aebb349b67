"""An Elastic Looped Transformer for Hugging Face Transformers.

`elt export` writes this file: the model as train_elt.py defines it, then its cache, then the classes that wrap them.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from eltkit.kvcache import Cache, Rereader
from train_elt import Model, Shape

# Transformers renamed `past_key_values` in the course of version 5.
CACHE_NAME = "cache" if "cache" in {f.name for f in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"
NO_LABEL = -100
RULED_OUT = -1e4  # a logit whose probability is 0, and which is finite in every type


class EltConfig(PreTrainedConfig):
    """`shape` holds the fields of a Shape, and `L` is the number of passes where a call names none.

    `rereads` is for an edited model that keys and values cannot serve: each new token then takes a full pass.
    """

    model_type = "elt"

    def __init__(self, shape: dict[str, Any] | None = None, L: int = 1, rereads: bool = False, **kwargs: Any) -> None:
        self.shape = shape or {}
        self.L = L
        self.rereads = rereads
        super().__init__(**kwargs)


class EltCache(Cache):
    """A Cache under the names that `generate` calls."""

    is_compileable = is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select(beam_idx)


class EltRereader(Rereader, EltCache):
    """A Rereader under the same names."""


@dataclasses.dataclass
class EltOutput(CausalLMOutputWithPast):
    @property
    def last_hidden_state(self) -> Tensor | None:
        """What the head of `get_output_embeddings` is applied to."""
        return self.logits


class Texts(NamedTuple):
    """Where the texts of a batch [B, T] lie."""

    real: Tensor  # False on padding
    opens: Tensor  # True on the first token of a text


def find_texts(tokens: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, past: int) -> Texts:
    """As in Transformers, a row with no mask holds several texts if its `position_ids` start again."""
    width = past + tokens.size(1)
    mask = tokens.new_ones(len(tokens), width) if attention_mask is None else attention_mask
    if mask.ndim != 2 or mask.size(1) != width:
        raise ValueError(f"attention_mask must be [rows, {width}]: the cached positions and the new ones")
    real = mask.bool()
    opens = real & ~F.pad(real[:, :-1], (1, 0))
    if (opens.sum(1) > 1).any():
        raise ValueError("attention_mask has padding within a text: pad on the left to generate")
    if attention_mask is None and position_ids is not None:
        opens[:, past:] |= position_ids == 0
    return Texts(real[:, past:], opens[:, past:])


def spare_bos(tokens: Tensor, texts: Texts, bos_id: int) -> Tensor:
    """[B, T]: True on a text's BOS if another follows. lm-eval puts one before the tokenizer's, and scores both."""
    is_bos = (tokens == bos_id) & texts.real
    repeats = is_bos & ~texts.opens
    return texts.opens & is_bos & F.pad(repeats[:, 1:], (0, 1))


def read_apart(model: Model, tokens: Tensor, texts: Texts, loops: int) -> Tensor:
    """The coda's output [B, T, D], with each text read from the start of a row of its own. It is 0 on padding."""
    places = texts.real.flatten().nonzero()[:, 0]
    starts = texts.opens[texts.real].nonzero()[1:, 0].tolist()
    by_length = defaultdict(list)  # texts of like length share a pass, so padding at most doubles the work
    for text in places.tensor_split(starts):
        by_length[len(text).bit_length()].append(text)
    filled_places = []
    outputs = []
    for group in by_length.values():
        rows = nn.utils.rnn.pad_sequence(group, batch_first=True, padding_value=-1)
        filled_places.append(rows[rows >= 0])
        outputs.append(model(tokens.flatten()[rows], loops)[rows >= 0])
    hidden = torch.cat(outputs)
    everywhere = hidden.new_zeros(tokens.numel(), hidden.size(1)).index_copy(0, torch.cat(filled_places), hidden)
    return everywhere.unflatten(0, tokens.shape)


class EltForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = EltConfig
    supports_gradient_checkpointing = True
    gradient_checkpointing = False  # Transformers sets it
    _is_stateful = True  # refuses assisted generation, which crops caches at will

    def __init__(self, config: EltConfig) -> None:
        super().__init__(config)
        shape = Shape(**config.shape)
        with torch.device("cpu"):  # an edit may keep a tensor that is no buffer, and which no file would fill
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

    def get_output_embeddings(self) -> nn.Module:
        """The identity. trl scores by this matrix and `last_hidden_state`, and never calls for the logits.

        No product with the tied table could stand for `Model.logits`, whose canonical pairs depend on the token read.
        """
        table = self.model.embed.weight
        head = nn.Linear(len(table), len(table), bias=False, device="meta")
        head.weight = nn.Parameter(torch.eye(len(table), dtype=table.dtype, device=table.device), requires_grad=False)
        return head

    def passes(self, L: int | None, cache: EltCache | None) -> int:
        """The call's L, or else its cache's, or else the model's."""
        if L is None:
            L = cache.loops if isinstance(cache, EltCache) else self.config.L
        if not isinstance(L, int) or L < 1 or L > 1 == self.model.shape.l_max:
            raise ValueError(f"L={L!r} is impossible: give a whole number from 1, and only 1 to a flat model")
        if cache is not None and not (isinstance(cache, EltCache) and cache.loops == L):
            raise ValueError(f"the cache must be one that this model returned at L={L}")
        return L

    @contextmanager
    def own_precision(self) -> Iterator[None]:
        """The model casts for itself, so under autocast it takes that type and computes as it did in training."""
        device = self.device.type
        self.model.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.dtype
        with torch.autocast(device, enabled=False):
            yield

    def cached_logits(self, tokens: Tensor, texts: Texts, cache: EltCache, kept: slice) -> Tensor:
        if (texts.opens.sum(1) > 1).any():
            raise ValueError("a row of several texts cannot be cached: pass use_cache=False")
        self.model.recomputes = False  # a block that ran twice would be cached twice
        return self.model.logits(cache.feed(tokens, texts.real)[:, kept], tokens[:, kept])

    def plain_logits(self, tokens: Tensor, texts: Texts, loops: int, kept: slice) -> Tensor:
        """Two BOS open a text as one does: the second is certain, and the text does not see the first."""
        model = self.model
        model.recomputes = self.gradient_checkpointing and self.training
        spare = spare_bos(tokens, texts, model.shape.bos_id)
        hidden = read_apart(model, tokens, Texts(texts.real, texts.opens | spare.roll(1, 1)), loops)
        logits = model.logits(hidden[:, kept], tokens[:, kept])
        if not spare.any():
            return logits
        is_text = torch.arange(logits.size(-1), device=logits.device) != model.shape.bos_id
        return logits.masked_fill(spare[:, kept, None] & is_text, RULED_OUT)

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
    ) -> EltOutput:
        """Logits [B, T, V] after L passes through the looped layers."""
        for name in ("inputs_embeds", "output_attentions", "output_hidden_states"):
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ValueError(f"{name} is not supported")
        cache = past_key_values if cache is None else cache
        loops = self.passes(L, cache)
        if use_cache and cache is None:
            cache = (EltRereader if self.config.rereads else EltCache)(self.model, loops)
        texts = find_texts(input_ids, attention_mask, kwargs.get("position_ids"), cache.length if cache else 0)
        kept = slice(-logits_to_keep, None)
        with self.own_precision():
            if cache is None:
                logits = self.plain_logits(input_ids, texts, loops, kept)
            else:
                logits = self.cached_logits(input_ids, texts, cache, kept)
        loss = None
        if labels is not None:  # nothing predicts padding, or the first token of a text
            labels = labels.masked_fill(~texts.real | texts.opens, NO_LABEL)
            loss = self.loss_function(logits, labels, self.model.shape.vocab_size, **kwargs)
        outputs: dict[str, Any] = {"loss": loss, "logits": logits, CACHE_NAME: None if use_cache is False else cache}
        return EltOutput(**outputs)
