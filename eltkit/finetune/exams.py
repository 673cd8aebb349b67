"""A record's tests, in the forms of HumanEval and MBPP, and the program that a response to it stands for."""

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

FENCED = re.compile(r"^([ \t]*)```[^\n`]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
DEFINITION = re.compile(r"^\s*(def|class) ", re.MULTILINE)
UNREADABLE = SyntaxError, ValueError, RecursionError, MemoryError  # all that Python's parser raises


class Exam(NamedTuple):
    preamble: str  # HumanEval's prompt, if it is a whole program: the tests may use its other functions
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
    """A field that lists statements. A CSV file holds the list as text."""
    subject = f"{record.place}: field {field!r}"
    lines: Any = record.fields.get(field) or []
    if isinstance(lines, str):
        try:
            lines = ast.literal_eval(parse(lines).body[0].value)  # type: ignore[attr-defined]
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


def undefined_names(tree: ast.Module) -> set[str]:
    """The names that some code uses and never sets, built-in ones among them."""
    top = symtable.symtable(ast.unparse(tree), "tests", "exec")
    used: set[str] = set()
    scopes = [top]
    for scope in scopes:
        used |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
        scopes += scope.get_children()
    return used - {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}


def modules_among(names: set[str], tree: ast.Module) -> set[str]:
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return names & sys.stdlib_module_names & {owner.id for owner in owners if isinstance(owner, ast.Name)}


def mbpp_exam(record: Record) -> Exam:
    """The response defines what the tests leave undefined, but never a module or a built-in that they rely on."""
    statements = [*lines_of(record, "test_imports"), text_of(record, "test_setup_code"), *lines_of(record, "test_list")]
    tests = "\n".join(statements)
    tree = checked_tree(tests, record.place)
    require(any(isinstance(node, ast.Assert) for node in ast.walk(tree)), f"{record.place}: its tests assert nothing")
    undefined = undefined_names(tree)
    modules = modules_among(undefined, tree)
    asked_for = defined_in(tree_or_nothing(text_of(record, "code"))) | {text_of(record, "entry_point")}
    names = undefined - modules - (vars(builtins).keys() - asked_for)
    require(names, f"{record.place}: its tests use nothing of a response: name its function in 'entry_point'")
    imports = "".join(f"import {module}\n" for module in sorted(modules))
    return Exam(imports, sorted(names), tests)


def humaneval_exam(record: Record) -> Exam:
    name = text_of(record, "entry_point").strip()
    tests = text_of(record, "test")
    require(name.isidentifier(), f"{record.place}: field 'entry_point' must be the name of a function")
    require("check" in defined_in(checked_tree(tests, record.place)), f"{record.place}: its 'test' defines no `check`")
    opening = opening_of(record)
    preamble = opening if name in defined_in(tree_or_nothing(opening)) else ""
    checked_tree(preamble, record.place)
    return Exam(preamble, [name], f"{tests}\ncheck({name})")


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


def opening_of(record: Record) -> str:
    """The code that a response may go on from."""
    prompt = record.fields.get("prompt")
    return prompt if isinstance(prompt, str) and DEFINITION.search(prompt) else ""


def code_in(response: str) -> str:
    """The first fenced block that defines something, or the first of any kind, or else all of it."""
    blocks = [re.sub(f"(?m)^{indent}", "", block) for indent, block in FENCED.findall(response)]
    return next(filter(DEFINITION.search, blocks), blocks[0] if blocks else response)


def programs_of(record: Record, response: str) -> list[str]:
    """The ways to read a response, of which the first that compiles is run: after the prompt's code, and alone."""
    code = code_in(response)
    opening = opening_of(record)
    continued = [opening + code, f"{opening}\n{code}"] if opening else []
    return [*continued, code.strip()]
