"""Range coding of a text under the distributions that `replay` gives."""

from __future__ import annotations

import math

import constriction
import numpy as np

from eltkit.codec import legacy
from eltkit.codec.header import knobs_hash, model_hash, platform_hash, text_hash
from eltkit.codec.loop import replay
from eltkit.codec.text import exact_tokens, spell
from eltkit.elz import FIELDS, MOST_TEXT_BYTES, Fields, least_code_bytes, seal, unseal
from eltkit.runs import Run
from eltkit.runs.folder import read_settings
from train_elt import UserError, require

WORD = np.dtype("<u4")  # the unit of the range coder's output
# A token costs at least what it would if it were this much likelier, however the coder rounds.
MOST_ROUNDING = 2**-12


def categorical(probs: np.ndarray) -> constriction.stream.model.Categorical:
    return constriction.stream.model.Categorical(probs, lazy=True)


def compress(run: Run, data: bytes, progress: bool = False) -> bytes:
    """The code of some UTF-8 text."""
    require(len(data) <= MOST_TEXT_BYTES, f"the text has more than the limit of {MOST_TEXT_BYTES:,} bytes: split it")
    tokens = exact_tokens(run.tokenizer, data)
    remaining = iter(tokens)
    encoder = constriction.stream.queue.RangeEncoder()

    def encode_token(probs: np.ndarray) -> int:
        token = next(remaining)
        encoder.encode(token, categorical(probs))
        return token

    replay(run, len(tokens), encode_token, progress)
    fields = Fields(model_hash(run), knobs_hash(run), platform_hash(), len(tokens), text_hash(data))
    code = encoder.get_compressed().astype(WORD).tobytes()
    least_words = math.ceil(least_code_bytes(len(tokens)) / WORD.itemsize)
    padded = code.ljust(least_words * WORD.itemsize, b"\0")  # zeros are what the decoder reads past the end anyway
    return seal(FIELDS.pack(*fields) + padded)


def decompress(run: Run, blob: bytes, progress: bool = False) -> bytes:
    """The text that `compress` was given, in this version or an earlier one, or a UserError."""
    version, body = unseal(blob)
    if version == 1:
        return legacy.decode(legacy_scorer(run), body, progress)
    return decode(run, body, progress)


def legacy_scorer(run: Run) -> legacy.Scorer:
    """If the script renames a weight, here is where it gets its first name back."""
    return legacy.Scorer(read_settings(run.folder), run.model.state_dict(), run.tokenizer.proto, run.model_sha256)


def astray(fields: Fields) -> UserError:
    """Another platform may well round in the same way, so it is only blamed once decoding has failed."""
    if fields.platform_hash == platform_hash():
        cause = "the input is damaged, or was made with another kind of CPU or C compiler"
    else:
        cause = "the input was made with another kind of CPU, or another version of torch, the C library or elt"
    return UserError(f"decoding did not restore the text, so nothing was written: {cause}")


def decode(run: Run, body: bytes, progress: bool) -> bytes:
    fields = Fields(*FIELDS.unpack_from(body))
    same_model = fields.model_hash == model_hash(run)
    require(same_model, f"the input was made with another model, whose SHA-256 begins {fields.model_hash.hex()}")
    same_knobs = fields.knobs_hash == knobs_hash(run)
    require(same_knobs, "the input was made with this model under other EVAL_, PPM_, CACHE_ or TTT_ knobs")
    words = body[FIELDS.size :]
    if len(words) % WORD.itemsize:
        raise astray(fields)
    decoder = constriction.stream.queue.RangeDecoder(np.frombuffer(words, WORD).astype(np.uint32))
    bits_left = 8.0 * (len(words) + 2 * WORD.itemsize)  # the coder's state is two words

    def decode_token(probs: np.ndarray) -> int:
        nonlocal bits_left
        try:
            token = decoder.decode(categorical(probs))
        except AssertionError:  # how constriction reports words that no encoder could have written
            raise astray(fields) from None
        bits_left += math.log2(min(probs[token] + MOST_ROUNDING, 1))
        if bits_left < 0:  # the code is used up, whatever count the header claims
            raise astray(fields)
        return token

    data = spell(run.tokenizer, replay(run, fields.tokens, decode_token, progress).tolist())
    if text_hash(data) != fields.text_hash:
        raise astray(fields)
    return data
