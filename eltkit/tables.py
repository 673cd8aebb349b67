"""Tables in Markdown, which every command prints and every generated page holds."""

import math
import re
from collections.abc import Iterable, Sequence

RULE = "---"


def number(value: float, spec: str) -> str:
    """A cell for a figure that may be undefined."""
    return "-" if math.isnan(value) else format(value, spec)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def cell(value: object) -> str:
    """A bar would end the cell, so it is escaped, unless it already is."""
    return re.sub(r"(?<!\\)\|", r"\\|", str(value))


def table(header: Iterable[object], rows: Iterable[Sequence[object]], aligned: bool = True) -> str:
    """Aligned columns read well in a terminal. Without them, a changed cell changes only its own line of a file."""
    names = [cell(name) for name in header]
    body = [[cell(value) for value in row] for row in rows]
    rule = [RULE] * len(names)
    widths = [max(map(len, column)) if aligned else 0 for column in zip(names, rule, *body, strict=True)]

    def line(cells: Sequence[str], padding: str = " ") -> str:
        padded = (text.ljust(width, padding) for text, width in zip(cells, widths, strict=True))
        return f"| {' | '.join(padded)} |"

    return "\n".join([line(names), line(rule, "-"), *map(line, body)])
