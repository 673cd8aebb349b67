"""Options that several commands take, and so must spell alike."""

import argparse
import math
from collections.abc import Callable
from typing import Any

MOST_LOOPS = 256  # each has its own keys and values


def seed_list(text: str) -> list[int]:
    problem = argparse.ArgumentTypeError("give different seeds of at least 0, such as 1,2,3")
    try:
        seeds = [int(part) for part in text.split(",")]
    except ValueError:
        raise problem from None
    if len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise problem
    return seeds


def add_seeds(parser: argparse.ArgumentParser, default: str, text: str) -> None:
    parser.add_argument("--seeds", type=seed_list, default=default, metavar="S,S", help=f"{text} (default: {default})")


def at_least(low: float) -> Callable[[str], Any]:
    """An argument's type: a finite number of the type of `low`."""

    def number(text: str) -> float:
        if not low <= (value := type(low)(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"give at least {low}")
        return value

    return number


def add_number(parser: Any, flag: str, default: float, low: float, text: str) -> None:
    metavar = "N" if isinstance(low, int) else "X"
    parser.add_argument(flag, type=at_least(low), default=default, metavar=metavar, help=f"{text} (%(default)s)")
