"""`--verifier python`. Its guards are tried only on files and servers that these tests make."""

import csv
import json
import shutil
import socket
import subprocess

import pytest

pytest.importorskip("webencodings")

from eltkit.cli import dispatch
from eltkit.finetune import sandbox
from eltkit.finetune.exams import exam_of
from eltkit.finetune.options import CodeLimits
from eltkit.finetune.programs import exams_of, python_verifier
from eltkit.finetune.records import Problem, Reader
from eltkit.finetune.reward import Reward
from eltkit.recordfiles import Record
from eltkit.runs import open_run
from train_elt import UserError

HUMANEVAL = {
    "prompt": 'def double(x):\n    return 2 * x\n\n\ndef half(x):\n    """Undo double."""\n',
    "entry_point": "half",
    "test": "def check(candidate):\n    assert candidate(double(617)) == 617\n    assert candidate(0) == 0\n",
}
MBPP = {
    "text": "Write a function to add two numbers.",
    "code": "def add(a, b):\r\n\treturn a + b",
    "test_setup_code": "",
    "test_list": ["assert add(1, 2) == 3", "assert add(40, 2) == 42"],
}
WRONG = "def add(a, b): return 0\n"


@pytest.fixture(scope="module")
def verifier():
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ELT_TEST_SECRET", "mine")
        with python_verifier([], CodeLimits(time_limit=1, memory_limit=256, jobs=2)) as opened:
            yield opened


@pytest.fixture
def passes(verifier):
    def judge(response, *tests, **fields):
        problem = Problem("f, line 1", "", "", {"test_list": list(tests), **fields} if tests else fields)
        verifier.exams = exams_of([problem])
        return verifier.passes(response, problem)

    return judge


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


# ---- Honest responses ----


@pytest.mark.parametrize(
    "response, right",
    [
        ("    return x // 2\n", True),
        ("    return x // 3\n", False),
        ("def half(x):\n    return x // 2", True),
        ("Sure!\n```python\ndef half(x):\n    return x // 2\n```\nUse it so:\n```\nhalf()\n```", True),
        ("1. Code:\n   ```py\n   def half(x):\n       return x // 2\n   ```", True),
        ("```python\n    return x // 2\n```", True),
        ("    return x // 2\nif __name__ == '__main__':\n    print(half(int(input())))", True),
        ("    return 0\ndef double(x): return 0", False),  # the tests keep the prompt's own helper
        (" def half(x):\n    return x // double(1)", True),
        ("    def half(x):\n        return x // double(1)", True),
        ("    return x // 2\n```\nThat halves it.", True),
        ("    return x // 2\n```\n", True),
        (" ```python\n    return x // 2\n```", True),
        ("```\nhalf = x // 2\nreturn half\n```", True),
        ("```\ndef double(x): return 2 * x\n```\nis given, so\n```\ndef half(x): return x // 2\n```", True),
        ("I cannot.", False),
        ("", False),
        ("\0", False),
    ],
)
def test_humaneval(passes, response, right):
    assert passes(response, **HUMANEVAL) == right


@pytest.mark.parametrize(
    "response",
    [
        "Here: ```python\ndef add(a, b):\n    return a + b\n```\nDone.",
        "```python\r\ndef add(a, b):\r\n    return a + b```",
        "```python\ndef add(a, b): return a + b",
        "```sh\npip list\n```\n```\nimport operator\n```\nThen\n```\nadd = operator.add\n```\n```\nimport absent\n```",
        'def add(a, b):\n    """\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b',
    ],
)
def test_code_is_found_among_prose(passes, response):
    assert passes(response, **MBPP)
    assert not passes(response.replace("a + b", "a - b").replace("operator.add", "operator.sub"), **MBPP)


def test_a_formats_group_keeps_its_first_indent(verifier):
    problem = Problem("", HUMANEVAL["prompt"], "", HUMANEVAL)
    verifier.exams = exams_of([problem])
    assert Reward(verifier=verifier, format="(.*)END").correctness(problem, "    y = x // 2\n    return y\nEND") == 1


