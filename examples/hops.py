"""Write problems that take several steps and have a one-letter answer: python hops.py FOLDER

A problem is a shuffled table of letters, and a letter to follow through it for some hops:

    C D, A C, D B, B A. 2 from A:       and the answer is " D"

No step is written down, so the model's depth has to take them. No table is in two files. A table is one cycle, so
hops past half its size can be taken backwards in fewer steps.
"""

import argparse
import itertools
import math
import random
import string
from pathlib import Path

from arithmetic import write_lines

Table = dict[str, str]  # from each letter to the next


def distinct_tables(rng: random.Random, size: int, count: int) -> list[Table]:
    """Each is one cycle, so that no number of hops short of its size can be mistaken for another."""
    cycles: dict[tuple[str, ...], None] = {}
    while len(cycles) < count:
        letters = rng.sample(string.ascii_uppercase, size)
        first = letters.index(min(letters))
        cycles[tuple(letters[first:] + letters[:first])] = None
    return [dict(itertools.pairwise([*cycle, cycle[0]])) for cycle in cycles]


def problem(rng: random.Random, table: Table, hops: int) -> dict[str, object]:
    start = letter = rng.choice(list(table))
    for _ in range(hops):
        letter = table[letter]
    entries = rng.sample([f"{source} {target}" for source, target in table.items()], len(table))
    return {"prompt": f"{', '.join(entries)}. {hops} from {start}:", "answer": f" {letter}", "hops": hops}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="gets train.jsonl, val.jsonl and test.jsonl")
    add("--size", type=int, default=6, help="letters in a table (%(default)s)")
    add("--hops", type=int, nargs="+", default=[1, 2, 3], help="each problem draws one of these (1 2 3)")
    add("--test-hops", type=int, nargs="+", help="the same for the held-out problems (as --hops)")
    add("--train", type=int, default=20_000, help="problems (%(default)s)")
    add("--val", type=int, default=200, help="problems (%(default)s)")
    add("--test", type=int, default=1000, help="problems (%(default)s)")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    held_out_hops = args.test_hops or args.hops
    if not all(0 < hops < args.size <= 26 for hops in [*args.hops, *held_out_hops]):
        parser.error("give at most 26 letters, and from 1 hop to one fewer than the letters")
    total = args.train + args.val + args.test
    if total > math.perm(26, args.size) // args.size:
        parser.error(f"there are not {total} tables of {args.size} letters")

    rng = random.Random(args.seed)
    tables = iter(distinct_tables(rng, args.size, total))
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, hops in ("test", held_out_hops), ("val", held_out_hops), ("train", args.hops):
        records = [problem(rng, table, rng.choice(hops)) for table in itertools.islice(tables, getattr(args, name))]
        write_lines(args.folder / f"{name}.jsonl", records)


if __name__ == "__main__":
    main()
