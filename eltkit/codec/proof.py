"""A round trip in memory under the run's whole scorer, which shows its headline to be a code length.

Test-time training, an edited mixer and any operation of a model are all welcome here. Torch computes them, and repeats
its own bits within one process. Neither direction is given a token before it has fixed that token's distribution.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eltkit.codec.kernels import plain_arithmetic
from eltkit.codec.loop import NextToken, blank_document, fill, span_logits
from eltkit.codec.networks import Called, Network, try_recording
from eltkit.codec.predictor import NOT_FINITE
from eltkit.codec.range_coder import Astray, Decoder, Encoder
from eltkit.codec.text import exact_tokens
from eltkit.kvcache import open_cache
from eltkit.runs import Run
from train_elt import Model, UserError, require

# By this share, and these bytes, a code may be longer than the score: its last byte is whole, and floats round.
MOST_EXCESS = 0.001
MOST_EXCESS_BYTES = 2


class Proof(NamedTuple):
    code_bytes: int
    score_bytes: float  # the script's own total for the text


class ScriptsMixing:
    def __init__(self, run: Run, first_token: int) -> None:
        self.mixer = run.script.Mixer(run.cfg, run.tokenizer.pieces, run.tokenizer.bos_id, first_token)

    def predict(self, logits: np.ndarray) -> np.ndarray:
        log_probs = torch.from_numpy(logits).log_softmax(-1)
        require(log_probs[0] <= 0, f"{NOT_FINITE}: lower TTT_LR or TTT_LORA_LR, if TTT is on")
        return np.ascontiguousarray(self.mixer.predict(log_probs), np.float64)

    def update(self, token: int) -> None:
        self.mixer.update(token)


def any_network(model: Model, loops: int, window: int, span: int) -> Network:
    recorded = try_recording(model, loops, window, span)
    return recorded or Called(model, functools.partial(open_cache, model, loops, window), torch.no_grad)


def window_logits(run: Run, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """The script's `window_rounds`, a token at a time. `tokens` are filled in as they are coded."""
    cfg = run.cfg
    script = run.script
    windows = script.Windows.plan(cfg, len(tokens) - 1)
    chunk = windows.chunk(cfg) if cfg.ttt_of_all_weights else len(windows)
    model = copy.deepcopy(run.model)  # the learner changes it
    learner = script.Learner(model, cfg, script.World()) if len(windows) > chunk else None
    for first in range(0, len(windows), chunk):
        if first and learner:
            learner.learn(tokens[windows.first(first - chunk) : windows.first(first) + 1])
        network = any_network(model, cfg.loops, windows.attention, min(windows.span, windows.targets))
        for span in range(first, min(first + chunk, len(windows))):
            yield from span_logits(network, windows, span, tokens, fed=1)


