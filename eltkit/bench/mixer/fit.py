"""The gate's first weights: its own learning rule, run from nothing over shuffled positions of several networks."""

from __future__ import annotations

import argparse
import base64
import ctypes
import functools
import textwrap
from collections.abc import Sequence

import numpy as np
import torch

from eltkit.bench.mixer.networks import evidence_for, readings
from eltkit.codec.native import build, constant
from train_elt import MIXER_SOURCE, Config, Corpus, Mixer, Proposal

EPOCHS = 8
SOURCE = r"""
const int example_bytes = sizeof(Example), weights_count = WEIGHTS;

// Scores the targets, and keeps what the gate knew at each.
void collect(Mixer *mixer, const int32_t *targets, int count, Bucket (*buckets)[CONTEXTS], const Evidence *rows,
             char *examples) {
    EACH(i, count) {
        double nats;
        mixer_score(mixer, targets + i, 1, buckets + i, rows + i, &nats);
        memcpy(examples + i * sizeof(Example), &mixer->example, sizeof(Example));
    }
}

// The rate stays level for a third of the way, and then falls to zero.
void fit(const char **examples, int count, float *weights) {
    static Gate gate;
    memset(&gate, 0, sizeof gate);
    gate_start(&gate, &(Settings){0});
    EACH(i, count) {
        Example example;
        memcpy(&example, examples[i], sizeof example);
        gate_train(&gate, &example, 0.0015f * MIN(1, 1.5f * (count - i) / count));
    }
    memcpy(weights, &gate.average, sizeof(Weights));
}
"""


@functools.cache
def library() -> ctypes.CDLL:
    signatures = {"collect": "void pointer pointer int pointer pointer pointer", "fit": "void pointer int pointer"}
    return build(MIXER_SOURCE + SOURCE, signatures)


def examples_of(mixer: Mixer, proposal: Proposal, evidence: np.ndarray) -> np.ndarray:
    """[n, example_bytes]: what the gate knew at each target, which takes about 3 kB."""
    count = len(proposal.targets)
    examples = np.empty((count, constant(library(), "example_bytes")), np.uint8)
    library().collect(
        mixer.state.ctypes, proposal.targets.ctypes, count, proposal.buckets.ctypes, evidence.ctypes, examples.ctypes
    )
    return examples


def first_gate(examples: Sequence[np.ndarray]) -> str:
    """The text of FIRST_GATE."""
    addresses = np.concatenate([part.ctypes.data + part.strides[0] * np.arange(len(part)) for part in examples])
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(addresses) for _ in range(EPOCHS)])
    weights = np.zeros(constant(library(), "weights_count"), np.float32)
    library().fit(order.ctypes, len(order), weights.ctypes)
    codes = np.copysign(64 * np.sqrt(abs(weights)), weights).round().clip(-127, 127).astype(np.int8)
    return textwrap.fill(base64.b85encode(codes.tobytes()).decode(), 120, break_on_hyphens=False)


@torch.no_grad()
def run(args: argparse.Namespace, corpus: Corpus) -> None:
    examples = []
    for reading in readings(args, corpus):
        mixer = reading.new_mixer(Config())
        for targets, log_probs in reading.parts:
            proposal = mixer.propose(targets)
            examples.append(examples_of(mixer, proposal, evidence_for(log_probs, proposal)))
    print(f'FIRST_GATE = """\n{first_gate(examples)}\n"""')
