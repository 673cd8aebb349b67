"""A range coder driven by a run's scorer: the proof that the score is a code length.

The encoder and the decoder are one loop, `replay`, on one thread. They differ only in where the next token comes from,
so both compute the same probabilities to the bit, and neither can see a token before it is coded.
"""

from __future__ import annotations

import argparse
import copy
import hashlib
import os
import platform
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import constriction
import numpy as np
import torch
from tqdm import tqdm

from eltkit import recorder
from eltkit.outputs import staged_file
from eltkit.runs import Run, open_run
from eltkit.stepper import Stepper
from train_elt import (
    KNOBS,
    MIXER_SOURCE,
    Learner,
    Mixer,
    Tokenizer,
    UserError,
    Windows,
    World,
    read_file,
    require,
    write_file,
)

MAGIC, VERSION = b"ELZ", 1
PREFIX = struct.Struct("<3sBI")  # magic, version, CRC-32 of the rest
FIELDS = struct.Struct("<8s4s4sI12s")  # hashes of the model, the knobs and the platform; tokens; hash of the text
HEADER_BYTES = PREFIX.size + FIELDS.size
SCORING_KNOBS = sorted(name for name in KNOBS if name.startswith(("eval_", "ppm_", "cache_", "ttt_", "micro_batch_")))


def digest(data: bytes, size: int) -> bytes:
    return hashlib.sha256(data).digest()[:size]


def identity(run: Run) -> tuple[bytes, bytes, bytes]:
    """Hashes of all that decides the probabilities: the model, the knobs, and what rounds the arithmetic."""
    knobs = [(name, getattr(run.cfg, name)) for name in SCORING_KNOBS]
    arithmetic = torch.__version__, torch.backends.cpu.get_cpu_capability(), platform.machine(), platform.libc_ver()
    code = MIXER_SOURCE, recorder.SOURCE
    return (
        bytes.fromhex(run.model_sha256)[:8],
        digest(repr(knobs).encode(), 4),
        digest(repr(arithmetic + code).encode(), 4),
    )


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums that are split among threads round differently for each number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
@torch.no_grad()
def replay(run: Run, count: int, next_token: Callable[[np.ndarray], int], progress: bool = False) -> np.ndarray:
    """Score one document of `count` tokens as `headline_nats` does. `next_token` gets each distribution [V] in turn."""
    cfg, tokens = run.cfg, np.full(count + 1, max(run.tokenizer.bos_id, 0))
    if not count:
        return tokens[1:]
    windows, model = Windows.plan(cfg, count), run.model
    chunk = windows.chunk(cfg)
    learner = Learner(model := copy.deepcopy(model), cfg, World()) if cfg.ttt_enabled and len(windows) > chunk else None
    network = Stepper(model, cfg.loops, windows.attention, min(windows.span, count))
    mixer = Mixer(cfg, run.tokenizer.pieces, run.tokenizer.bos_id, int(tokens[0]))
    with tqdm(total=count, unit=" tokens", delay=2, leave=False, disable=None if progress else True) as bar:
        for span in range(len(windows)):
            first, stop = windows.first(span), windows.first(span + 1)
            if learner and span and span % chunk == 0:
                learner.learn(tokens[windows.first(span - chunk) : first + 1])
            network.restart(tokens[span * windows.stride : first])
            for target in range(first, stop):
                log_probs = network.feed(int(tokens[target]))
                require(log_probs.numpy()[0] <= 0, "the network's output is not finite: lower TTT_LR, if TTT is on")
                tokens[target + 1] = token = next_token(mixer.predict(log_probs))
                mixer.update(token)
                bar.update()
    return tokens[1:]


def categorical(probs: np.ndarray) -> constriction.stream.model.Categorical:
    return constriction.stream.model.Categorical(probs, lazy=True)


def spell(tokenizer: Tokenizer, tokens: list[int]) -> bytes:
    """A document's text, without the space that some tokenizers add at its start."""
    return tokenizer.decode(tokens)[int(tokenizer.loses_space[tokens[:1]].any()) :]


