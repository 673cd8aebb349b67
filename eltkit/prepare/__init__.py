"""Turn your text into a tokenizer and token shards. Afterwards DATA_PATH=DIR is all that a run needs.

It reads plain text, JSON, CSV, Parquet and folders saved by `datasets`. Exact duplicates are removed, and the
validation text is kept apart from every training document that overlaps it.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import shlex
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from eltkit.errors import require, user_error
from eltkit.outputs import staged_folder
from eltkit.prepare.documents import WHOLE_CHARS, Reader
from eltkit.prepare.duplicates import PassageIndex
from eltkit.prepare.sources import Finder, own_split
from eltkit.prepare.split import drop_overlap, hold_out
from eltkit.prepare.spool import Spool
from eltkit.textfiles import add_encoding

if TYPE_CHECKING:  # the script is imported late, so that a refusal does not wait for torch
    from train_elt import Tokenizer

VAL_FRACTION = 0.05
MOST_VAL_BYTES = 2_000_000
MOST_SHARDS = 10**6  # their names have six digits
LIMITS = {
    "vocab_size": (270, 65536),
    "tokenizer_bytes": (1000, 2**31),
    "piece_chars": (16, WHOLE_CHARS),
    "shard_tokens": (1000, 2**31 - 1),
    "val_fraction": (1e-9, 0.5),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="FILE", help="files and folders of text")
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    held = parser.add_mutually_exclusive_group().add_argument
    held("--val", nargs="+", action="extend", type=Path, metavar="FILE", help="your own validation files and folders")
    held("--val-fraction", type=float, metavar="F", help="share of the bytes held out (0.05, and at most 2 MB)")
    add("--allow-overlap", action="store_true", help="keep only exact duplicates out of the other split")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--vocab-size", type=int, default=1024, metavar="N", help="train a tokenizer of this size (%(default)s)")
    source("--tokenizer", type=Path, metavar="MODEL", help="use this SentencePiece model")
    add("--caseops", action="store_true", help="spell capitals as markers, so that The and the share their tokens")
    add("--tokenizer-bytes", type=int, default=10**7, metavar="N", help="text to train the tokenizer on (%(default)s)")
    add("--text-field", default="text", metavar="NAME", help="the field or column with the text (%(default)s)")
    formats = ("text", "jsonl", "json", "csv", "parquet", "arrow")
    add("--format", choices=formats, help="read every file as this, whatever its extension")
    add_encoding(parser)
    add("--glob", action="append", default=[], metavar="PATTERN", help="take these files from folders, such as '*.py'")
    add("--separator", metavar="TEXT", help="what ends a document in plain text, such as '<|endoftext|>'")
    add("--piece-chars", type=int, metavar="N", help="cut all text into documents of at most this length")
    add("--shard-tokens", type=int, default=10**8, metavar="N", help="tokens in a training shard (%(default)s)")


def check_arguments(args: argparse.Namespace) -> None:
    for name, (low, high) in LIMITS.items():
        value = getattr(args, name)
        require(value is None or low <= value <= high, f"--{name.replace('_', '-')} {value}: give {low} to {high}")
    require(args.separator != "", "--separator is empty: give the text between documents")
    require(all(Path(pattern).parts for pattern in args.glob), "--glob needs a pattern for files, such as '*.py'")


def progress(phase: str, total_bytes: int | None = None) -> tqdm:
    return tqdm(desc=phase, total=total_bytes, unit="B", unit_scale=True, mininterval=0.2 if sys.stderr.isatty() else 5)


def note(text: str) -> None:
    print(text, file=sys.stderr)


def choose_reader(args: argparse.Namespace) -> Reader:
    format = "json" if args.format == "jsonl" else args.format
    separator = args.separator and args.separator.replace("\r\n", "\n")  # as the files' line ends are read
    return Reader(format, args.encoding, args.text_field, separator, args.piece_chars)


def choose_files(reader: Reader, args: argparse.Namespace) -> tuple[list[Path], list[Path]]:
    """The training files and the validation files. With none of the latter, some documents are to be held out."""
    finder = Finder(reader, args.glob)
    files = finder.files(args.paths)
    if args.val:
        val = finder.files(args.val)
        taken = {file.resolve() for file in val}
        train = [file for file in files if file.resolve() not in taken]
    elif args.val_fraction:
        train, val = files, []
    else:
        train, val = own_split(files)
        finder.passed_over["of the test split"] += len(files) - len(train) - len(val)
        if val:
            note(f"keeping the files' own split, with {val[0]} for validation; --val-fraction would split them anew")
    if passed_over := [f"{count} {kind}" for kind, count in finder.passed_over.most_common() if count]:
        note("not read (see --glob): " + ", ".join(passed_over))
    return train, val


def collect(spool: Spool, reader: Reader, train: Sequence[Path], val: Sequence[Path]) -> None:
    """Validation files come first, so that it is the copies in training that go as duplicates."""
    with progress("reading") as bar:
        for split, files in ("val", val), (None, train):
            is_alone = split is None and len(files) == 1
            for file in files:
                for text in reader.documents(file, is_alone):
                    spool.add(text, split)
                    bar.update(spool.text_bytes - bar.n)
    require(spool.documents, "the files hold no text")
    require(not val or spool.bytes_in("val"), "the validation files hold no text")
    require(any(spool.ids("train")), "the training files hold no text that the validation files lack")
    require(
        reader.separators_met or not reader.separator,
        f"--separator {reader.separator!r} occurs in no plain text file. A line end is typed as $'\\n' in a shell",
    )


def divide(spool: Spool, args: argparse.Namespace) -> None:
    index = None
    if not args.allow_overlap:
        with progress("matching", spool.text_bytes) as bar:
            index = PassageIndex(spool, bar.update)
    if not any(spool.ids("val")):
        default_bytes = min(VAL_FRACTION * spool.text_bytes, MOST_VAL_BYTES)
        hold_out(spool, index, args.val_fraction * spool.text_bytes if args.val_fraction else default_bytes)
    elif index:
        drop_overlap(spool, index)


def given_tokenizer(args: argparse.Namespace) -> Tokenizer:
    from eltkit.prepare.vocabulary import open_tokenizer

    return open_tokenizer(args.tokenizer, args.caseops)


def encode(spool: Spool, tokenizer: Tokenizer | None, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """Write the tokenizer and the shards. Returns what prepare.json says of them."""
    from eltkit.prepare.shards import MOST_SHARD_TOKENS, write_shards
    from eltkit.prepare.vocabulary import fit_tokenizer

    if not tokenizer:
        note("training the tokenizer")
        documents = spool.texts("train", order="hash")
        tokenizer = fit_tokenizer(documents, args.vocab_size, args.tokenizer_bytes, args.caseops)
    (folder / "tokenizer.model").write_bytes(tokenizer.proto)
    summary = dict(vocab_size=tokenizer.size, caseops=tokenizer.folds_case, tokenizer_sha256=tokenizer.sha256)
    with progress("encoding", spool.text_bytes - spool.bytes_in("dropped")) as bar:
        val = write_shards(folder / "text_val", spool.texts("val"), tokenizer, MOST_SHARD_TOKENS, bar.update)
        train = write_shards(folder / "text_train", spool.texts("train"), tokenizer, args.shard_tokens, bar.update)
    return dict(summary, train=dataclasses.asdict(train), val=dataclasses.asdict(val))


def report(summary: dict[str, Any], args: argparse.Namespace) -> None:
    text_bytes = summary["train"]["text_bytes"] + summary["val"]["text_bytes"]
    coded_bytes = summary["train"]["scored_bytes"] + summary["val"]["scored_bytes"]
    if coded_bytes != text_bytes:
        note(
            f"the tokenizer is lossy: its tokens stand for {coded_bytes:,} bytes, and the text has {text_bytes:,}. "
            "A run learns and scores the text as the tokenizer rewrote it"
        )
    if not args.tokenizer and summary["vocab_size"] < args.vocab_size:
        note(f"the text supports only {summary['vocab_size']} of the {args.vocab_size} tokens")
    counts = ("files", "duplicates", "overlapping", "empty", "vocab_size")
    print(*(f"{name}:{summary[name]}" for name in counts))
    for split in ("train", "val"):
        print("{:6}documents:{documents} bytes:{text_bytes} tokens:{tokens}".format(split, **summary[split]))
    print(f"train on it with: DATA_PATH={shlex.quote(str(args.out))} python -m train_elt")


def run(args: argparse.Namespace) -> None:
    check_arguments(args)
    reader = choose_reader(args)
    train, val = choose_files(reader, args)
    tokenizer = given_tokenizer(args) if args.tokenizer else None
    with staged_folder(args.out) as folder:
        try:
            with closing(Spool(folder / "spool")) as spool:
                collect(spool, reader, train, val)
                require(
                    spool.text_bytes <= MOST_SHARDS * args.shard_tokens,
                    f"--shard-tokens {args.shard_tokens} could give over {MOST_SHARDS:,} shards: raise it",
                )
                divide(spool, args)
                summary = dict(
                    files=len(train) + len(val),
                    duplicates=spool.duplicates,
                    overlapping=sum(1 for _ in spool.ids("dropped")),
                    empty=spool.empty,
                    **encode(spool, tokenizer, folder, args),
                )
        except (sqlite3.OperationalError, sqlite3.DataError) as error:
            raise user_error(f"--out {args.out} or TMPDIR cannot hold a working copy of the text: {error}") from None
        (folder / "spool").unlink()
        (folder / "prepare.json").write_text(json.dumps(summary, indent=1) + "\n")
    report(summary, args)
