"""Pack the script into the small train_gpt.py whose bytes a record counts. It behaves exactly as its source does."""

import argparse
import functools
import re
from pathlib import Path

import brotli

from eltkit.records.packing.python import minify
from eltkit.records.submission import MAX_CODE_BYTES
from eltkit.runs import SCRIPT
from train_elt import read_file, require, write_file

# A string literal takes 123 one-byte characters as they are. In base 137, each of the 14 other digits joins the next
# one in 14 * 137 = 1,918 of UTF-8's 1,920 two-byte characters. That is 7.1 bits a byte, where base85 has 6.4.
BASE = 137
UNSAFE = '\0\n\r"\\'
SINGLES = [chr(code) for code in range(128) if chr(code) not in UNSAFE]
UTF8_LOADER = """import brotli;n=0
for c in map(ord,"{text}"):d,e=divmod(c+16723,137);n=n*137+(c-1-(c>10)-(c>13)-(c>34)-(c>92))if c<128 else n*18769+(e*137+d)
exec(brotli.decompress(n.to_bytes({size},"big")))
"""  # noqa: E501
# In both, `exec` has a line of its own, or every traceback would print the payload.
LATIN1_LOADER = '#coding:latin-1\nimport brotli;n="{text}"\nexec(brotli.decompress(n.encode("latin-1")))\n'


def utf8_loader(payload: bytes) -> bytes:
    number, characters = int.from_bytes(payload, "big"), []
    while number:
        number, digit = divmod(number, BASE)
        if digit < len(SINGLES):
            characters.append(SINGLES[digit])
        else:
            number, partner = divmod(number, BASE)
            characters.append(chr(128 + (digit - len(SINGLES)) * BASE + partner))
    return UTF8_LOADER.format(text="".join(reversed(characters)), size=len(payload)).encode()


def latin1_loader(payload: bytes) -> bytes:
    """A tenth smaller, but no longer UTF-8, which editors and other people's tools expect."""
    escapes = {"\0": r"\x00", "\n": r"\n", "\r": r"\r", '"': r"\"", "\\": r"\\"}
    text = re.sub(f"[{re.escape(UNSAFE)}]", lambda match: escapes[match[0]], payload.decode("latin-1"))
    return LATIN1_LOADER.format(text=text).encode("latin-1")


@functools.cache
def compressed(source: bytes) -> bytes:
    return brotli.compress(minify(source).encode(), quality=11)


def pack(source: bytes, limit: int = MAX_CODE_BYTES) -> bytes:
    packed = utf8_loader(compressed(source))
    if len(packed) > limit:
        packed = latin1_loader(compressed(source))
    require(len(packed) <= limit, f"the script packs to {len(packed):,} bytes, over the {limit:,} allowed: shorten it")
    return packed


def describe(packed: bytes) -> str:
    encoding = "Latin-1, since UTF-8 does not fit" if packed.startswith(b"#coding") else "UTF-8"
    return f"{len(packed):,} bytes of the {MAX_CODE_BYTES:,} allowed, in {encoding}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", nargs="?", type=Path, help="the file to write; without it, only the size is shown")
    parser.add_argument("--source", type=Path, default=SCRIPT, help="the script to pack (default: this train_elt.py)")


def run(args: argparse.Namespace) -> None:
    require(not (args.out and args.out.exists()), f"{args.out} exists: name a new file")
    packed = pack(read_file(args.source, "--source"))
    if args.out:
        write_file(args.out, packed)
    print(describe(packed))
