"""A file in which an executor notes the steps that it holds and their outcomes, for its supervisor to read.

Any step of a batch may turn out slow or fatal. From the journal the supervisor can tell which step is running,
save the outcomes before it, and hand back the steps after it.

Both sides only append, so the file puts their writes in one order and they need no lock. The supervisor
appends a mark and reads up to it. The executor sees, by where its next record lands, that a mark came
first, and then starts no more of the batch.
"""

import marshal
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from nbtasks.store.records import Claim, Growth, Outcome, Resend

BATCH, OUTCOME, LAST_OUTCOME, MARK = range(4)
RESTART_SIZE: Final = 1 << 16


class Ticket(NamedTuple):
    run: str
    number: int
    token: int


class Batch(NamedTuple):
    done: list[Outcome]
    running: Ticket | None
    rest: list[Ticket]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = os.open(path, os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0))
        self._end = 0  # where this side's last record ended

    def close(self) -> None:
        os.close(self._file)

    def _append(self, record: tuple[Any, ...]) -> bool:
        """False if the other side has written since this one last did."""
        data = marshal.dumps(record)
        expected = self._end + len(data) + 4
        if os.write(self._file, len(data).to_bytes(4) + data) < len(data) + 4:
            raise OSError("the journal's disk is full")
        self._end = os.lseek(self._file, 0, os.SEEK_CUR)
        return self._end == expected

    # The executor's side

    def begin(self, claims: Sequence[Claim]) -> None:
        if self._end > RESTART_SIZE:
            os.ftruncate(self._file, 0)
        self._append((BATCH, [(claim.run, claim.number, claim.token) for claim in claims]))

    def record(self, outcome: Outcome, last: bool) -> bool:
        """Says whether the next step of the batch may start."""
        o = outcome
        record: tuple[Any, ...] = LAST_OUTCOME if last else OUTCOME, o.state, o.value, o.started, o.ended
        if o.flags or o.notes or o.used or o.growths or o.delay or o.resend:
            record += o.flags, o.delay, o.resend and tuple(o.resend), o.notes, o.used, list(map(tuple, o.growths))
        return self._append(record) and not last

    # The supervisor's side

    def seize(self) -> Batch:
        """The executor's batch. It will start none of the `rest`."""
        self._append(mark := (MARK, os.urandom(8)))
        return self._read(mark) or Batch([], None, [])

    def read(self) -> Batch:
        """The batch of an executor that is suspended or dead."""
        return self._read(None) or Batch([], None, [])

    def _read(self, until: Any) -> Batch | None:
        """None if the mark is gone, because the executor has begun the file anew."""
        data, at = self.path.read_bytes(), 0
        tickets: list[Ticket] = []
        records: list[Any] = []
        stopped = marked = False
        while at + 4 <= len(data) and (end := at + 4 + int.from_bytes(data[at : at + 4])) <= len(data):
            try:
                record, at = marshal.loads(data[at + 4 : end]), end
                kind = record[0]
            except (ValueError, EOFError, TypeError, IndexError):
                return None
            if record == until:
                break
            if kind == BATCH:
                tickets, records, stopped, marked = [Ticket(*ticket) for ticket in record[1]], [], False, False
            elif kind == MARK:
                marked = True
            else:
                records.append(record)
                stopped = marked or kind == LAST_OUTCOME
        else:
            if until is not None:
                return None
        done = [_outcome(ticket, record) for ticket, record in zip(tickets, records, strict=False)]
        rest = tickets[len(done) :]
        return Batch(done, None, rest) if stopped or not rest else Batch(done, rest[0], rest[1:])


def _outcome(ticket: Ticket, record: Any) -> Outcome:
    outcome = Outcome(*ticket, *record[1:5])
    if len(record) > 5:
        outcome.flags, outcome.delay, resend, outcome.notes, outcome.used, growths = record[5:]
        outcome.resend, outcome.growths = resend and Resend(*resend), [Growth(*growth) for growth in growths]
    return outcome
