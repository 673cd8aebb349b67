"""Pretrain a small looped model, fine-tune it on worked arithmetic, go on with GRPO, and test it on held-out problems.

A problem is a sum of four numbers, such as 17+28+05+39=, and its response gives each running total: 45,50,89.
Only the last is marked. The same command resumes a run that was stopped.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import train_elt
from eltkit import finetune as tuning
from eltkit.arguments import add_number
from eltkit.finetune.accuracy import accuracy_table, marks_by_loops, show_table
from eltkit.finetune.options import Rollouts, require_at_most
from eltkit.finetune.records import Reader
from eltkit.finetune.reward import Reward
from eltkit.prepare.shards import MOST_SHARD_TOKENS, write_shards
from eltkit.runs import open_run, parse_settings
from train_elt import World, require, train_tokenizer, write_file, write_json

LOW, HIGH = 10, 99
OPERATIONS = 3
REWARD = Reward(max_tokens=12, format=r"\d+,\d+,(\d+)")
PRETRAINING_LINES = 2000
MOST_PROBLEMS = 1_000_000  # of the 2,555,190 that there are, so that a new one is soon drawn
# Spelt out, so that tuning a preset does not move this benchmark. On rows this short float32 is the faster type.
BASE = """
    PRESET=tiny PRECISION=float32 TRAIN_LOG_EVERY=50
    NUM_LAYERS=3 MODEL_DIM=48 NUM_HEADS=3 NUM_KV_HEADS=3 MLP_MULT=2 LOOP_START=1 LOOP_END=1 L_MAX=3
    ROPE_DIMS=0 SHORT_LAYERS= ATTN_WINDOW=0 DOC_ATTENTION=0 ATTN_GATE=0 XSA_LAST_N=0 QK_GAIN_INIT=2
    TOKEN_SHIFT=1 NGRAM_HEADS= UNET=off LOGIT_SOFTCAP=0 CANONICAL_PAIRS=0 EMBED_INIT_STD=0.02
    TRAIN_SEQ_LEN=32 TRAIN_BATCH_TOKENS=512 WARMDOWN_FRAC=0.72 FINAL_LR=0.01 EMA_DECAY=0.99
    MATRIX_LR=0.015 TIED_EMBED_LR=0.012 SCALAR_LR=0.02 MUON_WD=0.04 EMBED_WD=0.04
    MUON_MOMENTUM=0.95 MUON_POLAR_EXPRESS=0 BETA1=0.9 BETA2=0.99
    MAX_MODEL_BYTES=50000 PPM_ENABLED=0 TTT_ENABLED=0
