"""The defaults and limits of the command's options. Nothing here imports torch, so a refusal comes at once."""

from __future__ import annotations

from dataclasses import dataclass

from eltkit.arguments import MOST_LOOPS
from eltkit.errors import require

ANY_FORMAT = ".*"
PENALTY = 0.1  # for length, and for repetition
ROLLOUT_TOKENS = 64
EVAL_TOKENS = 512  # a response that is cut off counts as wrong, so there must be room for a worked one
LIMITS = {
    "--steps": 10_000_000,
    "--epochs": 1_000_000,
    "--batch": 65_536,
    "--batch times --group": 65_536,
    "--max-tokens": 65_536,
    "--updates": 1000,
    "--loops": MOST_LOOPS,
}


def require_at_most(name: str, size: float) -> None:
    require(size <= LIMITS[name], f"{name} is {size:,}, and the limit is {LIMITS[name]:,}")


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
