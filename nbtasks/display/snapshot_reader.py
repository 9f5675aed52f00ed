"""Taking snapshots of a run, of one step and of the timeline. All that a view needs from the store is read here."""

import itertools
import re
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Final, TypeVar

from nbtasks.codec.errors import StoredError
from nbtasks.codec.values import Codec
from nbtasks.core import needs, plan
from nbtasks.core.calls import read_call
from nbtasks.core.diversion import advice_on_interruption
from nbtasks.core.reprs import short_name
from nbtasks.core.run_context import read_context
from nbtasks.display import estimates, previews
from nbtasks.display.snapshot import (
    Bundle,
    Chart,
    CurvesSnapshot,
    Failure,
    Lane,
    LegendRow,
    OutputBlock,
    RunningStep,
    RunSnapshot,
    Span,
    StepSnapshot,
    TimelineSnapshot,
)
from nbtasks.display.step_arguments import ArgumentNames
from nbtasks.display.sweeps.curves import MOST_FAINT, MOST_NAMED, Curves
from nbtasks.display.tracker import RunTracker
from nbtasks.display.words import ENDED, worker_name
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.why import read_explanation
from nbtasks.store.pieces import pieces
from nbtasks.store.records import ATTEMPT, DISPLAY, METRICS, OUTPUT, PEAK_MEMORY, WHY, Event, Record, is_reserved

T = TypeVar("T")

MOST_RUNNING: Final = 32
MOST_FAILURES: Final = 5
MOST_REASONS: Final = 5
MOST_LANES: Final = 40
MOST_SPANS: Final = 135  # that can be told apart in a lane
LARGEST_SAVED_TIMELINE: Final = 2000  # steps
PIECE: Final = 2000
CURVES_EVERY: Final = 0.5  # seconds, while the run goes on
_HAVE_RUN: Final = (plan.STARTED, plan.SUCCESS, plan.FAILURE, plan.REVOKED, plan.PRUNED)
_CELL_FILE: Final = re.compile(r'File "[^"\n]*ipykernel_\d+[/\\]\d+\.py"')


def attempts_of(record: Record) -> int:
    earlier = record.retries + record.losses
    if record.started and record.state >= plan.STARTED:
        return earlier + 1
    return earlier


def seconds_of(record: Record) -> float | None:
    """How long a step that has ended ran."""
    if record.started and record.state > plan.STARTED:
        return record.ended - record.started
    return None


def queue_of(record: Record) -> str:
    """The one that it was routed to, also if another system took it from there."""
    if is_reserved(record.queue):
        return read_call(record.call).routed_to or record.queue
    return record.queue


def peaks_in(events: Iterable[Event]) -> dict[int, int]:
    """By step, the peak memory of its last attempt that was measured."""
    return {event.step: int(event.data) for event in events if event.kind == PEAK_MEMORY and event.data.isdigit()}


