"""A file in which an executor notes the steps that it holds and their outcomes, for its supervisor to read.

Any step of a batch may turn out slow or fatal. From the journal the supervisor can tell which step is running,
save the outcomes before it, and hand back the steps after it.

The file has a fixed size. Each part has one writer, so the two sides need no lock:

    0   the serial of the batch that the supervisor has seized
    8   how far the executor has read its output
    16  while steps share the executor: its pulse, the step that is on its loop, and its next deadline
    56  the serial of the executor's batch
    64  that batch's records: its tickets, then its outcomes

A record is its length, a CRC that is seeded by the serial, and its marshalled fields. So the records end at the first
that is half written, or left over from an earlier batch.

The supervisor marks a batch as seized and then reads its outcomes. The executor writes an outcome and then looks for
the mark. So whichever comes first, the executor starts no step that the supervisor hands back.
"""

import marshal
import mmap
import os
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from nbtasks.store.records import Claim, Growth, Outcome, Resend
from nbtasks.worker.scratch import JOURNAL_SIZE

SEIZED_AT: Final = 0
OUTPUT_POSITION_AT: Final = 8
PULSE_AT: Final = 16
ON_LOOP_AT: Final = 24
DEADLINE_AT: Final = 32
SERIAL_AT: Final = 56
NUMBER_SIZE: Final = 8
RECORD_HEAD: Final = struct.Struct(">II")  # length and CRC
PULSE: Final = struct.Struct("d")
ON_LOOP: Final = struct.Struct("q")
DEADLINE: Final = struct.Struct("dqd")
OUTCOMES_END: Final = JOURNAL_SIZE - 64  # leaves room for a record with no fields

# Kinds of record. All but the first two end the batch.
TICKETS: Final = 0
OUTCOME: Final = 1
LAST_OUTCOME: Final = 2
TOO_LARGE: Final = 3  # the step has finished, and its outcome does not fit
STOPPED: Final = 4  # the executor has seen that the batch is seized


class Ticket(NamedTuple):
    run: str
    number: int
    token: int

    @property
    def mark(self) -> int:
        """Stands for the step in eight bytes, and is never zero."""
        return (zlib.crc32(self.run.encode()) << 25) + self.number + 1


class Deadline(NamedTuple):
    """When an executor whose steps share it is to be killed, for a step that it has failed to stop."""

    at: float  # by the monotonic clock
    mark: int
    time_limit: float  # that step's, or 0


class Sharing(NamedTuple):
    """An executor whose steps share it. The store knows which they are."""

    pulse: float  # when it last showed that it can stop them
    on_loop: int | None  # the mark of the one whose code its loop is running
    deadline: Deadline | None

    @property
    def is_overdue(self) -> bool:
        return self.deadline is not None and self.deadline.at <= time.monotonic()


class Batch(NamedTuple):
    done: Sequence[Outcome] = ()
    running: Ticket | None = None
    rest: Sequence[Ticket] = ()
    unrecorded: Ticket | None = None  # it has finished, and only the executor has its outcome


def _read(descriptor: int, at: int, size: int) -> bytes:
    os.lseek(descriptor, at, os.SEEK_SET)  # Windows has no `pread`
    return os.read(descriptor, size)


def _write(descriptor: int, at: int, data: bytes) -> None:
    os.lseek(descriptor, at, os.SEEK_SET)
    if os.write(descriptor, data) < len(data):
        raise OSError("the journal could not be written")


def note_output_position(descriptor: int, position: int) -> None:
    _write(descriptor, OUTPUT_POSITION_AT, position.to_bytes(NUMBER_SIZE))


class SharingWriter:
    """Writes through a map, since a step comes on to the loop at every `await`."""

    def __init__(self, descriptor: int) -> None:
        self._map = mmap.mmap(descriptor, SERIAL_AT)
        self.note_pulse()

    def note_pulse(self) -> None:
        self._map[PULSE_AT:ON_LOOP_AT] = PULSE.pack(time.monotonic())  # `pack_into` would first write zeros

    def note_on_loop(self, mark: int) -> None:
        """Zero for none."""
        ON_LOOP.pack_into(self._map, ON_LOOP_AT, mark)

    def note_deadline(self, deadline: Deadline | None) -> None:
        DEADLINE.pack_into(self._map, DEADLINE_AT, *(deadline or (0, 0, 0)))

    def end(self) -> None:
        """Call it once the store has the last outcomes, or a death would pass for one between steps."""
        self._map[PULSE_AT:SERIAL_AT] = bytes(SERIAL_AT - PULSE_AT)


