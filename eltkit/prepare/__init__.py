"""Turn your text into a tokenizer and token shards. Afterwards DATA_PATH=DIR is all that a run needs.

It reads plain text, JSON Lines and Parquet, the first two also compressed. Exact duplicates are removed, and whole
documents are held out for validation.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import shlex
import sqlite3
import string
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from eltkit.outputs import staged_folder
from eltkit.prepare.documents import PIECE_CHARS, WHOLE_CHARS, Reading, find_files, read_documents
from eltkit.prepare.shards import MOST_SHARD_TOKENS, write_shards
from eltkit.prepare.spool import Spool
from train_elt import Tokenizer, UserError, read_file, require, train_tokenizer, write_file, write_json

VAL_FRACTION = 0.05
MOST_VAL_BYTES = 2_000_000
FIXED_TOKENS = 4 + 256  # pad, BOS, EOS and UNK, then the bytes
CASEOPS_MARKERS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="FILE", help="files and folders of text")
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--vocab-size", type=int, default=1024, metavar="N", help="train a tokenizer of this size (%(default)s)")
    source("--tokenizer", type=Path, metavar="MODEL", help="use this SentencePiece model")
    add("--caseops", action="store_true", help="spell capitals as markers, so that The and the share their tokens")
    add("--tokenizer-bytes", type=int, default=10**7, metavar="N", help="text to train the tokenizer on (%(default)s)")
    add("--val-fraction", type=float, metavar="F", help="share of the bytes held out (0.05, and at most 2 MB)")
    add("--text-field", default="text", metavar="NAME", help="the field or column with the text (%(default)s)")
    add("--format", choices=("text", "jsonl", "parquet"), help="read every file as this, whatever its extension")
    add("--glob", action="append", default=[], metavar="PATTERN", help="take these files from folders, such as '*.py'")
    add("--separator", metavar="TEXT", help="what ends a document in plain text, such as '<|endoftext|>'")
    add("--piece-chars", type=int, metavar="N", help="cut all plain text into documents of at most this length")
    add("--shard-tokens", type=int, default=10**8, metavar="N", help="tokens in a training shard (%(default)s)")


def check_arguments(args: argparse.Namespace) -> None:
    limits = {
        "vocab_size": (FIXED_TOKENS + 10, 65536),
        "tokenizer_bytes": (1000, 2**31),
        "piece_chars": (16, WHOLE_CHARS),
        "shard_tokens": (1000, MOST_SHARD_TOKENS),
        "val_fraction": (1e-9, 0.5),
    }
    for name, (low, high) in limits.items():
        value = getattr(args, name)
        require(value is None or low <= value <= high, f"--{name.replace('_', '-')} {value}: give {low} to {high}")
    require(args.separator != "", "--separator is empty: give the text between documents")
    require(all(Path(pattern).parts for pattern in args.glob), "--glob needs a pattern for files, such as '*.py'")
    require(not os.path.ismount(args.out), f"--out {args.out} is a mount point: name a new folder within it")


def choose_reading(args: argparse.Namespace, files: Sequence[Path]) -> Reading:
    """A plain file is one document, but a lone file has to be cut to give both splits."""
    piece_chars = args.piece_chars or PIECE_CHARS
    cut_all = args.piece_chars or (len(files) == 1 and not args.separator)
    return Reading(args.format, args.text_field, args.separator, piece_chars if cut_all else WHOLE_CHARS, piece_chars)


def open_tokenizer(path: Path, caseops: bool) -> Tokenizer:
    tokenizer = Tokenizer(read_file(path, "--tokenizer"), f"--tokenizer {path}")
    require(tokenizer.bos_id >= 0, f"--tokenizer {path} has no BOS token to open documents with")
    require(tokenizer.folds_case or not caseops, f"--tokenizer {path} has no markers for --caseops: leave either out")
    return tokenizer


def fit_tokenizer(documents: Iterable[str], vocab_size: int, sample_bytes: int, caseops: bool) -> Tokenizer:
    """Train on the first documents.

    The trainer insists on a token for nearly every character that it sees, and Chinese alone has thousands. So it is
    shown only the commonest characters, and the others are spelt in bytes.
    """
    sample = []
    counts = Counter[str]()
    for text in documents:
        taken = text[:sample_bytes]
        sample.append(taken)
        counts.update(taken)
        sample_bytes -= len(taken.encode())
        if sample_bytes <= 0:
            break
    learned_tokens = vocab_size - FIXED_TOKENS
    flags = 0
    if caseops:  # the trainer sees a capital as its small letter
        learned_tokens -= CASEOPS_MARKERS
        flags = re.ASCII | re.IGNORECASE
        for capital in string.ascii_uppercase:
            counts[capital.lower()] += counts.pop(capital, 0)
    rare = [character for character, _ in counts.most_common()[learned_tokens * 3 // 4 :]]
    if rare:
        pattern = re.compile(f"[{re.escape(''.join(rare))}]+", flags)
        sample = [part for text in sample for part in pattern.split(text)]
    return train_tokenizer(sample, vocab_size, caseops)


def progress(phase: str, total_bytes: int) -> tqdm:
    return tqdm(desc=phase, total=total_bytes, unit="B", unit_scale=True, mininterval=0.2 if sys.stderr.isatty() else 5)


def note(text: str) -> None:
    print(text, file=sys.stderr)


def collect(spool: Spool, files: Sequence[Path], reading: Reading) -> None:
    with progress("reading", sum(file.stat().st_size for file in files)) as bar:
        for file in files:
            spool.add(read_documents(file, reading, bar.update))
    require(spool.documents, "the files hold no text")
    require(
        spool.documents > 1,
        f"the text is one distinct document of {spool.text_bytes:,} bytes, and training and validation need one each: "
        "add text, or divide plain text with --piece-chars or --separator",
    )


def wanted_val_bytes(text_bytes: int, args: argparse.Namespace) -> float:
    return args.val_fraction * text_bytes if args.val_fraction else min(VAL_FRACTION * text_bytes, MOST_VAL_BYTES)


def convert(spool: Spool, given: Tokenizer | None, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """Split and encode the spool's documents into a folder. Returns what prepare.json holds."""
    spool.hold_out(wanted_val_bytes(spool.text_bytes, args))
    tokenizer = given
    if not tokenizer:
        note("training the tokenizer")
        documents = spool.texts("train", shuffled=True)
        tokenizer = fit_tokenizer(documents, args.vocab_size, args.tokenizer_bytes, args.caseops)
    with progress("encoding", spool.text_bytes) as bar:
        splits = {
            split: write_shards(folder / f"text_{split}", spool.texts(split), tokenizer, most, bar.update)
            for split, most in (("train", args.shard_tokens), ("val", MOST_SHARD_TOKENS))
        }
    write_file(folder / "tokenizer.model", tokenizer.proto)
    return dict(
        duplicates=spool.duplicates,
        empty=spool.empty,
        vocab_size=tokenizer.size,
        caseops=tokenizer.folds_case,
        tokenizer_sha256=tokenizer.sha256,
        **{split: dataclasses.asdict(totals) for split, totals in splits.items()},
    )


