"""Time and score a run's network with carried keys and values, and with the classic stride."""

from __future__ import annotations

import argparse
import dataclasses

from eltkit.runs import Run, add_run_script, open_run
from eltkit.tables import table
from train_elt import Config, Log, Validation, World, check_config, for_scoring, keep_freed_memory, load_corpus, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run")
    parser.add_argument("--data", default="", help="a folder of shards (default: the run's own data)")
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 2048], help="windows (default: 256 2048)")
    parser.add_argument("--stride", type=int, default=64, help="the classic stride (default: %(default)s)")
    parser.add_argument("--targets", type=int, default=50_000, help="targets scored (default: %(default)s; 0: all)")
    add_run_script(parser)


def scoring_config(opened: Run, args: argparse.Namespace) -> Config:
    return dataclasses.replace(
        opened.cfg,
        artifact=str(opened.folder / "model.elt"),  # so that no training shard is needed
        data_path=args.data or opened.cfg.data_path,
        tokenizer_path="" if args.data else str(opened.folder / "tokenizer.model"),
        vocab_size=0 if args.data else opened.cfg.vocab_size,
        val_max_tokens=args.targets,
    )


def run(args: argparse.Namespace) -> None:
    require(min(args.stride, *args.lengths) > 0 <= args.targets, "--stride, --lengths and --targets must be positive")
    require(args.stride <= min(args.lengths), f"--stride {args.stride} exceeds a window of --lengths: lower it")
    keep_freed_memory()
    opened = open_run(args.run, args.run_script)
    cfg = scoring_config(opened, args)
    for length in args.lengths:
        check_config(dataclasses.replace(opened.cfg, eval_seq_len=length, eval_stride=args.stride))
    corpus = load_corpus(cfg)
    require(corpus.hashes()["tokenizer"] == opened.tokenizer.sha256, f"--data {args.data} has another tokenizer")
    require(len(corpus.val) > 1, f"{cfg.data_path} has under two validation tokens: add text")
    world = World.join({})
    model = for_scoring(opened.model, cfg, world)
    rows = []
    for length in args.lengths:
        scores = []
        for stride in args.stride, 0:
            setting = dataclasses.replace(cfg, eval_seq_len=length, eval_stride=stride)
            validation = Validation(setting, corpus, world, Log())
            validation.network(model, dataclasses.replace(validation.windows, targets=1), cfg.loops)  # compiles
            scores.append(validation.network(model, validation.windows, cfg.loops))
        strided, carried = scores
        figures = [text for score in scores for text in (f"{score.bpb:.4f}", f"{score.seconds:.1f}")]
        rows.append([length, *figures, f"{strided.seconds / carried.seconds:.1f}×"])
    names = "window", f"stride {args.stride}, bpb", "seconds", "carried, bpb", "carried, seconds", "speed-up"
    print(table(names, rows))
    print(f"\n{carried.tokens:,} targets, the network alone.")
