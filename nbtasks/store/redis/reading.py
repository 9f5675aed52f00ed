"""The Redis store's way to call a script, its reads, which need none, and its waits."""

import logging
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from redis.exceptions import NoScriptError

from nbtasks.exceptions import DuplicateIdError, ResumeError, StoreError, StoreUnavailableError, UnknownResultError
from nbtasks.plan import SUCCESS
from nbtasks.store.chores import WIDE, pieces
from nbtasks.store.contract import Store
from nbtasks.store.records import STAGING, Event, Ready, Record, Run, Shape, Value, Worker, lane
from nbtasks.store.redis.connection import Server, command
from nbtasks.store.redis.layout import StoredRun, name, text, unpack_definition, unpack_run, unpack_step, unpack_value
from nbtasks.store.redis.scripts import script

logger = logging.getLogger("nbtasks.store")


class MissingBlobsError(Exception):
    """A script did nothing, for want of the blobs at these positions."""


def _refusal(reason: bytes, detail: Any, first_argument: bytes) -> Exception:
    if reason == b"missing":
        return MissingBlobsError(*detail)
    which = text(detail or first_argument)
    return {
        b"duplicate": DuplicateIdError(f"The id {which!r} was sent before. Send a clone(), which drops fixed ids."),
        b"unknown": UnknownResultError(f"The store has no run {which}."),
        b"given up": StoreUnavailableError(f"Run {which} was given up while it was being written. Send it again."),
        b"paused": StoreUnavailableError(f"Run {which} is being resumed. Try again in a moment."),
        b"not paused": ResumeError(f"Run {which} was cancelled while it was being resumed. Resume it again."),
    }[reason]


def _visible(run: str, record: bytes | None) -> StoredRun:
    if record is None or (stored := unpack_run(record)).status == STAGING:
        raise UnknownResultError(f"The store has no run {run}.")
    return stored


def _ticket(ticket: bytes) -> tuple[str, int]:
    return text(ticket[8:-6]), int(ticket[-6:], 16)


