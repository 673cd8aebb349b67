"""Greedy accuracy at each depth, with intervals, and paired tests between models on the same problems."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eltkit.finetune.batches import respond
from eltkit.finetune.records import Problem
from eltkit.finetune.reward import Reward
from eltkit.runs import Run
from eltkit.sample import GREEDY, ends_of, prompt_tokens
from eltkit.stats import mcnemar, wilson_interval
from eltkit.tables import table

Marks = Mapping[int, np.ndarray]  # for each L, whether each problem was solved
Table = list[dict[str, Any]]


def solved(run: Run, problems: Sequence[Problem], reward: Reward, loops: int) -> np.ndarray:
    prompts = [prompt_tokens(run.tokenizer, problem.prompt) for problem in problems]
    ends = ends_of(run.tokenizer)
    responses = respond(run.model, prompts, reward.max_tokens, loops=loops, sampling=GREEDY, stop=ends)
    return np.array([mark.correct == 1 for mark in reward.marks(run.tokenizer, problems, responses)])


def marks_by_loops(run: Run, problems: Sequence[Problem], reward: Reward) -> Marks:
    """To one pass beyond L_MAX, as the script scores."""
    deepest = run.cfg.l_max + 1 if run.cfg.l_max > 1 else 1
    return {loops: solved(run, problems, reward, loops) for loops in range(1, deepest + 1)}


def rows_of(model: str, marks: Marks, before: Marks) -> Iterator[dict[str, Any]]:
    right_at_once = marks[1]
    for loops, right in marks.items():
        row = dict(
            model=model,
            loops=loops,
            problems=len(right),
            accuracy=right.mean(),
            interval=wilson_interval(int(right.sum()), len(right)),
            self_correction_rate=(right & ~right_at_once).mean(),
            overthinking_rate=(right_at_once & ~right).mean(),
        )
        was_right = before.get(1 if len(before) == 1 else loops)
        if was_right is not None:
            row["won"] = int((right & ~was_right).sum())
            row["lost"] = int((was_right & ~right).sum())
            row["p"] = mcnemar(list(was_right), list(right))
        yield row


def accuracy_table(models: Sequence[tuple[str, Marks]]) -> Table:
    """A row for each model and depth. Each model is compared with the first, at the same depth unless that is flat."""
    first = models[0][1]
    return [row for at, (name, marks) in enumerate(models) for row in rows_of(name, marks, first if at else {})]


def accuracy_cells(row: Mapping[str, Any]) -> list[object]:
    low, high = row["interval"]
    rates = f"{row['self_correction_rate']:.1%}", f"{row['overthinking_rate']:.1%}"
    return [row["model"], row["loops"], f"{row['accuracy']:.1%}", f"{low:.1%} to {high:.1%}", *rates]


def comparison_cells(row: Mapping[str, Any]) -> list[object]:
    if "p" not in row:
        return ["", "", "", ""]
    gain = (row["won"] - row["lost"]) / row["problems"]
    return [f"{gain:+.1%}", row["won"], row["lost"], f"{row['p']:.2g}"]


def show_table(rows: Table) -> str:
    header = ["model", "L", "accuracy", "95% interval", "self-correction", "overthinking"]
    if not any("p" in row for row in rows):
        return table(header, map(accuracy_cells, rows))
    header += ["gain", "won", "lost", "McNemar p"]
    return table(header, [accuracy_cells(row) + comparison_cells(row) for row in rows])
