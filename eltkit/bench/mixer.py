"""The mixer's gain over a network, part by part; its speed; and what it makes of uniformly random tokens."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import train_elt as elt
from eltkit.runs import open_run
from train_elt import Config, Corpus, Mixer, Proposal, network_evidence, require

CHUNK_TOKENS, ROUND_TOKENS, STAND_IN_TOKENS = 1024, 2**16, 2**22
# Each row's knobs, whether it sees the token contexts, and whether it sees the tokens' bytes.
PARTS = {
    "bigram cache alone": (Config(ppm_enabled=False, cache_enabled=True), False, False),
    "gate, tallies and pools": (Config(), False, False),
    "  plus bytes": (Config(), False, True),
    "  plus contexts: the default": (Config(), True, True),
    "  plus the bigram cache": (Config(cache_enabled=True), True, True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measure", nargs="?", choices=["gain", "speed", "random"], help="by default all three")
    parser.add_argument("--data", default="", help="a folder of shards; by default the built-in corpus")
    parser.add_argument("--tokenizer", default="", help="its tokenizer, if the folder does not hold it")
    parser.add_argument("--run", type=Path, help="gain: use this run's network, not GPT-2")
    parser.add_argument("--max-bytes", type=int, help="gain: stop at the last document that ends within this many")
    parser.add_argument("--cache", type=Path, default=Path("runs/gpt2"), help="gain: where GPT-2's outputs are kept")
    parser.add_argument("--random-tokens", type=int, default=400_000, help="random: how many (default: %(default)s)")


def bits_per_byte(nats: float, text_bytes: int) -> float:
    return nats / math.log(2) / text_bytes


def nats_by_part(pieces: list[bytes], bos_id: int, tokens: np.ndarray, network: Iterable[Tensor]) -> dict[str, float]:
    """Total nats for the network and each of PARTS. `network` gives log-probabilities for consecutive targets."""
    mixers = {
        name: Mixer(cfg, pieces if sees_bytes else [b""] * len(pieces), bos_id, int(tokens[0]))
        for name, (cfg, _, sees_bytes) in PARTS.items()
    }
    proposer, totals = Mixer(Config(), pieces, bos_id, int(tokens[0])), dict.fromkeys(["network", *PARTS], 0.0)
    no_proposer, done = Mixer(Config(ppm_enabled=False), pieces, bos_id, 0), 0
    with tqdm(total=len(tokens) - 1, desc="mixing", unit="token") as progress:
        for log_probs in network:
            targets = tokens[done + 1 : done + 1 + len(log_probs)].astype(np.int64)
            proposals = [no_proposer.propose(targets), proposer.propose(targets)]
            evidence = [evidence_for(log_probs, proposal) for proposal in proposals]
            totals["network"] -= float(evidence[0][:, 0].sum(dtype=np.float64))
            for name, (_, sees_contexts, _) in PARTS.items():
                totals[name] += mixers[name].score(proposals[sees_contexts], evidence[sees_contexts]).sum()
            done += len(targets)
            progress.update(len(targets))
    return totals


def evidence_for(log_probs: Tensor, proposal: Proposal) -> np.ndarray:
    tokens, targets = torch.from_numpy(proposal.tokens).long(), torch.from_numpy(proposal.targets).long()
    rows = max(2**18 // log_probs.shape[1], 1)  # as many as stay in the CPU's cache
    return torch.cat(
        list(map(network_evidence, log_probs.split(rows), tokens.split(rows), targets.split(rows)))
    ).numpy()


@torch.no_grad()
def gain(args: argparse.Namespace, corpus: Corpus) -> None:
    tokenizer, tokens = corpus.tokenizer, corpus.val.read(0, len(corpus.val))
    documents = np.split(tokens, np.flatnonzero(tokens[1:] == tokenizer.bos_id) + 1)
    sizes = np.cumsum([tokenizer.byte_counts(document).sum() for document in documents])
    count = int((sizes <= (args.max_bytes or math.inf)).sum())
    require(count and sizes[count - 1], f"--max-bytes {args.max_bytes} holds no whole document with text: raise it")
    documents, text_bytes = documents[:count], int(sizes[count - 1])
    if args.run:
        opened, tokens = open_run(args.run), np.concatenate(documents)
        require(opened.tokenizer.sha256 == tokenizer.sha256, f"{args.run} has another tokenizer than the data")
        windows = elt.Windows.plan(opened.cfg, len(tokens) - 1)
        parts = elt.predictions(opened.model, opened.cfg, tokens, windows, range(len(windows)), opened.cfg.loops)
        totals = nats_by_part(tokenizer.pieces, tokenizer.bos_id, tokens, (part[1] for part in parts))
    else:
        from eltkit.bench.gpt2 import Gpt2  # transformers is an extra, and slow to import

        gpt2 = Gpt2([tokenizer.processor.decode(document.tolist()) for document in documents], args.cache)
        print(f"{int(gpt2.logit_bias.count_nonzero())} tokens that the text cannot hold are out of GPT-2's softmax")
        totals = nats_by_part(gpt2.pieces, gpt2.bos_id, np.append(gpt2.bos_id, gpt2.targets), gpt2.log_probs())
    print(f"{f'{count} documents, {text_bytes:,} bytes':36}{'bpb':>8}{'gain':>9}")
    for name, nats in totals.items():
        saved = totals["network"] - nats
        print(f"{name:36}{bits_per_byte(nats, text_bytes):8.5f}{bits_per_byte(saved, text_bytes):9.5f}")


class Bigrams:
    """A stand-in network that costs almost nothing. Its candidates are its own favourites, whatever is proposed."""

    def __init__(self, tokens: np.ndarray, vocab_size: int) -> None:
        require(
            vocab_size <= 16384, f"the stand-in network is a table of {vocab_size}^2 numbers: use a smaller vocabulary"
        )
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
    tokenizer, tokens = corpus.tokenizer, corpus.train.read(0, len(corpus.train))
    network, world = Bigrams(tokens[:STAND_IN_TOKENS], tokenizer.size), elt.World()
    starts, text_bytes = range(0, len(tokens) - 1, ROUND_TOKENS), 0
    memory_before, seconds, cpu_seconds = world.peak_memory_mb(reset=True), 0.0, 0.0
    mixer = Mixer(Config(), tokenizer.pieces, tokenizer.bos_id, int(tokens[0]))
    print(f"{'MB':>8}{'seconds':>9}{'MB/s':>7}{'CPU seconds':>13}{'memory MB':>11}")
    with ThreadPoolExecutor(1) as pool:
        for start in starts:
            text = tokens[start : start + ROUND_TOKENS + 1]
            targets, evidence = text[1:], network.evidence(text)
            chunks = [slice(at, at + CHUNK_TOKENS) for at in range(0, len(targets), CHUNK_TOKENS)]
            started, cpu_started = time.perf_counter(), time.process_time()
            for scored in [pool.submit(mixer.score, mixer.propose(targets[at]), evidence[at]) for at in chunks]:
                scored.result()
            seconds += time.perf_counter() - started
            cpu_seconds += time.process_time() - cpu_started
            text_bytes += int(tokenizer.byte_counts(text).sum())
            if start in (starts[len(starts) // 10], starts[-1]):
                size, memory = text_bytes / 1e6, world.peak_memory_mb() - memory_before
                print(f"{size:8.1f}{seconds:9.1f}{size / seconds:7.2f}{cpu_seconds:13.1f}{memory:11.0f}", flush=True)


def random(args: argparse.Namespace, corpus: Corpus) -> None:
    """Given the true distribution, no code length can be expected to fall below the entropy."""
    tokenizer, count = corpus.tokenizer, args.random_tokens
    require(count >= 1000, f"--random-tokens {count} shows nothing: give at least 1000")
    tokens, nats = np.random.default_rng(0).integers(tokenizer.size, size=count + 1), math.log(tokenizer.size)
    mixer, mixed = Mixer(Config(), tokenizer.pieces, tokenizer.bos_id, int(tokens[0])), 0.0
    for targets in np.split(tokens[1:], range(CHUNK_TOKENS, count, CHUNK_TOKENS)):
        proposal, uniform = mixer.propose(targets), torch.tensor(-nats).expand(len(targets), tokenizer.size)
        mixed += mixer.score(proposal, evidence_for(uniform, proposal)).sum()
    byte_counts, published = tokenizer.byte_counts(tokens), Config(ppm_order=4)
    spread = elt.spread_score(published, tokenizer.pieces, byte_counts, tokens[1:], np.full(count, nats))[0]
    print(f"{f'{count:,} random tokens of {tokenizer.size}':36}{'bpb':>8}")
    for name, total in {"entropy": count * nats, "our mixer": mixed, "the published formula": spread}.items():
        print(f"{name:36}{bits_per_byte(total, byte_counts.sum()):8.5f}")


def run(args: argparse.Namespace) -> None:
    demo_bytes = elt.PRESETS["demo"]["demo_bytes"]
    corpus = elt.load_corpus(Config(data_path=args.data, tokenizer_path=args.tokenizer, demo_bytes=demo_bytes))
    corpus.hashes()  # refuses tokens that are outside the vocabulary
    for measure in (random, speed, gain):
        if args.measure in (None, measure.__name__):
            measure(args, corpus)