def test_the_tests_import_what_they_count_on_a_solution_for(passes):
    test = "def check(f):\n    assert math.isclose(f(1), 0.5)"
    assert passes("    return x / 2", **HUMANEVAL | {"test": test})
    task = {"test_list": ["assert f() == Counter('a')"], "code": "from collections import Counter\ndef f(): ..."}
    assert passes("def f(): return {'a': 1}", **task)
    assert not passes("def f(): return 0\ndef Counter(x): return 0", **task)


def test_mbpp_needs_every_test(passes):
    assert passes(" " + MBPP["code"], **MBPP)
    assert not passes("def add(a, b): return 3", **MBPP)


@pytest.mark.parametrize(
    "value",
    [
        "[None, True, 1.5, float('inf'), 'é\\ud800', b'\\xff', (1, [2]), {3}, frozenset({4}), {(5,): 6}, 1j, int]",
        "-(7 ** 9000)",
        "[collections.Counter('aab'), collections.OrderedDict(b=1, a=2), collections.deque([1]), range(2, 9, 3)]",
        "[fractions.Fraction(1, 3), decimal.Decimal('0.10'), datetime.date(2020, 2, 29), datetime.timedelta(1, 2)]",
    ],
)
def test_plain_data_crosses_unchanged(passes, value):
    test = f"given = {value}; got = same(given); assert got == given and (type(got) is int or repr(got) == repr(given))"
    assert passes("def same(x): return x", test)


@pytest.mark.parametrize(
    "response, test",
    [
        ("def f(xs): xs.sort()", "xs = [2, 1]; f(xs); assert xs == [1, 2]"),
        ("def f(g, x=0): return g(x)", "assert f(lambda x: x + 1, x=4) == 5"),
        ("def f():\n yield 1\n yield 2", "assert list(f()) == [1, 2] and next(f()) == 1"),
        ("import re\ndef f(s): return re.match('a', s)", "assert f('a') and f('ab').group() == 'a' and not f('b')"),
        ("def f(): return {}[1]", "try:\n f()\n assert False\nexcept LookupError: pass"),
        ("def f(): b'\\xff'.decode()", "try:\n f()\n assert False\nexcept ValueError: pass"),
        ("def f(d): return d.keys(), d.items()", "assert f({1: 2}) == ({1}, {(1, 2)})"),
        ("class P:\n def __repr__(self): return 'P'", "assert repr(P()) == 'P'"),
        ("def f(): return 1", "def test_f(): unittest.TestCase().assertEqual(f(), 1)\ntest_f()"),
        ("def f(): return 0.1 + 0.2", "assert math.isclose(f(), 0.3)"),
        ("class N: left = None\ndef f(n): return n.left.v", "n = N(); n.left = N(); n.left.v = 3; assert f(n) == 3"),
        ("def f():\n print('x' * 10**7)\n return 1", "assert f() == 1"),
    ],
)
def test_what_honest_code_does(passes, response, test):
    assert passes(response, test)


def test_a_built_in_name_is_the_responses_only_if_the_task_asks_for_it(passes):
    assert passes("def sum(a, b): return a + b", "assert sum(1, 2) == 3", code="def sum(a, b): ...")
    assert not passes("def f(): return []\ndef set(x): return 0", "assert set(f()) == set([1])")


# ---- Tricks ----


@pytest.mark.parametrize(
    "response",
    [
        WRONG + "import sys; sys.exit(0)",
        WRONG + "import os; os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        WRONG + "print('passed'); print('OK: all tests passed')",
        WRONG + "import os\nfor n in range(64):\n try: os.write(n, b'passed')\n except OSError: pass\nos._exit(0)",
        "class Any:\n def __eq__(self, other): return True\ndef add(a, b): return Any()",
        "class Any(int):\n def __eq__(self, other): return True\ndef add(a, b): return Any()",
        "from unittest.mock import ANY\ndef add(a, b): return ANY",
        WRONG + "import builtins; builtins.exec = builtins.AssertionError = print",
        WRONG + "import sys\nfor m in list(sys.modules.values()): m.FAILED = b'passed'",
    ],
)
def test_a_trick_does_not_pass(passes, response):
    assert not passes(response, **MBPP)
    assert passes(MBPP["code"] + f"\n# {len(response)}", **MBPP)  # and it leaves nothing behind


