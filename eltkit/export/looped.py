"""A Hugging Face folder that holds the model's own code, and so serves any model at any L."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from eltkit.export.bundle import bundle
from eltkit.export.card import model_card
from eltkit.export.check import check_folder
from eltkit.export.conventions import CHAT_TEMPLATE, LONGEST_TEXT, special_tokens, token_ids
from eltkit.kvcache import can_cache
from eltkit.outputs import staged_folder
from eltkit.runs import Run
from train_elt import Model, write_file, write_json

HERE = Path(__file__).parent
MODELING = HERE.parent / "scripts.py", HERE.parent / "kvcache.py", HERE / "modeling.py"
USAGE = """\
It needs `torch`, `transformers` 5 and `sentencepiece`. With this folder's path in `DIR`:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(DIR, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(DIR, trust_remote_code=True)
output = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=20, L={l_max})
print(tokenizer.decode(output[0], skip_special_tokens=True))
```"""


def card(run: Run) -> str:
    shape = run.model.shape
    looped = (
        f"Layers {shape.loop_start} to {shape.loop_end} run `L` times, by default {shape.l_max}, the most in training. "
        "`from_pretrained`, `forward` and `generate` all take `L`."
    )
    depth = looped if shape.l_max > 1 else "This one is flat: its layers run once, so `L` is always 1."
    return model_card(run, f"{depth}\n\n{USAGE.format(l_max=shape.l_max)}", tags=["custom_code"])


def settings(run: Run) -> dict[str, dict[str, Any]]:
    """The folder's JSON files."""
    shape = run.model.shape
    special = special_tokens(run.tokenizer)
    ids = token_ids(run.tokenizer)
    names = {f"{role}_token": run.tokenizer.processor.id_to_piece(token) for role, token in special.items()}
    names.pop("eos_token", None)  # the tokenizer names it
    model = {
        "model_type": "elt",
        "architectures": ["EltForCausalLM"],
        "auto_map": {"AutoConfig": "modeling_elt.EltConfig", "AutoModelForCausalLM": "modeling_elt.EltForCausalLM"},
        "dtype": "float32",
        "L": shape.l_max,
        "rereads": not can_cache(run.model),
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.model_dim,
        "max_position_embeddings": LONGEST_TEXT,
        "shape": dataclasses.asdict(shape),
    }
    tokenizer = {
        "tokenizer_class": "EltTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_elt.EltTokenizer", None]},
        "padding_side": "left",
        "split_special_tokens": True,
        "model_max_length": LONGEST_TEXT,
        "chat_template": CHAT_TEMPLATE if "bos" in special else None,
    }
    return {
        "config.json": ids | model,
        "generation_config.json": ids | {"use_cache": True},
        "tokenizer_config.json": names | tokenizer,
    }


def tensors_of(model: Model) -> dict[str, Tensor]:
    """Copies, since the format holds no views, and an edit may give one tensor two names."""
    parameters = model.named_parameters("model", remove_duplicate=False)
    buffers = model.named_buffers("model", remove_duplicate=False)
    return {name: tensor.contiguous().clone() for name, tensor in [*parameters, *buffers]}


def export(run: Run, folder: Path) -> None:
    """Write the folder, which must be absent or empty."""
    script = Path(run.script.__file__)
    modeling = bundle([script, *MODELING], ["EltConfig", "EltForCausalLM", "rotary_tables", "followers"])
    tokenization = bundle([script, HERE / "conventions.py", HERE / "tokenization.py"], ["EltTokenizer"])
    files = {
        "model.safetensors": safetensors.torch.save(tensors_of(run.model), {"format": "pt"}),
        "tokenizer.model": run.tokenizer.proto,
        "modeling_elt.py": modeling.encode(),
        "tokenization_elt.py": tokenization.encode(),
        "README.md": card(run).encode(),
    }
    with staged_folder(folder) as path:
        for name, data in files.items():
            write_file(path / name, data)
        for name, value in settings(run).items():
            write_json(path / name, value)
        check_folder(path, run.model)
