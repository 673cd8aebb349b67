"""Documents in windows, through a network and then the mixer. Memory holds one group of windows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from eltkit.score.network import Network
from eltkit.score.proof import prove_causal
from eltkit.score.text import Text
from train_elt import Config, Mixer, Windows, network_evidence, require

GROUP_NUMBERS = 2**24  # in the states of a group
BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
LEAST_FILL = 0.85  # of a batch's shortest row
# What a token loses when the text cannot hold it. It is finite, so the score is a code length even if one comes.
IMPOSSIBLE_NATS = 40.0


class Row(NamedTuple):
    """A window of a document. Its last positions predict the targets that are new to it."""

    tokens: np.ndarray
    targets: np.ndarray


class Prediction(NamedTuple):
    """The network's opinion of some consecutive targets."""

    targets: np.ndarray  # [n]
    log_probs: Tensor  # [n, V]
    states: Tensor  # [n, D]: what entered the head. A Function has only its logits here


class Result(NamedTuple):
    nn_nats: float
    nats: float  # with the mixer
    val_bytes: int
    val_tokens: int  # the network's, with one for the end of each document
    documents: int
    masked_tokens: int

    @property
    def nn_bpb(self) -> float:
        return self.nn_nats / math.log(2) / self.val_bytes

    @property
    def val_bpb(self) -> float:
        return self.nats / math.log(2) / self.val_bytes


class Predictions:
    """One pass of a network over some documents, each read alone. It counts them and their bytes as it goes."""

    def __init__(self, network: Network, documents: Iterable[str]) -> None:
        require(isinstance(network, Network), "give a network from load_network, or wrap your own in a Function")
        require(not isinstance(documents, str | Path), "give a list of documents, or open_text of a folder of shards")
        self.network = network
        self.documents = documents
        self.document_count = 0
        self.text_bytes = 0
        pieces = network.vocabulary.pieces[: network.size]
        self.pieces = pieces + [b""] * (network.size - len(pieces))
        self.bos_id = network.vocabulary.ender  # the mixer's stream has one token between documents
        self.impossible = np.zeros(network.size, bool)
        if isinstance(documents, Text):
            self.impossible = documents.cannot_hold(self.pieces)

    def new_mixer(self, cfg: Config) -> Mixer:
        return Mixer(cfg, self.pieces, self.bos_id, self.bos_id)

    def rows(self) -> Iterator[Row]:
        network = self.network
        vocabulary = network.vocabulary
        self.document_count = 0
        self.text_bytes = 0
        for document in self.documents:
            tokens = np.array([vocabulary.opener, *vocabulary.exact_tokens(document), vocabulary.ender])
            self.document_count += 1
            self.text_bytes += len(document.encode())
            windows = Windows(len(tokens) - 1, network.window, network.stride, network.window)
            for index in range(len(windows)):
                stop = windows.first(index + 1)
                yield Row(tokens[index * windows.stride : stop], tokens[windows.first(index) + 1 : stop + 1])
        require(self.text_bytes, "the documents hold no text")

    def groups(self) -> Iterator[list[Row]]:
        group = []
        numbers = 0
        for row in self.rows():
            group.append(row)
            numbers += len(row.tokens) * self.network.width
            if numbers >= GROUP_NUMBERS:
                yield group
                group = []
                numbers = 0
        if group:
            yield group

    @torch.no_grad()
    def __iter__(self) -> Iterator[Prediction]:
        network = self.network
        penalties = torch.from_numpy(self.impossible).to(network.device) * IMPOSSIBLE_NATS
        with tqdm(desc=network.vocabulary.name, unit=" tokens", unit_scale=True, disable=None, leave=False) as progress:
            for group in self.groups():
                states = torch.cat(states_of(network, group))
                targets = np.concatenate([row.targets for row in group])
                start = 0
                for logits in network.logits(states):
                    part = slice(start, start + len(logits))
                    yield Prediction(targets[part], (logits - penalties).log_softmax(-1), states[part])
                    progress.update(len(logits))
                    start = part.stop


def batches(lengths: dict[int, int], most_tokens: int) -> Iterator[list[int]]:
    """The numbers of rows, longest first, in batches that need little padding."""
    waiting = sorted(lengths, key=lengths.__getitem__)
    while waiting:
        batch = [waiting.pop()]
        longest = lengths[batch[0]]
        while waiting and len(batch) < most_tokens // longest and lengths[waiting[-1]] >= LEAST_FILL * longest:
            batch.append(waiting.pop())
        yield batch


def states_of(network: Network, rows: list[Row]) -> list[Tensor]:
    """[targets, D] for each row. Only a network that passed the proof ever writes to its cache."""
    cache = network.cache
    found = {}
    for number, row in enumerate(rows):
        if cache and (stored := cache.read(row.tokens, len(row.targets))) is not None:
            found[number] = stored.to(network.device)

    lengths = {number: len(row.tokens) for number, row in enumerate(rows) if number not in found}
    for batch in batches(lengths, BATCH_TOKENS[network.device.type]):
        longest = lengths[batch[0]]
        prove_causal(network, longest)
        padded = np.full((len(batch), longest), network.vocabulary.ender)  # after the text, so it changes nothing
        for line, number in zip(padded, batch, strict=True):
            line[: lengths[number]] = rows[number].tokens
        for states, number in zip(network.states(torch.from_numpy(padded).to(network.device)), batch, strict=True):
            row = rows[number]
            found[number] = states[len(row.tokens) - len(row.targets) : len(row.tokens)]
            if cache:
                cache.write(row.tokens, found[number])
    return [found[number] for number in range(len(rows))]


class Tally:
    """Some predictions, whose nats it adds up as they go by."""

    def __init__(self, predictions: Predictions, mixes: bool) -> None:
        self.predictions = predictions
        self.mixer = predictions.new_mixer(Config()) if mixes else None
        self.nn_nats = 0.0
        self.mixed_nats = 0.0
        self.tokens = 0

    def __iter__(self) -> Iterator[Prediction]:
        for prediction in self.predictions:
            self.add(prediction)
            yield prediction

    def add(self, prediction: Prediction) -> None:
        network = self.predictions.network
        log_probs = prediction.log_probs
        targets = torch.from_numpy(prediction.targets).to(network.device)
        self.tokens += len(targets)
        self.nn_nats -= log_probs.gather(1, targets[:, None]).double().sum().item()
        require(math.isfinite(self.nn_nats), f"the output of {network.vocabulary.name} is not finite")
        if self.mixer:
            proposal = self.mixer.propose(prediction.targets)
            proposed = proposal.questions.proposals(slice(None), network.device)
            evidence = network_evidence(log_probs, proposed, targets)
            self.mixed_nats += float(self.mixer.score(proposal, evidence.cpu().numpy()).sum())

    def result(self) -> Result:
        return Result(
            nn_nats=self.nn_nats,
            nats=self.mixed_nats if self.mixer else self.nn_nats,
            val_bytes=self.predictions.text_bytes,
            val_tokens=self.tokens,
            documents=self.predictions.document_count,
            masked_tokens=int(self.predictions.impossible.sum()),
        )


def score(network: Network, documents: Iterable[str], mixes: bool = True) -> Result:
    """The code length of some documents. Only a Text says which tokens it cannot hold."""
    tally = Tally(Predictions(network, documents), mixes)
    for prediction in tally.predictions:
        tally.add(prediction)
    return tally.result()
