"""A run as HTML: the same in a live view and in the copy that a saved notebook keeps."""

import enum
import itertools
import shlex
import time
from collections import Counter
from collections.abc import Callable
from typing import Final

from nbtasks.core import plan
from nbtasks.display import values, words
from nbtasks.display.markup import Html, heading, join, notice, section, sturdy, table, tag
from nbtasks.display.painting import Drawing
from nbtasks.display.timeline import timeline
from nbtasks.display.watch import Watch, share_of
from nbtasks.display.words import SIGNS, counted, signed
from nbtasks.exceptions import NotSentError
from nbtasks.store.records import Record

SHOWN_RUNNING: Final = 6
SHOWN_FAILURES: Final = 5
SLOW: Final = 2.0  # seconds after which a step with no bar is listed as running
GAP: Final = tag("span.gap", " · ")  # shows only where the style sheet is lost
SAVED_TIMELINE: Final = 2000  # steps


class Extent(enum.Enum):
    WHOLE = enum.auto()
    WAITING = enum.auto()  # the cell itself shows the output, and the value or the error
    BRIEF = enum.auto()  # and another cell has the drawing


def pill(state: str) -> Html:
    return tag(f"span.pill.{state}", signed(state))


def bar(counts: Counter[str], total: float) -> Html:
    shown = [state for state in ("done", "failed", "cancelled", "skipped", "running") if counts[state]]
    parts = [tag(f"span.{state}", style=f"width:{100 * counts[state] / total:.1f}%") for state in shown]
    return tag("div.bar", parts)


def absent_html(absence: Exception) -> Html:
    title = "Not sent" if isinstance(absence, NotSentError) else "Unknown result"
    return join(heading(title), tag("div.quiet", str(absence)))


