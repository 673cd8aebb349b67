"""Tokens to bytes and back, under a distribution for each. range_coder.c defines the code."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from eltkit.codec.native import build, c_file

STATE_WORDS = 5  # of the C's RangeCoder
MOST_TOKEN_BYTES = 5


class Astray(Exception):
    """No encoder wrote this code under these distributions."""


@functools.cache
def library() -> ctypes.CDLL:
    signatures = {
        "encoder_start": "void pointer pointer int64",
        "encode_token": "void pointer pointer int64 int64",
        "encoder_finish": "int64 pointer",
        "decoder_start": "void pointer pointer int64",
        "decode_token": "int64 pointer pointer int64",
    }
    return build(c_file("range_coder.c"), signatures)


class Encoder:
    """Each call codes the next of some tokens under a distribution [V] in float64, and gives that token."""

    def __init__(self, tokens: list[int]) -> None:
        self.remaining = iter(tokens)
        self.state = (ctypes.c_uint64 * STATE_WORDS)()
        self.code = np.zeros(MOST_TOKEN_BYTES * len(tokens) + 1, np.uint8)
        library().encoder_start(self.state, self.code.ctypes.data, len(self.code))

    def __call__(self, probs: np.ndarray) -> int:
        token = next(self.remaining)
        library().encode_token(self.state, probs.ctypes.data, len(probs), token)
        return token

    def finish(self) -> bytes:
        return self.code[: library().encoder_finish(self.state)].tobytes()


class Decoder:
    """Each call gives the next token, from the distribution that the encoder had."""

    def __init__(self, code: bytes) -> None:
        self.state = (ctypes.c_uint64 * STATE_WORDS)()
        self.code = code
        library().decoder_start(self.state, code, len(code))

    def __call__(self, probs: np.ndarray) -> int:
        token = library().decode_token(self.state, probs.ctypes.data, len(probs))
        if token < 0:
            raise Astray
        return token
