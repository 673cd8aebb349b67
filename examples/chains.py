"""Write problems that take several steps and have a one-word answer: python chains.py FOLDER

A problem is a program in which two chains of variables each hand on a colour, and a last variable to look up:

    t = pink, o = red, u = o, r = t. r is        and the answer is " pink"

The chains take turns in a random order, so only their links tell them apart, and a guess is right half the time.
No step is written down, so the model's depth has to take them. No program is in two files.
"""

import argparse
import itertools
import random
import string
from collections.abc import Iterator
from pathlib import Path

from arithmetic import write_lines

COLOURS = "red", "blue", "green", "black", "white", "pink", "gold", "gray"
MOST_LINKS = len(string.ascii_lowercase) // 2


def program(rng: random.Random, links: int) -> tuple[str, dict[str, str]]:
    """Its text, and the colour of each chain's last variable."""
    names = rng.sample(string.ascii_lowercase, 2 * links)
    ends = {colour: colour for colour in rng.sample(COLOURS, 2)}  # a chain starts from its colour itself
    assignments = []
    for _ in range(links):
        for colour in rng.sample(list(ends), 2):
            name = names.pop()
            assignments.append(f"{name} = {ends[colour]}")
            ends[colour] = name
    return ", ".join(assignments), {name: colour for colour, name in ends.items()}


def distinct_problems(rng: random.Random, most_links: int) -> Iterator[dict[str, object]]:
    seen = set()
    while True:
        links = rng.randint(1, most_links)
        text, colours = program(rng, links)
        if text not in seen:
            seen.add(text)
            asked = rng.choice(list(colours))
            yield {"prompt": f"{text}. {asked} is", "answer": f" {colours[asked]}", "links": links}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="gets train.jsonl, val.jsonl and test.jsonl")
    add("--links", type=int, default=8, help="a chain has from 1 to this many (%(default)s)")
    add("--train", type=int, default=20_000, help="problems (%(default)s)")
    add("--val", type=int, default=200, help="problems (%(default)s)")
    add("--test", type=int, default=1000, help="problems (%(default)s)")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 2 <= args.links <= MOST_LINKS:
        parser.error(f"--links {args.links}: give from 2 to {MOST_LINKS}")

    problems = distinct_problems(random.Random(args.seed), args.links)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in "test", "val", "train":
        write_lines(args.folder / f"{name}.jsonl", list(itertools.islice(problems, getattr(args, name))))


if __name__ == "__main__":
    main()
