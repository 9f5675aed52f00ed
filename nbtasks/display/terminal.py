"""A run as text, where there is no notebook."""

import itertools
import shutil
import time
from collections import Counter
from typing import Any, Final, TextIO

from nbtasks.codec.bundles import text_of
from nbtasks.core import plan
from nbtasks.core.tables import Table
from nbtasks.display import words
from nbtasks.display.values import glimpse
from nbtasks.display.watch import Watch, share_of
from nbtasks.exceptions import NotSentError, UnknownResultError
from nbtasks.results import AsyncResult, reference_of

BAR: Final = 20


def run_text(result: AsyncResult[Any]) -> str:
    try:
        connection, run, number = reference_of(result).place
        watch = Watch(connection, run)
    except (NotSentError, UnknownResultError) as absence:
        return words.printable(str(absence))
    watch.advance()
    reader, marks = watch.reader, watch.marks()
    rows = [[box.title, words.tally(counts), marks.get(box, "")] for box, counts in watch.counts.items()]
    lines = [f"{watch.run.name}: {watch.state}"]
    lines += [repr(Table("", ["task", "steps", ""], rows))] if watch.run.total > 1 else []
    lines += [f"No worker serves the queue {queue!r}." for queue in watch.unserved_queues()]
    for failed in itertools.islice(watch.steps_in(plan.FAILURE), 5):
        lines.append(f"{watch.labels[failed]} failed: {reader.summary(reader.record(failed))}")
    if (record := reader.record(number)).state == plan.SUCCESS:
        lines.append(f"Result: {text_of(glimpse(reader, record))[:2000]}")
    return words.printable("\n".join(lines))


class ProgressBar:
    """One line that is written over, and erased at the end."""

    def __init__(self, watch: Watch, stream: TextIO) -> None:
        self.watch, self.stream = watch, stream
        self._drawn = 0
        self._next = 0.0

    def draw(self) -> None:
        began = time.monotonic()
        if began < self._next:
            return
        self.watch.advance()
        room = shutil.get_terminal_size().columns - 1
        line = words.one_line(self._line(self.watch.totals), room)
        while words.columns_of(line) > room:
            line = line[:-1]
        self._write(line)
        self._next = began + min(max(40 * (time.monotonic() - began), 0.1), 2)

    def _line(self, totals: Counter[str]) -> str:
        watch, ended, total = self.watch, self.watch.ended_count, max(totals.total(), 1)
        done = ended + sum(share_of(told) or 0 for told in watch.progress.values())
        filled, speed = int(BAR * done / total), watch.pace()
        said = [f"{ended:,}/{total:,}"]
        said += [f"{totals['failed']:,} failed"] if totals["failed"] else []
        said += [f"no worker serves the queue {queue!r}" for queue in watch.unserved_queues()]
        if speed:
            said += [words.rate(speed), f"{words.rough_duration(watch.seconds_left(total - ended, speed))} left"]
        return f"{words.one_line(watch.run.name, 24)} [{'#' * filled}{'.' * (BAR - filled)}] {', '.join(said)}"

    def _write(self, line: str) -> None:
        self.stream.write(f"\r{' ' * self._drawn}\r{line}")
        self.stream.flush()
        self._drawn = words.columns_of(line)

    def erase(self) -> None:
        if self._drawn:
            self._write("")
            self._next = 0
