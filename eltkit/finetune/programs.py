"""`--verifier python`: whether responses pass the tests in their records, several at once."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import queue
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from eltkit.errors import require
from eltkit.finetune.exams import Exam, exam_of, opening_of
from eltkit.finetune.listings import programs_of
from eltkit.finetune.options import MOST_USUAL_JOBS, CodeLimits
from eltkit.finetune.records import Problem
from eltkit.finetune.sandbox import Sandbox
from eltkit.recordfiles import Record

REMEMBERED_VERDICTS = 4096  # a group's responses, and those at each depth, are often the same


def exams_of(problems: Iterable[Problem]) -> dict[int, Exam]:
    """By the identity of each problem's record."""
    return {id(problem.record): exam_of(Record(problem.place, problem.record)) for problem in problems}


class PythonVerifier:
    """Its `threads` may each call `passes`."""

    def __init__(self, problems: Iterable[Problem], limits: CodeLimits, sandboxes: list[Sandbox]) -> None:
        self.__name__ = f"python, {limits.time_limit} s, {limits.memory_limit} MB"
        self.exams = exams_of(problems)
        self.threads = ThreadPoolExecutor(len(sandboxes))
        self.idle: queue.SimpleQueue[Sandbox] = queue.SimpleQueue()
        for sandbox in sandboxes:
            sandbox.check()
            self.idle.put(sandbox)
        self.verdict = functools.lru_cache(REMEMBERED_VERDICTS)(self.ask_a_sandbox)

    def ask_a_sandbox(self, job: str) -> str:
        sandbox = self.idle.get()
        try:
            return sandbox.verdict(job)
        finally:
            self.idle.put(sandbox)

    def passes(self, response: str, problem: Problem) -> bool:
        exam = self.exams[id(problem.record)]
        programs = programs_of(opening_of(problem.record), response, exam.names)
        verdict = self.verdict(json.dumps({"programs": programs, **exam._asdict()}))
        require(verdict in ("passed", "failed"), f"{problem.place}: its tests can judge no response, as {verdict}")
        return verdict == "passed"


@contextlib.contextmanager
def python_verifier(problems: Iterable[Problem], limits: CodeLimits) -> Iterator[PythonVerifier]:
    """It refuses at once if the sandbox does not work, or a problem's tests cannot."""
    with contextlib.ExitStack() as stack:

        def start() -> Sandbox:
            return stack.enter_context(contextlib.closing(Sandbox(limits.time_limit, limits.memory_limit)))

        sandboxes = [start()]
        jobs = limits.jobs or min(len(os.sched_getaffinity(0)), MOST_USUAL_JOBS)  # Linux's, so asked after bubblewrap
        sandboxes += [start() for _ in range(jobs - 1)]
        verifier = PythonVerifier(problems, limits, sandboxes)
        stack.callback(verifier.threads.shutdown, wait=False, cancel_futures=True)
        yield verifier
