"""A merged Llama or Qwen as one GGUF file, with its byte-level BPE tokenizer."""

from __future__ import annotations

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from eltkit.export.gguf_file import write_model
from eltkit.export.merged import merge
from eltkit.export.unroll import Stock
from eltkit.hub_tokenizer import HubTokenizer
from eltkit.pretrained import Adapted
from train_elt import require

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
OTHER_WAY = "export it with --format merged, and give that folder to llama.cpp's convert_hf_to_gguf.py"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has the ways to split a text built in, and a file names one. These are their steps.
SPLITTERS = {
    ("GPT-2's words",): "gpt-2",
    ("Digits", "GPT-2's words"): "smollm",
    (WORDS.replace("DIGITS", r"\p{N}"), "bytes"): "qwen2",
    (WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
}


def step_name(step: dict[str, Any]) -> str:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "GPT-2's words" if step["use_regex"] else "bytes"
    if step.get("individual_digits"):
        return "Digits"
    return step.get("pattern", {}).get("Regex", "")


def splitter_of(description: dict[str, Any]) -> str | None:
    """From the contents of a tokenizer.json. None if llama.cpp would read a text otherwise."""
    whole = description["pre_tokenizer"] or {}
    steps = tuple(map(step_name, whole.get("pretokenizers", [whole])))
    return SPLITTERS.get(steps) if description["model"]["type"] == "BPE" else None


def token_type(token: int, tokenizer: HubTokenizer, added: dict[int, Any]) -> gguf.TokenType:
    if token not in added:
        return gguf.TokenType.NORMAL
    return gguf.TokenType.CONTROL if added[token].special or token in tokenizer.ends else gguf.TokenType.USER_DEFINED


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: HubTokenizer, size: int) -> None:
    """The model's table may have more rows than the tokenizer has tokens."""
    inner = tokenizer.inner
    description = json.loads(inner.backend_tokenizer.to_str())
    splitter = splitter_of(description)
    require(splitter, f"the tokenizer of {tokenizer.name} is of a kind that is not written to GGUF here: {OTHER_WAY}")
    names = {token: name for name, token in inner.get_vocab().items()}
    added = inner.added_tokens_decoder
    types = [token_type(token, tokenizer, added) if token in names else gguf.TokenType.UNUSED for token in range(size)]
    writer.add_tokenizer_model("gpt2")  # byte-level BPE
    writer.add_tokenizer_pre(str(splitter))
    writer.add_token_list([names.get(token, f"[PAD{token}]") for token in range(size)])
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    writer.add_bos_token_id(inner.eos_token_id if inner.bos_token_id is None else inner.bos_token_id)
    writer.add_eos_token_id(inner.eos_token_id)
    writer.add_eot_token_id(tokenizer.end)
    writer.add_add_bos_token(inner.encode("a")[0] == inner.bos_token_id)
    if tokenizer.chats:
        writer.add_chat_template(inner.get_chat_template())


def interleaved(stock: Stock) -> Stock:
    """llama.cpp's Llama turns neighbouring channels of a head together, where Transformers' pairs its two halves."""

    def weight(name: str) -> Tensor:
        tensor = stock.weight(name)
        if name.split(".")[-2] not in ("q_proj", "k_proj"):
            return tensor
        return tensor.unflatten(0, (-1, 2, stock.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)

    return stock._replace(weight=weight)


def rope_tensors(network: Any) -> dict[str, Tensor]:
    """llama.cpp's Llama divides each plain frequency by a factor of the file's."""
    config = network.config
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        return {}
    is_factored = config.model_type == "llama" and kind in ("llama3", "linear")
    require(is_factored, f"the {kind} RoPE of this {config.model_type} model is not written to GGUF here: {OTHER_WAY}")
    rotary = network.model.rotary_emb
    plain, _ = rotary.compute_default_rope_parameters(config)
    return {"rope_freqs.weight": plain / rotary.inv_freq}


def write_merged_gguf(path: Path, adapted: Adapted, loops: int) -> None:
    network = adapted.model.network
    config = network.config
    architecture = ARCHITECTURES[config.model_type]
    require(config.hidden_act == "silu", f"llama.cpp has no {config.model_type} model with {config.hidden_act}")
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        add_tokenizer(writer, adapted.tokenizer, config.vocab_size)
        extras = rope_tensors(network)
        stock = merge(adapted, loops)
        writer.add_name(stock.title)
        write_model(writer, interleaved(stock) if config.model_type == "llama" else stock, architecture, extras)
