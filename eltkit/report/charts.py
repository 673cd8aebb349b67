"""The geometry of the page's two kinds of chart. It knows nothing of runs, and the template draws it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeGuard

WIDTH = 400  # of a plot's drawing, which the page scales
HEIGHT = 230
LEFT = 50  # the edges of its area for data
RIGHT = 386
TOP = 14
BOTTOM = 192
MARGIN = 0.06  # the share of an axis's values that is left free beyond each end
MOST_POINTS = 600
OPENING = 0.05  # the share of a loss curve that may lie above its chart
LABEL_WIDTH = 24
LABEL_HEIGHT = 11
LABEL_DISTANCE = 40  # a label is not repeated within this distance
Point = tuple[float, float]


def finite(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


# ---- Axes ----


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
    def around(values: Sequence[float], start: float, end: float) -> Axis:
        least = min(values)
        most = max(values)
        is_flat = most - least <= abs(most) * 1e-9
        margin = (abs(most) * 0.1 or 1) if is_flat else (most - least) * MARGIN
        low = least - margin
        if least >= 0:
            low = max(low, 0)
        whole = all(isinstance(value, int) for value in values)
        return Axis(low, most + margin, start, end, whole)

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Positions and labels of up to seven round values."""
        least_step = (self.high - self.low) / 6
        if self.whole:
            least_step = max(least_step, 1)
        power = 10.0 ** math.floor(math.log10(least_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.place(count * step), tick_label(count * step)) for count in counts]


# ---- Plots ----


@dataclass(frozen=True)
class Series:
    """Points of one run, or of several runs together. The stylesheet says how each style looks."""

    runs: Sequence[int]
    points: Sequence[Point]
    name: str = ""  # tells it from the run's other series
    style: Literal["line", "dots", "marked", "batches", "seed", "mean"] = "line"
    labels: Mapping[Point, str] = dataclasses.field(default_factory=dict)
    whiskers: Sequence[tuple[Point, Point]] = ()  # each one's two ends
    band: Sequence[Point] = ()  # the corners of a shaded area


class Label(NamedTuple):
    run: int
    text: str
    x: float  # a position in the drawing
    y: float


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    x_label: str
    x: Axis
    y: Axis
    series: list[Series]
    not_finite: int  # values that were left out for this reason

    @property
    def cut_off(self) -> float | None:
        """The highest value, if it lies above the chart."""
        highest = max(y for series in self.series for _, y in series.points)
        return highest if highest > self.y.high else None

    def position(self, point: Point) -> Point:
        return self.x.place(point[0]), self.y.place(point[1])

    def path(self, points: Iterable[Point]) -> str:
        """The `points` attribute of an SVG shape."""
        return " ".join(f"{x},{y}" for x, y in map(self.position, points))

    @property
    def labels(self) -> list[Label]:
        """The series' labels, but for those that would cover an earlier one, or repeat it close by."""
        placed: list[Label] = []
        for series in self.series:
            for point, text in series.labels.items():
                label = Label(series.runs[0], text, *self.position(point))
                if not any(crowds(label, other) for other in placed):
                    placed.append(label)
        return placed


def crowds(label: Label, other: Label) -> bool:
    across = abs(label.x - other.x)
    down = abs(label.y - other.y)
    overlaps = across < LABEL_WIDTH and down < LABEL_HEIGHT
    repeats = label.text == other.text and math.hypot(across, down) < LABEL_DISTANCE
    return overlaps or repeats


def thin(points: Sequence[Point]) -> list[Point]:
    """About MOST_POINTS at most: the ends, and each stretch's lowest and highest, so that no spike is lost."""
    if len(points) <= MOST_POINTS:
        return list(points)
    heights = [y for _, y in points]
    stretch_size = math.ceil(2 * len(points) / MOST_POINTS)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), stretch_size):
        stretch = range(start, min(start + stretch_size, len(points)))
        kept.add(min(stretch, key=heights.__getitem__))
        kept.add(max(stretch, key=heights.__getitem__))
    return [points[index] for index in sorted(kept)]


def heights_after_opening(series: Sequence[Series]) -> list[float]:
    """The values that a loss's axis must hold. Its first ones are left out if they would flatten all the rest."""
    every = [y for each in series for _, y in each.points]
    ceiling = max(y for each in series for _, y in each.points[round(OPENING * len(each.points)) :])
    room_for_the_rest = ceiling - min(every)
    if max(every) - ceiling < room_for_the_rest / 2:
        return every
    return [y for y in every if y <= ceiling]


def plot(
    title: str,
    caption: str,
    x_label: str,
    series: Iterable[Series],
    y_range: Literal["all", "from zero", "after opening"] = "all",
) -> Plot | None:
    """None if there is nothing to draw."""
    drawn = []
    not_finite = 0
    for each in series:
        points = [(x, y) for x, y in each.points if finite(x) and finite(y)]
        not_finite += len(each.points) - len(points)
        if points:
            drawn.append(dataclasses.replace(each, points=thin(points)))
    if not drawn:
        return None

    xs = [x for each in drawn for x, _ in each.points]
    xs += [x for each in drawn for whisker in each.whiskers for x, _ in whisker]
    ys = [y for each in drawn for _, y in each.points]
    if y_range == "from zero":
        ys += [0, *(y for each in drawn for _, y in each.band)]
    elif y_range == "after opening":
        ys = heights_after_opening(drawn)
    return Plot(title, caption, x_label, Axis.around(xs, LEFT, RIGHT), Axis.around(ys, BOTTOM, TOP), drawn, not_finite)


# ---- Bars ----


@dataclass(frozen=True)
class Bar:
    run: int
    start: float
    end: float
    value: str
    remark: str = ""


@dataclass(frozen=True)
class Bars:
    """Named rows, each with a bar for every run. Positions are percentages."""

    title: str
    caption: str
    axis: Axis
    rows: dict[str, list[Bar]]
    from_zero: bool  # else a bar is a change, and a dot marks where it ends


def bars(title: str, caption: str, rows: Mapping[str, list[Bar]], from_zero: bool = False) -> Bars | None:
    """None if there is nothing to draw."""
    drawn = {name: row for name, row in rows.items() if row}
    if not drawn:
        return None
    ends = [end for row in drawn.values() for bar in row for end in (bar.start, bar.end)]
    return Bars(title, caption, Axis.around(ends, 0, 100), drawn, from_zero)


Chart = Plot | Bars
