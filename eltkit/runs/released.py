"""Whether the installed script computes a model of version 0.1.0, which stored no fingerprint."""

from __future__ import annotations

import ast
import dataclasses
import hashlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eltkit.runs.folder import MODEL, TOKENIZER, read_run

if TYPE_CHECKING:
    from train_elt import Config, Model

# The definitions of that version that decide what a model computes, and the `model_digest` of its own.
MODEL_NAMES = """
    norm rotary_tables rotate in_blocks band_bias banded_attention followers Context Linear filled Attention Block
    NgramHeads State Model
"""
MODEL_DIGEST = "7e9bbce838175132"
SCRIPT_BYTES = 184_891, 32_094  # of its script, plain and packed
MOST_SOURCE_BYTES = 16_000_000

# A shape with every piece that it had, and the fingerprint of its model at that shape.
EVERY_PIECE: dict[str, Any] = {
    **dict(vocab_size=64, num_layers=4, model_dim=16, num_heads=2, num_kv_heads=1, rope_dims=4, train_seq_len=64),
    **dict(loop_start=1, loop_end=2, pass_scales=True, layer_grain=True, parallel_start=3, mlp_only_layers=(1,)),
    **dict(short_layers=(0,), short_window=8, doc_attention=True, token_shift=True, xsa_last_n=2, attn_gate=True),
    **dict(smear_gate=True, bigram_vocab_size=16, bigram_dim=8, ngram_heads=(1, 2), head_gain=True),
}
FINGERPRINT = (
    "0.0542,-0.6205,0.5356,0.5068,0.1552,-0.0813,-0.2306,-0.5682,"
    "-0.0870,0.2705,-0.1217,-0.3971,-0.2045,0.2313,-0.1326,-0.4298"
)

MOST_RESCORED = 2**38  # parameters times targets: some tens of seconds
TOLERANCE_BPB = 0.003  # room for a GPU's bfloat16


def model_digest(source: bytes) -> str | None:
    """Of a script's model, without its comments and blank lines. None if the file defines no model."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    nodes = [node for node in tree.body if getattr(node, "name", "") in MODEL_NAMES.split()]
    lines = [line.split(b"#")[0].rstrip() for line in source.splitlines()]
    kept = [line for node in nodes for line in lines[node.lineno - 1 : node.end_lineno] if line]
    return hashlib.sha256(b"\n".join(kept)).hexdigest()[:16] if kept else None


def is_edited(source: Path) -> bool:
    """Whether a record's copy of its script shows another model than that version's."""
    is_readable = source.is_file() and source.stat().st_size <= MOST_SOURCE_BYTES
    return is_readable and model_digest(source.read_bytes()) not in (MODEL_DIGEST, None)


def sign_in_scripts(source: Path) -> str:
    """What shows that the kept script, if there is one, or the installed one has another model than that version's."""
    from train_elt import Shape, has_fingerprint

    if is_edited(source):
        return f"its {source.name} is an edited script of version 0.1.0"
    if not has_fingerprint(Shape(**EVERY_PIECE), FINGERPRINT):
        return "it is of version 0.1.0, and the installed script has been edited"
    return ""


def rescored_gap(folder: Path, cfg: Config, model: Model) -> float | None:
    """How far a model's bpb is from its run's, or None if the text is not at hand or is too long."""
    from train_elt import Log, UserError, Validation, World, load_corpus

    run = read_run(folder)
    targets = run.get(f"anytime.{cfg.l_max}.tokens")
    if not targets or targets * sum(parameter.numel() for parameter in model.parameters()) > MOST_RESCORED:
        return None
    files = {"artifact": str(folder / MODEL), "tokenizer_path": str(folder / TOKENIZER)}
    cfg = dataclasses.replace(cfg, val_max_tokens=targets, **files)  # type: ignore[arg-type]
    try:
        corpus = load_corpus(cfg)
        if corpus.hashes()["val"] != run.get("hashes.val"):
            return None
    except UserError:
        return None
    validation = Validation(cfg, corpus, World(), Log())
    return validation.network(model, validation.windows, cfg.l_max).bpb - run.get(f"anytime.{cfg.l_max}.bpb")


def sign_in_scores(folder: Path, cfg: Config, model: Model) -> str:
    """A run of that version kept no script, but only its size. If that was changed, its scores decide."""
    size = read_run(folder).get("bytes_code")  # a record and a fine-tuning have none
    if size is None or size in SCRIPT_BYTES:
        return ""
    gap = rescored_gap(folder, cfg, model)
    if gap is None:
        doubt = f"{folder} was trained by a changed script of version 0.1.0, and its scores cannot be checked here"
        print(f"warning: {doubt}. If that script had another model, all that follows is wrong", file=sys.stderr)
    elif not abs(gap) <= TOLERANCE_BPB:
        return f"it scores {gap:+.4f} bpb from the run's own result"
    return ""
