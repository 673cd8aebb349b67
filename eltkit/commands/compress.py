"""Compress a UTF-8 text file with a run's scorer. Decompress it with the same run, software and kind of CPU."""

import argparse
import sys

from eltkit.commands.files import add_file_arguments, convert_file, read_input
from eltkit.elz import HEADER_BYTES, MOST_TEXT_BYTES
from eltkit.runs import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "a UTF-8 text file", "the compressed file to write")


def compress_with_note(opened: Run, text: bytes, progress: bool) -> bytes:
    from eltkit.codec import compress

    if opened.cfg.ttt_by_document:
        print("note: LoRA test-time training is left out, so the size is that of TTT_ENABLED=0", file=sys.stderr)
    return compress(opened, text, progress)


def run(args: argparse.Namespace) -> None:
    text = read_input(args.input, MOST_TEXT_BYTES)
    size = convert_file(args, text, compress_with_note)
    line = f"{len(text):,} bytes to {size:,}"
    if text:
        line += f": {8 * (size - HEADER_BYTES) / len(text):.4f} bpb after a {HEADER_BYTES}-byte header"
    print(line)
