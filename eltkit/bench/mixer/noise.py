"""What our mixer and the published formula make of uniformly random tokens."""

from __future__ import annotations

import argparse
import math

import numpy as np
import torch

import train_elt as elt
from eltkit.bench.mixer.networks import bits_per_byte, evidence_for
from eltkit.tables import table
from train_elt import Config, Corpus, Mixer, require

CHUNK_TOKENS = 1024
MOST_RANDOM_TOKENS = 10_000_000


def run(args: argparse.Namespace, corpus: Corpus) -> None:
    """Given the true distribution, no code length can be expected to fall below the entropy."""
    tokenizer, count = corpus.tokenizer, args.random_tokens
    require(count >= 1000, f"--random-tokens {count} shows nothing: give at least 1000")
    require(count <= MOST_RANDOM_TOKENS, f"--random-tokens {count} is over the limit of {MOST_RANDOM_TOKENS:,}")
    tokens = np.random.default_rng(0).integers(tokenizer.size, size=count + 1)
    nats = math.log(tokenizer.size)  # of each token
    mixer = Mixer(Config(), tokenizer.pieces, tokenizer.bos_id, int(tokens[0]))
    mixed = 0.0
    for targets in np.split(tokens[1:], range(CHUNK_TOKENS, count, CHUNK_TOKENS)):
        proposal = mixer.propose(targets)
        uniform = torch.tensor(-nats).expand(len(targets), tokenizer.size)
        mixed += mixer.score(proposal, evidence_for(uniform, proposal)).sum()
    byte_counts = tokenizer.byte_counts(tokens)
    spread = elt.spread_score(Config(ppm_order=4), tokenizer.pieces, byte_counts, tokens[1:], np.full(count, nats))[0]
    totals = {"entropy": count * nats, "our mixer": mixed, "the published formula": spread}
    rows = [(name, f"{bits_per_byte(total, byte_counts.sum()):.5f}") for name, total in totals.items()]
    print(table([f"{count:,} random tokens of {tokenizer.size}", "bpb"], rows), end="\n\n", flush=True)
