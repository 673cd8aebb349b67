"""Restore a file that `elt compress` made. Nothing is written unless the text matches its checksum."""

import argparse

from eltkit.codec import decompress
from eltkit.codec.coder import MOST_TEXT_BYTES
from eltkit.codec.files import add_file_arguments, convert_file

MOST_FILE_BYTES = 10 * MOST_TEXT_BYTES  # a token costs at most three bytes, and a byte of text is at most two tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "a file that `elt compress` made with this run", "the text file to write")


def run(args: argparse.Namespace) -> None:
    size, text_bytes = convert_file(args, decompress, MOST_FILE_BYTES)
    print(f"{size:,} bytes to {text_bytes:,}: the text matches its checksum")
