"""The knobs that format 1 depends on, under the names that version 0.1.0 stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from train_elt import require

SCORING_PREFIXES = ("eval_", "ppm_", "cache_", "ttt_", "micro_batch_")


@dataclass(frozen=True)
class Settings:
    # The model's shape.
    vocab_size: int
    num_layers: int
    model_dim: int
    num_heads: int
    num_kv_heads: int
    mlp_mult: float
    leaky_slope: float
    loop_start: int
    loop_end: int
    l_max: int
    pass_scales: bool
    layer_grain: bool
    train_seq_len: int
    attn_window: int
    short_window: int
    short_layers: Sequence[int]
    mlp_only_layers: Sequence[int]
    rope_dims: int
    rope_base: float
    token_shift: bool
    xsa_last_n: int
    attn_gate: bool
    parallel_start: int
    reinject: bool
    ln_scale: bool
    unet: str
    smear_gate: bool
    bigram_vocab_size: int
    bigram_dim: int
    ngram_heads: Sequence[int]
    head_gain: bool
    logit_softcap: float

    # The scoring knobs. A file holds a hash of them all, also of those that decoding does not read.
    micro_batch_tokens: int
    eval_l: int
    eval_seq_len: int
    eval_stride: int
    ppm_enabled: bool
    ppm_order: int
    ppm_memory_mb: int
    ppm_spread: bool
    ppm_lambda_hi: float
    ppm_lambda_lo: float
    ppm_conf_threshold: float
    cache_enabled: bool
    cache_alpha: float
    cache_tau: float
    cache_entropy_power: float
    ttt_enabled: bool
    ttt_optimizer: str
    ttt_lr: float
    ttt_momentum: float
    ttt_epochs: int
    ttt_chunk_tokens: int

    @staticmethod
    def read(stored: Mapping[str, Any]) -> Settings:
        names = [field.name for field in dataclasses.fields(Settings)]
        missing = ", ".join(name.upper() for name in names if name not in stored)
        require(
            not missing, f"the input has format 1, and this run's settings lack {missing}: name the run that made it"
        )
        return Settings(**{name: stored[name] for name in names})

    def scoring_knobs(self) -> list[tuple[str, Any]]:
        return sorted((name, value) for name, value in vars(self).items() if name.startswith(SCORING_PREFIXES))

    @property
    def window(self) -> int:
        return self.attn_window or self.train_seq_len

    @property
    def head_dim(self) -> int:
        return self.model_dim // self.num_heads

    @property
    def loops(self) -> int:
        return self.eval_l or self.l_max
