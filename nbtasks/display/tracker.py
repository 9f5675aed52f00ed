"""Following a run through its event log, at a few bytes a step."""

import json
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, cast

from nbtasks.codec.notes import Progress
from nbtasks.codec.values import Codec
from nbtasks.core import plan
from nbtasks.core.plan import QUEUED, STARTED, STATE_NAMES, SUCCESS
from nbtasks.core.reprs import short_name
from nbtasks.core.run_context import read_context
from nbtasks.display.drawings.figures import Box, Folded
from nbtasks.display.drawings.folding import fold
from nbtasks.display.sweeps.curves import Curves
from nbtasks.display.words import ENDED, age
from nbtasks.remote import starts
from nbtasks.results.arguments import Arguments
from nbtasks.results.connection import Connection
from nbtasks.results.dependencies import Dependencies, is_graph
from nbtasks.results.labels import shown_arguments_of
from nbtasks.results.needs_waits import NeedsWait, StepsWithNeeds, explain_wait, steps_with_needs
from nbtasks.results.outline import Outline
from nbtasks.results.reader import Reader
from nbtasks.results.stored_steps import CachedSteps
from nbtasks.store import records
from nbtasks.store.pieces import pieces
from nbtasks.store.records import HELD, Event, Record, Run, Shape

MARKS: Final = {plan.RAN_AGAIN: "ran again", plan.STALE: "older code", plan.CACHED: "cached"}
_ANY_MARK: Final = sum(MARKS)
KEPT_OUTPUTS: Final = 60
KEPT_LABELS: Final = 5000
MOST_NEEDS_WAITS: Final = 5
CHECK_WORKERS_EVERY: Final = 1.0


def states_of(connection: Connection, runs: Sequence[Run]) -> list[str]:
    """Whole runs' states, in the words that steps have."""
    origins = _origins(connection, [run for run in runs if run.failed and not run.open])
    states = []
    for run in runs:
        if connection.is_interrupted(run):
            states.append("in doubt" if run.status == HELD else "interrupted")
        elif run.open:
            states.append("running")
        elif run.id in origins:
            state = connection.reader(run.id).origin(origins[run.id]).state
            states.append({SUCCESS: "done", plan.FAILURE: "failed"}.get(state, "cancelled"))
        else:
            states.append("done")
    return states


def _origins(connection: Connection, runs: Sequence[Run]) -> dict[str, Record]:
    """Each run's head or, if that was skipped, the step that is the cause. It takes two round trips."""
    if not runs:
        return {}
    heads = connection.store.records_at([(run.id, run.head) for run in runs])
    origins = {run.id: head for run, head in zip(runs, heads, strict=True) if head}
    skipped = [(run, head.cause) for run, head in origins.items() if head.state == plan.SKIPPED and head.cause >= 0]
    if skipped:
        for (run_id, _), cause in zip(skipped, connection.store.records_at(skipped), strict=True):
            origins[run_id] = cause or origins[run_id]
    return origins


def short_label(reader: Reader, record: Record) -> str:
    """The step's label, without its task's module."""
    return reader.label(record).replace(record.task, short_name(record.task), 1)


