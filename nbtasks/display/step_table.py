"""Choosing, searching and sorting a run's steps, and reading one page of them."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, Final

from nbtasks.core import plan
from nbtasks.core.reprs import short_name
from nbtasks.display.drawings.figures import Box, Folded
from nbtasks.display.snapshot import StepPage, StepQuery, StepRow
from nbtasks.display.snapshot_reader import SnapshotReader, seconds_of
from nbtasks.display.step_index import StepIndex, searchable
from nbtasks.display.tracker import MARKS
from nbtasks.display.words import SIGNS, worker_name
from nbtasks.results.arguments import shortened
from nbtasks.store.records import Record

MOST_COLUMNS: Final = 8
MOST_READ_AHEAD: Final = 200_000  # steps; more would hold the view up for what may never be asked
SAMPLE: Final = 12  # steps of each box, which decide the columns


class StepTable:
    def __init__(self, snapshots: SnapshotReader) -> None:
        self._tracker = snapshots.tracker
        self._names = snapshots.argument_names
        self._index = StepIndex(self._tracker, self._names)
        self._folded: Folded | None = None
        self._all_steps: list[int] = []
        self._columns: dict[int | None, dict[str, set[str]]] = {}  # by box

    def prepare(self, query: StepQuery) -> None:
        """Read the listed steps now, so that the first search or sort does not have to."""
        numbers = self._steps_of(self._box(query))
        if len(numbers) <= MOST_READ_AHEAD:
            self._index.update(numbers)

    def page(self, query: StepQuery) -> StepPage:
        box = self._box(query)
        numbers = self._filtered(self._steps_of(box), query)
        columns = self._columns_of(query.box, box)
        numbers = self._sorted(numbers, query, list(columns))
        page = max(min(query.page, (len(numbers) - 1) // query.page_size), 0)
        first = page * query.page_size
        records = self._records(numbers[first : first + query.page_size])
        rows = [self._row(record, columns) for record in records]
        return StepPage(query, box.title if box else "", list(columns), rows, page, len(numbers))

    def _records(self, numbers: Sequence[int]) -> list[Record]:
        reader = self._tracker.reader
        records = reader.steps.records(numbers)
        reader.labeller.read_chains(records)
        return records

    def _box(self, query: StepQuery) -> Box | None:
        boxes = self._tracker.folded.boxes
        if query.box is None or not 0 <= query.box < len(boxes):
            return None
        return boxes[query.box]

    def _steps_of(self, box: Box | None) -> Sequence[int]:
        folded = self._tracker.folded
        if folded is not self._folded:
            self._folded, self._columns = folded, {}
            self._all_steps = sorted(itertools.chain.from_iterable(box.steps for box in folded.boxes))
        if box:
            return box.steps
        return self._all_steps

    # Which steps

    def _filtered(self, numbers: Sequence[int], query: StepQuery) -> Sequence[int]:
        if query.state:
            numbers = self._in_state(numbers, query.state)
        if query.holder:
            index = self._index
            index.update(numbers)
            numbers = [number for number in numbers if index.holders[number] == query.holder]
            numbers = [number for number in numbers if query.since <= index.started[number] <= query.until]
        return self._searched(numbers, searchable(query.text))

    def _in_state(self, numbers: Sequence[int], name: str) -> list[int]:
        tracker, states = self._tracker, self._tracker.states
        wanted = {state for state in range(len(plan.STATE_NAMES)) if tracker.name_of(state) == name}
        return [number for number in numbers if states[number] in wanted]

    def _searched(self, numbers: Sequence[int], text: str) -> Sequence[int]:
        """Steps that match each word: a state, a mark, "#" and a number, or part of the call."""
        for flag, mark in MARKS.items():
            if f" {mark} " in f" {text} ":
                numbers = [number for number in numbers if number in self._tracker.marked[flag]]
                text = text.replace(mark, "")
        for word in text.split():
            if word in SIGNS:
                numbers = self._in_state(numbers, word)
            elif word.startswith("#") and word[1:].isdecimal():
                wanted = int(word[1:12])
                numbers = [wanted] if wanted in numbers else []
            else:
                self._index.update(numbers)
                numbers = self._index.matching(numbers, word)
        return numbers

    # In which order

    def _sorted(self, numbers: Sequence[int], query: StepQuery, columns: list[str]) -> list[int]:
        """Steps with nothing in the column come last, whichever way it is sorted."""
        if not query.sort:
            states = self._tracker.states
            return sorted(numbers, key=lambda number: states[number] != plan.FAILURE)
        if query.sort == "number":
            return sorted(numbers, reverse=query.descending)
        keys = self._sort_keys(numbers, query.sort, columns)
        ordered = sorted(filter(keys.__contains__, numbers), key=keys.__getitem__, reverse=query.descending)
        return ordered + [number for number in numbers if number not in keys]

    def _sort_keys(self, numbers: Sequence[int], sort: str, columns: list[str]) -> Mapping[int, Any]:
        tracker, index = self._tracker, self._index
        if sort == "state":
            names = [tracker.name_of(state) for state in range(len(plan.STATE_NAMES))]
            return {number: names[tracker.states[number]] for number in numbers}
        index.update(numbers)
        if sort == "task":
            return index.tasks
        if sort == "time":
            return index.seconds(numbers)
        if sort == "worker":
            return {number: holder for number, holder in index.holders.items() if holder}
        if not sort.isdecimal() or int(sort) >= len(columns):
            return {}
        return {number: _by_value(text) for number, text in index.columns.get(columns[int(sort)], {}).items()}

    # What is shown of them

    def _columns_of(self, key: int | None, box: Box | None) -> dict[str, set[str]]:
        """The arguments to show, each with some of its values. Of a task whose calls differ, only where."""
        if key not in self._columns:
            boxes = [box] if box else self._tracker.folded.boxes
            numbers = sorted({number for one in boxes for number in _spread(one.steps)})
            values: dict[str, set[str]] = {}
            names_by_task: dict[str, set[str]] = {}
            for record in self._records(numbers):
                for name, text in self._names.columns(record, self._tracker.reader.labeller).items():
                    names_by_task.setdefault(record.task, set()).add(name)
                    values.setdefault(name, set()).add(text)
            varying = [name for name in values if len(values[name]) > 1]
            constant = {name for names in names_by_task.values() if names.isdisjoint(varying) for name in names}
            shown = varying + [name for name in values if name in constant]
            self._columns[key] = {name: values[name] for name in shown[:MOST_COLUMNS]}
        return self._columns[key]

    def _row(self, record: Record, columns: Mapping[str, set[str]]) -> StepRow:
        tracker = self._tracker
        record = tracker.corrected(record)
        arguments = self._names.columns(record, tracker.reader.labeller)
        state, seconds = tracker.name_of(record.state), seconds_of(record)
        if state == "running":
            seconds = time.time() - record.started
        return StepRow(
            number=record.number,
            task=short_name(record.task),
            label=tracker.labels.of(record),
            cells=[shortened(arguments.get(name, ""), others) for name, others in columns.items()],
            state=state,
            marks=tracker.marks_of(record.number),
            seconds=seconds,
            worker=worker_name(record.holder),
        )


def _spread(steps: Sequence[int]) -> list[int]:
    """The first few, and some from all over: a grid's first parameter changes only slowly."""
    return [*steps[:SAMPLE], *steps[:: max(len(steps) // SAMPLE, 1)], *steps[-1:]]


def _by_value(text: str) -> tuple[float, str]:
    """Numbers by their size, and then the rest by its text."""
    try:
        number = float(text)
    except ValueError:
        return math.inf, text
    if math.isnan(number):
        return math.inf, text
    return number, ""
