"""Write a run's model as a Hugging Face folder, which loads without this project."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from eltkit.export.bundle import bundle
from eltkit.export.check import check_folder
from eltkit.kvcache import can_cache
from eltkit.outputs import staged_folder
from eltkit.runs import Run, add_run_script, open_run
from eltkit.runs.folder import RESULT, read_run
from eltkit.tables import table
from train_elt import Model, Tokenizer, UserError, require, write_file, write_json

HERE = Path(__file__).parent
MODELING = HERE.parent / "scripts.py", HERE.parent / "kvcache.py", HERE / "modeling.py"
# The model reads any length. A harness cuts a text at this one, and each part then starts with no context.
LONGEST_TEXT = 32_768
# A conversation as `elt finetune sft` lays it out. BOS is written as `eos_token`, its name within a text.
CHAT_TEMPLATE = """\
{{ eos_token }}
{%- for message in messages %}
    {%- if not loop.first %}{{ "\\n" }}{% endif %}
    {{- message.role | capitalize }}: {{ message.content | trim }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "\\nAssistant:" }}{% else %}{{ eos_token }}{% endif %}"""
CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [looped-transformer, parameter-golf, custom_code]
---

# An Elastic Looped Transformer with {parameters:,} parameters

{depth}

It needs `torch`, `transformers` 5 and `sentencepiece`. With this folder's path in `DIR`:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(DIR, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(DIR, trust_remote_code=True)
output = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=20, L={shape.l_max})
print(tokenizer.decode(output[0], skip_special_tokens=True))
```

| property | value |
|---|---|
| distinct layers | {shape.num_layers} |
| width | {shape.model_dim} |
| vocabulary | {shape.vocab_size:,} |
| attention window | {shape.window:,} |
| weights | the quantized values of `model.elt`, stored as float32 |
| SHA-256 of `model.elt` | `{sha256}` |
{scores}
## Limits

This is a small research model. Its text is often false or incoherent, and repeats the biases of its training data.
The folder holds the network alone, without the mixer and test-time training that a run's headline score may include.
"""


def score_table(run: Run) -> str:
    """The run's own scores of this network. A fine-tuned model has none."""
    stored = read_run(run.folder)
    require(RESULT not in stored.damaged_files, f"{run.folder / RESULT} is damaged")
    if stored.get("model_sha256") != run.model_sha256:
        return ""
    try:
        rows = [(loops, f"{row['bpb']:.4f}", f"{row['tokens']:,}") for loops, row in stored.figures["anytime"].items()]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{run.folder / RESULT} is damaged") from None
    scores = table(["L", "bits per byte", "tokens"], rows, aligned=False)
    return f"\n## Scores on the run's validation text\n\n{scores}\n"


def model_card(run: Run) -> str:
    shape = run.model.shape
    parameters = sum(parameter.numel() for parameter in run.model.parameters())
    looped = (
        f"Layers {shape.loop_start} to {shape.loop_end} run `L` times, by default {shape.l_max}, the most in training. "
        "`from_pretrained`, `forward` and `generate` all take `L`."
    )
    depth = looped if shape.l_max > 1 else "This one is flat: its layers run once, so `L` is always 1."
    return CARD.format(
        parameters=parameters, depth=depth, shape=shape, sha256=run.model_sha256, scores=score_table(run)
    )


def special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Training text has no EOS: a document ends where BOS opens the next."""
    sp = tokenizer.processor
    pad = next(token for token in (sp.pad_id(), sp.eos_id(), sp.unk_id()) if token >= 0)
    tokens = {"bos": tokenizer.bos_id, "eos": tokenizer.bos_id, "pad": pad, "unk": sp.unk_id()}
    return {role: token for role, token in tokens.items() if token >= 0}


def settings(run: Run) -> dict[str, dict[str, Any]]:
    """The folder's JSON files."""
    shape = run.model.shape
    special = special_tokens(run.tokenizer)
    ids = {f"{role}_token_id": token for role, token in special.items() if role != "unk"}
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
    files = {
        "model.safetensors": safetensors.torch.save(tensors_of(run.model), {"format": "pt"}),
        "tokenizer.model": run.tokenizer.proto,
        "modeling_elt.py": modeling.encode(),
        "tokenization_elt.py": bundle([script, HERE / "tokenization.py"], ["EltTokenizer"]).encode(),
        "README.md": model_card(run).encode(),
    }
    with staged_folder(folder) as path:
        for name, data in files.items():
            write_file(path / name, data)
        for name, value in settings(run).items():
            write_json(path / name, value)
        check_folder(path, run.model)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder to write, which must be absent or empty")
    add_run_script(parser)


def run(args: argparse.Namespace) -> None:
    export(open_run(args.run, args.run_script), args.folder)
    print(f"wrote {args.folder}; its README.md shows how to load it")
