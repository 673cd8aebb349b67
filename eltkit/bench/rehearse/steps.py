"""Measuring the steps of training, kind by kind."""

from __future__ import annotations

import statistics
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from eltkit.bench.rehearse.meter import Cost, counted
from eltkit.bench.rehearse.work import WorkCounter
from train_elt import Plan


class Step(NamedTuple):
    number: int  # from 1
    kind: str
    cost: Cost
    counter: WorkCounter | None  # counting slows the host, so a step is either counted or timed


def kind_of(plan: Plan) -> str:
    passes = "looped" if plan.loops > 1 else "flat"
    student = f" with ILSD at depth {plan.depth}" if plan.depth else ""
    return f"{passes}{student}, window {plan.window}"


class StepMeter:
    """A step lasts from one `begin` to the next, so it holds all that the loop does.

    The first of a kind is counted, and the next too if that one stopped to log or to validate.
    """

    def __init__(self, text: np.ndarray, waits: bool) -> None:
        self.text = text
        self.waits = waits  # whether every step has to wait for the GPU
        self.steps: list[Step] = []
        self.open = ExitStack()

    def begin(self, number: int, kind: str) -> None:
        self.end()
        plain = [step for step in self.steps if step.kind == kind and (self.waits or not step.cost.syncs)]
        is_first = number > 1 and not any(step.counter for step in plain)
        counter = self.open.enter_context(counted(self.text)) if is_first else None
        before = Cost.so_far()
        self.open.callback(lambda: self.steps.append(Step(number, kind, before.until_now(), counter)))

    def end(self) -> None:
        self.open.close()


def step_figures(steps: list[Step], logged: Collection[int]) -> dict[str, dict[str, Any]]:
    """For each kind that had a counted step and a timed one. Steps that were logged are not plain, and are left out."""
    figures = {}
    plain = [step for step in steps if step.number not in logged]
    for first in plain:
        timed = [step.cost for step in plain if step.kind == first.kind and not step.counter]
        if not first.counter or not timed:
            continue
        host_seconds = statistics.median(cost.cpu_seconds for cost in timed)
        figures[first.kind] = dict(
            first.counter.figures(),
            launches=statistics.median_high(cost.launches for cost in timed),
            syncs=max(cost.syncs for cost in timed),
            collectives=statistics.median_high(cost.collectives for cost in timed),
            host_ms=1000 * host_seconds,
            host_over_gpu=host_seconds / first.counter.total().seconds,
            steps_timed=len(timed),
        )
    return figures


def step_failures(steps: list[Step], logged: Collection[int], waits: bool = False) -> list[str]:
    compiling = [step.number for step in steps if step.cost.graphs]
    waiting = [step.number for step in steps if step.cost.syncs and step.number not in logged and not waits]
    failures = {"graphs were compiled on the clock": compiling, "a plain step waited for the GPU": waiting}
    return [
        f"{what}, first in step {numbers[0]} and in {len(numbers)} in all"
        for what, numbers in failures.items()
        if numbers
    ]
