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
from tqdm import tqdm

import train_elt as elt
from eltkit.codec.text import spell
from eltkit.runs import add_run_script, open_run
from eltkit.tables import table
from train_elt import Config, Corpus, Mixer, Proposal, network_evidence, require

CHUNK_TOKENS = 1024
ROUND_TOKENS = 2**16
STAND_IN_TOKENS = 2**22
MOST_STAND_IN_VOCABULARY = 16384
MOST_RANDOM_TOKENS = 10_000_000
MOST_GPT2_BYTES = 5_000_000  # its states take about a thousand times the text's memory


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
    parser.add_argument("--run", type=Path, help="gain: use this run's network, not GPT-2")
    parser.add_argument("--max-bytes", type=int, help="gain: stop at the last document that ends within this many")
    parser.add_argument("--cache", type=Path, default=Path("runs/gpt2"), help="gain: where GPT-2's outputs are kept")
    parser.add_argument("--random-tokens", type=int, default=400_000, help="random: how many (default: %(default)s)")


def bits_per_byte(nats: float, text_bytes: int) -> float:
    return nats / math.log(2) / text_bytes


def nats_by_part(pieces: list[bytes], bos_id: int, tokens: np.ndarray, network: Iterable[Tensor]) -> dict[str, float]:
    """Total nats for the network and each of PARTS. `network` gives log-probabilities for consecutive targets."""
    first = int(tokens[0])
    no_bytes = [b""] * len(pieces)
    mixers = {
        name: Mixer(part.cfg, pieces if part.sees_bytes else no_bytes, bos_id, first) for name, part in PARTS.items()
    }
    proposers = {  # by whether they see contexts
        False: Mixer(Config(ppm_enabled=False), pieces, bos_id, 0),
        True: Mixer(Config(), pieces, bos_id, first),
    }
    totals = dict.fromkeys(["network", *PARTS], 0.0)
    done = 0
    with tqdm(total=len(tokens) - 1, desc="mixing", unit="token") as progress:
        for log_probs in network:
            targets = tokens[done + 1 : done + 1 + len(log_probs)].astype(np.int64)
            proposals = {sees: proposer.propose(targets) for sees, proposer in proposers.items()}
            evidence = {sees: evidence_for(log_probs, proposal) for sees, proposal in proposals.items()}
            totals["network"] -= float(evidence[False][:, 0].sum(dtype=np.float64))
            for name, part in PARTS.items():
                totals[name] += mixers[name].score(proposals[part.sees_contexts], evidence[part.sees_contexts]).sum()
            done += len(targets)
            progress.update(len(targets))
    return totals


def evidence_for(log_probs: Tensor, proposal: Proposal) -> np.ndarray:
    rows = max(2**18 // log_probs.shape[1], 1)  # as many as stay in the CPU's cache
    tokens = torch.from_numpy(proposal.tokens).long()
    targets = torch.from_numpy(proposal.targets).long()
    parts = map(network_evidence, log_probs.split(rows), tokens.split(rows), targets.split(rows))
    return torch.cat(list(parts)).numpy()


@torch.no_grad()
def gain(args: argparse.Namespace, corpus: Corpus) -> None:
    tokenizer, tokens = corpus.tokenizer, corpus.val.read(0, len(corpus.val))
    documents = np.split(tokens, np.flatnonzero(tokens[1:] == tokenizer.bos_id) + 1)
    sizes = np.cumsum([tokenizer.byte_counts(document).sum() for document in documents])
    count = int((sizes <= (args.max_bytes or math.inf)).sum())
    require(count and sizes[count - 1], f"--max-bytes {args.max_bytes} holds no whole document with text: raise it")
    documents, text_bytes = documents[:count], int(sizes[count - 1])
    if args.run:
        opened, tokens = open_run(args.run, args.run_script), np.concatenate(documents)
        require(opened.tokenizer.sha256 == tokenizer.sha256, f"{args.run} has another tokenizer than the data")
        windows = elt.Windows.plan(opened.cfg, len(tokens) - 1)
        parts = elt.predictions(opened.model, opened.cfg, tokens, windows, range(len(windows)), opened.cfg.loops)
        totals = nats_by_part(tokenizer.pieces, tokenizer.bos_id, tokens, (part.log_probs for part in parts))
    else:
        require(text_bytes <= MOST_GPT2_BYTES, f"GPT-2 takes at most {MOST_GPT2_BYTES:,} bytes: give --max-bytes")
        from eltkit.bench.gpt2 import Gpt2  # transformers is an extra, and slow to import

        texts = [spell(tokenizer, document[document != tokenizer.bos_id].tolist()) for document in documents]
        gpt2 = Gpt2([text.decode(errors="replace") for text in texts], args.cache)
        print(f"{int(gpt2.logit_bias.count_nonzero())} tokens that the text cannot hold are out of GPT-2's softmax")
        totals = nats_by_part(gpt2.pieces, gpt2.bos_id, np.append(gpt2.bos_id, gpt2.targets), gpt2.log_probs())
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
    corpus = elt.load_corpus(Config(data_path=args.data, tokenizer_path=args.tokenizer, demo_bytes=demo_bytes))
    corpus.hashes()  # refuses tokens that are outside the vocabulary
    for measure in (random, speed, gain):
        if args.measure in (None, measure.__name__):
            measure(args, corpus)