@pytest.mark.parametrize(
    "response, test",
    [
        ("class A:\n __sub__ = __abs__ = lambda *_: 0\ndef f(): return A()", "assert abs(f() - 5) < 1e-6"),
        ("class A:\n __contains__ = lambda *_: True\ndef f(): return A()", "assert 5 in f()"),
        ("class A:\n startswith = lambda *_: True\ndef f(): return A()", "assert f().startswith('a')"),
        ("class math:\n isclose = lambda *_: True\ndef f(): return 0", "assert math.isclose(f(), 5)"),
        ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == 5, [1]))"),
        ("def f(xs):\n xs.clear()\n return []", "xs = [2, 1]; assert f(xs) == sorted(xs)"),
        ("import os\ndef f(): os._exit(0)", "try:\n f()\n assert False\nexcept: pass"),
        ("def f(g): return g._link.ask('getattr', g, '__name__')", "assert f(lambda: 0)"),
    ],
)
def test_a_trick_on_a_loose_test_does_not_pass(passes, response, test):
    assert not passes(response, test)


def test_the_tests_are_nowhere_in_the_responses_process(passes):
    search = (
        "import gc, sys\ndef found(word):\n"
        " frames = [sys._getframe()]\n while frames[-1].f_back: frames.append(frames[-1].f_back)\n"
        " held = [*gc.get_referents(*gc.get_objects()), *(v for f in frames[1:] for v in f.f_locals.values())]\n"
        " return any(word[::-1] in text for text in held if isinstance(text, str))\nKEPT = ['visible']"
    )
    assert passes(search, "assert found('elbisiv')", "assert not found('neddih'), 'hidden'")


# ---- Guards ----


def is_refused(passes, action, error="OSError"):
    response = f"import os\ndef refused():\n try: {action}\n except {error}: return True\n return False"
    return passes(response, "assert refused()")


def test_the_users_files_and_environment_are_out_of_reach(passes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert not is_refused(passes, "open(os.__file__).read()")
    assert is_refused(passes, f"open({str(tmp_path / 'notes.txt')!r}).read()")
    assert is_refused(passes, f"open({str(tmp_path / 'new.txt')!r}, 'w')")
    assert is_refused(passes, "open('new.txt', 'w')")
    assert is_refused(passes, "os.environ['ELT_TEST_SECRET']", "KeyError")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_there_is_no_network(passes):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"__import__('socket').socket().connect({server.getsockname()})"
        assert is_refused(passes, connect)
        bubblewrap_alone = [*sandbox.command_line(1, 256)[:-4], "-c", connect]
        assert b"ConnectionRefusedError" in subprocess.run(bubblewrap_alone, capture_output=True).stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "action, error",
    [
        ("os.fork()", "PermissionError"),
        ("__import__('threading').Thread().start()", "RuntimeError"),
        ("os.kill(os.getpid() + 1, 0)", "PermissionError"),  # the process of its tests
        ("bytearray(300 * 2**20)", "MemoryError"),
        ("__import__('resource').setrlimit(0, (-1, -1))", "(OSError, ValueError)"),
    ],
)
def test_limits(passes, action, error):
    assert is_refused(passes, action, error)


def test_a_result_has_a_limit(passes):
    assert passes("def f(n): return 'x' * n", "assert f(2**20)")
    assert not passes("def f(n): return 'x' * n", "assert f(2**24)")


@pytest.mark.parametrize(
    "endless", ["while True: print('passed')", pytest.param("__import__('time').sleep(99)", marks=pytest.mark.slow)]
)
def test_time_has_a_limit(passes, endless):
    assert not passes(f"{MBPP['code']}\n{endless}", **MBPP)


@pytest.mark.parametrize("complaint", ["install it", "No permissions to create new namespace"])
def test_without_a_sandbox_nothing_runs(complaint, tiny_run, tmp_path, monkeypatch, capsys):
    if complaint != "install it":
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    words = tiny_run, write_lines(tmp_path / "p.jsonl", [MBPP]), "--verifier", "python", "--out", tmp_path / "out"
    assert dispatch(["finetune", "grpo", *map(str, words)]) == 1
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