class SnapshotReader:
    """Follows a handle's run. What is dear to read is kept until it changes."""

    def __init__(self, handle: AsyncResult[Any], tracker: RunTracker | None = None) -> None:
        connection, run, self.number = reference_of(handle).place
        self.handle = handle
        self.tracker = tracker or RunTracker(connection, run)
        self.argument_names = ArgumentNames(self.tracker.reader, handle.app.tasks)
        self._kept: dict[str, tuple[Hashable, Any]] = {}

    def _keep(self, name: str, key: Hashable, read: Callable[[], T]) -> T:
        key = key, self.tracker.resumes
        if name not in self._kept or self._kept[name][0] != key:
            self._kept[name] = key, read()
        value: T = self._kept[name][1]
        return value

    def _records(self, numbers: Sequence[int]) -> list[Record]:
        if not numbers:
            return []
        return list(map(self.tracker.corrected, self.tracker.reader.steps.records(numbers)))

    def _labelled(self, numbers: Sequence[int]) -> list[Record]:
        """Records whose labels then cost no further read."""
        records = self._records(numbers)
        self.tracker.reader.labeller.read_chains(records)
        return records

    # The run

    def run(self, with_results: bool = True) -> RunSnapshot:
        """Catch up with the store. Without `with_results`, no output and no value is loaded."""
        self.tracker.advance()
        return self.current(with_results)

    def current(self, with_results: bool) -> RunSnapshot:
        """As far as the tracker has got."""
        tracker = self.tracker
        run, running = tracker.run, self._running()
        failed = tuple(itertools.islice(tracker.steps_in(plan.FAILURE), MOST_FAILURES))
        hits = tracker.marked[plan.CACHED]
        sent = seconds = result = result_of = None
        output: Sequence[OutputBlock] = ()
        if not tracker.resumes:
            sent = run.created
            if not run.open:
                seconds = run.updated - run.created
        if with_results:
            output = self._keep("output", tracker.output_count, self._latest_output)
            result = self._keep("result", (tracker.state_of(self.number), run.total), self._result)
            if self.number != run.head:
                result_of = tracker.labels[self.number]
        return RunSnapshot(
            id=run.id,
            name=run.name,
            state=tracker.state,
            taken=time.time(),
            sent=sent,
            seconds=seconds,
            is_local=bool(run.owner),
            can_detach=bool(run.owner) and not read_context(run.context).reserved,
            is_detached=read_context(run.context).detached,
            lost_system=advice_on_interruption(run.context),
            can_resume=tracker.state in ("interrupted", "in doubt") or bool(run.failed and not run.open),
            folded=tracker.folded,
            counts=tracker.counts,
            marks=tracker.marks(),
            totals=tracker.totals,
            ended=tracker.ended_count,
            rate=tracker.rate(),
            seconds_left=self._seconds_left(running),
            running=running,
            failures=self._keep("failures", failed, lambda: list(map(self._failure, self._records(failed)))),
            unserved_queues=tracker.unserved_queues,
            held_up_by=self._held_up_by(),
            needs_waits=tracker.needs_waits,
            lost_workers=sorted({worker_name(holder).rpartition("/")[0] for holder in tracker.lost_steps.values()}),
            stale_steps=len(tracker.marked[plan.STALE]),
            cache_hits=len(hits),
            oldest_hit=min((made for number, made in tracker.cached_at.items() if number in hits), default=None),
            curves=self._keep("curves", self._curves_version(), self._curves),
            output=output,
            output_is_whole=tracker.output_count == len(tracker.outputs),
            result=result,
            result_of=result_of,
        )

    def _running(self) -> list[RunningStep]:
        """Those that report progress are preferred."""
        tracker = self.tracker
        if tracker.state != "running":
            return []
        started = itertools.islice(tracker.steps_in(plan.STARTED), MOST_RUNNING)
        numbers = list(dict.fromkeys(itertools.chain(tracker.progress, started)))[:MOST_RUNNING]
        records = self._labelled(sorted(set(numbers) - tracker.lost_steps.keys()))
        return [self._running_step(record) for record in records if record.state == plan.STARTED]

    def _running_step(self, record: Record) -> RunningStep:
        label, seconds = self.tracker.labels.of(record), max(time.time() - record.started, 0)
        told = self.tracker.progress.get(record.number)
        if told is None:
            return RunningStep(record.number, label, seconds)
        remark = told.label
        if not remark and told.state != "PROGRESS":
            remark = told.state
        return RunningStep(record.number, label, seconds, told.current, told.total, remark, has_reported=True)

    def _held_up_by(self) -> list[str]:
        tracker = self.tracker
        if tracker.state != "running":
            return []
        pending = [told.label for told in tracker.progress.values() if told.state == "PENDING"]
        reasons = dict.fromkeys(filter(None, [*tracker.queued_elsewhere.values(), *pending]))
        return list(reasons)[:MOST_REASONS]

    def _seconds_left(self, running: Sequence[RunningStep]) -> float | None:
        tracker = self.tracker
        totals = tracker.totals
        if tracker.state != "running" or tracker.unserved_queues or tracker.lost_steps:
            return None
        if any(wait.is_hopeless for wait in tracker.needs_waits):
            return None
        if totals["delayed"] and not (totals["running"] or totals["queued"]):
            return None
        busy_tasks = {box.task for box, counts in tracker.counts.items() if counts["running"]}
        alike = 0
        for box, counts in tracker.counts.items():
            if box.task in busy_tasks and not box.on_error:
                alike += sum(count for state, count in counts.items() if state not in ENDED and state != "running")
        others = max(totals.total() - tracker.ended_count - totals["running"] - alike, 0)
        return estimates.seconds_left(running, totals["running"], alike, others, tracker.rate())

    def _failure(self, record: Record) -> Failure:
        reader = self.tracker.reader
        origin = reader.origin(record)
        label, stored = self.tracker.labels.of(origin), reader.stored_error(origin)
        if stored is None:
            return Failure(origin.number, label, reader.summary(origin), "")
        return Failure(origin.number, label, stored.summary, _CELL_FILE.sub("Cell", stored.text.rstrip()))

    def _latest_output(self) -> list[OutputBlock]:
        return previews.output_blocks(self.tracker.reader, self.tracker.outputs, self.tracker.labels, 2000)

    def _result(self) -> Bundle | None:
        """Not before the drawing shows its step as done, though the store may be further on."""
        record = self.tracker.reader.record(self.number)
        if record.state != plan.SUCCESS or self.tracker.state_of(self.number) != plan.SUCCESS:
            return None
        return previews.result_bundle(self.tracker.reader, record)

    # Curves

    def _curves_version(self) -> Hashable:
        if self.tracker.state in ("running", "stalled"):
            return "at", time.monotonic() // CURVES_EVERY
        return self.tracker.revision

    def _curves(self) -> CurvesSnapshot | None:
        tracker, curves = self.tracker, self.tracker.curves
        if not curves.metrics:
            return None
        ranked = curves.ranked(lambda number: tracker.state_of(number) == plan.STARTED)
        shown = [number for number in ranked if curves.steps[number].series and tracker.state_of(number)]
        shown = shown[: MOST_NAMED + MOST_FAINT]
        if not shown:  # a resume can take steps out
            return None
        places = curves.name(shown[:MOST_NAMED])
        records = {record.number: record for record in self._labelled(shown)}
        labels = {number: tracker.labels.of(record) for number, record in records.items()}
        legend = []
        for number, place in places.items():
            series, state = curves.steps[number].series, tracker.name_of(tracker.state_of(number))
            latest = [series[metric].latest if metric in series else None for metric in curves.metrics]
            legend.append(LegendRow(number, place, labels[number], state, latest, self._can_prune(records[number])))
        return CurvesSnapshot(
            run=tracker.run.id,
            metrics=list(curves.metrics),
            charts=curves.charts(places, sorted(shown[MOST_NAMED:]), labels),
            legend=legend,
            steps=sum(1 for number in curves.recorded if tracker.state_of(number)),
            falls=curves.falls(),
            has_more_metrics=curves.has_more_metrics,
        )

    def _can_prune(self, record: Record) -> bool:
        """Whether it is a member's, and would run now or at a resume."""
        if record.state in (plan.SUCCESS, plan.UNUSED, plan.PRUNED) or record.flags & plan.TO_PRUNE:
            return False
        if read_call(record.call).join != plan.NO_STEP:
            return True
        dependencies = self.tracker.dependencies
        return dependencies is not None and dependencies.member_served_by(record.number) is not None

    def _charts_of(self, number: int, notes: Sequence[Event]) -> list[Chart]:
        curves = self.tracker.curves
        if number not in curves.steps:
            curves = Curves(self.tracker.reader.codec)
            for note in notes:
                if note.kind == METRICS:
                    curves.add(note)
        if number not in curves.steps:
            return []
        return curves.charts({number: self.tracker.curves.place_of(number)}, [], self.tracker.labels)

    # One step

    def step(self, number: int) -> StepSnapshot:
        tracker, reader = self.tracker, self.tracker.reader
        record, notes = tracker.corrected(reader.record(number)), reader.notes([number])
        printed = [note for note in notes if note.kind in (OUTPUT, DISPLAY)]
        state, seconds = tracker.name_of(record.state), seconds_of(record)
        due_in = result = failure = None
        if state == "running":
            seconds = time.time() - record.started
        elif record.state == plan.DELAYED:
            due_in = record.due - time.time()
        elif record.state == plan.SUCCESS:
            result = self._keep("step's result", number, lambda: previews.result_bundle(reader, record))
        elif record.state in (plan.FAILURE, plan.SKIPPED):
            failure = self._failure(record)
        return StepSnapshot(
            number=number,
            id=reader.id_of(record),
            run=reader.run,
            label=tracker.labels.of(record),
            state=state,
            task=record.task,
            arguments=self._keep("arguments", number, lambda: self.argument_names.in_full(record, reader)),
            queue=queue_of(record),
            priority=record.priority,
            worker=worker_name(record.holder),
            attempts=attempts_of(record),
            due_in=due_in,
            started=record.started or None,
            seconds=seconds,
            marks=tracker.marks_of(number),
            explanation=self._explanation(record, notes, reader.codec),
            earlier_errors=[StoredError(note.data, reader.codec).summary for note in notes if note.kind == ATTEMPT],
            can_prune=self._can_prune(record),
            charts=self._charts_of(number, notes),
            output=previews.output_blocks(reader, printed, tracker.labels, 50_000),
            result=result,
            failure=failure,
            needs=needs.describe(read_call(record.call).needs or {}),
            peak_memory=peaks_in(notes).get(number),
        )

    def _explanation(self, record: Record, notes: Sequence[Event], codec: Codec) -> str:
        """The text under "Why" in a step's details."""
        lines = [str(read_explanation(note.data, codec)) for note in notes if note.kind == WHY][-1:]
        if record.flags & plan.STALE:
            lines.append("It ran other code or data than its sender has: a resume kept it, or its worker has its own.")
        if record.flags & plan.TO_PRUNE:
            lines.append("It is part of a member that was pruned, so a resume does not run it again.")
        if record.flags & plan.RAN_AGAIN:
            lines.append("Its worker was lost, so it was started again.")
        return "\n".join(lines)

    # The timeline

    def timeline(self) -> TimelineSnapshot:
        by_holder = self._spans_by_holder()
        everything = list(itertools.chain.from_iterable(by_holder.values()))
        start = min((span.start for span in everything), default=0)
        seconds = max(max((span.end for span in everything), default=0) - start, 1e-4)
        holders = sorted(by_holder, key=lambda holder: (len(holder), holder))[:MOST_LANES]
        lanes = [Lane(it, worker_name(it), _merged(by_holder[it], seconds / MOST_SPANS)) for it in holders]
        alone = {span.number: span for lane in lanes for span in lane.spans if span.count == 1}
        for record in self._labelled(list(alone)):
            alone[record.number].label = self.tracker.labels.of(record)
        return TimelineSnapshot(start, seconds, lanes, len(by_holder) - len(lanes))

    def timeline_to_save(self) -> TimelineSnapshot | None:
        """A saved copy has one once the run has ended, unless it is large."""
        if self.tracker.run.open or not 1 < self.tracker.totals.total() <= LARGEST_SAVED_TIMELINE:
            return None
        return self.timeline()

    def _spans_by_holder(self) -> dict[str, list[Span]]:
        tracker = self.tracker
        now = time.time() if tracker.state == "running" else tracker.run.updated
        numbers = [number for state in _HAVE_RUN for number in tracker.steps_in(state)]
        spans: dict[str, list[Span]] = {}
        for some in pieces(numbers, PIECE):
            for step in self._records(some):
                if step.holder and step.started and not step.flags & plan.NO_CODE:
                    end = step.ended if step.state > plan.STARTED else now
                    state, task = tracker.name_of(step.state), short_name(step.task)
                    span = Span(step.started, max(end, step.started), state, task, step.number)
                    spans.setdefault(step.holder, []).append(span)
        return spans


def _merged(spans: Iterable[Span], shortest: float) -> list[Span]:
    """Neighbours that are too short to see become one, so a lane's size is bounded by its pixels."""
    merged: list[Span] = []
    growing: dict[str, Span] = {}  # by state
    for span in sorted(spans, key=lambda span: span.start):
        last = growing.get(span.state)
        if span.end - span.start >= shortest:
            growing.clear()
            merged.append(span)
        elif last and span.start - last.end < shortest:
            last.end = max(last.end, span.end)
            last.count += 1
            if last.label != span.label:
                last.label = "steps"
        else:
            growing[span.state] = span
            merged.append(span)
    return merged