"""


class Worked(NamedTuple):
    prompt: str
    response: str
    answer: int


def worked(rng: random.Random, operations: int) -> Worked:
    """Every number is written with two digits."""
    totals = sorted(rng.sample(range(LOW, HIGH + 1), operations + 1))
    prompt = "+".join(f"{after - before:02}" for before, after in itertools.pairwise([0, *totals]))
    return Worked(f"{prompt}=", ",".join(map(str, totals[1:])), totals[-1])


def distinct_problems(rng: random.Random) -> Iterator[Worked]:
    seen = set()
    while True:
        if (problem := worked(rng, OPERATIONS)) not in seen:
            seen.add(problem)
            yield problem


def write_lines(path: Path, problems: Sequence[Worked], *fields: str) -> None:
    lines = (json.dumps({field: getattr(problem, field) for field in fields}) + "\n" for problem in problems)
    write_file(path, "".join(lines).encode())


def write_data(folder: Path, args: argparse.Namespace) -> None:
    """Three sets of problems with none in common, and text of single sums for pretraining."""
    rng = random.Random(args.seed)
    problems = distinct_problems(rng)
    for name, count, field in (
        ("test", args.test_problems, "answer"),
        ("sft", args.sft_examples, "response"),
        ("grpo", args.grpo_steps * args.grpo_batch, "answer"),
    ):
        write_lines(folder / f"{name}.jsonl", [next(problems) for _ in range(count)], "prompt", field)
    sums = ["".join(worked(rng, 1)[:2]) for _ in range(PRETRAINING_LINES)]
    tokenizer = train_tokenizer(sums, 300)
    write_file(folder / "tokenizer.model", tokenizer.proto)
    for split, lines in ("train", sums[100:]), ("val", sums[:100]):
        write_shards(folder / f"sums_{split}", lines, tokenizer, MOST_SHARD_TOKENS, lambda _: None)


def claim(folder: Path, args: argparse.Namespace) -> None:
    """Generate the data in an empty folder, or find that of the same command there."""
    settings = {name: value for name, value in vars(args).items() if name != "out"}
    path = folder / "settings.json"
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / "data").mkdir()
        write_data(folder / "data", args)
        write_json(path, settings)
    same = path.exists() and json.loads(path.read_bytes()) == settings
    require(same, f"--out {folder} holds something other than this benchmark with these settings: name a new folder")


def pretrain(args: argparse.Namespace) -> None:
    given = dict(DATA_PATH=args.out / "data", OUT_DIR=args.out / "base", ITERATIONS=args.pretraining_steps)
    knobs = parse_settings(BASE.split()) | given | dict(SEED=args.seed, RESUME=1)
    train_elt.run({name: str(value) for name, value in knobs.items()}, World.join({}))


def finetune(args: argparse.Namespace, method: str, start: str, **options: object) -> None:
    options |= dict(out=args.out / method, seed=args.seed)
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    paths = [str((args.out / name).absolute()) for name in (start, f"data/{method}.jsonl")]
    parser = argparse.ArgumentParser("elt finetune")
    tuning.add_arguments(parser)
    tuning.run(parser.parse_args([method, *paths, "--resume", *words]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("runs/arithmetic"), metavar="DIR", help="(%(default)s)")
    add_number(parser, "--seed", 0, 0, "of the problems and of every stage")
    add_number(parser, "--pretraining-steps", 50, 1, "on single sums")
    add_number(parser, "--sft-examples", 450, 1, "worked problems: few, so that GRPO has errors to mend")
    add_number(parser, "--sft-steps", 300, 1, "of 32 worked problems")
    add_number(parser, "--grpo-steps", 700, 1, "each on new problems, of which only the answer is known")
    add_number(parser, "--grpo-batch", 16, 1, "problems in such a step")
    add_number(parser, "--test-problems", 2000, 1, "held out from every stage")


def check_sizes(args: argparse.Namespace) -> None:
    problems = args.test_problems + args.sft_examples + args.grpo_steps * args.grpo_batch
    require(problems <= MOST_PROBLEMS, f"the stages need {problems:,} problems, and the limit is {MOST_PROBLEMS:,}")
    require_at_most("--steps", max(args.pretraining_steps, args.sft_steps))
    require_at_most("--batch times --group", args.grpo_batch * Rollouts.group)


def run(args: argparse.Namespace) -> None:
    out = args.out
    started = time.perf_counter()
    cpu_started = time.process_time()
    check_sizes(args)
    claim(out, args)
    pretrain(args)
    finetune(args, "sft", "base", steps=args.sft_steps, lr_scale=1)
    judging = dict(format=REWARD.format, max_tokens=REWARD.max_tokens)
    finetune(args, "grpo", "sft", steps=args.grpo_steps, batch=args.grpo_batch, updates=1, lr_scale=0.05, **judging)
    problems = Reader().problems(out / "data" / "test.jsonl")
    table = accuracy_table([(name, marks_by_loops(open_run(out / name), problems, REWARD)) for name in ("sft", "grpo")])
    write_json(out / "accuracy.json", table)
    print(f"\n{len(problems):,} held-out problems, greedy, from each model.elt\n{show_table(table)}")
    seconds = time.perf_counter() - started
    cpu_time = f"{time.process_time() - cpu_started:.0f}s of CPU time on {torch.get_num_threads()} threads"
    print(f"this command took {seconds:.0f}s, with {cpu_time}; all in {out}")
