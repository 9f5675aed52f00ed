"""Following what a run's steps record, in bounded memory, and choosing the curves that a view shows."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from nbtasks.codec.notes import MetricsBatch
from nbtasks.codec.values import Codec
from nbtasks.core.plan import STARTED
from nbtasks.display.snapshot import Chart, Curve
from nbtasks.display.sweeps.series import COUNTERS, LARGEST_DRAWN, Series
from nbtasks.exceptions import TrustError
from nbtasks.results.metrics import AttemptLog
from nbtasks.store.records import Event

MOST_METRICS: Final = 6
MOST_NAMED: Final = 8  # curves with a letter and a row in the legend
MOST_FAINT: Final = 24  # further curves behind those
MOST_FOLLOWED: Final = 200  # steps that have ended
FAINT_STRETCHES: Final = 16


@dataclass
class StepCurves:
    """Of the step's last attempt that has recorded anything."""

    log: AttemptLog = field(default_factory=AttemptLog)
    series: dict[str, Series] = field(default_factory=dict)


class Curves:
    def __init__(self, codec: Codec) -> None:
        self.steps: dict[int, StepCurves] = {}
        self.metrics: list[str] = []  # in the order in which they first came
        self.has_more_metrics = False
        self.recorded: set[int] = set()  # every step that has, followed or not
        self._codec = codec
        self._recording: set[int] = set()  # as far as the log has been read, their attempts have not ended
        self._named: list[int | None] = [None] * MOST_NAMED

    def add(self, event: Event) -> None:
        with contextlib.suppress(TrustError, ValueError, TypeError):  # the rest of the view needs no secret
            batch = MetricsBatch.unpack(event.data, self._codec)
            step = self.steps.get(event.step) or self.steps.setdefault(event.step, StepCurves())
            self.recorded.add(event.step)
            self._recording.add(event.step)
            attempt = step.log.attempt
            rows = step.log.new_rows(batch)
            if step.log.attempt != attempt:
                step.series = {}
            for row in rows:
                self._add_row(step.series, row)

    def _add_row(self, series: dict[str, Series], row: Mapping[str, Any]) -> None:
        numbers = _numbers_in(row)
        counters = {name: numbers.pop(name) for name in COUNTERS if name in numbers}
        counters = {name: count for name, count in counters.items() if abs(count) <= LARGEST_DRAWN}
        for name, value in numbers.items():
            if name in series:
                series[name].add(value, counters)
                continue
            if name not in self.metrics and len(self.metrics) < MOST_METRICS:
                self.metrics.append(name)
            if name in self.metrics:
                series[name] = Series(value, counters)
            else:
                self.has_more_metrics = True

    def note_states(self, event: Event) -> None:
        if self._recording:
            changes = json.loads(event.data)
            self._recording -= {n for n, state in zip(changes[::2], changes[1::2], strict=True) if state != STARTED}

    def forget_the_rest(self) -> None:
        """Let go of the ended steps that are furthest from being shown."""
        if len(self.steps) - len(self._recording) > 2 * MOST_FOLLOWED:
            ended = self.ranked(self._recording.__contains__)[len(self._recording) :]
            for number in ended[MOST_FOLLOWED:]:
                del self.steps[number]

    # Which are shown

    def falls(self) -> bool:
        """Whether most curves of the first metric go down, as a loss does."""
        curves = [step.series[self.metrics[0]] for step in self.steps.values() if self.metrics[0] in step.series]
        return sum((it.last.value < it.first.value) - (it.last.value > it.first.value) for it in curves) > 0

    def ranked(self, is_running: Callable[[int], bool]) -> list[int]:
        """Running steps, which can still be pruned; then those whose first metric got furthest the way it goes."""
        metric = self.metrics[0] if self.metrics else ""
        sign = 1 if self.metrics and self.falls() else -1

        def rank(number: int) -> tuple[float, int]:
            series = self.steps[number].series.get(metric)
            if is_running(number):
                return -math.inf, number
            if series is None or math.isnan(series.last.value):
                return math.inf, number
            return sign * series.last.value, number

        return sorted(self.steps, key=rank)

    def name(self, chosen: Sequence[int]) -> dict[int, int]:
        """Each step's place in the legend, which it keeps for as long as it is there."""
        self._named = [number if number in chosen else None for number in self._named]
        for number in sorted(chosen):
            if number not in self._named:
                self._named[self._named.index(None)] = number
        return {number: place for place, number in enumerate(self._named) if number is not None}

    def place_of(self, number: int) -> int:
        """For a step that is drawn alone: as in the legend, if it is there."""
        return self._named.index(number) if number in self._named else 0

    def charts(self, places: Mapping[int, int], faint: Sequence[int], labels: Mapping[int, str]) -> list[Chart]:
        """One for each metric of which some step has more than one value."""
        charts = []
        for metric in self.metrics:
            series = {n: self.steps[n].series[metric] for n in [*faint, *places] if metric in self.steps[n].series}
            if not any(it.last.place for it in series.values()):
                continue
            axis = next((name for name in COUNTERS if all(name in it.rising for it in series.values())), None)
            curves = [_curve(n, places.get(n), labels[n], it, axis) for n, it in series.items()]
            charts.append(Chart(metric, axis or "record", curves))
        return charts


def _curve(number: int, place: int | None, label: str, series: Series, axis: str | None) -> Curve:
    points = series.points(FAINT_STRETCHES) if place is None else series.points()
    return Curve(number, place, label, [(it.counters[axis] if axis else it.place, it.value) for it in points])


def _numbers_in(row: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    numbers = {}
    for name, value in row.items():
        if type(value) is float or (type(value) is int and abs(value) <= LARGEST_DRAWN):
            numbers[prefix + name] = value
        elif type(value) is dict:
            numbers.update(_numbers_in(value, f"{prefix}{name}."))
    return numbers
