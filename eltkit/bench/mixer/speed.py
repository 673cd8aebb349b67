"""The mixer's speed and memory, without a network's."""

from __future__ import annotations

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import train_elt as elt
from eltkit.bench.bigrams import Bigrams
from eltkit.tables import table
from train_elt import Config, Corpus, Mixer

CHUNK_TOKENS = 1024
ROUND_TOKENS = 2**16
STAND_IN_TOKENS = 2**22


def run(args: argparse.Namespace, corpus: Corpus) -> None:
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
