"""From the words of a command line to a sweep's arms. An arm is one setting, which is run once for each seed."""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from eltkit.errors import require
from eltkit.runs.settings import as_words

SET_BY_THE_SWEEP = {"SEED": "use --seeds", "OUT_DIR": "use --out", "RUN_ID": "use --out", "RESUME": "it always resumes"}
LONGEST_FOLDER_BYTES = 120
MOST_ARMS = 10_000
ONLY_ARM = "base"

Knobs = dict[str, str]  # by variable. SCRIPT, which names the arm's script, counts as one


@dataclass(frozen=True)
class Arm:
    knobs: Knobs  # all that it is run with
    label: str = ""
    varied: Knobs = field(default_factory=dict)  # its place in the grid
    rescores: Arm | None = None  # it does not train, and scores the artifacts of this earlier arm

    @property
    def name(self) -> str:
        return f"{self.label} {as_words(self.varied)}".strip() or ONLY_ARM

    @property
    def folder(self) -> str:
        """The name in a form that a shell needs no quotes for."""
        safe = re.sub(r"[^\w.,=+@-]|^[.-]", "_", self.name.replace(" ", ","))
        if len(safe.encode()) <= LONGEST_FOLDER_BYTES:
            return safe
        head = safe.encode()[:LONGEST_FOLDER_BYTES].decode(errors="ignore")
        return f"{head}-{zlib.crc32(safe.encode()):08x}"


def variable(name: str) -> str:
    name = name.upper()
    require(name not in SET_BY_THE_SWEEP, f"a sweep sets {name} itself: {SET_BY_THE_SWEEP.get(name)}")
    return name


def parse_words(words: Iterable[str]) -> Knobs:
    """Which knobs exist is for each arm's script to say."""
    knobs = {}
    for word in words:
        name, equals, value = word.partition("=")
        require(equals, f"{word} is no KNOB=VALUE")
        knobs[variable(name)] = value
    return knobs


def parse_axes(options: Iterable[Sequence[str]]) -> dict[str, list[str]]:
    """The values of each --vary KNOB V1 V2…"""
    axes = {}
    for name, *values in options:
        require(values and "=" not in name, f"--vary {name}: give a knob and its values, such as --vary L_MAX 1 2 3")
        require(variable(name) not in axes, f"--vary {name} is given twice: give all its values to one")
        for value in values:
            is_word = re.match(r"[A-Z][A-Z0-9_]*=[^/]*$", value)
            require(not is_word, f"--vary {name} took {value} as a value: put KNOB=VALUE words before the options")
        axes[variable(name)] = values
    return axes


def parse_labelled(options: Iterable[Sequence[str]]) -> dict[str, Knobs]:
    """The knobs of each --arm NAME KNOB=VALUE…"""
    labelled = {}
    for label, *words in options:
        require(label and "=" not in label, f"--arm {label}: give a name first, such as --arm flat L_MAX=1")
        require(label not in labelled, f"--arm {label} is given twice")
        labelled[label] = parse_words(words)
    return labelled


def grid(fixed: Knobs, labelled: Mapping[str, Knobs], axes: Mapping[str, Sequence[str]]) -> list[Arm]:
    """Each labelled arm with every combination of the axes' values. The first arm has the first of each."""
    size = max(len(labelled), 1) * math.prod(map(len, axes.values()))
    require(size <= MOST_ARMS, f"the grid has {size:,} settings, and the limit is {MOST_ARMS:,}: vary less at once")
    arms = []
    for label, own in (labelled or {"": {}}).items():
        for name in axes.keys() - {"PRESET"}:  # the command always has one
            require(name not in fixed | own, f"{name} is both set and varied: choose one")
        for values in itertools.product(*axes.values()):
            varied = dict(zip(axes, values, strict=True))
            arms.append(Arm(fixed | own | varied, label, varied))
    return arms
