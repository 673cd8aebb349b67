"""The networks that the command line names, each as its opinion of one stream."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import train_elt as elt
from eltkit.runs import open_run
from eltkit.score import Predictions, Text, load_network
from train_elt import Config, Corpus, Mixer, Proposal, network_evidence, require

DEFAULT_MODEL = "openai-community/gpt2"


class Reading(NamedTuple):
    name: str
    pieces: list[bytes]
    bos_id: int
    first_token: int
    text_bytes: int
    parts: Iterable[tuple[np.ndarray, Tensor]]  # consecutive targets [n], and their log-probabilities [n, V]

    def new_mixer(self, cfg: Config) -> Mixer:
        return Mixer(cfg, self.pieces, self.bos_id, self.first_token)


def read_by_run(folder: Path, args: argparse.Namespace, corpus: Corpus) -> Reading:
    tokenizer = corpus.tokenizer
    tokens = corpus.val.read(0, len(corpus.val))
    documents = np.split(tokens, np.flatnonzero(tokens[1:] == tokenizer.bos_id) + 1)
    sizes = np.cumsum([tokenizer.byte_counts(document).sum() for document in documents])
    count = int((sizes <= (args.max_bytes or math.inf)).sum())
    require(count and sizes[count - 1], f"--max-bytes {args.max_bytes} holds no whole document with text: raise it")
    tokens = np.concatenate(documents[:count])

    opened = open_run(folder, args.run_script)
    require(opened.tokenizer.sha256 == tokenizer.sha256, f"{folder} has another tokenizer than the data")
    windows = elt.Windows.plan(opened.cfg, len(tokens) - 1)
    predictions = elt.predictions(opened.model, opened.cfg, tokens, windows, range(len(windows)), opened.cfg.loops)
    parts = ((part.targets.numpy(), part.log_probs) for part in predictions)
    return Reading(str(folder), tokenizer.pieces, tokenizer.bos_id, int(tokens[0]), int(sizes[count - 1]), parts)


def read_by_model(name: str, args: argparse.Namespace, corpus: Corpus) -> Reading:
    text = Text(corpus, args.max_bytes)
    text_bytes = sum(len(document.encode()) for document in text)
    predictions = Predictions(load_network(name, args.window, args.stride, args.precision, args.cache), text)
    parts = ((part.targets, part.log_probs) for part in predictions)
    return Reading(name, predictions.pieces, predictions.bos_id, predictions.bos_id, text_bytes, parts)


def readings(args: argparse.Namespace, corpus: Corpus) -> Iterator[Reading]:
    for folder in args.run:
        yield read_by_run(folder, args, corpus)
    for name in args.model if args.model or args.run else [DEFAULT_MODEL]:
        yield read_by_model(name, args, corpus)


def evidence_for(log_probs: Tensor, proposal: Proposal) -> np.ndarray:
    rows = max(2**18 // log_probs.shape[1], 1)  # as many as stay in the CPU's cache
    proposals = proposal.questions.proposals(slice(None), log_probs.device)
    targets = torch.from_numpy(proposal.targets).to(log_probs.device).long()
    parts = map(network_evidence, log_probs.split(rows), proposals.split(rows), targets.split(rows))
    return torch.cat(list(parts)).cpu().numpy()


def bits_per_byte(nats: float, text_bytes: float) -> float:
    return nats / math.log(2) / text_bytes