class RunPage:
    """`number` is the step whose value is shown."""

    def __init__(self, watch: Watch, number: int, extent: Extent = Extent.WHOLE) -> None:
        self.watch, self.number, self.extent = watch, number, extent
        self._running_rows = 0
        self._drawing: Drawing | None = None
        self._kept: dict[str, tuple[object, Html]] = {}

    def _keep(self, name: str, key: object, make: Callable[[], Html]) -> Html:
        if name not in self._kept or self._kept[name][0] != key:
            self._kept[name] = key, make()
        return self._kept[name][1]

    def main(self, saved: bool = False) -> Html:
        watch = self.watch
        if self._drawing is None or self._drawing.boxes is not watch.folded.boxes:
            self._drawing = Drawing(watch.folded, with_states=True)
            self._kept.clear()
        svg, totals = self._drawing.svg(watch.counts, watch.marks()), watch.totals
        failures = list(itertools.islice(watch.steps_in(plan.FAILURE), SHOWN_FAILURES))
        drawing = sturdy(svg, self._drawing.description) if saved else tag("div.inline", svg)
        return join(
            tag("div.heading.top", tag("b", watch.run.name), " ", pill(watch.state)),
            self.extent is not Extent.BRIEF and drawing,
            tag("div.whole", bar(totals, totals.total())),
            self._tally(totals),
            self._keep("notices", (watch.state, int(time.monotonic())), self._notices),
            self._running(),
            self._keep("failures", (failures, totals["failed"]), lambda: self._failures(failures, totals["failed"])),
        )

    def rest(self) -> Html:
        """The parts that can be large, and change less often."""
        if self.extent is not Extent.WHOLE:
            return Html()
        watch = self.watch
        state = watch.states[self.number] if self.number < len(watch.states) else plan.STAGED
        return join(self._keep("output", watch.output_count, self._output), self._keep("value", state, self._value))

    def saved(self) -> Html:
        watch, folded = self.watch, None
        if 1 < watch.totals.total() <= SAVED_TIMELINE and watch.state != "running" and self.extent is not Extent.BRIEF:
            folded = tag("details.section", tag("summary", "Timeline"), sturdy(timeline(watch), "Timeline"))
        return join(self.main(saved=True), self.rest(), folded)

    def _tally(self, totals: Counter[str]) -> Html:
        watch, total = self.watch, totals.total()
        states = [join(tag(f"span.ink.{s}", f"{SIGNS[s]} {totals[s]:,} {s}"), GAP) for s in SIGNS if totals[s]]
        pace = [counted(total, "step")]
        if watch.state == "running":
            ended, speed = watch.ended_count, watch.pace()
            pace = [f"{ended:,} of {total:,}"]
            if speed and total > ended:
                pace += [words.rate(speed), f"{words.rough_duration(watch.seconds_left(total - ended, speed))} left"]
            elif not watch.resumed:
                pace.append(f"sent {words.age(watch.run.created)}")
        elif not watch.resumed and not watch.run.open:
            pace[0] += f" in {words.duration(watch.run.updated - watch.run.created)}"
        return tag("div.tally", states, tag("span.quiet", " · ".join(pace)))

    def _notices(self) -> Html:
        watch, said = self.watch, []
        if watch.state == "interrupted":
            said.append("The process that sent this run has ended, and its workers with it. Resume goes on here.")
        for queue in watch.unserved_queues():
            command = f"nbtasks worker -Q {shlex.quote(queue)}"
            said.append(f"No worker serves the queue {queue!r}, so its steps wait. Start one with: {command}")
        if stale := len(watch.marked[plan.STALE]):
            said.append(f"{counted(stale, 'kept step')} ran older code or data. resume(stale=True) runs those again.")
        return join([notice(text) for text in said], self._cache_hits())

    def _cache_hits(self) -> Html | None:
        hits = self.watch.marked[plan.CACHED]
        made = [self.watch.made[number] for number in hits if number in self.watch.made]
        if len(made) < 2:
            return None
        return tag(
            "div.quiet", f"{len(hits):,} results came from the cache. The oldest was made {words.age(min(made))}."
        )

    def _running(self) -> Html | None:
        watch = self.watch
        if watch.state != "running":
            return None
        told = watch.progress
        numbers = list(dict.fromkeys([*told, *itertools.islice(watch.steps_in(plan.STARTED), SHOWN_RUNNING)]))
        records = watch.store.records(watch.run.id, sorted(numbers[:SHOWN_RUNNING])) if numbers else []
        shown = [r for r in records if r.number in told or (r.started and time.time() - r.started > SLOW)]
        self._running_rows = max(self._running_rows, len(shown))  # so that the page does not jump between two steps
        rows = tag("div.steps", [*map(self._running_step, shown)], style=f"height:{20 * self._running_rows}px")
        return section("Running", rows) if self._running_rows else None

    def _running_step(self, record: Record) -> Html:
        told, said, meter = self.watch.progress.get(record.number), [], tag("span")
        if told and told.current is not None:
            said.append(f"{told.current:,.10g}" + (f" of {told.total:,.10g}" if told.total else ""))
            if (share := share_of(told)) is not None:
                meter = bar(Counter(running=round(1000 * share)), 1000)
        if told:
            said.append(told.label or ("" if told.state == "PROGRESS" else told.state))
        if record.started and time.time() - record.started >= 1:
            said.append(words.rough_duration(time.time() - record.started))
        label = tag("code", self.watch.labels[record.number])
        return join(label, meter, tag("span.quiet", " · ".join(filter(None, said))))

    def _failures(self, numbers: list[int], count: int) -> Html:
        if not numbers or self.extent is Extent.BRIEF:
            return Html()
        watch, reader = self.watch, self.watch.reader
        first, *others = watch.store.records(watch.run.id, numbers)
        rows = [(tag("code", watch.labels[r.number]), words.one_line(reader.summary(r), 200)) for r in others]
        more = count - len(numbers)
        return tag(
            "div.section",
            tag("div.label", tag("code", watch.labels[first.number]), " failed"),
            values.error_html(reader, first),
            bool(rows) and table(("Also failed", ""), rows),
            more > 0 and tag("div.quiet", f"And {more:,} more. Steps lists them first."),
        )

    def _output(self) -> Html:
        watch = self.watch
        if not watch.outputs:
            return Html()
        title = "Output" if watch.output_count == len(watch.outputs) else "Latest output (run.output has it all)"
        labels = watch.labels if watch.run.total > 1 else None
        return section(title, values.output_html(watch.reader, watch.outputs, labels, 2000))

    def _value(self) -> Html:
        watch = self.watch
        if (record := watch.reader.record(self.number)).state != plan.SUCCESS:
            return Html()
        title = "Result" if self.number == watch.run.head else f"Result of {watch.labels[self.number]}"
        return section(title, values.value_html(watch.reader, record))
