"""Write the problems of arithmetic.toml: python arithmetic.py FOLDER [SEED]

A problem is a sum of four numbers, such as 17+28+05+39=, and its response gives each running total: 45,50,89.
"""

import itertools
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

TOTALS = range(10, 100)
PRETRAINING_LINES = 2000
# The problems in each file, and the field that goes with their prompts. No problem is in two files.
FILES = {
    "test": (2000, "answer"),
    "worked": (450, "response"),
    "unworked": (4000, "answer"),
    "grpo": (4800, "answer"),
}


def problem(rng: random.Random, numbers: int) -> dict[str, str]:
    """Every number is written with two digits."""
    totals = sorted(rng.sample(TOTALS, numbers))
    terms = [f"{after - before:02}" for before, after in itertools.pairwise([0, *totals])]
    return {"prompt": "+".join(terms) + "=", "response": ",".join(map(str, totals[1:])), "answer": str(totals[-1])}


def distinct_problems(rng: random.Random) -> Iterator[dict[str, str]]:
    seen = set()
    while True:
        drawn = problem(rng, 4)
        if drawn["prompt"] not in seen:
            seen.add(drawn["prompt"])
            yield drawn


def write_lines(path: Path, records: list[dict[str, str]]) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def main(folder: str, seed: str = "0") -> None:
    rng = random.Random(int(seed))
    problems = distinct_problems(rng)
    for name, (count, field) in FILES.items():
        records = [{"prompt": each["prompt"], field: each[field]} for each in itertools.islice(problems, count)]
        write_lines(Path(folder, f"{name}.jsonl"), records)
    sums = [problem(rng, 2) for _ in range(PRETRAINING_LINES)]
    write_lines(Path(folder, "sums.jsonl"), [{"text": each["prompt"] + each["response"]} for each in sums])


if __name__ == "__main__":
    main(*sys.argv[1:])
