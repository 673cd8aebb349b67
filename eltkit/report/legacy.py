"""The layout of a model of version 0.1.0, whose runs did not state it. It describes that version, and is frozen."""

from __future__ import annotations

from eltkit.artifact import Layout
from eltkit.runs.folder import Row


def attention_layers(config: Row) -> list[int]:
    return [layer for layer in range(config["num_layers"]) if layer not in config["mlp_only_layers"]]


def matrices_of(config: Row) -> dict[str, list[int]]:
    dim = config["model_dim"]
    hidden = int(config["mlp_mult"] * dim)
    kv_dim = config["num_kv_heads"] * (dim // config["num_heads"])
    shapes = {"embed": [config["vocab_size"], dim]}
    if config["bigram_vocab_size"]:
        shapes["bigram"] = [config["bigram_vocab_size"], config["bigram_dim"]]
        shapes["bigram_out"] = [dim, config["bigram_dim"]]
    for layer in range(config["num_layers"]):
        shapes[f"blocks.{layer}.up"] = [hidden, dim]
        shapes[f"blocks.{layer}.down"] = [dim, hidden]
    for layer in attention_layers(config):
        shapes[f"blocks.{layer}.attention.qkv"] = [dim + 2 * kv_dim, dim]
        shapes[f"blocks.{layer}.attention.out"] = [dim, dim]
    return dict(sorted(shapes.items()))


def small_parameters_of(config: Row) -> int:
    dim = config["model_dim"]
    layers = config["num_layers"]
    passes = layers + (config["l_max"] - 1) * (config["loop_end"] - config["loop_start"] + 1)
    query_heads = len(attention_layers(config)) * config["num_heads"]
    ngram_heads = len(config["ngram_heads"])
    skip_vectors = {"off": 0, "add": 1, "gated": 2}[config["unet"]]
    always = 2 * layers * dim + query_heads + layers // 2 * skip_vectors * dim  # branch scales, query gains, skips
    added_by = {
        "ngram_heads": ngram_heads * (dim + ngram_heads + 2) + 2 * dim,
        "pass_scales": 2 * (passes - layers) * dim,
        "reinject": 2 * layers * dim,
        "token_shift": 2 * layers * dim,
        "attn_gate": query_heads * min(dim, 16),
        "bigram_vocab_size": 1,
        "head_gain": dim,
        "smear_gate": dim,
        "layer_grain": 1 + passes,
    }
    return always + sum(count for knob, count in added_by.items() if config[knob])


def layout_of(config: Row) -> Layout:
    return {"matrices": matrices_of(config), "small_parameters": small_parameters_of(config)}
