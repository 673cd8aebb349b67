"""The fields of a format 1 file, and its range decoder."""

from __future__ import annotations

import hashlib
import platform
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import constriction
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from eltkit.codec.legacy.loop import replay
from eltkit.codec.legacy.model import Model
from eltkit.codec.legacy.native import source
from eltkit.codec.legacy.settings import Settings
from eltkit.codec.legacy.vocabulary import Vocabulary
from train_elt import UserError, require

FIELDS = struct.Struct("<8s4s4sI12s")  # hashes of the model, the knobs and the platform; tokens; hash of the text


class Scorer(NamedTuple):
    """All that the decoder takes from a run."""

    settings: Mapping[str, Any]  # the "config" of its config.json or submission.json, as it is stored
    weights: Mapping[str, Tensor]  # dequantized, under the names that version 0.1.0 gave them
    tokenizer: bytes  # the SentencePiece model
    model_sha256: str


def is_hash_of(stored: bytes, data: bytes) -> bool:
    return hashlib.sha256(data).digest().startswith(stored)


def this_platform() -> bytes:
    arithmetic = torch.__version__, torch.backends.cpu.get_cpu_capability(), platform.machine(), platform.libc_ver()
    return repr((*arithmetic, source("mixer.c"), source("replay.c"))).encode()


def astray(platform_hash: bytes) -> UserError:
    """Another platform may well round in the same way, so it is only blamed once decoding has failed."""
    if is_hash_of(platform_hash, this_platform()):
        cause = "the input is damaged, or was made with another kind of CPU or C compiler"
    else:
        cause = "the input was made with another kind of CPU, or another version of torch or the C library"
    return UserError(f"decoding did not restore the text, so nothing was written: {cause}")


def decode(scorer: Scorer, body: bytes, progress: bool = False) -> bytes:
    """The text of a file, from all that follows its checksum, or a UserError."""
    model_hash, knobs_hash, platform_hash, count, text_hash = FIELDS.unpack_from(body)
    same_model = scorer.model_sha256.startswith(model_hash.hex())
    require(same_model, f"the input was made with another model, whose SHA-256 begins {model_hash.hex()}")
    settings = Settings.read(scorer.settings)
    same_knobs = is_hash_of(knobs_hash, repr(settings.scoring_knobs()).encode())
    require(same_knobs, "the input was made with this model under other EVAL_, PPM_, CACHE_ or TTT_ knobs")
    words = body[FIELDS.size :]
    if len(words) % 4:
        raise astray(platform_hash)
    decoder = constriction.stream.queue.RangeDecoder(np.frombuffer(words, "<u4").astype(np.uint32))
    vocabulary = Vocabulary(scorer.tokenizer)

    def next_token(probs: np.ndarray) -> int:
        bar.update()
        try:
            return decoder.decode(constriction.stream.model.Categorical(probs, lazy=True))
        except AssertionError:  # how constriction reports words that no encoder could have written
            raise astray(platform_hash) from None

    with tqdm(total=count, unit=" tokens", delay=2, leave=False, disable=None if progress else True) as bar:
        tokens = replay(Model(settings, scorer.weights), vocabulary, count, next_token)
    text = vocabulary.spell(tokens)
    if not is_hash_of(text_hash, text):
        raise astray(platform_hash)
    return text
