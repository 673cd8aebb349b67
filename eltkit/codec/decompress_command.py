"""Restore a file that `elt compress` made. Nothing is written unless the text matches its checksum."""

import argparse

from eltkit.codec import decompress
from eltkit.codec.files import add_file_arguments, convert_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "a file that `elt compress` made with this run", "the text file to write")


def run(args: argparse.Namespace) -> None:
    size, text_bytes = convert_file(args, decompress)
    print(f"{size:,} bytes to {text_bytes:,}: the text matches its checksum")
