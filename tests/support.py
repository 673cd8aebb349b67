"""Small builders that many test files share."""

import dataclasses
from pathlib import Path

import numpy as np
import torch

import train_elt as elt


def write_shard(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    Path(path).write_bytes(header.tobytes() + np.asarray(tokens, "<u2").tobytes())


def write_corpus(folder):
    """Two training shards and a short validation shard of three documents."""
    train, val = elt.demo_documents(200_000)
    tokenizer = elt.train_tokenizer(train[::3], 400)
    (folder / "tokenizer.model").write_bytes(tokenizer.proto)
    for number, part in enumerate(np.array_split(tokenizer.stream(train), 2)):
        write_shard(folder / f"demo_train_{number:06d}.bin", part)
    write_shard(folder / "demo_val_000000.bin", tokenizer.stream([text[:1200] for text in val[:3]]))
    return folder


def tiny_env(folder, data, **knobs):
    return {name: str(value) for name, value in dict(PRESET="tiny", OUT_DIR=folder, DATA_PATH=data, **knobs).items()}


def run_tiny(folder, data, **knobs):
    """Run the tiny preset in this process, with KNOB=value overrides, and return its result."""
    return elt.run(tiny_env(folder, data, **knobs), elt.World())


def tiny_config(**fields):
    return dataclasses.replace(elt.load_config({"PRESET": "tiny"}), **fields)


def random_model(**fields):
    """A tiny model in which every parameter matters: a new one has zeros that hide most of its pieces."""
    model = elt.new_model(tiny_config(**fields)).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


EVERY_PIECE = dict(
    num_layers=5, loop_start=1, loop_end=2, xsa_last_n=2, attn_gate=True, parallel_start=3, unet="gated",
    smear_gate=True, bigram_vocab_size=64, bigram_dim=8, layer_grain=True, logit_softcap=30.0, doc_attention=True,
    short_layers=(0, 2), short_window=8, token_shift=True, pass_scales=True, ngram_heads=(1, 1, 2, 3),
    mlp_only_layers=(1,), head_gain=True, ngram_logits=True, overrun_step=0.5, recall_after=2,
)  # fmt: skip
