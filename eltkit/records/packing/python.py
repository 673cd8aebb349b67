"""The script without what only a reader needs: comments, annotations, help texts and private names.

Names are replaced by their spelling, one for one within each function, so no scope can come to see another variable.
"""

import ast
import builtins
import keyword
from collections.abc import Iterable, Iterator

import python_minifier
from python_minifier.f_string import OuterFString
from python_minifier.module_printer import ModulePrinter

from eltkit.records.packing.c import minify_c
from eltkit.records.packing.names import short_names
from train_elt import UserError, require

DOCSTRING = "This script is packed. Its source, train_elt.py, describes each knob in its --help.\n"
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
REFLECTION = {"eval", "exec", "globals", "locals", "vars", "ClassVar", "InitVar", "KW_ONLY"}
NAME_FIELDS = {ast.Name: "id", ast.arg: "arg", ast.Attribute: "attr", ast.MatchMapping: "rest"}


class Strip(ast.NodeTransformer):
    """What python_minifier cannot know to be spare."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        for field in node.body:
            if isinstance(field, ast.AnnAssign):
                field.annotation = ast.Name("int")  # a field needs an annotation, and any will do
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "knob":
            node.args[1] = ast.Constant("")
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        is_c = isinstance(node.value, str) and "\n#include <" in node.value
        return ast.Constant(minify_c(str(node.value))) if is_c else node


class Printer(ModulePrinter):
    def __init__(self) -> None:
        super().__init__(indent_char=" ")

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        """Left alone, the minifier writes the f-strings of the Python that runs it, which 3.10 may not read."""
        self.printer.fstring(str(OuterFString(node, pep701=False)))


def field_of(node: ast.AST) -> str:
    return NAME_FIELDS.get(type(node), "name")


def name_of(node: ast.AST) -> str:
    return getattr(node, field_of(node), None) or ""


def variables(*roots: ast.AST) -> list[ast.AST]:
    """Every node that binds or reads a variable."""
    nodes = (node for root in roots for node in ast.walk(root))
    return [node for node in nodes if name_of(node) and not isinstance(node, (ast.alias, ast.Attribute))]


def spellings(nodes: Iterable[ast.AST]) -> set[str]:
    return set(map(name_of, nodes))


def drop_unused_imports(module: ast.Module) -> None:
    used = spellings(variables(module))
    for node in module.body:
        if isinstance(node, ast.ImportFrom):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in used]
    module.body = [node for node in module.body if not isinstance(node, ast.ImportFrom) or node.names]


def keyword_arguments(module: ast.Module) -> set[str]:
    """The keywords of every call that may reach a function of the script."""
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call) and node.keywords]
    ours = [call for call in calls if ast.unparse(call.func).split(".")[0] not in ("dict", "np", "torch", "F")]
    return {each.arg for call in ours for each in call.keywords if each.arg}


def units_of(module: ast.Module) -> Iterator[list[ast.AST]]:
    """The variables of each top-level statement and of each member of a class, less the member's own name."""
    for statement in module.body:
        if not isinstance(statement, ast.ClassDef):
            yield variables(statement)
            continue
        yield [statement, *variables(*statement.bases, *statement.keywords, *statement.decorator_list)]
        for member in statement.body:
            own = member.target if isinstance(member, ast.AnnAssign) else member
            yield [node for node in variables(member) if node is not own]


def global_names(module: ast.Module) -> set[str]:
    names = set()
    for statement in module.body:
        nodes = [statement] if isinstance(statement, (*FUNCTIONS, ast.ClassDef)) else variables(statement)
        names |= spellings(node for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Load))
    return names


def fixed_names(module: ast.Module) -> set[str]:
    """Names that are not ours, or that are variables and attributes at once."""
    fixed = {*dir(builtins), *keyword.kwlist} | {name for name in spellings(variables(module)) if name[:2] == "__"}
    for node in ast.walk(module):
        if isinstance(node, ast.alias):
            fixed.add((node.asname or node.name).split(".")[0])
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            fixed.update(node.names)
        elif isinstance(node, ast.ClassDef):
            members = spellings(getattr(member, "target", member) for member in node.body)
            for member in node.body:
                if node not in module.body or not isinstance(member, (*FUNCTIONS, ast.AnnAssign)):
                    fixed |= spellings(variables(member))
                elif isinstance(member, FUNCTIONS):  # these parts of a method are evaluated in the class's scope
                    defaults = filter(None, [*member.args.defaults, *member.args.kw_defaults])
                    fixed |= members & spellings(variables(*member.decorator_list, *defaults))
                elif isinstance(member, ast.AnnAssign) and member.value:
                    fixed |= members & spellings(variables(member.value))
    return fixed


def rename(units: list[list[ast.AST]], wide: set[str], taken: set[str]) -> None:
    names = short_names([list(map(name_of, unit)) for unit in units], wide, taken)
    for unit in units:
        for node in unit:
            setattr(node, field_of(node), names[name_of(node)])


def rename_variables(module: ast.Module) -> None:
    wide, keywords = global_names(module), keyword_arguments(module)
    fixed, units = fixed_names(module) | (wide & keywords), []
    for unit in units_of(module):
        kept = fixed | (keywords & spellings(node for node in unit if isinstance(node, ast.arg)))
        units.append([node for node in unit if name_of(node) not in kept])
    rename(units, wide, fixed | keywords)


def rename_private_attributes(module: ast.Module) -> None:
    """Rename what only `self` ever reaches, in plain classes: torch and dataclasses store the others' by name."""
    units: list[list[ast.AST]] = []
    for node in module.body:
        if isinstance(node, ast.ClassDef) and not node.bases and not node.decorator_list:
            uses = [n for n in ast.walk(node) if isinstance(n, ast.Attribute) and name_of(n.value) == "self"]
            units.append([*uses, *(m for m in node.body if isinstance(m, FUNCTIONS) and m.name in spellings(uses))])
    private = {node for unit in units for node in unit}
    public = set(keyword.kwlist)
    for each in ast.walk(module):
        if isinstance(each, ast.Attribute) and (each not in private or each.attr[:2] == "__"):
            public.add(each.attr)
        elif isinstance(each, ast.Constant) and isinstance(each.value, str):  # getattr may take it
            public.add(each.value)
        elif isinstance(each, ast.ClassDef):
            outer = (m for m in each.body if m not in private)
            public |= spellings(n for m in outer for n in ([m] if isinstance(m, FUNCTIONS) else variables(m)))
    rename([[node for node in unit if name_of(node) not in public] for unit in units], set(), public)


def minify(source: str | bytes) -> str:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"the script to pack is not valid Python: {error}") from None
    reflective = REFLECTION & spellings(variables(module))
    require(not reflective, f"a script that uses {', '.join(sorted(reflective))} cannot be packed safely")
    stripped = ast.unparse(Strip().visit(module))
    module = ast.parse(python_minifier.minify(stripped, hoist_literals=False, rename_locals=False))
    drop_unused_imports(module)
    rename_private_attributes(module)
    rename_variables(module)
    module.body.insert(0, ast.Expr(ast.Constant(DOCSTRING)))
    printer = Printer()
    printer(module)
    require(ast.dump(ast.parse(printer.code)) == ast.dump(module), "python_minifier misprinted the script")
    return printer.code
