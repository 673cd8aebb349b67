"""Restore a file that `elt compress` made. Nothing is written unless the text matches its checksum."""

import argparse

from eltkit.commands.files import add_file_arguments, convert_file, read_input
from eltkit.elz import MOST_FILE_BYTES, unseal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "a file that `elt compress` made with this run", "the text file to write")


def run(args: argparse.Namespace) -> None:
    blob = read_input(args.input, MOST_FILE_BYTES)
    unseal(blob)  # refuses a damaged file or a false count
    from eltkit.codec import decompress

    text_bytes = convert_file(args, blob, decompress)
    print(f"{len(blob):,} bytes to {text_bytes:,}: the text matches its checksum")