def exact_tokens(tokenizer: Tokenizer, data: bytes) -> list[int]:
    """Tokens that spell exactly these bytes."""
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError as error:
        raise UserError(f"the input is not UTF-8 text: byte {error.start} is {data[error.start]:#04x}") from None
    tokens = tokenizer.encode([text])[0]
    if (spelled := spell(tokenizer, tokens)) != data:
        altered = spelled.decode(errors="replace")
        at = len(os.path.commonprefix([text, altered]))
        line = text.count("\n", 0, at) + 1
        raise UserError(
            f"this run's tokenizer is lossy, and would alter the text: on line {line}, {text[at : at + 12]!a} would "
            f"come back as {altered[at : at + 12]!a}. A run on a tokenizer from `elt prepare` takes any UTF-8 text"
        )
    return tokens


def compress(run: Run, data: bytes, progress: bool = False) -> bytes:
    """The code of some UTF-8 text."""
    tokens, encoder = exact_tokens(run.tokenizer, data), constriction.stream.queue.RangeEncoder()
    remaining = iter(tokens)

    def encode(probs: np.ndarray) -> int:
        encoder.encode(token := next(remaining), categorical(probs))
        return token

    replay(run, len(tokens), encode, progress)
    body = FIELDS.pack(*identity(run), len(tokens), digest(data, 12)) + encoder.get_compressed().astype("<u4").tobytes()
    return PREFIX.pack(MAGIC, VERSION, zlib.crc32(body)) + body


def decompress(run: Run, blob: bytes, progress: bool = False) -> bytes:
    """The text that `compress` was given, or a UserError."""
    require(blob.startswith(MAGIC), "the input was not made by `elt compress`, or its start is damaged")
    require(len(blob) >= HEADER_BYTES, "the input is truncated: it ends within its header")
    _, version, checksum = PREFIX.unpack_from(blob)
    require(version == VERSION, f"the input has format {version}, not {VERSION}: it is damaged, or needs a newer elt")
    require(zlib.crc32(blob[PREFIX.size :]) == checksum, "the input is truncated or damaged: its checksum fails")
    model, knobs, arithmetic, count, text_hash = FIELDS.unpack_from(blob, PREFIX.size)
    our_model, our_knobs, our_arithmetic = identity(run)
    require(model == our_model, f"the input was made with another model, whose SHA-256 begins {model.hex()}")
    require(knobs == our_knobs, "the input was made with this model under other EVAL_, PPM_, CACHE_ or TTT_ knobs")
    # Another platform may well round in the same way, so it is only blamed once decoding has failed.
    astray = "decoding did not restore the text, so nothing was written: " + (
        "the input is damaged, or was made with another kind of CPU or C compiler"
        if arithmetic == our_arithmetic
        else "the input was made with another kind of CPU, or another version of torch, the C library or elt"
    )
    require((len(blob) - HEADER_BYTES) % 4 == 0, astray)
    decoder = constriction.stream.queue.RangeDecoder(np.frombuffer(blob, "<u4", offset=HEADER_BYTES).astype(np.uint32))

    def decode(probs: np.ndarray) -> int:
        try:
            return decoder.decode(categorical(probs))
        except AssertionError:  # how constriction reports words that no encoder could have written
            raise UserError(astray) from None

    data = spell(run.tokenizer, replay(run, count, decode, progress).tolist())
    require(digest(data, 12) == text_hash, astray)
    return data


def add_file_arguments(parser: argparse.ArgumentParser, source: str, target: str) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run")
    parser.add_argument("input", metavar="IN", type=Path, help=source)
    parser.add_argument("output", metavar="OUT", type=Path, help=target)
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")


def convert_file(args: argparse.Namespace, convert: Callable[[Run, bytes, bool], bytes]) -> tuple[int, int]:
    """Turn IN into OUT, and give their sizes."""
    source = read_file(args.input, "IN")
    require(not (args.output.exists() and args.output.samefile(args.input)), "IN and OUT are the same file")
    with staged_file(args.output, args.force) as path:
        write_file(path, result := convert(open_run(args.run), source, True))
    return len(source), len(result)
