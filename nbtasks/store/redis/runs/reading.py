"""Reading runs, and waiting for them."""

import itertools
import operator
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple

from nbtasks.core.plan import SUCCESS
from nbtasks.exceptions import StoreError, UnknownResultError
from nbtasks.store.contract.runs.reading import Reading
from nbtasks.store.pieces import WIDE, pieces, pieces_by_size
from nbtasks.store.records import STAGING, Event, Ready, Record, Run, RunPage, Shape, Value, lane
from nbtasks.store.redis.base import RedisBase, logger
from nbtasks.store.redis.connection import command
from nbtasks.store.redis.layout import (
    StoredRun,
    name,
    text,
    unpack_definition,
    unpack_event,
    unpack_run,
    unpack_step,
    unpack_value,
)

FIELDS_AT_ONCE: Final = 3000  # in one command, so that other clients get their turn between two
READ_AHEAD: Final = 64 << 20  # bytes of blobs
RECORD_FIELDS: Final = b"%06x", b"d%06x", b"v%06x"
RUN_FIELDS: Final = b"n", b"c", b"k"  # besides its record


class RunFields(NamedTuple):
    """A run's record, and the values of the fields that were asked for with it."""

    stored: StoredRun
    values: list[Any]


def _visible(run: str, record: bytes | None) -> StoredRun:
    if record is not None:
        stored = unpack_run(record)
        if stored.status != STAGING:
            return stored
    raise UnknownResultError(f"The store has no run {run}.")


def _ticket(ticket: bytes) -> tuple[str, int]:
    """The run and the number in a ticket, which begins with its due time."""
    return text(ticket[8:-6]), int(ticket[-6:], 16)


def _record(number: int, record: bytes, definition: bytes | None, value: bytes | None) -> Record:
    it = unpack_step(record)
    return Record(
        number, it.state, it.flags, text(it.task), *unpack_definition(definition), text(it.queue), it.priority,
        it.source, it.floor, it.cause, it.uses, value or b"", text(it.holder), it.retries, it.losses, it.due,
        it.started_at, it.ended_at,
    )  # fmt: skip


def _run(run: str, it: StoredRun, its_name: bytes, context: bytes, kept: bytes | None) -> Run:
    counts, times = (it.head, it.size, it.total, it.open, it.failed, it.events), (it.created, it.updated)
    return Run(run, text(its_name), text(it.owner), context.decode(), it.status, *counts, *times, kept is not None)


