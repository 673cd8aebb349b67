"""Telling a loss's course from the luck of its batches: a mean along each curve, and a mean across seeds."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eltkit.report.charts import MOST_POINTS, Point

ENOUGH_BATCHES = 50  # a mean of this many needs no more smoothing
WIDEST_REACH = 1 / 8  # the share of a run, to either side of a step, that its mean may cover


class Reading(NamedTuple):
    """A logged loss."""

    step: int
    x: float  # where it is drawn
    loss: float
    batches: int  # that it is the mean of


def moving_mean(readings: Sequence[Reading]) -> list[Point]:
    """Each reading averaged with its nearest neighbours, until the mean holds ENOUGH_BATCHES.

    A loss falls fastest at first, and a wide mean would lift that bend. So no mean reaches further than half its
    own step count to either side, and the first steps stay as they were logged.
    """
    steps = [reading.step for reading in readings]
    sums = [reading.loss * reading.batches for reading in readings]
    totals = [0, *itertools.accumulate(reading.batches for reading in readings)]  # the batches before each reading
    means = []
    for index, reading in enumerate(readings):
        wanted = max(ENOUGH_BATCHES - reading.batches, 0) / 2  # from each side
        start = bisect.bisect_right(totals, totals[index] - wanted) - 1
        stop = bisect.bisect_left(totals, totals[index + 1] + wanted)

        reach = min(reading.step / 2, steps[-1] * WIDEST_REACH)
        start = max(start, bisect.bisect_left(steps, reading.step - reach, hi=index))
        stop = min(stop, bisect.bisect_right(steps, reading.step + reach, lo=index + 1))

        mean = reading.loss if stop - start == 1 else sum(sums[start:stop]) / (totals[stop] - totals[start])
        means.append((reading.x, mean))
    return means


class Spread(NamedTuple):
    lowest: list[Point]
    mean: list[Point]
    highest: list[Point]


def spread(curves: Sequence[Sequence[Point]]) -> Spread:
    """Some curves taken together, over the stretch that all of them cover. Each is read as straight lines."""
    first = max(curve[0][0] for curve in curves)
    last = min(curve[-1][0] for curve in curves)
    xs = sorted({x for curve in curves for x, _ in curve if first <= x <= last})
    xs = xs[:: len(xs) // MOST_POINTS + 1]
    heights = np.array([np.interp(xs, *np.transpose(curve)) for curve in curves])  # [curve, x]

    def points(ys: np.ndarray) -> list[Point]:
        return list(zip(xs, ys.tolist(), strict=True))

    return Spread(points(heights.min(0)), points(heights.mean(0)), points(heights.max(0)))