class JournalWriter:
    """The executor's side."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._serial = 0
        self._end = SERIAL_AT

    def begin(self, claims: Sequence[Claim]) -> None:
        self._serial += 1
        self._end = SERIAL_AT
        tickets = [(claim.run, claim.number, claim.token) for claim in claims]
        self._append(self._serial.to_bytes(NUMBER_SIZE) + self._packed((TICKETS, tickets)))

    def begin_sharing(self) -> SharingWriter:
        """In place of the batch that it has begun."""
        writer = SharingWriter(self._descriptor)
        self.begin([])
        return writer

    def record(self, outcome: Outcome, last: bool) -> bool:
        """Says whether the next step of the batch may start."""
        data = self._packed((LAST_OUTCOME if last else OUTCOME, *_fields(outcome)))
        if self._end + len(data) > OUTCOMES_END:
            self._append(self._packed((TOO_LARGE,)))
            return False
        self._append(data)
        if last:
            return False
        if int.from_bytes(_read(self._descriptor, SEIZED_AT, NUMBER_SIZE)) == self._serial:
            self._append(self._packed((STOPPED,)))
            return False
        return True

    def _packed(self, record: tuple[Any, ...]) -> bytes:
        data = marshal.dumps(record)
        return RECORD_HEAD.pack(len(data), zlib.crc32(data, self._serial)) + data

    def _append(self, data: bytes) -> None:
        _write(self._descriptor, self._end, data)
        self._end += len(data)


class JournalReader:
    """The supervisor's side."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def seize(self) -> Batch:
        """The executor's batch. It will start none of the `rest`."""
        serial = _read(self._descriptor, SERIAL_AT, NUMBER_SIZE)
        _write(self._descriptor, SEIZED_AT, serial)
        data = _read(self._descriptor, SERIAL_AT, JOURNAL_SIZE)
        if not data.startswith(serial):  # it has gone on to another batch
            return Batch()
        return _batch(data)

    def read(self) -> Batch:
        """The batch of an executor that is suspended or dead."""
        return _batch(_read(self._descriptor, SERIAL_AT, JOURNAL_SIZE))

    def batches_begun(self) -> int:
        """Steps that share the executor count as one."""
        return int.from_bytes(_read(self._descriptor, SERIAL_AT, NUMBER_SIZE))

    def sharing(self) -> Sharing | None:
        """None unless steps share the executor."""
        data = _read(self._descriptor, 0, SERIAL_AT)
        [pulse], [on_loop] = PULSE.unpack_from(data, PULSE_AT), ON_LOOP.unpack_from(data, ON_LOOP_AT)
        if not pulse:
            return None
        deadline = Deadline(*DEADLINE.unpack_from(data, DEADLINE_AT))
        return Sharing(pulse, on_loop or None, deadline if deadline.mark else None)

    def output_position(self) -> int:
        return int.from_bytes(_read(self._descriptor, OUTPUT_POSITION_AT, NUMBER_SIZE))


def _records(data: bytes) -> Iterator[Any]:
    """`data` begins with the batch's serial."""
    serial, at = int.from_bytes(data[:NUMBER_SIZE]), NUMBER_SIZE
    while at + RECORD_HEAD.size <= len(data):
        length, crc = RECORD_HEAD.unpack_from(data, at)
        at += RECORD_HEAD.size
        record = data[at : at + length]
        if not record or zlib.crc32(record, serial) != crc:
            return
        yield marshal.loads(record)
        at += length


def _batch(data: bytes) -> Batch:
    open_tickets: list[Ticket] = []
    done: list[Outcome] = []
    for kind, *fields in _records(data):
        if kind == TICKETS:
            open_tickets = [Ticket(*ticket) for ticket in fields[0]]
        elif kind == TOO_LARGE:
            return Batch(done, rest=open_tickets[1:], unrecorded=open_tickets[0])
        elif kind in (OUTCOME, LAST_OUTCOME):
            done.append(_outcome(open_tickets.pop(0), fields))
        if kind in (LAST_OUTCOME, STOPPED):
            return Batch(done, rest=open_tickets)
    if not open_tickets:
        return Batch(done)
    return Batch(done, running=open_tickets[0], rest=open_tickets[1:])


def _fields(outcome: Outcome) -> tuple[Any, ...]:
    """Most outcomes have only the first four."""
    usual = outcome.state, outcome.value, outcome.started, outcome.ended
    if not (outcome.flags or outcome.notes or outcome.used or outcome.growths or outcome.delay or outcome.resend):
        return usual
    resend = outcome.resend and tuple(outcome.resend)
    growths = [tuple(growth) for growth in outcome.growths]
    return *usual, outcome.flags, outcome.delay, resend, outcome.notes, outcome.used, growths


def _outcome(ticket: Ticket, fields: Sequence[Any]) -> Outcome:
    outcome = Outcome(*ticket, *fields[:4])
    if len(fields) > 4:
        outcome.flags, outcome.delay, resend, outcome.notes, outcome.used, growths = fields[4:]
        outcome.resend = resend and Resend(*resend)
        outcome.growths = [Growth(*growth) for growth in growths]
    return outcome
