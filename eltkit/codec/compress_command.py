"""Compress a UTF-8 text file with a run's scorer. Decompress it with the same run, software and kind of CPU."""

import argparse
import sys

from eltkit.codec import HEADER_BYTES, compress
from eltkit.codec.coder import MOST_TEXT_BYTES
from eltkit.codec.files import add_file_arguments, convert_file
from eltkit.runs import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "a UTF-8 text file", "the compressed file to write")


def compress_with_note(opened: Run, text: bytes, progress: bool) -> bytes:
    if opened.cfg.ttt_by_document:
        print("note: LoRA test-time training is left out, so the size is that of TTT_ENABLED=0", file=sys.stderr)
    return compress(opened, text, progress)


def run(args: argparse.Namespace) -> None:
    text_bytes, size = convert_file(args, compress_with_note, MOST_TEXT_BYTES)
    line = f"{text_bytes:,} bytes to {size:,}"
    if text_bytes:
        line += f": {8 * (size - HEADER_BYTES) / text_bytes:.4f} bpb after a {HEADER_BYTES}-byte header"
    print(line)
