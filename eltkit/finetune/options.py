"""The defaults and limits of the command's options. Nothing here imports torch, so a refusal comes at once."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass, fields
from typing import Any

from eltkit.arguments import MOST_LOOPS
from eltkit.errors import require, user_error

ANY_FORMAT = ".*"
PENALTY = 0.1  # for length, and for repetition
ROLLOUT_TOKENS = 64
EVAL_TOKENS = 512  # a response that is cut off counts as wrong, so there must be room for a worked one
PYTHON_VERIFIER = "python"
MOST_USUAL_JOBS = 16
# For a Hugging Face model.
USUAL_RANK = 16
SFT_LOOPS = 3
USUAL_LEVEL = 0.5

LIMITS = {
    "--steps": 10_000_000,
    "--epochs": 1_000_000,
    "--batch": 65_536,
    "--batch times --group": 65_536,
    "--max-tokens": 65_536,
    "--updates": 1000,
    "--loops": MOST_LOOPS,
    "--rank": 1024,
    "--level": 1,
    "--samples": 65_536,
    "--time-limit": 3600,
    "--memory-limit": 1_000_000,
    "--jobs": 256,
}


def require_at_most(name: str, size: float) -> None:
    require(size <= LIMITS[name], f"{name} is {size:,}, and the limit is {LIMITS[name]:,}")


def require_expression(name: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise user_error(f"{name} {pattern!r} is no regular expression: {error}") from None


def options_of(kind: Any, args: argparse.Namespace) -> Any:
    """One of the classes below, from the options of the same names."""
    return kind(**{field.name: getattr(args, field.name) for field in fields(kind)})


@dataclass(frozen=True)
class CodeLimits:
    """Of `--verifier python`."""

    time_limit: int = 5  # seconds of CPU time
    memory_limit: int = 1024  # in MB
    jobs: int = 0  # responses at once; 0: one on each core


@dataclass(frozen=True)
class Rollouts:
    """How a step samples and learns."""

    batch: int = 16  # prompts
    group: int = 8  # responses to each
    loops: int = 0  # passes through the looped layers; 0: L_MAX
    temperature: float = 1.0
    updates: int = 2  # on each set of rollouts; the first is on-policy, so only later ones can be clipped
    clip: float = 0.2
    kl_weight: float = 0.05


@dataclass(frozen=True)
class Lesson:
    """How a teacher answers."""

    samples: int = 1  # responses to each prompt
    temperature: float = 0.0
    top_p: float = 1.0
    max_tokens: int = EVAL_TOKENS
    stop: str = ""  # a regular expression, before which a response ends
    loops: int = 0
    chat_template: bool = True
    seed: int = 0
