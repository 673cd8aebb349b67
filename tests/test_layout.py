"""What each part of the kit may import."""

import ast
import json
import re
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import train_elt as elt
from eltkit import cli, elz, errors, script_names

ROOT = Path(__file__).parents[1]
KIT = ROOT / "eltkit"
TREES = {path.relative_to(KIT): ast.parse(path.read_bytes()) for path in sorted(KIT.rglob("*.py"))}
COMMAND_LINE = {"cli", "__main__"}
SHARED = {path.stem for path in KIT.glob("*.py")} - COMMAND_LINE
JOBS = {path.parent.name for path in KIT.glob("*/__init__.py")} - {"runs"}


def part_of(path):
    return Path(path.parts[0]).stem


def allowed_parts(part):
    if part in SHARED:
        return SHARED
    if part in COMMAND_LINE:
        return COMMAND_LINE | SHARED
    others = {
        "bench": JOBS,  # which it measures
        "pretrained": {"score"},  # a base is loaded as a scored model is
        "export": {"pretrained"},
        "finetune": {"sample", "score", "pretrained"},  # rollouts are samples, and `score` loads a teacher
        "experiments": {"report"},
        "commands": {"sample", "codec", "pretrained"},
        "pipeline": {"cli"},  # its stages are commands
    }
    return SHARED | {"runs", part} | others.get(part, set())


def imported(tree):
    """The dotted name of all that a module imports, also within its functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def names_within(package, tree):
    return {name.split(".")[1] for name in imported(tree) if name.startswith(f"{package}.")}


def script_names_used(tree):
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import))
    aliases = {alias.asname or alias.name for node in imports for alias in node.names if alias.name == "train_elt"}
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    reached = {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id in aliases}
    return names_within("train_elt", tree) | reached


def names_asked_of_own_scripts(tree):
    """Those of `script.NAME`, `run.script.NAME` and `script_of(model).NAME`."""
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    asked = {node.attr for node in attributes if re.search(r"\bscript$|^script_of\(\w+\)$", ast.unparse(node.value))}
    return {name for name in asked & set(vars(elt)) if not name.startswith("__")}


def declared(groups):
    return {name for names in groups.values() for name in names.split()}


def test_nothing_imports_upwards_or_from_another_job():
    strays = {str(path): names_within("eltkit", tree) - allowed_parts(part_of(path)) for path, tree in TREES.items()}
    assert {path: parts for path, parts in strays.items() if parts} == {}


def test_the_script_does_not_import_the_kit():
    assert [name for name in imported(ast.parse(Path(elt.__file__).read_bytes())) if "eltkit" in name] == []


def test_the_kit_uses_exactly_the_declared_names_of_the_script():
    by_jobs, by_benchmarks = set(), set()
    for path, tree in TREES.items():
        (by_benchmarks if part_of(path) == "bench" else by_jobs).update(script_names_used(tree))
    assert by_jobs == declared(script_names.FOR_EVERY_JOB)
    assert by_benchmarks - by_jobs == declared(script_names.FOR_BENCHMARKS_ONLY)
    assert by_jobs | by_benchmarks <= set(vars(elt))


def test_the_kit_asks_a_runs_own_script_for_exactly_the_declared_names():
    trees = [tree for path, tree in TREES.items() if part_of(path) not in ("bench", "experiments")]
    assert set().union(*map(names_asked_of_own_scripts, trees)) == set(script_names.OF_A_RUNS_OWN_SCRIPT.split())


def test_every_command_has_its_module():
    for command in [*cli.COMMANDS.values(), *cli.BENCHMARKS.values()]:
        path = Path(*command.module.split("."))
        assert path.with_suffix(".py") in TREES or path / "__init__.py" in TREES


WITHOUT_TORCH = """
import json, sys
from eltkit.cli import dispatch
try:
    status = dispatch(sys.argv[1:])
except SystemExit as exit:
    status = exit.code
print(json.dumps([status, sorted({"torch", "train_elt"} & set(sys.modules))]))
"""


@pytest.mark.parametrize(
    ("words", "needs", "error"),
    [
        ("--help", "json", ""),
        ("compare {run}", "scipy", ""),
        ("compare {run} --metric nothing", "scipy", "no number 'nothing'"),
        ("report {run} --out {folder}/report.html", "jinja2", ""),
        ("report {folder}", "jinja2", "holds no run"),
        ("sample {run} --samples 10000000000", "json", "give 1 to 1,000,000"),
        ("sample {run} --loops 10000", "json", "give 1 to 256"),
        ("decompress {run} {folder}/lying.elz {folder}/text", "json", "it claims 4,000,000,000 tokens"),
        ("sweep tiny --jobs 100000000 --out {folder}", "scipy joblib jinja2", "the limit is 1,024"),
    ],
)
def test_reading_and_refusing_import_no_torch(words, needs, error, tiny_run, tmp_path):
    for package in needs.split():
        pytest.importorskip(package)
    body = elz.FIELDS.pack(b"", b"", b"", 0, 4 * 10**9) + bytes(elz.SETTINGS.size)
    (tmp_path / "lying.elz").write_bytes(elz.PREFIX.pack(elz.MAGIC, elz.VERSION, zlib.crc32(body)) + body)
    arguments = [word.format(run=tiny_run, folder=tmp_path) for word in words.split()]
    ended = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert error in ended.stderr and "Traceback" not in ended.stderr
    assert json.loads(ended.stdout.splitlines()[-1]) == [1 if error else 0, []]


def test_a_program_that_has_the_script_catches_one_class():
    with pytest.raises(elt.UserError, match="the cause"):
        errors.require(False, "the cause")
