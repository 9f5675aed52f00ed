"""What is known of a run, kept up to date from its event log. It takes a few bytes a step, and knows no HTML."""

import contextlib
import json
import math
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final

from nbtasks.codec.notes import Progress
from nbtasks.core import plan
from nbtasks.core.plan import QUEUED, STARTED, STATE_NAMES, SUCCESS
from nbtasks.core.reprs import short_name
from nbtasks.display.folding import Box, Folded, fold
from nbtasks.display.words import ENDED, age
from nbtasks.results.reader import Reader
from nbtasks.store import records
from nbtasks.store.records import Event, Record, Run

if TYPE_CHECKING:
    from nbtasks.results.connection import Connection

MARKS: Final = {plan.RAN_AGAIN: "ran again", plan.STALE: "older code", plan.CACHED: "cached"}
_ANY_MARK: Final = sum(MARKS)
KEPT_OUTPUTS: Final = 60


def states_of(connection: "Connection", runs: Sequence[Run]) -> list[str]:
    """Whole runs' states, in the words that steps have."""
    failed = [run for run in runs if run.failed and not run.open]
    heads = connection.store.records_at([(run.id, run.head) for run in failed]) if failed else []
    origins = {run.id: head for run, head in zip(failed, heads, strict=True) if head}
    skipped = [(run, head.cause) for run, head in origins.items() if head.state == plan.SKIPPED and head.cause >= 0]
    for (run_id, _), cause in zip(skipped, connection.store.records_at(skipped) if skipped else [], strict=True):
        origins[run_id] = cause or origins[run_id]
    states = []
    for run in runs:
        if run.open:
            states.append("interrupted" if connection.is_interrupted(run) else "running")
        elif run.id in origins:
            state = connection.reader(run.id).origin(origins[run.id]).state
            states.append({SUCCESS: "done", plan.FAILURE: "failed"}.get(state, "cancelled"))
        else:
            states.append("done")
    return states


def call_text(reader: Reader, record: Record) -> str:
    """The step as its call, without the task's module."""
    return reader.describe(record).replace(record.task, short_name(record.task), 1)


def share_of(told: Progress) -> float | None:
    """How much of its bar is full, whatever numbers the task gave."""
    if told.current is None or not told.total or not math.isfinite(share := told.current / told.total):
        return None
    return min(max(share, 0), 1)


