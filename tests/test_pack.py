"""The packer on small programs and on the script. test_record.py trains with the packed script."""

import ast
import os
import subprocess
import sys

import pytest

pytest.importorskip("python_minifier")

import train_elt as elt
from eltkit.records import pack
from eltkit.runs import SCRIPT

AWKWARD_PYTHON = '''
"""Each line is a way for a renamer to go wrong."""
import dataclasses, functools
from typing import NamedTuple
entropy, total, width = 3, 0, 7
def shadow(values, scale=width):
    def inner(entropy):
        nonlocal count
        count += entropy
    count = entropy
    inner(2)
    return [last := value * scale for value in values], last, count
def by_keyword(first, second=0, **others):
    global total
    total += first - second
    return others
@dataclasses.dataclass
class Fields:
    width: int = width
    other: float = width + 1
class Pair(NamedTuple):
    left: "Fields"
    right: dict[str, int]
class Plain:
    shared = 2
    def __init__(self):
        self.hidden, self.by_text, self.seen, self.e = 1, 2, 3, 4
    def helper(self):
        return self.hidden + self.shared + getattr(self, "by_text")
    @property
    def value(self):
        return self.helper()
    @value.setter
    def value(self, new):
        self.hidden = new
plain = Plain()
plain.value = 10
try:
    1 / 0
except ZeroDivisionError as problem:
    message = f"{problem!s:>{width}} {'quoted'} {entropy=} \\u2581 ▁"
print(shadow([1, 2]), functools.partial(by_keyword, second=1)(5, e=1, t=2), total, plain.value, plain.seen, plain.e)
print(dataclasses.asdict(Fields(other=2)), Fields().other, Pair(1, right=2)._asdict(), ascii(message))
'''


def output_of(folder, script):
    (folder / "script.py").write_bytes(script)
    return subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, check=True).stdout


def test_awkward_python_behaves_the_same(tmp_path):
    source = AWKWARD_PYTHON.encode()
    assert output_of(tmp_path, pack.pack(source)) == output_of(tmp_path, source) != b""
    assert not [word for word in ("renamer", "inner") if word in pack.minify(source)]


def test_a_source_is_read_as_python_reads_it():
    source = "print('é')\n"
    assert pack.pack(source.replace("\n", "\r\n").encode("utf-8-sig")) == pack.pack(source.encode())
    for broken in b"def f(:", b"print('\xe9')", b"\0":
        with pytest.raises(elt.UserError, match="not valid Python"):
            pack.pack(broken)


@pytest.fixture(scope="module")
def packed():
    return pack.pack(SCRIPT.read_bytes())


def test_the_packed_script_is_plain_text_in_the_syntax_of_python_310(packed):
    assert all(line.isprintable() for line in packed.decode("ascii").splitlines())
    payloads = []
    exec(packed, {"exec": payloads.append})
    # From 3.12 on, `feature_version` does not notice a new f-string. The next test does.
    tree = ast.parse(payloads[0], feature_version=(3, 10))
    c_source = elt.MIXER_SOURCE[elt.MIXER_SOURCE.index("\n// Contract") :]  # after the sizes that Python fills in
    assert c_source in [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def test_an_f_string_does_not_reuse_its_quote():
    minified = pack.minify(b"""print(f"{row['name']}")""")
    assert minified.count("'") == minified.count('"') == 2


def test_the_command_packs_the_same_bytes_in_any_process(packed, tmp_path):
    """A record's runs are found again by the hash of the packed script."""
    command = [sys.executable, "-m", "eltkit", "pack", tmp_path / "train_gpt.py"]
    subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "1"}, cwd=SCRIPT.parent, check=True)
    assert (tmp_path / "train_gpt.py").read_bytes() == packed
