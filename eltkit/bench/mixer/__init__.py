"""The mixer's gain over a network; its speed; what it makes of uniformly random tokens; and its first weights.

`fit` prints a new FIRST_GATE for train_elt.py, fitted on held-out training text under every network that is named.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import train_elt as elt
from eltkit.bench.mixer import fit, gain, noise, speed
from eltkit.bench.mixer.networks import DEFAULT_MODEL
from eltkit.runs import add_run_script
from eltkit.score.command import add_network_arguments

MEASURES = {"random": noise, "speed": speed, "gain": gain, "fit": fit}
BY_DEFAULT = ["random", "speed", "gain"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measure", nargs="?", choices=list(MEASURES), help=f"by default {', '.join(BY_DEFAULT)}")
    add_run_script(parser)
    parser.add_argument("--data", default="", help="a folder of shards; by default the built-in corpus")
    parser.add_argument("--tokenizer", default="", help="its tokenizer, if the folder does not hold it")
    networks = parser.add_argument_group("networks", f"Name any number. With none, it is {DEFAULT_MODEL}.")
    networks.add_argument("--model", action="append", default=[], help="a Hugging Face model")
    networks.add_argument("--run", action="append", default=[], type=Path, help="a run, with its own windows")
    add_network_arguments(parser)
    parser.add_argument("--random-tokens", type=int, default=400_000, help="random: how many (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    cfg = elt.Config(
        data_path=args.data,
        tokenizer_path=args.tokenizer,
        demo_bytes=elt.PRESETS["demo"]["demo_bytes"],
        val_split="train" if args.measure == "fit" else args.split,
    )
    corpus = elt.load_corpus(cfg)
    corpus.hashes()  # refuses tokens that are outside the vocabulary
    elt.keep_freed_memory()
    for measure in [args.measure] if args.measure else BY_DEFAULT:
        MEASURES[measure].run(args, corpus)