def warnings(summary: dict[str, Any], args: argparse.Namespace) -> Iterator[str]:
    text, scored = (summary["train"][key] + summary["val"][key] for key in ("text_bytes", "scored_bytes"))
    if scored != text:
        yield f"the tokenizer is lossy: its tokens stand for {scored:,} bytes, and the text has {text:,}"
    if not args.tokenizer and summary["vocab_size"] < args.vocab_size:
        yield f"the text supports only {summary['vocab_size']} of the {args.vocab_size} tokens"
    held = summary["val"]["text_bytes"]
    if not 1 / 3 < held / wanted_val_bytes(text, args) < 3:
        yield f"documents are few or large, so {held:,} of {text:,} bytes are held out; --piece-chars cuts plain text"


def run(args: argparse.Namespace) -> None:
    check_arguments(args)
    files, passed_over = find_files(args.paths, args.glob)
    if passed_over:
        note("not read (see --glob): " + ", ".join(f"{count} {kind}" for kind, count in passed_over.most_common()))
    given = open_tokenizer(args.tokenizer, args.caseops) if args.tokenizer else None
    with staged_folder(args.out) as folder:
        try:
            with closing(Spool(folder / "spool")) as spool:
                collect(spool, files, choose_reading(args, files))
                summary = dict(files=len(files), **convert(spool, given, folder, args))
        except (sqlite3.OperationalError, sqlite3.DataError) as error:
            raise UserError(f"--out {args.out} cannot hold a working copy of the text: {error}") from None
        (folder / "spool").unlink()
        write_json(folder / "prepare.json", summary)
    for warning in warnings(summary, args):
        note(f"warning: {warning}")
    print("files:{files} duplicates:{duplicates} empty:{empty} vocab_size:{vocab_size}".format(**summary))
    for split in ("train", "val"):
        print("{:6}documents:{documents} bytes:{text_bytes} tokens:{tokens}".format(split, **summary[split]))
    print(f"train on it with: DATA_PATH={shlex.quote(str(args.out))} python -m train_elt")
