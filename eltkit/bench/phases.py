"""Standing around the script's functions, and with that the peak memory of each phase of a run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import train_elt
from eltkit.tables import table
from train_elt import Pretrainer, World

FIRST = "data and fingerprint"
PROOF = "proof"
WARM_UP = "warm-up"
STEPS = "steps"
SAVING = "saving a checkpoint"
CALIBRATION = "calibration"
# A phase lasts from a call of its function until the next phase begins.
OPENERS = {
    "building the model": (Pretrainer, "__init__"),
    "loading a checkpoint": (Pretrainer, "restore"),
    PROOF: (Pretrainer, "check_model"),
    WARM_UP: (Pretrainer, "warm_up"),
    STEPS: (Pretrainer, "learn"),
    SAVING: (Pretrainer, "save"),
    CALIBRATION: (Pretrainer, "calibrate"),
    "export, and the score before it": (Pretrainer, "export"),
    "opening the artifact": (train_elt, "score_artifact"),
    "scoring": (train_elt, "report_size"),
}


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """A context in which calls of a function go to `wrapper`, with that function as the first argument."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    return mock.patch.object(owner, name, wrapped)


class Phases:
    """The peak of each phase on a world's device: torch's allocations on a GPU, and resident memory on a CPU."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.current = FIRST
        self.peaks_mb: dict[str, float] = {}

    def note(self) -> None:
        self.peaks_mb[self.current] = max(self.peaks_mb.get(self.current, 0), self.world.peak_memory_mb())

    def reset(self, reset_peak_memory: Callable[[World], None], world: World) -> None:
        """The script resets the mark too."""
        self.note()
        reset_peak_memory(world)

    def begin(self, phase: str, function: Callable[..., Any], *args: Any) -> Any:
        self.world.reset_peak_memory()
        self.current = phase
        return function(*args)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.note)
            stack.enter_context(around(World, "reset_peak_memory", self.reset))
            for phase, (owner, name) in OPENERS.items():
                stack.enter_context(around(owner, name, functools.partial(self.begin, phase)))
            yield


def peaks_table(peaks_mb: Mapping[str, float]) -> str:
    return table(["phase", "peak GB"], [[phase, f"{peak / 1000:.2f}"] for phase, peak in peaks_mb.items()])
