"""One step's values of one metric, thinned out to a bounded number of points that keeps its peaks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

# What may count along the horizontal axis, the finest first.
COUNTERS: Final[Sequence[str]] = (
    "global_step",
    "step",
    "iteration",
    "iter",
    "batch",
    "episode",
    "generation",
    "round",
    "epoch",
)
MOST_STRETCHES: Final = 64
LARGEST_DRAWN: Final = 1e150


class Point(NamedTuple):
    place: int  # among the series' values
    counters: Mapping[str, float]
    value: float  # NaN where it cannot be drawn


@dataclass(slots=True)
class Stretch:
    """Neighbouring values, of which only the extremes are kept."""

    low: Point
    high: Point

    def include(self, point: Point) -> None:
        if math.isnan(self.low.value) or point.value < self.low.value:
            self.low = point
        if math.isnan(self.high.value) or point.value > self.high.value:
            self.high = point


class Series:
    """`rising` are the counters that every value came with, each larger than the one before."""

    def __init__(self, value: float, counters: Mapping[str, float]) -> None:
        self.first = self.last = Point(0, counters, _drawable(value))
        self.latest = value
        self.rising = set(counters)
        self._stretches = [Stretch(self.first, self.first)]
        self._width = 1  # values in a stretch

    def add(self, value: float, counters: Mapping[str, float]) -> None:
        before = self.last
        self.last, self.latest = Point(before.place + 1, counters, _drawable(value)), value
        self.rising = {name for name in self.rising if counters.get(name, -math.inf) > before.counters[name]}
        if self.last.place % self._width:
            self._stretches[-1].include(self.last)
            return
        if len(self._stretches) == MOST_STRETCHES:
            self._stretches, self._width = _halved(self._stretches), 2 * self._width
        self._stretches.append(Stretch(self.last, self.last))

    def points(self, most_stretches: int = MOST_STRETCHES) -> list[Point]:
        stretches = self._stretches
        while len(stretches) > most_stretches:
            stretches = _halved(stretches)
        kept = [self.first, *(point for it in stretches for point in (it.low, it.high)), self.last]
        by_place = {point.place: point for point in kept}
        return [by_place[place] for place in sorted(by_place)]


def _halved(stretches: Sequence[Stretch]) -> list[Stretch]:
    merged = [Stretch(it.low, it.high) for it in stretches[::2]]
    for whole, second in zip(merged, stretches[1::2], strict=False):
        whole.include(second.low)
        whole.include(second.high)
    return merged


def _drawable(value: float) -> float:
    return value if abs(value) <= LARGEST_DRAWN else math.nan
