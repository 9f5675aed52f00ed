"""Reading what steps have recorded: each row once, with the attempt that it belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtasks.codec.notes import MetricsBatch
from nbtasks.results.reader import Reader
from nbtasks.store.pieces import pieces
from nbtasks.store.records import METRICS


@dataclass
class AttemptLog:
    """Follows one step's batches, in the order in which they were logged."""

    attempt: int = 0  # the latest that has recorded anything, counted from 1 and on through resumes
    _token: int = -1
    _counts: dict[int, int] = field(default_factory=dict)  # rows so far, by writer

    def new_rows(self, batch: MetricsBatch) -> Sequence[dict[str, Any]]:
        """A report that was repeated after an outage may have been logged twice."""
        if batch.token != self._token:
            self.attempt = max(self.attempt, batch.earlier_tries) + 1
            self._token, self._counts = batch.token, {}
        known = self._counts.get(batch.writer, 0)
        self._counts[batch.writer] = max(known, batch.first + len(batch.rows))
        return batch.rows[max(known - batch.first, 0) :]


@dataclass
class Recorded:
    """The rows of one attempt at a step."""

    attempt: int
    rows: list[dict[str, Any]]


def read_metrics(reader: Reader, numbers: Sequence[int]) -> dict[int, list[Recorded]]:
    """For each of these steps that has recorded anything, its attempts in order."""
    found: dict[int, list[Recorded]] = {}
    logs: dict[int, AttemptLog] = {}
    for some in pieces(numbers):
        for note in reader.store.notes(reader.run, some):
            if note.kind != METRICS:
                continue
            log, attempts = logs.setdefault(note.step, AttemptLog()), found.setdefault(note.step, [])
            rows = log.new_rows(MetricsBatch.unpack(note.data, reader.codec))
            if not attempts or attempts[-1].attempt != log.attempt:
                attempts.append(Recorded(log.attempt, []))
            attempts[-1].rows += rows
    return found
