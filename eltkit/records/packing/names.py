"""Short names that compress well."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

LETTERS = "etaonisrlcdpmugfhbkwyxvzqj"  # by frequency in English, so that names and messages share one Huffman code


def candidates(singles: str = LETTERS) -> Iterator[str]:
    yield from singles
    for length in itertools.count(2):
        yield from map("".join, itertools.product(LETTERS, repeat=length))


def short_names(units: Sequence[Sequence[str]], wide: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """A new name, outside `taken`, for each name that the units mention.

    A name has one replacement throughout, so that repeated phrases still repeat. Two names share one only if no unit
    mentions both and neither is in `wide`, which holds those that every unit can see.
    """
    homes = defaultdict(set)
    for number, unit in enumerate(units):
        for name in unit:
            homes[name].add(number)
    occupied: dict[str, set[int]] = defaultdict(set)
    names = {}
    for name, _ in Counter(itertools.chain(*units)).most_common():
        reach = set(range(len(units))) if name in wide else homes[name]
        options = candidates(LETTERS.upper() if name in wide else LETTERS)
        names[name] = next(new for new in options if new not in taken and occupied[new].isdisjoint(reach))
        occupied[names[name]] |= reach
    return names
