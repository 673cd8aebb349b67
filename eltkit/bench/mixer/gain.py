"""What the mixer gains over a network: without each of its parts, and as the stream grows."""

from __future__ import annotations

import argparse
import itertools
from array import array
from collections import defaultdict

import numpy as np
import torch

from eltkit.bench.mixer.networks import Reading, bits_per_byte, evidence_for, readings
from eltkit.tables import table
from train_elt import ECHO_WORDS, TARGET_LOG_PROB, Config, Corpus, Mixer

DEFAULT = "the mixer"
FIRST_SPAN_BYTES = 100_000  # each later span ends four times as far into the stream
LEAST_LIKELY = 2**24 - 1  # a word of echoes at the last level


def nats_by_part(reading: Reading) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each target's nats under the network and under several mixers, and the targets."""
    default = reading.new_mixer(Config())
    no_echoes = reading.new_mixer(Config())
    no_contexts = reading.new_mixer(Config())
    no_bytes = Mixer(Config(), [b""] * len(reading.pieces), reading.bos_id, reading.first_token)
    cached = reading.new_mixer(Config(cache_enabled=True))
    cache_alone = reading.new_mixer(Config(cache_enabled=True, ppm_enabled=False))
    nats: dict[str, array[float]] = defaultdict(lambda: array("d"))  # lists of small arrays would fragment the heap
    all_targets = array("q")
    for targets, log_probs in reading.parts:
        all_targets.extend(targets)
        proposal = default.propose(targets)
        evidence = evidence_for(log_probs, proposal)
        nats["the network"].extend(-evidence[:, TARGET_LOG_PROB])
        nats[DEFAULT].extend(default.score(proposal, evidence))
        nats["  with the bigram cache"].extend(cached.score(proposal, evidence))
        nats["  without bytes"].extend(no_bytes.score(proposal, evidence))
        # These spoil the evidence and the proposal, so they come last.
        evidence[:, -ECHO_WORDS:] = LEAST_LIKELY
        nats["  without echoes"].extend(no_echoes.score(proposal, evidence))
        proposal.buckets[:] = 0
        proposal.questions.votes[:] = 0
        nats["  without contexts"].extend(no_contexts.score(proposal, evidence_for(log_probs, proposal)))
        nats["the bigram cache alone"].extend(cache_alone.score(proposal, evidence))
    return {name: np.array(each) for name, each in nats.items()}, np.array(all_targets)


def by_span(gains: np.ndarray, lengths: np.ndarray) -> list[tuple[str, str]]:
    """Rows for the gain within each span of the stream, from each target's nats and bytes."""
    ends = lengths.cumsum()
    edges = [0]
    while edges[-1] < ends[-1]:
        edges.append(min(max(4 * edges[-1], FIRST_SPAN_BYTES), ends[-1]))
    rows = []
    for start, stop in itertools.pairwise(edges):
        nats = gains[(ends > start) & (ends <= stop)].sum()
        rows.append((f"{start:,} to {stop:,}", f"{bits_per_byte(nats, stop - start):.5f}"))
    return rows


@torch.no_grad()
def run(args: argparse.Namespace, corpus: Corpus) -> None:
    for reading in readings(args, corpus):
        nats, targets = nats_by_part(reading)
        bpb = {name: bits_per_byte(each.sum(), reading.text_bytes) for name, each in nats.items()}
        rows = [(name, f"{score:.5f}", f"{bpb['the network'] - score:.5f}") for name, score in bpb.items()]
        print(table([f"{reading.name}, {reading.text_bytes:,} bytes", "bpb", "gain"], rows), end="\n\n")
        lengths = np.array([len(piece) for piece in reading.pieces])[targets]
        spans = by_span(nats["the network"] - nats[DEFAULT], lengths)
        print(table(["bytes of the stream", "gain"], spans), end="\n\n", flush=True)
