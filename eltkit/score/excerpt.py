"""`python -m eltkit.score.excerpt > mixer.py` writes the mixer alone, with all that it needs of the script."""

from __future__ import annotations

import ast
import re
import symtable
import sys

from train_elt import SCRIPT, Config

WANTED = {"Mixer", "network_evidence", "EVIDENCE"}


def global_names(table: symtable.SymbolTable) -> set[str]:
    """Those that a scope or any scope within it takes from the module."""
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(global_names, table.get_children()))


class Statement:
    """One at the script's top level, with its comments."""

    def __init__(self, source: str) -> None:
        self.source = source
        scope = symtable.symtable(source, "train_elt.py", "exec")
        self.binds = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_local()}
        self.needs = global_names(scope)


def statements_of(script: str) -> list[Statement]:
    lines = script.splitlines(keepends=True)
    statements = []
    start = 0
    for node in ast.parse(script).body:
        source = "".join(lines[start : node.end_lineno])
        start = node.end_lineno or start
        if "__future__" not in source:
            statements.append(Statement(source))
    return statements


def with_needs(statements: list[Statement], names: set[str]) -> list[Statement]:
    while True:
        chosen = [statement for statement in statements if statement.binds & names]
        needed = names.union(*(statement.needs for statement in chosen)) - {"Config"}
        if needed == names:
            return chosen
        names = needed


def config_for(source: str) -> str:
    """A Config with only the knobs that some code reads, at their defaults."""
    cfg = Config()
    knobs = sorted(set(re.findall(r"\bcfg\.(\w+)", source)))
    return "\n\nclass Config:\n" + "".join(f"    {name} = {getattr(cfg, name)!r}\n" for name in knobs) + "\n"


def excerpt() -> str:
    chosen = with_needs(statements_of(SCRIPT.decode()), WANTED)
    sources = [statement.source for statement in chosen]
    imports = [source.lstrip() for source in sources if re.match(r"\s*(import|from) ", source)]
    code = "".join(sources[len(imports) :])
    return "# The mixer of train_elt.py, under the MIT licence.\n" + "".join(imports) + config_for(code) + code


if __name__ == "__main__":
    sys.stdout.buffer.write(excerpt().encode())