class RedisReader(Store):
    def __init__(self, url: str, prefix: str, clock: Callable[[], float] | None = None) -> None:
        """Connects at the first call. `clock` replaces the server's, for tests."""
        self._server = Server(url, prefix)
        self._prefix = self._server.prefix
        self._clock = clock
        self.location = self._server.location

    def _ask(self, verb: bytes, key: bytes, *words: bytes) -> Any:
        return self._server.session().ask(command(verb, self._prefix + key, *words))

    def _call(self, operation: str, *words: bytes, once: bool = False, sleep: float = 0, bell: bytes = b"") -> Any:
        """Run an operation of a script. With `once`, repeating it after a failure does not do it twice."""
        session, (sha, source) = self._server.session(), script(operation)
        if once and session.unanswered != (operation, words):
            session.unanswered = operation, words
            session.serial += 1
        now, serial = b"%r" % self._clock() if self._clock else b"", b"%d" % session.serial if once else b""
        arguments = b"0", operation.encode(), self._prefix, now, session.bell, serial, *words
        try:
            reply = session.ask(command(b"EVALSHA", sha, *arguments), sleep, bell)
        except NoScriptError:
            reply = session.ask(command(b"EVAL", source, *arguments))
        if once:
            session.unanswered = None
        for damaged in reply[2:]:
            logger.error("Set aside malformed data in %s: %r", self.location, text(damaged))
        if reply[0]:
            raise _refusal(reply[0], reply[1], words[0])
        return reply[1]

    def _fields(self, run: str, fields: Sequence[bytes]) -> list[Any]:
        key, found = b"run:" + name(run), []
        for some in pieces(fields, 3000) if fields else [()]:
            record, *values = self._ask(b"HMGET", key, b"m", *some)
            _visible(run, record)
            found += values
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

    def run(self, run: str) -> Run | None:
        record, its_name, context = self._ask(b"HMGET", b"run:" + name(run), b"m", b"n", b"c")
        if record is None or (it := unpack_run(record)).status == STAGING:
            return None
        counts = it.head, it.size, it.total, it.open, it.failed, it.events
        return Run(run, text(its_name), text(it.owner), context.decode(), it.status, *counts, it.created, it.updated)

    def runs(self, limit: int, *, owner: str | None = None) -> list[Run]:
        key, runs = b"runs" if owner is None else b"open:" + name(owner), []
        for found in self._ask(b"ZRANGE", key, b"0", b"%d" % max(limit - 1, -1), b"REV") if limit else ():
            try:
                runs.append(self.run(text(found)))
            except StoreUnavailableError:
                raise
            except StoreError:
                logger.error("Set aside malformed data in %s: the record of run %r", self.location, text(found))
        return [run for run in runs if run]

    def footprint(self, run: str) -> int:
        return int(self._stored(run).footprint)

    def locate(self, fixed_id: str) -> tuple[str, int] | None:
        place = self._ask(b"HGET", b"ids", name(fixed_id))
        return (text(place[6:]), int(place[:6], 16)) if place and self.run(text(place[6:])) else None

    def records(self, run: str, numbers: Sequence[int]) -> list[Record]:
        records = []
        for number, record, definition, value in self._known_steps(run, numbers, b"d%06x", b"v%06x"):
            it = unpack_step(record)
            records.append(
                Record(
                    number, it.state, it.flags, text(it.task), *unpack_definition(definition), text(it.queue),
                    it.priority, it.source, it.floor, it.cause, it.uses, value or b"", text(it.holder), it.retries,
                    it.losses, it.due, it.started_at, it.ended_at,
                )
            )  # fmt: skip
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
        for numbers in pieces(range(self._stored(run).size)):
            for number, record in self._steps(run, numbers):
                if record:
                    ids = unpack_step(record).next
                    if ids == WIDE.encode():
                        ids = b"".join(self._wide_successors(run, number))
                    yield number, [int(ids[start : start + 6], 16) for start in range(0, len(ids), 6)]

    def _wide_successors(self, run: str, number: int) -> Iterator[bytes]:
        piece = 0
        while ids := self._fields(run, [b"f%06x%d" % (number, piece)])[0]:
            yield ids
            piece += 1

    def blob(self, digest: str) -> Any:
        data = self._ask(b"GET", b"blob:" + name(digest))
        if data is None:
            raise KeyError(digest)
        return data

    def _events(self, run: str, fields: Sequence[bytes]) -> list[Event]:
        return [Event(it[0], struct.unpack_from("<i", it, 1)[0], it[5:]) for it in self._fields(run, fields)]

    def events(self, run: str, cursor: int, limit: int = 1000) -> list[Event]:
        positions = range(cursor, min(cursor + limit, self._stored(run).events))
        return self._events(run, [b"e%d" % position for position in positions]) if positions else []

    def notes(self, run: str, number: int) -> list[Event]:
        fields = self._ask(b"ZRANGE", b"notes:" + name(run), b"%d" % number, b"%d" % number, b"BYSCORE")
        return self._events(run, sorted(fields, key=lambda field: int(field[1:])))

    def wait(self, run: str, number: int, timeout: float) -> tuple[Value, bool]:
        session, now, its_name, field = self._server.session(), time.monotonic(), name(run), b"%06x" % number
        read = command(b"HMGET", self._prefix + b"run:" + its_name, b"m", field, b"v" + field)
        deadline, is_listening = now + timeout, session.expects[:2] == (run, number) and now < session.expects[2]
        while True:
            record, step, value = session.ask(read, deadline - now if is_listening else 0)
            noisy, now = _visible(run, record).noisy, time.monotonic()
            if step is None:
                raise UnknownResultError(f"Run {run} has no such step.")
            if step[0] >= SUCCESS or now >= deadline:
                return unpack_value(step, value), bool(noisy)
            is_listening = self._call("listen_to_step", its_name, field)

    def wait_for_events(self, run: str, cursor: int, timeout: float) -> None:
        deadline, sleep = time.monotonic() + timeout, 0.0
        read = command(b"HGET", self._prefix + b"run:" + name(run), b"m")
        while _visible(run, self._server.session().ask(read, sleep)).events <= cursor:
            sleep = deadline - time.monotonic()
            if sleep <= 0 or not self._call("listen_to_log", name(run), b"%d" % cursor):
                return

    def queues(self, owner: str = "") -> dict[str, int]:
        found, depths = self._ask(b"HGETALL", b"depths:" + name(owner)), {}
        for queue, count in zip(map(text, found[::2]), found[1::2], strict=True):
            # An entry that was set aside could not be taken off its queue's count.
            if count := min(int(count), self._ask(b"ZCARD", b"lane:" + name(lane(owner, queue)))):
                depths[queue] = count
        return depths

    def ready(self) -> Ready:
        again, *fronts = self._call("ready")
        return Ready({text(queue): _ticket(ticket) for queue, ticket in fronts}, float(again))

    def scheduled(self, limit: int) -> list[tuple[str, int]]:
        tickets = self._ask(b"ZRANGE", b"delayed", b"0", b"%d" % max(limit - 1, -1)) if limit else []
        return list(map(_ticket, tickets))

    def workers(self) -> list[Worker]:
        return sorted(Worker(text(worker), info.decode(), float(age)) for worker, info, age in self._call("workers"))

    def entry(self, space: str, key: str) -> bytes | None:
        value: bytes | None = self._ask(b"HGET", b"entries:" + name(space), name(key))
        return value

    def entries(self, space: str) -> dict[str, bytes]:
        cursor, entries = b"0", dict[str, bytes]()
        while True:
            cursor, found = self._ask(b"HSCAN", b"entries:" + name(space), cursor, b"COUNT", b"1000")
            entries.update(zip(map(text, found[::2]), found[1::2], strict=True))
            if cursor == b"0":
                return entries
