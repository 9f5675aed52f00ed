"""Every step's arguments, times and worker in memory, so that searching and sorting need not read the store."""

import time
from collections.abc import Iterator, Sequence
from typing import Final

from nbtasks.core import plan
from nbtasks.core.reprs import short_name
from nbtasks.display.step_arguments import ArgumentNames
from nbtasks.display.tracker import RunTracker
from nbtasks.results.labels import Labeller
from nbtasks.results.stored_steps import CachedSteps
from nbtasks.store.pieces import pieces
from nbtasks.store.records import Record

PIECE: Final = 500  # records that are held longer keep the garbage collector busy


def searchable(text: str) -> str:
    return text.lower().replace("'", "").replace('"', "")


class StepIndex:
    """It takes some hundreds of bytes a step, so it is kept only while the table is open."""

    def __init__(self, tracker: RunTracker, names: ArgumentNames) -> None:
        self._tracker = tracker
        self._names = names
        self._resumes = tracker.resumes
        self._states: dict[int, int] = {}  # as they were when each step was read
        self.tasks: dict[int, str] = {}
        self.columns: dict[str, dict[int, str]] = {}
        self.texts: dict[int, str] = {}  # a step's call, and then "name=value" on a line for each argument
        self.holders: dict[int, str] = {}
        self.started: dict[int, float] = {}
        self.ended: dict[int, float] = {}

    def update(self, numbers: Sequence[int]) -> None:
        """Read those that are new, or have moved on."""
        tracker, known = self._tracker, self._states
        if self._resumes != tracker.resumes:
            self._resumes = tracker.resumes
            known.clear()
        states = tracker.states
        behind = [number for number in numbers if known.get(number) != states[number]]
        for record, labeller in self._records(behind):
            number = record.number
            known[number] = record.state
            self.holders[number] = record.holder
            self.started[number] = record.started
            self.ended[number] = record.ended
            if number not in self.texts:
                self._add_arguments(record, labeller)

    def _records(self, numbers: Sequence[int]) -> Iterator[tuple[Record, Labeller]]:
        reader = self._tracker.reader
        for some in pieces(numbers, PIECE):
            steps = CachedSteps(reader.store, reader.run)
            labeller = Labeller(steps, reader.codec)
            for record in steps.records(some):
                yield self._tracker.corrected(record), labeller

    def _add_arguments(self, record: Record, labeller: Labeller) -> None:
        number, task = record.number, short_name(record.task)
        columns = self._names.columns(record, labeller)
        lines = [f"{task}({', '.join(columns.values())})\n"]
        for name, text in columns.items():
            self.columns.setdefault(name, {})[number] = text
            lines.append(f"{name}={text}\n")
        self.tasks[number] = task
        self.texts[number] = searchable("".join(lines))

    def matching(self, numbers: Sequence[int], word: str) -> list[int]:
        """`n=7` finds the steps whose n is 7 and, only if there are none, those with 70 or 75."""
        texts = self.texts
        found = [number for number in numbers if word in texts[number]]
        if "=" not in word:
            return found
        whole, as_a_key = f"\n{word}\n", f".{word}\n"
        return [number for number in found if whole in texts[number] or as_a_key in texts[number]] or found

    def seconds(self, numbers: Sequence[int]) -> dict[int, float]:
        """Of those that have started."""
        now, seconds = time.time(), {}
        for number in numbers:
            if self.started[number] and self._states[number] >= plan.STARTED:
                end = now if self._states[number] == plan.STARTED else self.ended[number]
                seconds[number] = end - self.started[number]
        return seconds