class Labels(dict[int, str]):
    """Each step's call, read when it is first needed."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __missing__(self, number: int) -> str:
        if len(self) > 5000:
            self.clear()
        self[number] = label = call_text(self.reader, self.reader.record(number))
        return label


class Watch:
    def __init__(self, connection: "Connection", run: str) -> None:
        self.connection, self.store, self.reader = connection, connection.store, connection.reader(run)
        self.run = self.reader.info()
        self.state = ""
        self.folded = Folded(Box((), ""), [])
        self.counts: dict[Box, Counter[str]] = {}
        self.states = bytearray()  # by step number
        self.marked: dict[int, set[int]] = {flag: set() for flag in MARKS}
        self.made: dict[int, float] = {}  # when the result that a cache hit gave was made
        self.progress: dict[int, Progress] = {}  # of the steps that are running
        self._first_told: dict[int, tuple[float, float | None]] = {}  # when each was first seen, and how far on
        self.outputs: deque[Event] = deque(maxlen=KEPT_OUTPUTS)
        self.output_count = 0
        self.labels = Labels(self.reader)
        self.resumed = False
        self.revision = 0  # counts its changes, for views that share it
        self._pace_from = self.run.created, 0
        self._cursor = 0
        self._shaped_at = -1  # the cursor at which the steps were last read
        self._reshaped = True
        self._may_reshape = 0.0
        self._marks: dict[Box, str] | None = None

    def advance(self) -> bool:
        """Catch up with the store, and say whether anything has changed."""
        run, before = self.reader.info(), self.state
        news = run.events != self._cursor or self._reshaped or run.status != self.run.status
        self.run = run
        if news or run.open:
            [self.state] = states_of(self.connection, [run])
        if not news and self.state == before:
            return False
        while self._cursor < run.events and (events := self.reader.events_from(self._cursor)):
            self._read(events[: run.events - self._cursor])
        if self._reshaped and (not run.open or time.monotonic() >= self._may_reshape):
            self._read_steps()
        self.counts = {box: self._count(box) for box in self.folded.boxes}
        running = bytes([STARTED])
        self.progress = {n: told for n, told in self.progress.items() if self.states[n : n + 1] == running}
        self._first_told = {n: first for n, first in self._first_told.items() if n in self.progress}
        if not self._pace_from[0]:
            self._pace_from = time.time(), self.ended_count
        self.revision += 1
        return True

    def _read(self, events: list[Event]) -> None:
        returned: list[int] = []
        for position, event in enumerate(events, self._cursor):
            kind, is_new = event.kind, position >= self._shaped_at >= 0
            if kind == records.STATES and is_new:
                returned += self._change_states(json.loads(event.data))
            elif kind in (records.OUTPUT, records.DISPLAY):
                self.outputs.append(event)
                self.output_count += 1
            elif kind == records.PROGRESS:
                self._note_progress(event)
            elif kind in (records.GROWN, records.RESUMED):
                self._reshaped |= is_new
                if kind == records.RESUMED:
                    self.resumed, self._pace_from, self._may_reshape = True, (0, 0), 0
        self._cursor += len(events)
        for number, value in zip(returned, self.store.values(self.run.id, returned) if returned else (), strict=True):
            if value.flags & plan.RAN_AGAIN:
                self._mark(number, plan.RAN_AGAIN)

    def _change_states(self, changes: list[int]) -> list[int]:
        """Returns the steps that went back to their queue: handed back, or lost with their worker."""
        states, size, returned = self.states, len(self.states), []
        for number, state in zip(changes[::2], changes[1::2], strict=True):
            if number < size:  # or else it has only just grown
                if state == QUEUED and states[number] == STARTED:
                    returned.append(number)
                states[number] = state
        return returned

    def _note_progress(self, event: Event) -> None:
        with contextlib.suppress(ValueError, TypeError):
            told = Progress.unpack(event.data, self.reader.codec)
            if told.state == "CACHED" and told.current:
                self.made[event.step] = told.current
                self._mark(event.step, plan.CACHED)
            else:
                self.progress[event.step] = told._replace(meta=b"")
                self._first_told.setdefault(event.step, (time.time(), told.current))

    def _mark(self, number: int, flag: int) -> None:
        self.marked[flag].add(number)
        self._marks = None

    def _read_steps(self) -> None:
        began, cursor = time.monotonic(), self.run.events
        outline = self.reader.outline()
        self.states = states = bytearray(max(outline.steps, default=0) + 1)
        self.marked, self._marks = {flag: set() for flag in MARKS}, None
        shape: Any
        for number, shape in outline.steps.items():
            states[number] = shape.state
            if shape.flags & _ANY_MARK:
                for flag in MARKS:
                    if shape.flags & flag:
                        self.marked[flag].add(number)
        self.labels.clear()
        self.folded = fold(outline, self.run.head, self._arguments)
        self._shaped_at, self._reshaped = cursor, False
        self._may_reshape = began + 20 * (time.monotonic() - began)

    def _arguments(self, number: int) -> Any:
        return self.reader.codec.load_arguments(self.reader.record(number).args, preview=True)

    def _states_of(self, steps: Sequence[int]) -> bytes | bytearray:
        if isinstance(steps, range):
            return self.states[steps.start : steps.stop : steps.step]
        return bytes(map(self.states.__getitem__, steps))

    def name_of(self, state: int) -> str:
        return "interrupted" if state == STARTED and self.state == "interrupted" else STATE_NAMES[state]

    def _count(self, box: Box) -> Counter[str]:
        states = self._states_of(box.steps)
        return Counter({self.name_of(s): states.count(s) for s in range(1, len(STATE_NAMES)) if s in states})

    def steps_in(self, state: int) -> Iterator[int]:
        for box in self.folded.boxes:
            states, at = self._states_of(box.steps), -1
            while (at := states.find(state, at + 1)) >= 0:
                yield box.steps[at]

    @property
    def totals(self) -> Counter[str]:
        """Errbacks count only once they are needed."""
        totals: Counter[str] = Counter()
        for box, counts in self.counts.items():
            totals.update({s: n for s, n in counts.items() if s != "unused" and not (box.on_error and s == "waiting")})
        return totals

    @property
    def ended_count(self) -> int:
        totals = self.totals
        return sum(totals[state] for state in ENDED)

    def pace(self) -> float:
        """Steps ended in a second, since the send or the resume."""
        since, before = self._pace_from
        return max(self.ended_count - before, 0) / max(time.time() - since, 0.01)

    def marks_of(self, number: int) -> str:
        said = {**MARKS, plan.CACHED: f"cached {age(self.made[number])}"} if number in self.made else MARKS
        return ", ".join(said[flag] for flag, steps in self.marked.items() if number in steps)

    def marks(self) -> dict[Box, str]:
        if self._marks is None:
            self._marks = {box: self._marks_in(box) for box in self.folded.boxes if any(self.marked.values())}
        return self._marks

    def _marks_in(self, box: Box) -> str:
        if len(box.steps) == 1:
            return self.marks_of(box.steps[0])
        found = {flag: len(steps.intersection(box.steps)) for flag, steps in self.marked.items() if steps}
        return ", ".join(f"{count:,} {MARKS[flag]}" for flag, count in found.items() if count)

    def seconds_left(self, steps: int, speed: float) -> float:
        """At the run's pace so far, but no less than its slowest running step needs at its own."""
        left = [steps / speed, 1]
        for number, told in self.progress.items():
            since, first = self._first_told.get(number, (0, None))
            if told.total and told.current and first is not None and told.current > first:
                left.append((time.time() - since) * (told.total - told.current) / (told.current - first))
        return max(filter(math.isfinite, left))

    def unserved_queues(self) -> list[str]:
        """Those that have steps of this run ready, and no worker. Local workers serve every queue."""
        if self.run.owner or self.state != "running":
            return []
        waiting = {queue for box, counts in self.counts.items() if counts["queued"] for queue in box.queues}
        waiting = {queue for queue in waiting if not queue.startswith(records.RESERVED)}
        unserved = waiting - records.served_queues(self.store.workers()) if waiting else set()
        return sorted(unserved & self.store.queues().keys()) if unserved else []
