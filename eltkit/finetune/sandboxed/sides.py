"""The two processes of a job: the response's, and that of its tests."""

from __future__ import annotations

import itertools
import json
import operator
import os
import random
import sys
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any

from eltkit.finetune.sandboxed.limits import Limits
from eltkit.finetune.sandboxed.link import Link, call

# Any other verdict says why the tests can judge no response.
PASSED = b"passed"
FAILED = b"failed"


def new_module(name: str) -> dict[str, Any]:
    sys.modules[name] = ModuleType(name)  # where dataclasses look for it
    return vars(sys.modules[name])


def first_that_compiles(programs: Sequence[str]) -> CodeType:
    try:
        return compile(programs[0], "response", "exec", dont_inherit=True)
    except SyntaxError:
        return first_that_compiles(programs[1:])


def load(programs: Sequence[str], names: Sequence[str]) -> list[Any]:
    defined = new_module("response")
    exec(first_that_compiles(programs), defined)
    return [defined.get(name) for name in names]


def take_one(iterator: Any) -> list[Any]:
    return list(itertools.islice(iterator, 1))


def respond(limits: Limits, incoming: int, outgoing: int) -> None:
    limits.impose(incoming, outgoing)
    random.seed(0)  # a verdict is repeatable, as a resumed run needs
    operations: list[Callable[..., Any]] = [load, call, getattr, setattr, bool, len, str, repr, iter, take_one]
    operations += [operator.getitem, operator.setitem]
    Link(incoming, outgoing, {operation.__name__: operation for operation in operations}).listen()


class LinkOfTests(Link):
    """The response may call a function that the tests give it, and do nothing else in this process."""

    def __init__(self, incoming: int, outgoing: int, verdict: int) -> None:
        super().__init__(incoming, outgoing, {"call": call})
        self.verdict = verdict

    def lend(self, value: Any) -> int:
        if not callable(value):
            given = f"an object of type {type(value).__name__!a:.100}"
            os.write(self.verdict, f"they give it {given}, and only plain data and functions can reach it".encode())
            os._exit(1)
        return super().lend(value)


def examine(limits: Limits, incoming: int, outgoing: int, verdict: int) -> None:
    """Any exception or exit on the way is a failure."""
    job = json.loads(sys.stdin.buffer.readline())
    limits.impose(incoming, outgoing, verdict)
    random.seed(0)
    link = LinkOfTests(incoming, outgoing, verdict)
    defined = new_module("tests")
    exec(job["preamble"], defined)
    defined.update(zip(job["names"], link.ask("load", job["programs"], job["names"]), strict=True))
    exec(job["tests"], defined)
    os.write(verdict, PASSED)
