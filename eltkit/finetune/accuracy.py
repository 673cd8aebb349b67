"""Greedy accuracy at each depth, with intervals, and paired tests between models on the same problems."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eltkit.finetune.reward import Problem, Reward
from eltkit.runs import Run
from eltkit.sample import GREEDY, generate, prompt_tokens
from eltkit.stats import mcnemar, wilson_interval

Marks = Mapping[int, np.ndarray]  # for each L, whether each problem was solved
Table = list[dict[str, Any]]
BATCH_TOKENS = 16_384


def solved(run: Run, problems: Sequence[Problem], reward: Reward, loops: int) -> np.ndarray:
    prompts, responses = [prompt_tokens(run.tokenizer, problem.prompt) for problem in problems], []
    rows = max(BATCH_TOKENS // (max(map(len, prompts)) + reward.max_tokens), 1)
    for at in range(0, len(prompts), rows):
        responses += generate(
            run.model,
            prompts[at : at + rows],
            reward.max_tokens,
            loops=loops,
            sampling=GREEDY,
            stop=run.tokenizer.bos_id,
        )
    return np.array([reward.mark(run.tokenizer, *pair).correct == 1 for pair in zip(problems, responses, strict=True)])


def marks_by_loops(run: Run, problems: Sequence[Problem], reward: Reward) -> Marks:
    """To one pass beyond L_MAX, as the script scores."""
    l_max = run.cfg.l_max
    return {loops: solved(run, problems, reward, loops) for loops in range(1, l_max + 1 + (l_max > 1))}


def rows_of(model: str, marks: Marks, before: Marks) -> Iterator[dict[str, Any]]:
    for loops, right in marks.items():
        row = dict(
            model=model, loops=loops, problems=len(right), accuracy=right.mean(),
            interval=wilson_interval(int(right.sum()), len(right)),
            self_correction_rate=(right & ~marks[1]).mean(), overthinking_rate=(marks[1] & ~right).mean(),
        )  # fmt: skip
        if loops in before:
            old = before[loops]
            row |= dict(
                won=int((right & ~old).sum()), lost=int((old & ~right).sum()), p=mcnemar(list(old), list(right))
            )
        yield row


def accuracy_table(models: Sequence[tuple[str, Marks]]) -> Table:
    """A row for each model and depth. Each model is compared with the first, at the same depth."""
    first = models[0][1]
    return [row for at, (name, marks) in enumerate(models) for row in rows_of(name, marks, first if at else {})]


def show_table(table: Table) -> str:
    width = max(len("model"), *(len(row["model"]) for row in table))
    lines = [f"{'model':{width}}  L  accuracy  95% interval  self-correction  overthinking"]
    lines[0] += "    gain   won  lost  McNemar p" * any("p" in row for row in table)
    for row in table:
        line = ("{model:{width}} {loops:2}  {accuracy:8.1%}  {interval[0]:5.1%}-{interval[1]:<6.1%}  "
                "{self_correction_rate:15.1%}  {overthinking_rate:12.1%}").format(**row, width=width)  # fmt: skip
        if "p" in row:
            line += (
                f"  {(row['won'] - row['lost']) / row['problems']:+6.1%} {row['won']:5} {row['lost']:5}  {row['p']:.2g}"
            )
        lines.append(line)
    return "\n".join(lines)
