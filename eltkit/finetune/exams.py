"""A record's tests, in the forms of HumanEval and MBPP."""

from __future__ import annotations

import ast
import builtins
import re
import symtable
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from eltkit.errors import require, user_error
from eltkit.recordfiles import Record, value_text

DEFINITION = re.compile(r"^\s*(def|class) ", re.MULTILINE)
QUOTED = re.compile(r"'(?:\\.|[^'\\])*'" + r'|"(?:\\.|[^"\\])*"')
UNREADABLE = SyntaxError, ValueError, RecursionError, MemoryError  # all that Python's parser raises


class Exam(NamedTuple):
    preamble: str  # imports, and HumanEval's prompt if it is a whole program: the tests may use its other functions
    names: list[str]  # all that the tests take from the response
    tests: str


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # MBPP has strings such as "\d"
        return ast.parse(source)


def tree_or_nothing(source: str) -> ast.Module | None:
    try:
        return parse(source)
    except UNREADABLE:
        return None


def text_of(record: Record, field: str) -> str:
    return record.text(field, "") if record.spelling(field) else ""


def lines_of(record: Record, field: str) -> list[str]:
    """A field that lists statements. A CSV file holds the list as text, and `datasets` leaves out its commas."""
    subject = f"{record.place}: field {field!r}"
    lines: Any = record.fields.get(field) or []
    if isinstance(lines, str):
        spelt = QUOTED.sub(r"\g<0>,", lines) if "," not in QUOTED.sub("", lines) else lines
        try:
            lines = ast.literal_eval(parse(spelt).body[0].value)  # type: ignore[attr-defined]
        except (*UNREADABLE, TypeError, AttributeError, IndexError):
            lines = None
    require(isinstance(lines, list), f"{subject} must be a list of statements")
    return [value_text(line, subject).strip() for line in lines]


def imported_packages(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or ".").partition(".")[0]


def checked_tree(source: str, place: str) -> ast.Module:
    """Tests that cannot run would fail every response, in silence."""
    try:
        tree = parse(source)
    except UNREADABLE as error:
        raise user_error(f"{place}: its tests are no Python: {error}") from None
    for package in imported_packages(tree):
        problem = f"{place} imports {package}, and the sandbox has only Python's standard library"
        require(package in sys.stdlib_module_names, problem)
    return tree


def defined_in(tree: ast.Module | None) -> set[str]:
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)} if tree else set()


def is_assertion(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Assert | ast.Raise) or isinstance(node, ast.Attribute) and node.attr.startswith("assert")
    )


def require_assertion(tree: ast.Module, place: str) -> None:
    """Tests that only define functions, as for pytest, would pass every response."""
    uncalled = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    reached = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for statement in reached:
        for node in ast.walk(statement):
            if is_assertion(node):
                return
            if isinstance(node, ast.Name) and node.id in uncalled:
                reached.append(uncalled.pop(node.id))
    raise user_error(f"{place}: its tests assert nothing, or only in functions that they never call")


def undefined_names(tree: ast.Module) -> set[str]:
    """The names that some code uses and never sets, built-in ones among them."""
    top = symtable.symtable(ast.unparse(tree), "tests", "exec")
    used: set[str] = set()
    scopes = [top]
    for scope in scopes:
        used |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
        scopes += scope.get_children()
    return used - {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}


def missing_imports(tree: ast.Module, solution: ast.Module | None = None) -> dict[str, str]:
    """By name, the imports that tests count on a solution for: the standard modules, and what the record's has."""
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    modules = sys.stdlib_module_names & {owner.id for owner in owners if isinstance(owner, ast.Name)}
    imports = {module: f"import {module}" for module in modules}
    for node in solution.body if solution else []:
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports |= {alias.asname or alias.name: ast.unparse(node) for alias in node.names}
    return {name: imports[name] for name in sorted(undefined_names(tree) & imports.keys())}


def mbpp_exam(record: Record) -> Exam:
    """The response defines what the tests leave undefined, but never an import or a built-in that they rely on."""
    statements = [*lines_of(record, "test_imports"), text_of(record, "test_setup_code"), *lines_of(record, "test_list")]
    tests = "\n".join(statements)
    tree = checked_tree(tests, record.place)
    require_assertion(tree, record.place)
    solution = tree_or_nothing(text_of(record, "code"))
    imports = missing_imports(tree, solution)
    asked_for = defined_in(solution) | {text_of(record, "entry_point")}
    names = undefined_names(tree) - ({*imports, *vars(builtins)} - asked_for)
    require(names, f"{record.place}: its tests use nothing of a response: name its function in 'entry_point'")
    preamble = "\n".join(imports.values())
    checked_tree(preamble, record.place)
    return Exam(preamble, sorted(names), tests)


def humaneval_exam(record: Record) -> Exam:
    name = text_of(record, "entry_point").strip()
    require(name.isidentifier(), f"{record.place}: field 'entry_point' must be the name of a function")
    tests = f"{text_of(record, 'test')}\ncheck({name})"
    require("check" in defined_in(checked_tree(tests, record.place)), f"{record.place}: its 'test' defines no `check`")
    opening = opening_of(record.fields)
    preamble = opening if name in defined_in(tree_or_nothing(opening)) else ""
    whole = checked_tree(f"{preamble}\n{tests}", record.place)
    require_assertion(whole, record.place)
    return Exam("\n".join([preamble, *missing_imports(whole).values()]), [name], tests)


def exam_of(record: Record) -> Exam:
    if record.fields.get("test_list"):
        return mbpp_exam(record)
    forms = "'test' and 'entry_point', as in HumanEval, or 'test_list', as in MBPP"
    require(text_of(record, "test"), f"{record.place} has no tests: --verifier python needs {forms}")
    return humaneval_exam(record)


def with_first_test(prompt: str, record: Record) -> str:
    """MBPP's tasks do not name their function, so a prompt shows one test. The others stay unseen."""
    tests = lines_of(record, "test_list") if "assert" in str(record.fields.get("test_list")) else []
    shows_a_test = any(test in prompt for test in tests)
    return f"{prompt}\n{tests[0]}\n" if tests and not shows_a_test else prompt


def opening_of(fields: dict[str, Any]) -> str:
    """The code that a response may go on from."""
    prompt = fields.get("prompt")
    return prompt if isinstance(prompt, str) and DEFINITION.search(prompt) else ""