class PieceReader:
    """The script's LoRA training on one piece of a document, of which only the start may be known.

    The script predicts a whole chunk in one pass. Here that pass is repeated for each target, with zeros in place of
    the tokens that are still to come. Once they have all come, the script reads the chunk itself, and learns.
    """

    def __init__(self, run: Run, learner: Any, piece: Any, tokens: np.ndarray) -> None:
        self.run = run
        self.learner = learner
        self.piece = piece
        self.tokens = tokens
        rows = run.script.lay_out([piece], tokens, run.cfg, run.script.World())
        self.inputs, self.targets, _, self.offsets = map(torch.from_numpy, rows)
        self.context = run.script.ChunkContext(run.cfg, self.inputs, self.offsets, run.cfg.eval_window)
        self.ups = torch.zeros(1, run.cfg.ttt_lora_rank, sum(learner.outputs))
        self.squares = torch.zeros_like(self.ups)

    def catch_up(self, chunk: slice) -> None:
        """Take in the tokens that have been coded, and set the context to the start of a chunk."""
        cfg = self.run.cfg
        text = torch.from_numpy(self.tokens[self.piece.start : self.piece.stop + 1])
        self.inputs[0, : len(text) - 1] = text[:-1]
        self.targets[0, : len(text) - 1] = text[1:]
        if cfg.ngram_heads:
            so_far = self.inputs[:, : chunk.stop]
            found = self.run.script.followers(cfg.ngram_heads, so_far, torch.zeros_like(so_far), cfg.eval_window)
            self.context.all_followers = found
        self.context.move_to(chunk, furthest=chunk.start)

    def predict(self, chunk: slice, offset: int) -> Tensor:
        self.catch_up(chunk)
        context = copy.copy(self.context)
        context.past = dict(context.past)  # this pass leaves no keys and values behind
        for adapter, up in zip(self.learner.adapters, self.ups.split(self.learner.outputs, -1), strict=True):
            adapter.up = up
        model = self.learner.model
        inputs = self.inputs[:, chunk].clamp(min=0)
        return model.logits(model(inputs, self.run.cfg.loops, context), inputs)[0, offset - chunk.start]

    def learn(self, chunk: slice, steps: int) -> None:
        self.catch_up(chunk)
        _, gradient = self.learner.read(self.inputs[:, chunk], self.targets[:, chunk], self.ups, self.context)
        self.learner.learn(self.ups, self.squares, gradient, torch.tensor([steps]))

    def logits(self) -> Iterator[np.ndarray]:
        start, first, stop = self.piece
        size = self.run.cfg.ttt_chunk_size
        for number, begin in enumerate(range(0, stop - start, size)):
            chunk = slice(begin, begin + size)
            for offset in range(max(begin, first - start), min(chunk.stop, stop - start)):
                yield self.predict(chunk, offset).numpy()
            self.learn(chunk, steps=number + 1)


def document_logits(run: Run, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """The script's `document_rounds`, a token at a time. `tokens` are filled in as they are coded."""
    cfg = run.cfg
    learner = run.script.DocumentLearner(run.model, cfg)
    longest = max(cfg.ttt_piece_tokens, 2 * cfg.eval_window)
    no_token = -1  # the text is one document
    for piece in run.script.document_pieces(tokens, no_token, longest, overlap=cfg.eval_window):
        yield from PieceReader(run, learner, piece, tokens).logits()


@plain_arithmetic()
@torch.no_grad()
def replay_headline(run: Run, count: int, next_token: NextToken, progress: bool = False) -> np.ndarray:
    """Score one document of `count` tokens as `headline_nats` does. `next_token` gets each distribution [V] in turn."""
    tokens = blank_document(run.tokenizer.bos_id, count)
    all_logits = (document_logits if run.cfg.ttt_by_document else window_logits)(run, tokens)
    fill(tokens, all_logits, ScriptsMixing(run, int(tokens[0])), next_token, progress)
    return tokens[1:]


def headline_bytes(run: Run, tokens: list[int]) -> float:
    script = run.script
    document = blank_document(run.tokenizer.bos_id, len(tokens))
    document[1:] = tokens
    nats = script.headline_nats(run.model, run.cfg, run.tokenizer, document, script.World(), script.Log())
    return nats.headline.sum() / math.log(2) / 8


def prove(run: Run, data: bytes, progress: bool = False) -> Proof:
    """Code a text, decode it from the code alone, and compare the code with the script's score, or a UserError."""
    tokens = exact_tokens(run.tokenizer, data)
    require(tokens, "an empty text has no score to prove")
    if run.cfg.ttt_by_document:  # scoring turns it off for a model that it does not suit
        run = dataclasses.replace(run, cfg=run.script.prove_scoring(run.model, run.cfg, len(tokens), run.script.Log()))
    encoder = Encoder(tokens)
    replay_headline(run, len(tokens), encoder, progress)
    code = encoder.finish()
    lost = "the proof failed: decoding did not restore the text, so this scorer does not repeat itself"
    try:
        require(replay_headline(run, len(tokens), Decoder(code), progress).tolist() == tokens, lost)
    except Astray:
        raise UserError(lost) from None
    proof = Proof(len(code), headline_bytes(run, tokens))
    require(
        proof.code_bytes <= proof.score_bytes * (1 + MOST_EXCESS) + MOST_EXCESS_BYTES,
        f"the proof failed: the script scores the text at {proof.score_bytes:,.1f} bytes, and a code under its "
        f"distributions takes {proof.code_bytes:,}",
    )
    return proof
