"""The mixer's gain over a network, part by part; its speed; and what it makes of uniformly random tokens."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import train_elt as elt
from eltkit.runs import add_run_script, open_run
from eltkit.score import Predictions, Text, load_network
from eltkit.score.command import add_network_arguments
from eltkit.tables import table
from train_elt import Config, Corpus, Mixer, Proposal, network_evidence, require

CHUNK_TOKENS = 1024
ROUND_TOKENS = 2**16
STAND_IN_TOKENS = 2**22
MOST_STAND_IN_VOCABULARY = 16384
MOST_RANDOM_TOKENS = 10_000_000


class Part(NamedTuple):
    """A mixer with some of its evidence withheld."""

    cfg: Config
    sees_bytes: bool = False
    sees_contexts: bool = False


PARTS = {
    "bigram cache alone": Part(Config(ppm_enabled=False, cache_enabled=True)),
    "gate, tallies and pools": Part(Config()),
    "  plus bytes": Part(Config(), sees_bytes=True),
    "  plus contexts: the default": Part(Config(), sees_bytes=True, sees_contexts=True),
    "  plus the bigram cache": Part(Config(cache_enabled=True), sees_bytes=True, sees_contexts=True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measure", nargs="?", choices=["gain", "speed", "random"], help="by default all three")
    add_run_script(parser)
    parser.add_argument("--data", default="", help="a folder of shards; by default the built-in corpus")
    parser.add_argument("--tokenizer", default="", help="its tokenizer, if the folder does not hold it")
    network = parser.add_mutually_exclusive_group()
    network.add_argument("--model", default="openai-community/gpt2", help="gain: a Hugging Face model (%(default)s)")
    network.add_argument("--run", type=Path, help="gain: this run's network, with its own windows and precision")
    add_network_arguments(parser)
    parser.add_argument("--random-tokens", type=int, default=400_000, help="random: how many (default: %(default)s)")


def bits_per_byte(nats: float, text_bytes: int) -> float:
    return nats / math.log(2) / text_bytes


def nats_by_part(
    pieces: list[bytes], bos_id: int, first: int, network: Iterable[tuple[np.ndarray, Tensor]]
) -> dict[str, float]:
    """Total nats for the network and each of PARTS. `network` gives consecutive targets and log-probabilities."""
    no_bytes = [b""] * len(pieces)
    mixers = {
        name: Mixer(part.cfg, pieces if part.sees_bytes else no_bytes, bos_id, first) for name, part in PARTS.items()
    }
    proposers = {  # by whether they see contexts
        False: Mixer(Config(ppm_enabled=False), pieces, bos_id, 0),
        True: Mixer(Config(), pieces, bos_id, first),
    }
    totals = dict.fromkeys(["network", *PARTS], 0.0)
    for targets, log_probs in network:
        proposals = {sees: proposer.propose(targets) for sees, proposer in proposers.items()}
        evidence = {sees: evidence_for(log_probs, proposal) for sees, proposal in proposals.items()}
        totals["network"] -= float(evidence[False][:, 0].sum(dtype=np.float64))
        for name, part in PARTS.items():
            totals[name] += mixers[name].score(proposals[part.sees_contexts], evidence[part.sees_contexts]).sum()
    return totals


def evidence_for(log_probs: Tensor, proposal: Proposal) -> np.ndarray:
    rows = max(2**18 // log_probs.shape[1], 1)  # as many as stay in the CPU's cache
    tokens = torch.from_numpy(proposal.tokens).to(log_probs.device).long()
    targets = torch.from_numpy(proposal.targets).to(log_probs.device).long()
    parts = map(network_evidence, log_probs.split(rows), tokens.split(rows), targets.split(rows))
    return torch.cat(list(parts)).cpu().numpy()


@torch.no_grad()
def over_run(args: argparse.Namespace, corpus: Corpus) -> tuple[dict[str, float], int, int]:
    """Nats by part, and the documents and bytes that they are for."""
    tokenizer, tokens = corpus.tokenizer, corpus.val.read(0, len(corpus.val))
    documents = np.split(tokens, np.flatnonzero(tokens[1:] == tokenizer.bos_id) + 1)
    sizes = np.cumsum([tokenizer.byte_counts(document).sum() for document in documents])
    count = int((sizes <= (args.max_bytes or math.inf)).sum())
    require(count and sizes[count - 1], f"--max-bytes {args.max_bytes} holds no whole document with text: raise it")
    tokens = np.concatenate(documents[:count])
    opened = open_run(args.run, args.run_script)
    require(opened.tokenizer.sha256 == tokenizer.sha256, f"{args.run} has another tokenizer than the data")
    windows = elt.Windows.plan(opened.cfg, len(tokens) - 1)
    parts = elt.predictions(opened.model, opened.cfg, tokens, windows, range(len(windows)), opened.cfg.loops)
    network = ((part.targets.numpy(), part.log_probs) for part in parts)
    return nats_by_part(tokenizer.pieces, tokenizer.bos_id, int(tokens[0]), network), count, int(sizes[count - 1])


def over_model(args: argparse.Namespace, corpus: Corpus) -> tuple[dict[str, float], int, int]:
    model = load_network(args.model, args.window, args.stride, args.precision, args.cache)
    parts = Predictions(model, Text(corpus, args.max_bytes))
    print(f"{parts.impossible.sum()} tokens that the text cannot hold are out of the softmax")
    network = ((part.targets, part.log_probs) for part in parts)
    totals = nats_by_part(parts.pieces, parts.bos_id, parts.bos_id, network)
    return totals, parts.document_count, parts.text_bytes


def gain(args: argparse.Namespace, corpus: Corpus) -> None:
    elt.keep_freed_memory()
    totals, count, text_bytes = over_run(args, corpus) if args.run else over_model(args, corpus)
    bpb = {name: bits_per_byte(nats, text_bytes) for name, nats in totals.items()}
    rows = [(name, f"{score:.5f}", f"{bpb['network'] - score:.5f}") for name, score in bpb.items()]
    print(table([f"{count} documents, {text_bytes:,} bytes", "bpb", "gain"], rows), end="\n\n")


class Bigrams:
    """A stand-in network that costs almost nothing. Its candidates are its own favourites, whatever is proposed."""

    def __init__(self, tokens: np.ndarray, vocab_size: int) -> None:
        too_large = f"the stand-in network is a table of {vocab_size}^2 numbers: use a smaller vocabulary"
        require(vocab_size <= MOST_STAND_IN_VOCABULARY, too_large)
        pairs = torch.from_numpy(tokens[:-1].astype(np.int64) * vocab_size + tokens[1:])
        counts = torch.full([vocab_size**2], 0.01).index_add_(0, pairs, torch.ones(len(pairs))).view(vocab_size, -1)
        self.log_probs = counts.div_(counts.sum(1, keepdim=True)).log_()
        nothing = Mixer(Config(ppm_enabled=False), [], 0, 0).propose(np.zeros(vocab_size))
        self.rows = evidence_for(self.log_probs, nothing)

    def evidence(self, tokens: np.ndarray) -> np.ndarray:
        rows = self.rows.take(tokens[:-1], 0)
        rows[:, 0] = self.log_probs.numpy()[tokens[:-1], tokens[1:]]
        return rows


def speed(args: argparse.Namespace, corpus: Corpus) -> None:
    """One pass over the training shards, reported after a tenth of the text and at its end.

    As in a run, one thread proposes while another scores. The stand-in network runs between rounds, off the clock.
    """
    tokenizer = corpus.tokenizer
    length = len(corpus.train)
    opening = corpus.train.read(0, min(STAND_IN_TOKENS, length))
    network = Bigrams(opening, tokenizer.size)
    starts = range(0, length - 1, ROUND_TOKENS)
    world = elt.World()
    world.reset_peak_memory()
    memory_before = world.peak_memory_mb()
    seconds = cpu_seconds = megabytes = 0.0
    mixer = Mixer(Config(), tokenizer.pieces, tokenizer.bos_id, int(opening[0]))
    rows = []
    with ThreadPoolExecutor(1) as pool:
        for start in starts:
            text = corpus.train.read(start, min(start + ROUND_TOKENS + 1, length))
            targets, evidence = text[1:], network.evidence(text)
            chunks = [slice(at, at + CHUNK_TOKENS) for at in range(0, len(targets), CHUNK_TOKENS)]
            started, cpu_started = time.perf_counter(), time.process_time()
            for scored in [pool.submit(mixer.score, mixer.propose(targets[at]), evidence[at]) for at in chunks]:
                scored.result()
            seconds += time.perf_counter() - started
            cpu_seconds += time.process_time() - cpu_started
            megabytes += int(tokenizer.byte_counts(text).sum()) / 1e6
            if start in (starts[len(starts) // 10], starts[-1]):
                memory = world.peak_memory_mb() - memory_before
                times = f"{seconds:.1f}", f"{megabytes / seconds:.2f}", f"{cpu_seconds:.1f}"
                rows.append([f"{megabytes:.1f}", *times, f"{memory:.0f}"])
    print(table(["MB", "seconds", "MB/s", "CPU seconds", "memory MB"], rows), end="\n\n", flush=True)


def random(args: argparse.Namespace, corpus: Corpus) -> None:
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


def run(args: argparse.Namespace) -> None:
    demo_bytes = elt.PRESETS["demo"]["demo_bytes"]
    cfg = Config(data_path=args.data, tokenizer_path=args.tokenizer, demo_bytes=demo_bytes, val_split=args.split)
    corpus = elt.load_corpus(cfg)
    corpus.hashes()  # refuses tokens that are outside the vocabulary
    for measure in (random, speed, gain):
        if args.measure in (None, measure.__name__):
            measure(args, corpus)
