"""Making one self-contained module out of the definitions that some classes need, wherever in the project they are."""

from __future__ import annotations

import ast
import importlib.util
import symtable
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from eltkit.errors import require

PROJECT = ("train_elt", "eltkit")


def globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    """The module-level names that some code uses. A local variable of the same name is not one of them."""
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from globals_read(child)


def imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Each name that comes from outside the project, with a statement that imports it alone."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from ((a.asname or a.name.split(".")[0], ast.unparse(ast.Import([a]))) for a in node.names)
        elif isinstance(node, ast.ImportFrom) and not str(node.module).startswith(PROJECT):
            yield from ((a.asname or a.name, ast.unparse(ast.ImportFrom(node.module, [a], 0))) for a in node.names)


def definitions(tree: ast.Module, lines: list[str]) -> Iterator[tuple[str, str]]:
    """Each name that a module defines, with the lines that define it, comments and all."""
    for node in tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names = [node.name]
            first = min(part.lineno for part in (node, *node.decorator_list))
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
            first = node.lineno
        elif isinstance(node, (ast.Try, ast.If, ast.For, ast.With, ast.AugAssign)):  # such as an optional import
            symbols = symtable.symtable(ast.unparse(node), "statement", "exec").get_symbols()
            names = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
            first = node.lineno
        else:
            continue
        yield from ((name, "\n".join(lines[first - 1 : node.end_lineno])) for name in names)


def bundle(paths: Sequence[Path], roots: Sequence[str]) -> str:
    """The source of `roots` and all that they use. A file may use those before it; the last lends its docstring."""
    imported: dict[str, str] = {}
    defined: list[tuple[str, str]] = []
    meanings = defaultdict(set)  # for each name, where it is defined
    for path in paths:
        source = importlib.util.decode_source(path.read_bytes())
        tree = ast.parse(source)
        for name, statement in imports(tree):
            imported[name] = statement
            meanings[name].add("an import")
        for name, text in definitions(tree, source.split("\n")):
            defined.append((name, text))
            meanings[name].add(path.name)
    needed = set()
    waiting = list(roots)
    while waiting:
        name = waiting.pop()
        if name not in needed:
            needed.add(name)
            places = " and in ".join(sorted(meanings[name]))
            require(
                len(meanings[name]) <= 1, f"the export is one file, and {name} has a meaning in {places}: rename it"
            )
            for text in (text for other, text in defined if other == name):
                waiting += globals_read(symtable.symtable(text, name, "exec"))
    head = f'"""{ast.get_docstring(tree)}\n"""\n\nfrom __future__ import annotations\n\n'
    head += "\n".join(sorted(statement for name, statement in imported.items() if name in needed))
    return "\n\n\n".join([head, *dict.fromkeys(text for name, text in defined if name in needed)]) + "\n"
