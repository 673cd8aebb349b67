"""The geometry of the page's two kinds of chart. It knows nothing of runs, and the template draws it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

WIDTH, HEIGHT = 400, 230  # of a plot's drawing, which the page scales
LEFT, RIGHT, TOP, BOTTOM = 50, 386, 14, 192  # its area for data
MOST_POINTS = 600
Point = tuple[float, float]


def finite(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def thin(points: Sequence[Point]) -> list[Point]:
    """About MOST_POINTS at most: the ends, and each stretch's lowest and highest, so that no spike is lost."""
    if len(points) <= MOST_POINTS:
        return list(points)
    kept, size = {0, len(points) - 1}, math.ceil(2 * len(points) / MOST_POINTS)
    for start in range(0, len(points), size):
        ranked = sorted(range(start, min(start + size, len(points))), key=lambda index: points[index][1])
        kept |= {ranked[0], ranked[-1]}
    return [points[index] for index in sorted(kept)]


def tick_label(value: float) -> str:
    for unit, size in ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if abs(value) >= size:
            return f"{value / size:g}{unit}"
    return f"{value:g}"


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto positions from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    whole: bool = False  # only whole numbers make sense as ticks

    @staticmethod
    def around(values: Sequence[float], start: float, end: float, zero: bool = False) -> Axis:
        low, high = min(values), max(values)
        low = min(low, 0) if zero else low
        margin = (high - low) * 0.06 if high - low > abs(high) * 1e-9 else abs(high) * 0.1 or 1
        whole = all(isinstance(value, int) for value in values)
        return Axis(max(low - margin, 0) if low >= 0 else low - margin, high + margin, start, end, whole)

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Positions and labels of up to seven round values."""
        least = max((self.high - self.low) / 6, self.whole)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.place(count * step), tick_label(count * step)) for count in counts]


@dataclass
class Series:
    run: int
    points: list[Point]
    name: str = ""  # tells it from the run's other series
    joined: bool = True
    labels: Sequence[str] = ()  # one for each point


@dataclass
class Plot:
    title: str
    unit: str
    x: Axis
    y: Axis
    x_label: str
    series: list[Series]
    left_out: int  # values that are not finite


def plot(title: str, unit: str, x_label: str, series: Iterable[Series], zero: bool = False) -> Plot | None:
    """None if there is nothing to draw."""
    drawn, left_out = [], 0
    for each in series:
        points = [point for point in each.points if all(map(finite, point))]
        left_out += len(each.points) - len(points)
        if points:
            drawn.append(Series(each.run, thin(points), each.name, each.joined, each.labels))
    if not drawn:
        return None
    xs, ys = zip(*(point for each in drawn for point in each.points), strict=True)
    return Plot(title, unit, Axis.around(xs, LEFT, RIGHT), Axis.around(ys, BOTTOM, TOP, zero), x_label, drawn, left_out)


@dataclass(frozen=True)
class Bar:
    run: int
    start: float
    end: float
    value: str
    remark: str = ""


@dataclass
class Bars:
    """Named rows, each with a bar for every run. Positions are percentages."""

    title: str
    unit: str
    axis: Axis
    rows: dict[str, list[Bar]] = field(default_factory=dict)
    from_zero: bool = False  # else a bar is a change, and a dot marks where it ends


def bars(title: str, unit: str, rows: dict[str, list[Bar]], from_zero: bool = False) -> Bars | None:
    rows = {name: row for name, row in rows.items() if row}
    ends = [end for row in rows.values() for bar in row for end in (bar.start, bar.end)]
    return Bars(title, unit, Axis.around(ends, 0, 100), rows, from_zero) if ends else None