def _ranges(numbers: Iterable[int]) -> list[list[int]]:
    """The first and the last of each stretch of consecutive numbers."""
    ranges: list[list[int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ranges


class RedisReading(RedisBase, Reading):
    """Most reads are plain commands. The scripts for the rest are in lua/reading.lua."""

    def run(self, run: str) -> Run | None:
        record, *fields = self._ask(b"HMGET", b"run:" + name(run), b"m", *RUN_FIELDS)
        try:
            return _run(run, _visible(run, record), *fields)
        except UnknownResultError:
            return None

    def runs_by_id(self, ids: Sequence[str]) -> list[Run | None]:
        found = self._across_runs([(run, RUN_FIELDS) for run in ids])
        return [_run(run, it.stored, *it.values) if it else None for run, it in zip(ids, found, strict=True)]

    def runs(self, limit: int, *, owner: str | None = None) -> list[Run]:
        if not limit:
            return []
        key = b"runs" if owner is None else b"open:" + name(owner)
        ids = self._ask(b"ZRANGE", key, b"0", b"%d" % max(limit - 1, -1), b"REV")
        return [run for run in self.runs_by_id(list(map(text, ids))) if run]

    def older_runs(self, cursor: float, limit: int) -> RunPage:
        newest = b"(%.17g" % cursor
        last = self._ask(
            b"ZRANGE", b"runs", newest, b"-inf", b"BYSCORE", b"REV", b"LIMIT", b"%d" % (limit - 1), b"1", b"WITHSCORES"
        )
        # By score and not by count, so that runs of the same moment are on one page.
        oldest = last[1] if last else b"-inf"
        ids = self._ask(b"ZRANGE", b"runs", newest, oldest, b"BYSCORE", b"REV")
        runs = [run for run in self.runs_by_id(list(map(text, ids))) if run]
        return RunPage(runs, float(oldest) if last else None)

    def named_run(self, its_name: str) -> Run | None:
        for rank in itertools.count():  # the newest may be one that is being written or deleted
            ids = self._ask(b"ZRANGE", b"named:" + name(its_name), b"%d" % rank, b"%d" % rank, b"REV")
            if not ids:
                break
            run = self.run(text(ids[0]))
            if run:
                return run
        return None

    def footprints(self, ids: Sequence[str]) -> dict[str, int]:
        found = self._across_runs([(run, ()) for run in ids])
        return {run: int(it.stored.footprint) for run, it in zip(ids, found, strict=True) if it}

    def locate(self, fixed_id: str) -> tuple[str, int] | None:
        place = self._ask(b"HGET", b"ids", name(fixed_id))
        if not place:
            return None
        number, run = int(place[:6], 16), text(place[6:])
        if self.run(run) is None:
            return None
        return run, number

    def records(self, run: str, numbers: Sequence[int]) -> list[Record]:
        return [_record(*step) for step in self._known_steps(run, numbers, b"d%06x", b"v%06x")]

    def records_at(self, places: Sequence[tuple[str, int]]) -> list[Record | None]:
        wanted = [(run, [field % number for field in RECORD_FIELDS]) for run, number in places]
        records: list[Record | None] = []
        for (_, number), found in zip(places, self._across_runs(wanted), strict=True):
            record, definition, value = found.values if found else (None, None, None)
            records.append(_record(number, record, definition, value) if record else None)
        return records

    def values(self, run: str, numbers: Sequence[int]) -> list[Value]:
        return [unpack_value(record, value) for _, record, value in self._known_steps(run, numbers, b"v%06x")]

    def shapes(self, run: str, first: int, stop: int) -> dict[int, Shape]:
        shapes = {}
        for number, record, definition in self._steps(run, range(first, min(stop, self._stored(run).size)), b"d%06x"):
            if record:
                it, call = unpack_step(record), unpack_definition(definition)[0]
                shapes[number] = Shape(it.state, it.flags, text(it.task), call, text(it.queue), it.source)
        return shapes

    def successors(self, run: str) -> Iterator[tuple[int, list[int]]]:
        steps = self._steps(run, range(self._stored(run).size))
        successors = {number: unpack_step(record).next for number, record in steps if record}
        successors |= self._wide_successors(run, [number for number, ids in successors.items() if ids == WIDE.encode()])
        for number, ids in successors.items():
            yield number, [int(ids[start : start + 6], 16) for start in range(0, len(ids), 6)]

    def blob(self, digest: str) -> Any:
        data = self._ask(b"GET", b"blob:" + name(digest))
        if data is None:
            raise KeyError(digest)
        return data

    def blobs(self, digests: Sequence[str]) -> dict[str, Any]:
        keys = {digest: b"blob:" + name(digest) for digest in digests}
        wanted = list(keys)
        if len(wanted) > 1:
            sizes = dict(zip(keys, self._ask_all(b"STRLEN", [[key] for key in keys.values()]), strict=True))
            wanted = next(pieces_by_size(wanted, sizes.__getitem__, READ_AHEAD))
        found = self._ask_all(b"GET", [[keys[digest]] for digest in wanted])
        return {digest: data for digest, data in zip(wanted, found, strict=True) if data is not None}

    def events(self, run: str, cursor: int, limit: int = 1000) -> list[Event]:
        positions = range(cursor, min(cursor + limit, self._stored(run).events))
        if not positions:
            return []
        return self._events(run, [b"e%d" % position for position in positions])

    def notes(self, run: str, numbers: Sequence[int]) -> list[Event]:
        requests = [
            (b"notes:" + name(run), b"%d" % first, b"%d" % last, b"BYSCORE") for first, last in _ranges(numbers)
        ]
        fields = [field for found in self._ask_all(b"ZRANGE", requests) for field in found]
        return self._events(run, sorted(fields, key=lambda field: int(field[1:])))

    def wait(self, run: str, number: int, timeout: float) -> tuple[Value, bool]:
        session, now, its_name, field = self._server.session(), time.monotonic(), name(run), b"%06x" % number
        read = command(b"HMGET", self._prefix + b"run:" + its_name, b"m", field, b"v" + field)
        deadline, is_listening = now + timeout, session.expects[:2] == (run, number) and now < session.expects[2]
        while True:
            record, step, value = session.ask(read, deadline - now if is_listening else 0)
            has_output, now = _visible(run, record).has_output, time.monotonic()
            if step is None:
                raise UnknownResultError(f"Run {run} has no such step.")
            if step[0] >= SUCCESS or now >= deadline:
                return unpack_value(step, value), bool(has_output)
            is_listening = self._call("listen_to_step", its_name, field)

    def wait_for_events(self, run: str, cursor: int, timeout: float) -> None:
        deadline, sleep = time.monotonic() + timeout, 0.0
        read = command(b"HGET", self._prefix + b"run:" + name(run), b"m")
        while _visible(run, self._server.session().ask(read, sleep)).events <= cursor:
            sleep = deadline - time.monotonic()
            if sleep <= 0 or not self._call("listen_to_log", name(run), b"%d" % cursor):
                return

    def listen(self, runs: Sequence[str]) -> None:
        for some in pieces(runs):
            self._call("listen_to_runs", *map(name, some))

    def sleep(self, timeout: float) -> None:
        self._server.session().ask(command(b"PING"), timeout)

    def queues(self, owner: str = "") -> dict[str, int]:
        found = self._ask(b"HGETALL", b"depths:" + name(owner))
        queues, counts = list(map(text, found[::2])), list(map(int, found[1::2]))
        tickets = self._ask_all(b"ZCARD", [[b"lane:" + name(lane(owner, queue))] for queue in queues])
        if any(map(operator.gt, counts, tickets)):
            for place, queue in enumerate(queues):
                with_needs = self._ask(b"SMEMBERS", b"needs-lanes:" + name(lane(owner, queue)))
                tickets[place] += sum(self._ask_all(b"ZCARD", [[b"lane:" + each] for each in with_needs]))
        # An entry that was set aside could not be taken off its queue's count.
        return {queue: depth for queue, depth in zip(queues, map(min, counts, tickets), strict=True) if depth}

    def ready(self) -> Ready:
        again, *fronts = self._call("ready")
        return Ready({text(queue): _ticket(ticket) for queue, ticket in fronts}, float(again))

    def scheduled(self, limit: int) -> list[tuple[str, int]]:
        if not limit:
            return []
        tickets = self._ask(b"ZRANGE", b"delayed", b"0", b"%d" % max(limit - 1, -1))
        return list(map(_ticket, tickets))

    def _fields(self, run: str, fields: Sequence[bytes]) -> list[Any]:
        """The values of these fields of a run's hash. Raises `UnknownResultError`."""
        key, found = b"run:" + name(run), []
        requests = [(key, b"m", *some) for some in pieces(fields, FIELDS_AT_ONCE)]
        for record, *values in self._ask_all(b"HMGET", requests or [(key, b"m")]):
            _visible(run, record)
            found += values
        return found

    def _across_runs(self, wanted: Sequence[tuple[str, Sequence[bytes]]]) -> list[RunFields | None]:
        """For each run and a few of its fields: its record and their values, or None if it is absent or damaged."""
        replies = self._ask_all(b"HMGET", [(b"run:" + name(run), b"m", *fields) for run, fields in wanted])
        found: list[RunFields | None] = []
        for (run, _), (record, *values) in zip(wanted, replies, strict=True):
            try:
                found.append(RunFields(_visible(run, record), values))
            except UnknownResultError:
                found.append(None)
            except StoreError:
                logger.error("Set aside malformed data in %s: the record of run %r", self.location, run)
                found.append(None)
        return found

    def _steps(self, run: str, numbers: Sequence[int], *formats: bytes) -> Iterator[tuple[Any, ...]]:
        """Each number with its step's record, or None, and the fields that `formats` name."""
        formats = b"%06x", *formats
        found = iter(self._fields(run, [field % number for number in numbers for field in formats]))
        return zip(numbers, *[found] * len(formats), strict=True)

    def _known_steps(self, run: str, numbers: Sequence[int], *formats: bytes) -> list[tuple[Any, ...]]:
        steps = list(self._steps(run, numbers, *formats))
        if any(step[1] is None for step in steps):
            raise UnknownResultError(f"Run {run} has no such step.")
        return steps

    def _stored(self, run: str) -> StoredRun:
        return _visible(run, self._ask(b"HGET", b"run:" + name(run), b"m"))

    def _wide_successors(self, run: str, numbers: Sequence[int]) -> dict[int, bytes]:
        """Nothing says how many pieces a step has, so each round asks for many more than the one before."""
        successors, asked = dict.fromkeys(numbers, b""), range(2)
        while numbers:
            found = self._fields(run, [b"f%06x%d" % (number, piece) for number in numbers for piece in asked])
            unfinished = []
            for number, its_pieces in zip(numbers, pieces(found, len(asked)), strict=True):
                successors[number] += b"".join(filter(None, its_pieces))
                if its_pieces[-1]:
                    unfinished.append(number)
            numbers, asked = unfinished, range(asked.stop, 32 * asked.stop)
        return successors

    def _events(self, run: str, fields: Sequence[bytes]) -> list[Event]:
        return list(map(unpack_event, self._fields(run, fields)))
