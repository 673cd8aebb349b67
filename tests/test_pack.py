"""The packer on small programs and on the script. test_record.py trains with the packed script."""

import ast
import random
import subprocess
import sys

import brotli
import pytest

pytest.importorskip("python_minifier")

import train_elt as elt
from eltkit.records import pack
from eltkit.records.packing.c import minify_c
from eltkit.records.packing.python import minify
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
AWKWARD_C = r"""
#include <stdint.h>
#include <string.h>
#define LIMIT (3)  // a constant that looks like a function
#define ADD(amount) \
    (running += (amount))
#define EACH(index) _Pragma("GCC unroll 1") for (int index = 0; index < LIMIT; index++)
enum { FIRST = 1, SECOND };
typedef struct { int32_t first, second; } Pair;
typedef float Wide __attribute__((vector_size(16), may_alias));
static int counter;
const int exported_size = sizeof(Pair), exported_table[SECOND] = {FIRST};
typedef int (*Rows)[2];
static __attribute__((noinline)) int twice(int value) { return value + +value - -counter++; }
int exported(int *pointer, Pair pair) {
    int running = LIMIT / *pointer; /* not the start of a comment */
#ifdef NOT_DEFINED
    running = 0;
#endif
    ADD(twice(pair.second) + strlen("two  spaces // kept") + ' ' + SECOND + 0xE + 1);
    EACH(step) running += ((Rows)pointer)[step][1];
    return running + (running < INT32_MAX) + sizeof(Wide);
}
"""


def output_of(folder, script):
    (folder / "script.py").write_bytes(script)
    return subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, check=True).stdout


def object_code(folder, source):
    command = ["cc", "-O1", "-Werror=implicit-function-declaration", "-shared", "-fPIC", "-s", "-Wl,--build-id=none"]
    subprocess.run([*command, "-x", "c", "-", "-o", folder / "code.so"], input=source.encode(), check=True)
    return (folder / "code.so").read_bytes()


def test_awkward_python_behaves_the_same(tmp_path):
    source = AWKWARD_PYTHON.encode()
    assert output_of(tmp_path, pack.pack(source)) == output_of(tmp_path, source) != b""
    assert not [word for word in ("shadow", "hidden", "helper", "renamer") if word in minify(AWKWARD_PYTHON)]


def test_a_source_is_read_as_python_reads_it():
    source = "print('é')\n"
    assert pack.pack(source.replace("\n", "\r\n").encode("utf-8-sig")) == pack.pack(source.encode())
    for broken in b"def f(:", b"print('\xe9')", b"\0":
        with pytest.raises(elt.UserError, match="not valid Python"):
            pack.pack(broken)


def test_reflection_is_refused():
    with pytest.raises(elt.UserError, match="locals"):
        minify("def f(name): return locals()['name']")


@pytest.mark.skipif(sys.platform != "linux", reason="compares the output of the GNU linker")
@pytest.mark.parametrize("source", [AWKWARD_C, elt.MIXER_SOURCE], ids=["awkward", "mixer"])
def test_minified_c_compiles_to_the_same_bytes(tmp_path, source):
    assert object_code(tmp_path, minify_c(source)) == object_code(tmp_path, source)
    assert len(minify_c(source)) < 0.8 * len(source)


@pytest.mark.parametrize("loader", [pack.utf8_loader, pack.latin1_loader])
def test_loaders_restore_any_bytes(loader, monkeypatch):
    monkeypatch.setattr(brotli, "decompress", lambda payload: payload)
    payloads = [b"\0\0007", bytes(range(256)), *(random.Random(size).randbytes(size) for size in [*range(99), 5000])]
    restored = []
    for payload in payloads:
        exec(loader(payload), {"exec": restored.append})
    assert restored == payloads


def test_the_script_fits_in_the_syntax_of_python_310():
    packed = pack.pack(SCRIPT.read_bytes())
    assert len(packed) <= 35_000
    payloads = []
    exec(packed, {"exec": payloads.append})
    for code in (packed, *payloads):
        ast.parse(code, feature_version=(3, 10))


def test_latin1_is_the_last_resort(tmp_path):
    source = f"print({random.Random(0).randbytes(3000).hex()!r}, '▁')".encode()
    roomy = pack.pack(source)
    assert roomy.decode("utf-8")
    tight = pack.pack(source, len(roomy) - 1)
    assert len(tight) < len(roomy) and "Latin-1" in pack.describe(tight)
    assert output_of(tmp_path, tight) == output_of(tmp_path, roomy) == output_of(tmp_path, source)
    with pytest.raises(elt.UserError, match="over the 100 allowed"):
        pack.pack(source, 100)
