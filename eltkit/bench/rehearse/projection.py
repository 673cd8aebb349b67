"""From the parts of scoring as they were rehearsed to the time of the challenge's whole evaluation."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eltkit.bench.bigrams import Bigrams
from eltkit.bench.gpu import CHALLENGE_GPUS, CHALLENGE_TARGETS
from train_elt import Config, Mixer, Tokenizer

TRAFFIC_BYTES_PER_SECOND = 5e9  # the slowest leg is a copy between rank 0's GPU and its host's pageable memory
MIXER_CHUNK_TOKENS = 2**14
ASSUMPTIONS = [
    "The host is as fast as this machine, and has a core for each rank and two for the mixer.",
    "Each part costs as much for a target as it did here, and divides evenly among the ranks, in whole rounds.",
    "A rank takes the longer of its host's time and its GPU's estimated time, since the two overlap.",
    "Compiling takes its CPU seconds, with an empty cache and no help from other cores.",
    f"Data passes between the mixer and the GPUs at {TRAFFIC_BYTES_PER_SECOND / 1e9:g} GB/s, while these wait.",
    "The mixer proposes on one thread and scores on another. A round passes from proposing to the network to scoring.",
    "The mixer goes on at the speed of the last quarter of the text that it was timed on, with bigrams as the network.",
]


class Targets(NamedTuple):
    rehearsed: int
    challenge: int  # those that the same call would score of the challenge's split


@dataclass
class Part:
    """One call that scores some targets, all of them on rank 0."""

    targets: Targets
    host_seconds: float
    gpu_seconds: float
    traffic_bytes: float

    @property
    def repeats(self) -> float:
        return self.targets.challenge / self.targets.rehearsed

    def network_seconds(self) -> float:
        """A last round that is not full takes as many launches as a full one."""
        rounds = self.repeats / CHALLENGE_GPUS
        return max(self.host_seconds * math.ceil(rounds), self.gpu_seconds * rounds)

    def traffic_seconds(self) -> float:
        return self.repeats * self.traffic_bytes / TRAFFIC_BYTES_PER_SECOND


class MixerSeconds(NamedTuple):
    proposing: float = 0
    scoring: float = 0


def time_mixer(cfg: Config, tokenizer: Tokenizer, tokens: np.ndarray) -> MixerSeconds:
    """Run the mixer on a text, and project its two halves to the challenge's split. Its first tokens cost the most."""
    mixer = Mixer(cfg, tokenizer.pieces, tokenizer.bos_id, int(tokens[0]))
    network = Bigrams(tokens, tokenizer.size)
    length = min(MIXER_CHUNK_TOKENS, len(tokens) - 1)
    seconds = []
    for chunk in np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]:
        evidence = network.evidence(chunk)
        started = time.thread_time()
        proposal = mixer.propose(chunk[1:])
        proposed = time.thread_time()
        mixer.score(proposal, evidence)
        seconds.append((proposed - started, time.thread_time() - proposed))
    chunks_left = CHALLENGE_TARGETS / length - len(seconds)
    late = np.mean(seconds[len(seconds) * 3 // 4 :], 0)
    return MixerSeconds(*(np.sum(seconds, 0) + chunks_left * late).tolist())


def pipeline_seconds(stages: Sequence[float], rounds: float) -> float:
    """The slowest stage sets the pace, and waits for one round of each other stage at the start or at the end."""
    return max(stages) + (sum(stages) - max(stages)) / rounds


def project(
    fixed: Mapping[str, float], parts: Mapping[str, Part], headline: str, mixer: MixerSeconds
) -> dict[str, Any]:
    """`fixed` holds the seconds that do not grow with the split. The mixer runs beside the part named `headline`."""
    seconds = dict(fixed)
    seconds |= {name: part.network_seconds() for name, part in parts.items()}
    seconds["traffic between ranks"] = sum(part.traffic_seconds() for part in parts.values())
    beside = seconds[headline] + parts[headline].traffic_seconds()
    rounds = max(parts[headline].repeats / CHALLENGE_GPUS, 1)
    seconds["waiting for the mixer"] = pipeline_seconds([beside, *mixer], rounds) - beside
    return dict(
        targets=CHALLENGE_TARGETS,
        gpus=CHALLENGE_GPUS,
        total_seconds=sum(seconds.values()),
        seconds=seconds,
        mixer_cpu_seconds=mixer._asdict(),
        assumptions=ASSUMPTIONS,
    )
