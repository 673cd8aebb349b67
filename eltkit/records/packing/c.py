"""C without its comments, spacing and internal names. A name that is wrongly taken for ours fails to compile."""

import re
from collections.abc import Iterator

from eltkit.records.packing.names import short_names

LITERAL = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
TOKEN = re.compile(
    rf"{LITERAL}|\.?\d(?:[eEpP][+-]|[\w.])*|\w+|<<=|>>=|\.\.\.|->|\+\+|--|<<|>>|&&|\|\||##|[-+*/%&|^<>=!]=|/[*/]|\S"
)
NAME = re.compile(r"[A-Za-z_]\w*")
TYPE_NAME = re.compile(r"[A-Z][a-z]\w*")  # the script's style, and no system header's
RESERVED = frozenset(
    """auto bool break case char const continue default do double else enum extern false float for goto if inline int
    long register restrict return short signed sizeof static struct switch true typedef union unsigned void volatile
    while define undef errno stderr stdin stdout I j0 j1 jn y0 y1 yn""".split()  # noqa: SIM905
)


def top_level_units(source: str) -> Iterator[list[str]]:
    """The tokens of each declaration and function. A directive other than #define is one token, kept as it is."""
    source = source.replace("\\\n", "")
    source = re.sub(rf"({LITERAL})|//[^\n]*|/\*.*?\*/", lambda match: match[1] or " ", source, flags=re.DOTALL)
    unit: list[str] = []
    depth = 0
    for line in map(str.strip, source.splitlines()):
        if define := re.match(r"#\s*define\s+(\w+)(\(?)(.*)", line):
            # The space after a macro's name is what tells a constant from a function.
            unit += ["\n#define ", define[1], define[2] or " ", *TOKEN.findall(define[3]), "\n"]
        elif line.startswith("#"):
            unit += [f"\n{line}\n"]
        else:
            for token in TOKEN.findall(line):
                unit.append(token)
                depth += (token == "{") - (token == "}")
                if depth == 0 and (token == ";" or (token == "}" and is_function(unit))):
                    yield unit
                    unit = []
            continue
        if depth == 0 and unit[0].startswith("\n"):
            yield unit
            unit = []
    yield unit


def is_function(unit: list[str]) -> bool:
    return "{" in unit and unit[unit.index("{") - 1] == ")" and not unit[0].startswith(("\n", "typedef"))


def classify(units: list[list[str]]) -> tuple[set[str], set[str]]:
    """The names that must stay, and of the rest those that are visible outside one unit."""
    kept, defined, wide = set(RESERVED), set(), set()
    for unit in units:
        text = " ".join(unit)
        for directive in re.findall(r"\n#(?!define).*", text):
            kept.update(NAME.findall(directive))
        for attribute in re.findall(r"__attribute__ \( \((.*?)\) \)", text):
            kept.update(re.findall(r"\b[a-z]\w*", attribute))
        for name, body in re.findall(r"\n#define  (\w+)(.*)", text):
            defined.add(name)
            wide.update([name, *NAME.findall(body)])
        for body in re.findall(r"\benum (?:\w+ )?\{(.*?)\}", text):
            defined.update(re.findall(r"(?:^|,) (\w+)", body))
        head = unit[: unit.index("{")] if "{" in unit else unit
        depth, exported = 0, not {"static", "typedef", "\n#define "} & set(head)
        for token, following in zip(unit, unit[1:], strict=False):
            depth += (token in ("{", "(")) - (token in ("}", ")"))
            if depth == 0:
                wide.add(token)
                if exported and token.islower():  # Python finds it by name
                    kept.add(token)
                elif following == "(" and is_function(unit):
                    defined.add(token)
    for unit in units:
        for token, following in zip(unit, [*unit[1:], ""], strict=False):
            from_header = following == "(" or token.isupper() or token.endswith("_t")
            if TYPE_NAME.fullmatch(token):
                wide.add(token)
            elif token.startswith("_") or (from_header and token not in defined):
                kept.add(token)
    return kept, wide | defined


def minify_c(source: str) -> str:
    units = list(top_level_units(source))
    kept, wide = classify(units)
    names = short_names([[t for t in unit if NAME.fullmatch(t) and t not in kept] for unit in units], wide, kept)
    text, last = "", ""
    for token in (names.get(token, token) for unit in units for token in unit):
        would_merge = TOKEN.fullmatch(last) and TOKEN.fullmatch(token) and TOKEN.findall(last + token) != [last, token]
        text += " " * bool(would_merge) + token
        last = token
    return re.sub(r"\n+", "\n", text).strip() + "\n"
