"""The speed of greedy decoding: without the key-value cache, with it, in a batch, and with self-speculation."""

from __future__ import annotations

import argparse
import dataclasses
import time
from collections.abc import Callable

import numpy as np
import torch

from eltkit.kvcache import decoding
from eltkit.runs import open_run
from eltkit.sample import GREEDY, generate
from eltkit.sample.speculative import speculate
from train_elt import PRESETS, Model, load_config, new_model, require

Rows = list[list[int]]
PROMPT_TOKENS, LOOKAHEADS = 16, (2, 4, 8)


def uncached(model: Model, prompt: list[int], count: int) -> list[int]:
    """Reads the whole text again for each token, but computes logits for the last position alone."""
    tokens = list(prompt)
    with decoding(model):
        for _ in range(count):
            tokens.append(int(model.logits(model(torch.tensor([tokens]))[0, -1]).argmax()))
    return tokens[len(prompt) :]


def speculative(model: Model, prompt: list[int], count: int, lookahead: int, verdicts: list[bool]) -> list[int]:
    """Adds to `verdicts` whether each drafted token held, up to the first of a draft that did not."""
    tokens: list[int] = []
    rounds = speculate(model, prompt, 0, lookahead)
    while len(tokens) < count:
        tokens += (new := next(rounds))
        verdicts += [True] * (len(new) - 1) + [False] * (len(new) <= lookahead)
    return tokens[:count]


def timed(work: Callable[[], Rows]) -> tuple[Rows, float]:
    """The tokens, and how many came each second."""
    started = time.perf_counter()
    rows = work()
    return rows, sum(map(len, rows)) / (time.perf_counter() - started)


def random_model(preset: str) -> Model:
    cfg = load_config({"PRESET": preset})
    return new_model(dataclasses.replace(cfg, vocab_size=cfg.vocab_size or 1024, ortho_init=False, zero_init=False))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--preset", choices=list(PRESETS), default="golf", help="its shape, with random weights")
    source.add_argument("--run", metavar="RUN", help="a finished run's model instead")
    parser.add_argument("--tokens", type=int, default=256, metavar="N", help="new tokens (default: 256)")
    parser.add_argument("--batch", type=int, default=8, metavar="N", help="prompts (default: 8)")


def run(args: argparse.Namespace) -> None:
    require(min(args.tokens, args.batch) > 0, "--tokens and --batch must be at least 1")
    model, count = open_run(args.run).model if args.run else random_model(args.preset), args.tokens
    # The model writes its own prompts, which also pages in its weights.
    bos, l_max, generator = [max(model.shape.bos_id, 0)], model.shape.l_max, torch.Generator().manual_seed(0)
    prompts = [bos + row for row in generate(model, [bos] * args.batch, PROMPT_TOKENS - 1, generator=generator)]
    singles = prompts if args.run else prompts[:1]  # speculation's speed depends on the text

    def cached(loops: int, rows: Rows) -> Rows:
        return [generate(model, [row], count, loops=loops, sampling=GREEDY)[0] for row in rows]

    def report(name: str, loops: int, rows: int, measured: tuple[Rows, float], accepted: str = "") -> None:
        (tokens, speed), compared = measured, min(len(measured[0]), len(expected))
        same = f"{np.equal(tokens[:compared], expected[:compared]).mean():.1%}" if loops == l_max else ""
        print(
            f"| {name} | {loops} | {rows} | {speed:,.1f} | {speed / slow[1]:.2f}× | {accepted} | {same} |", flush=True
        )

    print(f"{args.run or args.preset}: {count} new tokens, {torch.get_num_threads()} threads\n")
    print("| decoding | L | rows | tokens/s | over uncached | drafts accepted | same tokens |\n" + "|---" * 7 + "|")
    slow = timed(lambda: [uncached(model, prompts[0], count)])
    expected, speed = timed(lambda: cached(l_max, singles))
    report("uncached", l_max, 1, slow)
    report("cached", l_max, 1, (expected, speed))
    if len(prompts) > 1:
        report("cached", l_max, len(prompts), timed(lambda: generate(model, prompts, count, sampling=GREEDY)))
    if l_max > 1:
        report("cached", 1, 1, timed(lambda: cached(1, prompts[:1])))

    def report_speculation(lookahead: int) -> None:
        verdicts: list[bool] = []
        measured = timed(lambda: [speculative(model, row, count, lookahead, verdicts) for row in singles])
        report(f"lookahead {lookahead}", l_max, 1, measured, f"{np.mean(verdicts):.1%}")

    for lookahead in LOOKAHEADS if l_max > 1 else ():
        report_speculation(lookahead)
