"""The speed of greedy decoding: without the key-value cache, with it, in a batch, and with self-speculation."""

from __future__ import annotations

import argparse
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from eltkit.kvcache import decoding
from eltkit.runs import add_run_script, open_run
from eltkit.sample import GREEDY, generate
from eltkit.sample.speculative import speculate
from eltkit.tables import table
from train_elt import PRESETS, Model, load_config, new_model, require

Rows = list[list[int]]
PROMPT_TOKENS = 16
LOOKAHEADS = 2, 4, 8
MOST_TOKENS = 8192  # uncached decoding takes their square
MOST_ROWS = 256


class Timing(NamedTuple):
    name: str
    loops: int
    batch: int
    tokens: Rows
    tokens_per_second: float
    drafts_accepted: float | None = None


def uncached(model: Model, prompt: list[int], count: int) -> list[int]:
    """Reads the whole text again for each token, but computes logits for the last position alone."""
    tokens = list(prompt)
    with decoding(model):
        for _ in range(count):
            row = torch.tensor([tokens])
            tokens.append(int(model.logits(model(row)[0, -1], row[0, -1]).argmax()))
    return tokens[len(prompt) :]


def timed(name: str, loops: int, batch: int, work: Callable[[], Rows]) -> Timing:
    started = time.perf_counter()
    rows = work()
    return Timing(name, loops, batch, rows, sum(map(len, rows)) / (time.perf_counter() - started))


def time_speculation(model: Model, prompts: Rows, count: int, lookahead: int) -> Timing:
    verdicts: list[bool] = []  # whether each drafted token held, up to the first of a draft that did not

    def decode(prompt: list[int]) -> list[int]:
        tokens: list[int] = []
        rounds = speculate(model, prompt, 0, lookahead)
        while len(tokens) < count:
            new = next(rounds)
            tokens += new
            held = len(new) - 1
            verdicts.extend([True] * held)
            if held < lookahead:
                verdicts.append(False)
        return tokens[:count]

    timing = timed(f"lookahead {lookahead}", model.shape.l_max, 1, lambda: list(map(decode, prompts)))
    return timing._replace(drafts_accepted=float(np.mean(verdicts)))


def timings(model: Model, prompts: Rows, singles: Rows, count: int) -> Iterator[Timing]:
    """Uncached first and cached second. `prompts` are decoded as one batch, and `singles` one at a time."""
    l_max = model.shape.l_max

    def cached(loops: int, rows: Rows) -> Rows:
        return [generate(model, [row], count, loops=loops, sampling=GREEDY)[0] for row in rows]

    yield timed("uncached", l_max, 1, lambda: [uncached(model, prompts[0], count)])
    yield timed("cached", l_max, 1, lambda: cached(l_max, singles))
    if len(prompts) > 1:
        yield timed("cached", l_max, len(prompts), lambda: generate(model, prompts, count, sampling=GREEDY))
    if l_max > 1:
        yield timed("cached", 1, 1, lambda: cached(1, prompts[:1]))
        for lookahead in LOOKAHEADS:
            yield time_speculation(model, singles, count, lookahead)


def timing_row(timing: Timing, baseline: Timing, expected: Timing) -> list[object]:
    compared = min(len(timing.tokens), len(expected.tokens))
    same = np.equal(timing.tokens[:compared], expected.tokens[:compared]).mean()
    return [
        timing.name,
        timing.loops,
        timing.batch,
        f"{timing.tokens_per_second:,.1f}",
        f"{timing.tokens_per_second / baseline.tokens_per_second:.2f}×",
        "" if timing.drafts_accepted is None else f"{timing.drafts_accepted:.1%}",
        f"{same:.1%}" if timing.loops == expected.loops else "",
    ]


def random_model(preset: str) -> Model:
    """It has no tokenizer, and so no canonical pairs."""
    cfg = load_config({"PRESET": preset, "CANONICAL_PAIRS": "0"})
    return new_model(dataclasses.replace(cfg, vocab_size=cfg.vocab_size or 1024, ortho_init=False, zero_init=False))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--preset", choices=list(PRESETS), default="golf", help="its shape, with random weights")
    source.add_argument("--run", metavar="RUN", help="a finished run's model instead")
    parser.add_argument("--tokens", type=int, default=256, metavar="N", help="new tokens (default: 256)")
    parser.add_argument("--batch", type=int, default=8, metavar="N", help="prompts (default: 8)")
    add_run_script(parser)


def run(args: argparse.Namespace) -> None:
    require(0 < args.tokens <= MOST_TOKENS, f"--tokens must be at least 1 and at most {MOST_TOKENS:,}")
    require(0 < args.batch <= MOST_ROWS, f"--batch must be at least 1 and at most {MOST_ROWS}")
    model = open_run(args.run, args.run_script).model if args.run else random_model(args.preset)
    # The model writes its own prompts, which also pages in its weights.
    bos = [max(model.shape.bos_id, 0)]
    generator = torch.Generator().manual_seed(0)
    prompts = [bos + row for row in generate(model, [bos] * args.batch, PROMPT_TOKENS - 1, generator=generator)]
    singles = prompts if args.run else prompts[:1]  # speculation's speed depends on the text
    print(f"{args.run or args.preset}: {args.tokens} new tokens, {torch.get_num_threads()} threads\n", flush=True)
    found = list(timings(model, prompts, singles, args.tokens))
    without_cache, with_cache = found[:2]
    header = "decoding", "L", "rows", "tokens/s", "over uncached", "drafts accepted", "same tokens"
    print(table(header, [timing_row(timing, without_cache, with_cache) for timing in found]))
