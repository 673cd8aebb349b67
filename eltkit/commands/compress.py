"""Compress a UTF-8 text file with a run's scorer. Any machine can decompress it with the same run."""

import argparse
import sys

from eltkit.commands.files import add_file_arguments, convert_file, read_input
from eltkit.elz import HEADER_BYTES, MOST_TEXT_BYTES
from eltkit.errors import require
from eltkit.runs import Run, open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output = add_file_arguments(parser, "a UTF-8 text file", "the compressed file to write")
    output.required = False  # unlike nargs="?", this still finds it after an option
    text = "in place of OUT: show by a round trip in memory that the run's whole score, with TTT, is a code length"
    parser.add_argument("--prove", action="store_true", help=text)


def compress_with_notes(opened: Run, text: bytes, progress: bool) -> bytes:
    from eltkit.codec import compress
    from eltkit.codec.selfcheck import has_released_mixer

    blob = compress(opened, text, progress)
    if opened.cfg.ttt_enabled:
        print("note: files leave test-time training out, and --prove includes it", file=sys.stderr)
    if opened.cfg.mixes and not has_released_mixer(opened.script):
        print("note: files use the released mixer, and --prove uses this run's own", file=sys.stderr)
    return blob


def show_proof(args: argparse.Namespace, text: bytes) -> None:
    from eltkit.codec import prove

    proof = prove(open_run(args.run, args.run_script), text, progress=True)
    print(
        f"{len(text):,} bytes to {proof.code_bytes:,} and back: {8 * proof.code_bytes / len(text):.4f} bpb. "
        f"The script scores them at {proof.score_bytes:,.1f} bytes. No file was written"
    )


def run(args: argparse.Namespace) -> None:
    require(args.output or args.prove, "name OUT, the file to write, or give --prove")
    require(not (args.output and args.prove), "--prove writes no file: leave out OUT")
    text = read_input(args.input, MOST_TEXT_BYTES)
    if args.prove:
        show_proof(args, text)
        return
    size = convert_file(args, text, compress_with_notes)
    line = f"{len(text):,} bytes to {size:,}"
    if text:
        line += f": {8 * (size - HEADER_BYTES) / len(text):.4f} bpb after a {HEADER_BYTES}-byte header"
    print(line)