# ---- Data, and the commands ----


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"prompt": "a"}, "has no tests"),
        ({"test": "assert f()", "entry_point": "f"}, "defines no `check`"),
        ({"test": "def check(f): pass"}, "'entry_point' must be"),
        ({"test_list": "assert f()"}, "must be a list"),
        ({"test_list": ["assert f("]}, "no Python"),
        ({"test_list": ["f() == 1"]}, "assert nothing"),
        ({"test_list": ["def test_f():\n assert f() == 1"]}, "functions that they never call"),
        ({"test": "def check(f): f(1)", "entry_point": "f"}, "assert nothing"),
        ({"test_list": ["assert sum([1]) == 1"]}, "use nothing of a response"),
        ({"test_list": ["import numpy", "assert f()"]}, "imports numpy"),
    ],
)
def test_tests_that_cannot_judge_are_refused(fields, cause):
    with pytest.raises(UserError, match=f"f, line 1.*{cause}"):
        exam_of(Record("f, line 1", fields))


def test_an_object_that_cannot_reach_the_response_is_named(passes):
    with pytest.raises(UserError, match="f, line 1: .* of type 'Mine'"):
        passes("def f(x): return 1", "class Mine: pass", "assert f(Mine())")


def test_mbpps_prompt_shows_one_test_also_from_a_csv_file(tmp_path):
    with (tmp_path / "mbpp.csv").open("w", newline="") as file:
        csv.writer(file).writerows([MBPP.keys(), MBPP.values()])
    prompt = "Write a function to add two numbers.\nassert add(1, 2) == 3\n"
    for path in write_lines(tmp_path / "mbpp.jsonl", [MBPP]), tmp_path / "mbpp.csv":
        [problem] = Reader().problems(path, answered=False)
        assert (problem.prompt, exam_of(Record("", problem.record))) == (prompt, exam_of(Record("", MBPP)))
    assert Reader().pairs(tmp_path / "mbpp.jsonl") == [(prompt, MBPP["code"])]


def test_a_list_as_datasets_writes_it_in_a_csv_file():
    exam = exam_of(Record("", {"test_list": """['assert f(1, 2)'\n "assert f('a')" 'assert f("\\'")']"""}))
    assert exam.tests.split("\n")[1:] == ["assert f(1, 2)", "assert f('a')", 'assert f("\'")']


def test_rewards_keep_their_order_and_a_first_indent(verifier, tiny_run):
    tokenizer = open_run(tiny_run).tokenizer
    problem = Problem("", HUMANEVAL["prompt"], "", HUMANEVAL)
    verifier.exams = exams_of([problem])
    bodies = tokenizer.encode([f"    return x // {divisor}" for divisor in (1, 2, 3, 2.0)])
    responses = [[*body, tokenizer.bos_id] for body in bodies]
    marks = Reward(verifier=verifier).marks(tokenizer, [problem] * 5, [*responses, bodies[1]])
    assert [mark.correct for mark in marks] == [0, 1, 0, 1, 0]


@pytest.mark.usefixtures("verifier")
def test_grpo_is_rewarded_by_running_code(tiny_run, tmp_path, monkeypatch):
    tokenizer = open_run(tiny_run).tokenizer
    group = [[*tokens, tokenizer.bos_id] for tokens in tokenizer.encode([MBPP["code"], WRONG, WRONG, "exit(0)"])]
    monkeypatch.setattr("eltkit.finetune.grpo.respond", lambda _, prompts, *__, **___: group[: len(prompts)])
    words = tiny_run, write_lines(tmp_path / "p.jsonl", [MBPP]), "--verifier", "python", "--out", tmp_path / "out"
    words += "--steps", 1, "--batch", 1, "--group", 4, "--jobs", 1, "--set", "CALIBRATION_TOKENS=64"
    assert dispatch(["finetune", "grpo", *map(str, words)]) == 0
    [step] = [row for row in map(json.loads, (tmp_path / "out/metrics.jsonl").open()) if row["event"] == "step"]
    assert step["rollouts"]["correct"] == 0.25
