"""A pretrained base with its adapters and gains folded in, and a layer for each layer and pass."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eltkit.export.stock_folder import write_weights
from eltkit.export.unroll import Place, Stock, places_of, relative_error, require_unrollable, stock_logits
from eltkit.kvcache import TOLERANCE
from eltkit.pretrained import Adapted, LoopedModel
from eltkit.pretrained.model import BRANCH_ENDS
from train_elt import require, write_file

TRIAL_TOKENS = 32
CARD = """\
---
library_name: {library}
pipeline_tag: text-generation
tags: [looped-transformer]
{base_model}---

# {title}

It was made by training LoRA adapters of rank {design.rank} on `{name}`, with up to {design.loops} passes through
the layers {design.first} to {design.last}. The base's licence and limits apply. {prompts}

With this folder's path in `DIR`:

```python
{usage}
```
"""
USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(DIR)
model = AutoModelForCausalLM.from_pretrained(DIR)"""


def merged_weight(model: LoopedModel, place: Place, name: str) -> Tensor:
    """In float32, by its name within a layer, such as mlp.up_proj.weight."""
    block = model.blocks[place.layer]
    weight = model.network.model.layers[place.layer].get_parameter(name).float()
    *_, matrix, kind = name.split(".")
    if matrix in block.adapters and kind == "weight":
        down, up = block.adapters[matrix].factors()
        weight = weight + up @ down
    gains = block.gains(place.loop)
    if gains is None or matrix not in BRANCH_ENDS:
        return weight
    row_gains = gains[BRANCH_ENDS.index(matrix)]
    return weight * (row_gains[:, None] if kind == "weight" else row_gains)


def title_of(adapted: Adapted, loops: int) -> str:
    return f"{Path(adapted.design.base).name}, fine-tuned, at L = {loops}"


def as_stock(adapted: Adapted, loops: int) -> Stock:
    model = adapted.model
    places = places_of(model, loops)
    config = copy.deepcopy(model.network.config)
    config.num_hidden_layers = len(places)
    config.dtype = torch.float32
    config.tie_word_embeddings = model.network.lm_head.weight is model.embed.weight  # whatever the base's config says
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[place.layer] for place in places]

    def weight(name: str) -> Tensor:
        if not name.startswith("model.layers."):
            return model.network.get_parameter(name).float()
        number, within = name.removeprefix("model.layers.").split(".", 1)
        return merged_weight(model, places[int(number)], within)

    return Stock(title_of(adapted, loops), config, weight)


def trial_tokens(model: LoopedModel) -> Tensor:
    size = 1, min(TRIAL_TOKENS, model.shape.window)
    return torch.randint(model.shape.vocab_size, size, generator=torch.Generator().manual_seed(0))


def require_same_logits(theirs: Tensor, model: LoopedModel, loops: int) -> None:
    """`theirs` are those of the trial tokens."""
    error = relative_error(theirs, model.logits(model(trial_tokens(model), loops)))
    require(error <= TOLERANCE, f"the exported model's logits are off by {error:.2g}, so nothing was written")


@torch.no_grad()
def merge(adapted: Adapted, loops: int) -> Stock:
    """It is refused unless Transformers' own code gives the looped model's logits."""
    require_unrollable(adapted.model.shape, loops)
    stock = as_stock(adapted, loops)
    require_same_logits(stock_logits(stock, trial_tokens(adapted.model)), adapted.model, loops)
    return stock


def write_card(folder: Path, adapted: Adapted, loops: int, library: str, usage: str) -> None:
    design = adapted.design
    card = CARD.format(
        library=library,
        base_model=f"base_model: {design.base}\n" if design.revision else "",
        title=title_of(adapted, loops),
        design=design,
        name=design.base if design.revision else Path(design.base).name,
        prompts="Give it prompts in the chat template." if adapted.tokenizer.chats else "Give it plain prompts.",
        usage=usage,
    )
    write_file(folder / "README.md", card.encode())


def tokenizer_as_trained(adapted: Adapted) -> Any:
    tokenizer = copy.deepcopy(adapted.tokenizer.inner)
    if not adapted.tokenizer.chats:
        tokenizer.chat_template = None
    return tokenizer


def write_merged(folder: Path, adapted: Adapted, loops: int) -> None:
    stock = merge(adapted, loops)
    generation = copy.deepcopy(adapted.model.network.generation_config)
    generation.eos_token_id = sorted(adapted.tokenizer.ends)
    write_card(folder, adapted, loops, "transformers", USAGE)
    stock.config.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    tokenizer_as_trained(adapted).save_pretrained(folder)
    write_weights(folder, stock)
