"""The program that a response stands for, which may lie among prose, go on from its prompt, or restate it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

FENCE = re.compile(r"`{3,}(?:[ \t]*[\w+-]*[ \t]*\r?\n)?")  # with any name of a language after it
DECLARATION = re.compile(r"^[ \t]*(def|class|import|from) ", re.MULTILINE)
INDENT = "    "


def defines(code: str, names: Sequence[str]) -> bool:
    return any(re.search(rf"(?m)^[ \t]*(def|class) +{name}\b|^{name} *=", code) for name in names)


def fenced_code(response: str, names: Sequence[str]) -> str:
    """The first block that defines one of `names`, after the helpers and imports of earlier blocks."""
    before, *pieces = FENCE.split(response)
    blocks = pieces[::2]
    for number, block in enumerate(blocks):
        if defines(block, names):
            needed = [*filter(DECLARATION.search, blocks[:number]), block]
            return "\n".join(map(textwrap.dedent, needed))
    return blocks[0] if len(pieces) > 1 else before  # a lone fence closes one that the prompt opened


def readings(opening: str, code: str, names: Sequence[str]) -> list[str]:
    flush = textwrap.dedent(code).strip()
    if not opening:
        return [flush]
    restated = [f"{opening}\n{flush}", flush]
    continued = [opening + code, f"{opening}\n{code}", f"{opening}\n{textwrap.indent(flush, INDENT)}"]
    return [*restated, *continued] if defines(code, names) else [*continued, *restated]


def programs_of(opening: str, response: str, names: Sequence[str]) -> list[str]:
    """The ways to read a response, of which the first that compiles is run. `opening` is the prompt's code, if any.

    The whole response comes first, as its fences may lie within a docstring.
    """
    codes = response, fenced_code(response, names)
    return list(dict.fromkeys(program for code in codes for program in readings(opening, code, names)))
