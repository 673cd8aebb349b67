"""An unrolled model as a Hugging Face folder that holds no code."""

from __future__ import annotations

from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import split_state_dict_into_shards_factory

from eltkit.export.card import model_card
from eltkit.export.conventions import special_tokens, token_ids
from eltkit.export.stock_tokenizer import chat_template, fast_tokenizer
from eltkit.export.unroll import Stock
from eltkit.runs import Run
from train_elt import write_file, write_json

SHARD_BYTES = 10**9  # one shard at a time is in memory
USAGE = """\
{title}. It is a stock Qwen3, and needs only `torch` and `transformers` 5. With this folder's path in `DIR`:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(DIR)
model = AutoModelForCausalLM.from_pretrained(DIR)
output = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(output[0], skip_special_tokens=True))
```"""


def write_weights(folder: Path, stock: Stock) -> None:
    shards = split_state_dict_into_shards_factory(
        dict(stock.skeleton().named_parameters()),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in shards.filename_to_tensors.items():
        # Copies, since passes share weights, and the format holds no views.
        tensors = {name: stock.weight(name).clone(memory_format=torch.contiguous_format) for name in names}
        write_file(folder / file, safetensors.torch.save(tensors, {"format": "pt"}))
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)


def write_tokenizer(folder: Path, run: Run, longest_text: int) -> None:
    fast = fast_tokenizer(run.tokenizer)
    names = {f"{role}_token": fast.id_to_token(token) for role, token in special_tokens(run.tokenizer).items()}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "padding_side": "left",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": longest_text,
        "chat_template": chat_template(run.tokenizer),
    }
    write_file(folder / "tokenizer.json", fast.to_str().encode())
    write_json(folder / "tokenizer_config.json", names | settings)


def write_folder(folder: Path, stock: Stock, run: Run) -> None:
    config = stock.config
    card = model_card(run, USAGE.format(title=stock.title))
    write_file(folder / "README.md", card.encode())
    config.save_pretrained(folder)
    write_json(folder / "generation_config.json", token_ids(run.tokenizer))
    write_tokenizer(folder, run, config.max_position_embeddings)
    write_weights(folder, stock)
