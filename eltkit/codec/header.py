"""What the header of a compressed file says of its run.

Each hash is of values and never of source text. So a comment in the script, or a new knob, shuts no file out.
"""

from __future__ import annotations

import dataclasses
import hashlib

from eltkit.codec.networks import Network, trial_logits
from eltkit.elz import SETTINGS, Settings
from eltkit.runs import Run
from train_elt import Model, require

LARGEST_HALF = 65504.0
# A file may ask for this much whatever its run's own knobs are. It bounds the memory that a false header can take.
FREE_SPAN = 32_768
FREE_MEMORY_MB = 4096


def digest(data: bytes, size: int) -> bytes:
    return hashlib.sha256(data).digest()[:size]


def model_hash(run: Run) -> bytes:
    return bytes.fromhex(run.model_sha256)[:4]


def network_hash(network: Network, model: Model) -> bytes:
    """Of the bits of some logits, which a script may change within the tolerance of the model's fingerprint."""
    return digest(trial_logits(network, model).astype("<f4").tobytes(), 3)


def text_hash(text: bytes) -> bytes:
    return digest(text, 8)


def settings_of(run: Run) -> Settings:
    """The run's scorer without test-time training, rounded as a header rounds it."""
    cfg = dataclasses.replace(run.cfg, ttt_enabled=False)
    windows = run.script.Windows.plan(cfg, 0)
    cache = cfg.cache_alpha, min(cfg.cache_tau, LARGEST_HALF), min(cfg.cache_entropy_power, LARGEST_HALF)
    settings = Settings(
        windows.span,
        windows.stride,
        windows.attention,
        cfg.loops,
        run.model.shape.canonical_pairs,
        cfg.ppm_enabled,
        cfg.ppm_order,
        cfg.ppm_memory_mb,
        *(cache if cfg.cache_enabled else (0, 0, 0)),
    )
    return Settings(*SETTINGS.unpack(SETTINGS.pack(*settings)))


def check_settings(settings: Settings, tokens: int, run: Run) -> None:
    """Of a file that is to be read."""
    has_windows = 0 < settings.stride <= settings.span and 0 < settings.attention <= settings.span
    has_cache = 0 <= settings.cache_alpha < 1 and settings.cache_tau >= 0 and settings.cache_entropy_power >= 0
    require(has_windows and has_cache and settings.loops, "the input is damaged: no run has the knobs in its header")
    own = settings_of(run)
    remedy = "far above this run's: score its model.elt so into a new folder, with ARTIFACT=, and name that"
    require(
        min(settings.span, tokens) <= max(own.span, FREE_SPAN),
        f"the input was made with EVAL_SEQ_LEN={settings.attention}, {remedy}",
    )
    require(
        settings.ppm_memory_mb <= max(own.ppm_memory_mb, FREE_MEMORY_MB),
        f"the input was made with PPM_MEMORY_MB={settings.ppm_memory_mb}, {remedy}",
    )
