"""Pack the script into the small train_gpt.py whose bytes a record counts. It behaves exactly as its source does."""

import argparse
import ast
import base64
import lzma
from pathlib import Path

import python_minifier
from python_minifier.f_string import OuterFString
from python_minifier.module_printer import ModulePrinter

from eltkit.errors import require, user_error
from eltkit.outputs import staged_file
from eltkit.runs import SCRIPT

# `exec` has a line of its own, or every traceback would print the payload.
LOADER = """\
import base64,lzma
packed="{payload}"
exec(lzma.decompress(base64.b85decode(packed),lzma.FORMAT_RAW,filters=[{{"id":lzma.FILTER_LZMA2}}]))
"""
MOST_SOURCE_BYTES = 16_000_000  # the challenge's cap
LZMA2 = {"id": lzma.FILTER_LZMA2, "preset": lzma.PRESET_DEFAULT | lzma.PRESET_EXTREME}
# A field of a dataclass or of a NamedTuple exists only by its annotation.
KEEP_FIELDS = python_minifier.RemoveAnnotationsOptions(remove_class_attribute_annotations=False)


class Python310Printer(ModulePrinter):
    """Left alone, the minifier writes the f-strings of the Python that runs it, which 3.10 may not read."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        self.printer.fstring(str(OuterFString(node, pep701=False)))


def minify(source: bytes) -> str:
    """Without comments, docstrings and long local names. Strings, and so the C source, stay as they are."""
    try:
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise user_error(f"the script to pack is not valid Python: {error}") from None
    minified = python_minifier.minify(
        source,
        remove_annotations=KEEP_FIELDS,
        remove_literal_statements=True,
        hoist_literals=False,  # LZMA stores a repeat for less
        convert_posargs_to_args=False,
        preserve_shebang=False,
    )
    return Python310Printer()(ast.parse(minified))


def pack(source: bytes) -> bytes:
    compressed = lzma.compress(minify(source).encode(), lzma.FORMAT_RAW, filters=[LZMA2])
    return LOADER.format(payload=base64.b85encode(compressed).decode()).encode()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", nargs="?", type=Path, help="the file to write; without it, only the size is shown")
    parser.add_argument("--source", type=Path, default=SCRIPT, help="the script to pack (default: this train_elt.py)")


def run(args: argparse.Namespace) -> None:
    require(not (args.out and args.out.exists()), f"{args.out} exists: name a new file")
    too_long = f"{args.source} has more than the limit of {MOST_SOURCE_BYTES:,} bytes"
    require(args.source.stat().st_size <= MOST_SOURCE_BYTES, too_long)
    packed = pack(args.source.read_bytes())
    if args.out:
        with staged_file(args.out, force=False) as file:
            file.write_bytes(packed)
    print(f"{len(packed):,} bytes")