class Labels(dict[int, str]):
    """Each step's label, read when it is first needed."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __missing__(self, number: int) -> str:
        return self.of(self.reader.record(number))

    def of(self, record: Record) -> str:
        if record.number not in self:
            if len(self) > KEPT_LABELS:
                self.clear()
            self[record.number] = short_label(self.reader, record)
        return self[record.number]


class StoredCalls:
    """What a drawing reads of single steps."""

    def __init__(self, steps: CachedSteps, codec: Codec) -> None:
        self._steps = steps
        self._codec = codec

    def arguments(self, numbers: Sequence[int]) -> list[Arguments]:
        return [shown_arguments_of(record, self._codec) for record in self._steps.records(numbers)]

    def floor(self, number: int) -> int:
        return self._steps.records([number])[0].floor


class RunTracker:
    """Views that share one hold its `lock` while they use it."""

    def __init__(self, connection: Connection, run: str) -> None:
        self.connection = connection
        self.store = connection.store
        self.reader = connection.reader(run)
        self.lock = threading.RLock()
        self.run = self.reader.info()
        self.state = ""
        self.folded = Folded(Box((), ""), [])
        self.counts: dict[Box, Counter[str]] = {}
        self.states = bytearray()  # by step number
        self.marked: dict[int, set[int]] = {flag: set() for flag in MARKS}
        self.cached_at: dict[int, float] = {}  # when the result that a cache hit gave was made
        self.progress: dict[int, Progress] = {}  # of the steps that are running
        self.queued_elsewhere: dict[int, str] = {}  # claimed for another system and not started, with why if known
        self._started_elsewhere: dict[int, float] = {}  # when, for those that are running there
        self.outputs: deque[Event] = deque(maxlen=KEPT_OUTPUTS)
        self.output_count = 0
        self.curves = Curves(self.reader.codec)
        self.labels = Labels(self.reader)
        self.unserved_queues: list[str] = []
        self.needs_waits: list[NeedsWait] = []
        self._with_needs: dict[StepsWithNeeds, list[int]] = {}
        self.lost_steps: dict[int, str] = {}  # with the executor that holds each
        self.resumes = 0
        self.revision = 0  # counts its changes
        self._rate_from: tuple[float, int] | None = (self.run.created, 0)  # a time, and the steps ended by then
        self._cursor = 0
        self._steps_read_at = -1  # the cursor at which the steps were last read
        self._must_read_steps = True
        self._next_steps_read = 0.0
        self._next_workers_check = 0.0
        self._marks: dict[Box, str] | None = None
        self._graph: Outline | None = None
        self._dependencies: Dependencies | None = None

    def advance(self) -> bool:
        """Catch up with the store, and say whether anything has changed."""
        run = self.reader.info()
        before = self.state, self.unserved_queues, self.needs_waits, self.lost_steps
        has_news = run.events != self._cursor or self._must_read_steps or run.status != self.run.status
        self.run = run
        is_due = time.monotonic() >= self._next_workers_check
        if is_due:
            self._next_workers_check = time.monotonic() + CHECK_WORKERS_EVERY
        if has_news or run.open:
            [self.state] = states_of(self.connection, [run])
        if has_news:
            self._read_log()
        self._check_leases(is_due)
        if has_news or self.state != before[0]:  # the state also decides what a started step is called
            self._count()
        if self.state not in ("running", "stalled"):
            self.unserved_queues, self.needs_waits = [], []
        elif is_due:
            self.unserved_queues = self._find_unserved_queues()
            self.needs_waits = self._find_needs_waits()
        if not has_news and before == (self.state, self.unserved_queues, self.needs_waits, self.lost_steps):
            return False
        if self._rate_from is None:
            self._rate_from = time.time(), self.ended_count
        self.revision += 1
        return True

    # The log

    def _read_log(self) -> None:
        while self._cursor < self.run.events:
            events = self.reader.events_from(self._cursor)
            if not events:
                break
            self._apply(events[: self.run.events - self._cursor])
        if self._must_read_steps and (not self.run.open or time.monotonic() >= self._next_steps_read):
            self._read_steps()
        self._count_unstarted_as_queued()
        self.progress = {number: told for number, told in self.progress.items() if self.state_of(number) == STARTED}

    def _apply(self, events: list[Event]) -> None:
        returned: list[int] = []
        for position, event in enumerate(events, self._cursor):
            is_new = position >= self._steps_read_at >= 0
            if event.kind == records.STATES:
                self.curves.note_states(event)
                if is_new:
                    returned += self._change_states(json.loads(event.data))
                self._forget_starts(event)
            elif event.kind in (records.OUTPUT, records.DISPLAY):
                self.outputs.append(event)
                self.output_count += 1
            elif event.kind == records.PROGRESS:
                self._note_progress(event)
            elif event.kind == records.METRICS:
                self.curves.add(event)
            elif event.kind == records.GROWN:
                self._must_read_steps |= is_new
            elif event.kind == records.RESUMED:
                self._must_read_steps |= is_new
                self.resumes += 1
                self._rate_from = None
                self._next_steps_read = 0
        self._cursor += len(events)
        self.curves.forget_the_rest()
        if returned:
            for number, value in zip(returned, self.store.values(self.run.id, returned), strict=True):
                if value.flags & plan.RAN_AGAIN:
                    self._mark(number, plan.RAN_AGAIN)

    def _change_states(self, changes: list[int]) -> list[int]:
        """Returns the steps that went back to their queue: handed back, or lost with their worker."""
        states, size, returned = self.states, len(self.states), []
        for number, state in zip(changes[::2], changes[1::2], strict=True):
            if number < size:  # or else it has only just grown
                if state == QUEUED and (states[number] == STARTED or number in self.queued_elsewhere):
                    returned.append(number)
                states[number] = state
        return returned

    def _count_unstarted_as_queued(self) -> None:
        if not read_context(self.run.context).diversion:
            return
        claimed = set(self.steps_in(STARTED)) - self._started_elsewhere.keys()
        unknown = sorted(claimed - self.queued_elsewhere.keys())
        for numbers in pieces(unknown):  # each time, since a retry can move a step to or from the other system
            for record in self.reader.steps.records(numbers):
                if starts.are_reported(record.queue):
                    self.queued_elsewhere[record.number] = ""
        for number in claimed & self.queued_elsewhere.keys():
            self.states[number] = QUEUED

    def _forget_starts(self, changes: Event) -> None:
        if self.queued_elsewhere or self._started_elsewhere:
            for number in json.loads(changes.data)[::2]:
                self.queued_elsewhere.pop(number, None)
                self._started_elsewhere.pop(number, None)

    def _note_start(self, number: int, when: float) -> None:
        self._started_elsewhere[number] = when
        if self.queued_elsewhere.pop(number, None) is not None and self.state_of(number) == QUEUED:
            self.states[number] = STARTED

    def _note_progress(self, event: Event) -> None:
        try:
            told = Progress.unpack(event.data, self.reader.codec)
        except (ValueError, TypeError):
            return
        started = starts.start_time(told)
        if started:
            self._note_start(event.step, started)
        elif starts.is_queued(told):
            self.queued_elsewhere[event.step] = told.label
        elif told.state == "CACHED" and told.current:
            self.cached_at[event.step] = told.current
            self._mark(event.step, plan.CACHED)
        else:
            self.progress[event.step] = told._replace(meta=b"")

    def _read_steps(self) -> None:
        began = time.monotonic()
        outline = self.reader.outline()
        self.states = states = bytearray(max(outline.steps, default=0) + 1)
        self.marked = {flag: set() for flag in MARKS}
        self._marks = None
        shape: Any
        for number, shape in outline.steps.items():
            states[number] = shape.state
            if shape.flags & _ANY_MARK:
                for flag in MARKS:
                    if shape.flags & flag:
                        self.marked[flag].add(number)
        self._with_needs = steps_with_needs(cast(Mapping[int, Shape], outline.steps))
        self._graph, self._dependencies = outline if is_graph(outline) else None, None
        self.labels.clear()
        steps = CachedSteps(self.store, self.run.id)
        self.folded = fold(outline, self.run.head, StoredCalls(steps, self.reader.codec))
        self._steps_read_at = self.run.events
        self._must_read_steps = False
        self._next_steps_read = began + 20 * (time.monotonic() - began)  # a run that keeps growing must not hog it

    @property
    def dependencies(self) -> Dependencies | None:
        """None unless the run is a graph."""
        if self._graph and not self._dependencies:
            self._dependencies = Dependencies(self._graph, self.run.head)
        return self._dependencies

    # Workers

    def _check_leases(self, is_due: bool) -> None:
        """A run is stalled when lost workers hold all of its started steps."""
        if self.state != "running":
            self.lost_steps = {}
        elif is_due or self.lost_steps:
            self.lost_steps = self.connection.lost_steps(self.run.id)
        if self.lost_steps and all(number in self.lost_steps for number in self.steps_in(STARTED)):
            self.state = "stalled"

    def _find_unserved_queues(self) -> list[str]:
        """Those that have steps of this run ready, and no worker. Local workers serve every queue."""
        if self.run.owner:
            return []
        queues = {queue for box, counts in self.counts.items() if counts["queued"] for queue in box.queues}
        queues = {queue for queue in queues if not queue.startswith(records.RESERVED)}
        if queues:
            queues -= records.served_queues(self.store.workers())
        if queues:
            queues &= self.store.queues().keys()
        return sorted(queues)

    def _find_needs_waits(self) -> list[NeedsWait]:
        queued = [steps for steps, numbers in self._with_needs.items() if QUEUED in self._states_in(numbers)]
        workers = self.store.workers() if queued else []
        return list(filter(None, (explain_wait(steps, self.run.owner, workers) for steps in queued[:MOST_NEEDS_WAITS])))

    # States

    def state_of(self, number: int) -> int:
        if number >= len(self.states):
            return plan.STAGED
        return self.states[number]

    def corrected(self, record: Record) -> Record:
        """A step that another system has is queued until it starts there, and its clock runs from then."""
        record = starts.corrected(record, self.reader.codec)
        if record.state == STARTED and record.number in self._started_elsewhere:
            return record._replace(started=self._started_elsewhere[record.number])
        return record

    def name_of(self, state: int) -> str:
        if state == STARTED and self.state in ("interrupted", "stalled"):
            return self.state
        return STATE_NAMES[state]

    def _states_in(self, steps: Sequence[int]) -> bytes | bytearray:
        if isinstance(steps, range):
            return self.states[steps.start : steps.stop : steps.step]
        return bytes(map(self.states.__getitem__, steps))

    def _count(self) -> None:
        self.counts = {}
        for box in self.folded.boxes:
            states = self._states_in(box.steps)
            present = [state for state in range(plan.WAITING, len(STATE_NAMES)) if state in states]
            self.counts[box] = Counter({self.name_of(state): states.count(state) for state in present})

    def steps_in(self, state: int) -> Iterator[int]:
        for box in self.folded.boxes:
            states = self._states_in(box.steps)
            place = states.find(state)
            while place >= 0:
                yield box.steps[place]
                place = states.find(state, place + 1)

    @property
    def totals(self) -> Counter[str]:
        """Errbacks count only once they are needed."""
        totals: Counter[str] = Counter()
        for box, counts in self.counts.items():
            for state, count in counts.items():
                if state != "unused" and not (box.on_error and state == "waiting"):
                    totals[state] += count
        return totals

    @property
    def ended_count(self) -> int:
        totals = self.totals
        return sum(totals[state] for state in ENDED)

    def rate(self) -> float:
        """Steps ended in a second, since the send or the resume."""
        if self._rate_from is None:
            return 0
        since, ended_before = self._rate_from
        return max(self.ended_count - ended_before, 0) / max(time.time() - since, 0.01)

    # Marks

    def _mark(self, number: int, flag: int) -> None:
        self.marked[flag].add(number)
        self._marks = None

    def marks_of(self, number: int) -> str:
        names = dict(MARKS)
        if number in self.cached_at:
            names[plan.CACHED] = f"cached {age(self.cached_at[number])}"
        return ", ".join(names[flag] for flag, steps in self.marked.items() if number in steps)

    def marks(self) -> dict[Box, str]:
        if not any(self.marked.values()):
            return {}
        if self._marks is None:
            self._marks = {box: self._marks_in(box) for box in self.folded.boxes}
        return self._marks

    def _marks_in(self, box: Box) -> str:
        if len(box.steps) == 1:
            return self.marks_of(box.steps[0])
        found = {flag: len(steps.intersection(box.steps)) for flag, steps in self.marked.items() if steps}
        return ", ".join(f"{count:,} {MARKS[flag]}" for flag, count in found.items() if count)
