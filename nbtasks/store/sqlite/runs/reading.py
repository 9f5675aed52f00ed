"""Reading runs, and waiting for them."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, Final

from nbtasks.core.plan import DELAYED, QUEUED, SUCCESS
from nbtasks.exceptions import UnknownResultError
from nbtasks.store.contract.runs.reading import Reading
from nbtasks.store.pieces import WIDE, pieces
from nbtasks.store.records import ANY_STEP, HELD, NEEDS_MARK, STAGING, Event, Ready, Record, Run, RunPage, Shape, Value
from nbtasks.store.sqlite.base import LONGEST_SLEEP, SQLiteBase
from nbtasks.store.sqlite.transaction import EVENT_BITS, NUMBER, STEP_BITS, marks

RUNS: Final = f"SELECT {', '.join(Run._fields)} FROM runs WHERE status != {STAGING}"
RECORD: Final = ", ".join(Record._fields[1:])
ROW_OVERHEAD: Final = 120


def _are_consecutive(numbers: Sequence[int]) -> bool:
    return bool(numbers) and list(numbers) == list(range(numbers[0], numbers[0] + len(numbers)))


class SQLiteReading(SQLiteBase, Reading):
    """Reads take no lock from the writers."""

    def run(self, run: str) -> Run | None:
        rows = self._rows(f"{RUNS} AND id = ?", run)
        return Run._make(rows[0]) if rows else None

    def runs_by_id(self, ids: Sequence[str]) -> list[Run | None]:
        return [self.run(run) for run in ids]

    def runs(self, limit: int, *, owner: str | None = None) -> list[Run]:
        if owner is None:
            rows = self._rows(f"{RUNS} ORDER BY key DESC LIMIT ?", limit)
        else:
            query = f"{RUNS} AND owner = ? AND open > 0 AND status != {HELD} ORDER BY key DESC LIMIT ?"
            rows = self._rows(query, owner, limit)
        return [Run._make(row) for row in rows]

    def older_runs(self, cursor: float, limit: int) -> RunPage:
        rows = self._rows(
            f"SELECT key, {', '.join(Run._fields)} FROM runs"
            f" WHERE key < ? AND status != {STAGING} ORDER BY key DESC LIMIT ?",
            cursor,
            limit,
        )
        runs = [Run._make(row[1:]) for row in rows]
        if len(rows) < limit:
            return RunPage(runs, None)
        return RunPage(runs, rows[-1][0])

    def named_run(self, its_name: str) -> Run | None:
        rows = self._rows(f"{RUNS} AND named AND name = ? ORDER BY key DESC LIMIT 1", its_name)
        return Run._make(rows[0]) if rows else None

    def footprints(self, ids: Sequence[str]) -> dict[str, int]:
        sizes = {}
        for run in ids:
            with contextlib.suppress(UnknownResultError):
                sizes[run] = self._footprint(run)
        return sizes

    def locate(self, fixed_id: str) -> tuple[str, int] | None:
        rows = self._rows(
            "SELECT runs.id, number FROM fixed_ids JOIN runs ON runs.key = run"
            f" WHERE fixed_ids.id = ? AND status != {STAGING}",
            fixed_id,
        )
        return rows[0] if rows else None

    def records(self, run: str, numbers: Sequence[int]) -> list[Record]:
        return list(map(Record._make, self._select(f"key & {NUMBER}, {RECORD}", run, numbers)))

    def records_at(self, places: Sequence[tuple[str, int]]) -> list[Record | None]:
        query = (
            f"SELECT key & {NUMBER}, {RECORD} FROM steps"
            f" WHERE key = (SELECT key << {STEP_BITS} FROM runs WHERE id = ? AND status != {STAGING}) + ?"
        )
        records = []
        for run, number in places:
            rows = self._rows(query, run, number)
            records.append(Record._make(rows[0]) if rows else None)
        return records

    def values(self, run: str, numbers: Sequence[int]) -> list[Value]:
        return list(map(Value._make, self._select("state, flags, value", run, numbers)))

    def shapes(self, run: str, first: int, stop: int) -> dict[int, Shape]:
        base = self._key(run) << STEP_BITS
        query = f"SELECT key, {', '.join(Shape._fields)} FROM steps WHERE key >= ? AND key < ?"
        return {key - base: Shape._make(row) for key, *row in self._rows(query, base + first, base + stop)}

    def successors(self, run: str) -> Iterator[tuple[int, list[int]]]:
        base = self._key(run) << STEP_BITS
        for key, text in self._rows("SELECT key, next FROM steps WHERE key BETWEEN ? AND ?", base, base + NUMBER):
            if text == WIDE:
                query = "SELECT next FROM fanouts WHERE step = ? ORDER BY piece"
                text = " ".join(piece for (piece,) in self._rows(query, key))
            yield key - base, [int(number) for number in text.split()]

    def blob(self, digest: str) -> Any:
        return self._blobs.read(digest)

    def blobs(self, digests: Sequence[str]) -> dict[str, Any]:
        # Reading ahead would save no round trip, and each mapped file holds a descriptor.
        try:
            return {digest: self.blob(digest) for digest in digests[:1]}
        except KeyError:
            return {}

    def events(self, run: str, cursor: int, limit: int = 1000) -> list[Event]:
        start = (self._key(run) << EVENT_BITS) + cursor
        rows = self._rows("SELECT kind, step, data FROM events WHERE key >= ? AND key < ?", start, start + limit)
        return list(map(Event._make, rows))

    def notes(self, run: str, numbers: Sequence[int]) -> list[Event]:
        key, rows = self._key(run), []
        for some in pieces(list(set(numbers))):
            rows += self._rows(
                "SELECT key, kind, step, data FROM events INDEXED BY notes"
                f" WHERE key >> {EVENT_BITS} = ? AND step >= 0 AND step IN ({marks(len(some))})",
                key,
                *some,
            )
        return [Event(kind, step, data) for _, kind, step, data in sorted(rows)]

    def wait(self, run: str, number: int, timeout: float) -> tuple[Value, bool]:
        state, flags, value, has_output = self._wait(
            "SELECT listeners, state, flags, value, noisy FROM runs"
            f" JOIN steps ON steps.key = (runs.key << {STEP_BITS}) + {number:d}",
            run,
            number,
            SUCCESS,
            timeout,
        )
        return Value(state, flags, value), bool(has_output)

    def wait_for_events(self, run: str, cursor: int, timeout: float) -> None:
        self._wait("SELECT listeners, events FROM runs", run, ANY_STEP, cursor + 1, timeout)

    def listen(self, runs: Sequence[str]) -> None:
        for some in pieces(runs):
            with self._change() as tx:
                listener = f" {ANY_STEP}:{tx.session.port}"
                tx.sql_many(
                    "UPDATE runs SET listeners = listeners || ?1"
                    " WHERE id = ?2 AND NOT instr(' ' || listeners || ' ', ?1 || ' ')",
                    [(listener, run) for run in some],
                )

    def sleep(self, timeout: float) -> None:
        self._database.session().sleep(timeout)

    def queues(self, owner: str = "") -> dict[str, int]:
        # An owner's lanes are its name, alone or followed by needs or by the "@" of a reserved queue.
        with_needs = f"|| '{NEEDS_MARK}' || needs"
        lanes, bounds = f"lane IN (queue, queue {with_needs})", []
        if owner:
            lanes, bounds = (
                f"lane >= ?1 AND lane < ?2 AND lane IN (?1, ?1 || queue, ?1 {with_needs})",
                [owner, owner + "A"],
            )
        query = f"SELECT queue, count(*) FROM steps WHERE state = {QUEUED} AND {lanes} GROUP BY queue"
        return dict(self._rows(query, *bounds))

    def ready(self) -> Ready:
        queued = f"FROM steps WHERE state = {QUEUED}"
        rows = self._rows(
            f"WITH RECURSIVE lanes (name) AS (SELECT min(lane) {queued}"
            f"   UNION ALL SELECT (SELECT min(lane) {queued} AND lane > name) FROM lanes WHERE name IS NOT NULL)"
            f" SELECT queue, id, steps.key & {NUMBER} FROM lanes"
            f" CROSS JOIN steps ON steps.key = (SELECT key {queued} AND lane = lanes.name"
            f"   ORDER BY priority, key >> {STEP_BITS}, due, key)"
            f" CROSS JOIN runs ON runs.key = steps.key >> {STEP_BITS} WHERE lane = queue"
        )
        [(due,)] = self._rows(
            f"SELECT min(coalesce((SELECT min(due) FROM steps WHERE state = {DELAYED}), 9e999),"
            " coalesce((SELECT min(wake) FROM gates), 9e999), coalesce((SELECT 0 FROM chores), 9e999))"
        )
        return Ready({queue: (run, number) for queue, run, number in rows}, max(due - self._clock(), 0))

    def scheduled(self, limit: int) -> list[tuple[str, int]]:
        return self._rows(
            f"SELECT id, steps.key & {NUMBER} FROM steps CROSS JOIN runs ON runs.key = steps.key >> {STEP_BITS}"
            f" WHERE state = {DELAYED} ORDER BY due LIMIT ?",
            limit,
        )

    def _key(self, run: str) -> int:
        rows = self._rows(f"SELECT key FROM runs WHERE id = ? AND status != {STAGING}", run)
        if not rows:
            raise UnknownResultError(f"The store has no run {run}.")
        key: int = rows[0][0]
        return key

    def _footprint(self, run: str) -> int:
        key = self._key(run)
        [(size,)] = self._rows(
            f"SELECT (SELECT total(length(call) + length(args) + length(value) + {ROW_OVERHEAD})"
            "   FROM steps WHERE key >= ? AND key < ?)"
            " + (SELECT total(length(data)) FROM events WHERE key >= ? AND key < ?)"
            " + (SELECT total(size) FROM blobs WHERE digest IN (SELECT digest FROM blob_uses WHERE run = ?))",
            key << STEP_BITS,
            key + 1 << STEP_BITS,
            key << EVENT_BITS,
            key + 1 << EVENT_BITS,
            key,
        )
        return int(size)

    def _select(self, columns: str, run: str, numbers: Sequence[int]) -> list[Any]:
        base = self._key(run) << STEP_BITS
        found: list[Any] = []
        if _are_consecutive(numbers):
            query = f"SELECT {columns} FROM steps WHERE key >= ? AND key < ?"
            found = self._rows(query, base + numbers[0], base + numbers[-1] + 1)
        else:
            for some in pieces(numbers):
                query = f"SELECT key, {columns} FROM steps WHERE key IN ({marks(len(some))})"
                rows = {key - base: row for key, *row in self._rows(query, *(base + n for n in some))}
                found += [rows[number] for number in some if number in rows]
        if len(found) != len(numbers):
            raise UnknownResultError(f"Run {run} has no such step.")
        return found

    def _wait(self, select: str, run: str, number: int, goal: int, timeout: float) -> Any:
        """Wait until the column after `listeners` reaches `goal`, and return the columns from that one on."""
        deadline = time.monotonic() + timeout
        while True:
            session = self._database.session()  # each time, as the store may be replaced during a long wait
            listener = f"{number}:{session.port}"
            rows = session.rows(f"{select} WHERE id = ? AND status != {STAGING}", (run,))
            if not rows:
                raise UnknownResultError(f"The store has no run {run}, or the run has no such step.")
            left = deadline - time.monotonic()
            listeners, reached, *others = rows[0]
            if reached >= goal or left <= 0:
                return reached, *others
            if listener in listeners.split():
                session.sleep(min(left, LONGEST_SLEEP))
            else:
                session.rows("UPDATE runs SET listeners = listeners || ' ' || ? WHERE id = ?", (listener, run))
