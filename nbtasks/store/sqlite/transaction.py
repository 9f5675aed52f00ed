"""One atomic change to the store: ending steps, counting down their successors, and logging it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Final, Self

import apsw

from nbtasks.core.plan import (
    DELAYED,
    FAILURE,
    NO_STEP,
    QUEUED,
    REVOKED,
    SUCCESS,
    WAITING,
    settle,
)
from nbtasks.exceptions import StoreUnavailableError
from nbtasks.store.chores import PIECE, RELEASE, WIDE
from nbtasks.store.records import ANY_STEP, CANCELLED, DISPLAY, OUTPUT, PAUSED, STATES, lane
from nbtasks.store.sqlite.idle import IdleExecutors
from nbtasks.store.sqlite.session import Session
from nbtasks.store.timers import SOON

STEP_BITS: Final = 24
NUMBER: Final = (1 << STEP_BITS) - 1
EVENT_BITS: Final = 32

RUN_COLUMNS: Final = "key, id, owner, context, status, head, total, open, failed, events, noisy, listeners"
SETTLE_COLUMNS: Final = "key, state, flags, waits, cause, floor, queue, delay, eta, next"


@dataclass(slots=True)
class RunRow:
    """A run as this change sees it; written back once, at the commit."""

    key: int
    id: str
    owner: str
    context: str
    status: int
    head: int
    total: int
    open: int
    failed: int
    events: int
    noisy: int
    listeners: str
    changes: list[int] = field(default_factory=list)  # number, state, ... not yet logged
    ended: set[int] = field(default_factory=set)
    dirty: bool = False

    @property
    def base(self) -> int:
        return self.key << STEP_BITS


def marks(count: int) -> str:
    return "?" + ",?" * (count - 1)


class Transaction:
    """Use it only within a `guarded` method."""

    def __init__(self, session: Session, clock: Callable[[], float], dropped_files: list[str]) -> None:
        self.session = session
        self.sql: Callable[..., Any] = session.db.execute
        self.sql_many = session.db.executemany
        self.now = 0.0
        self.dropped_files = dropped_files  # blobs whose files may be unused now
        self.ports: list[int] = []  # to ring after the commit
        self.stirred: set[str] = set()  # lanes whose idle executors may have work
        self.new_timers: set[str] = set()  # lanes that got a timer which is due soon
        self.left_timers: set[str] = set()  # lanes that may have lost their timekeeper
        self._clock = clock
        self._runs: dict[int | str, RunRow] = {}
        self.releases: deque[tuple[RunRow, int, str, int]] = deque()

    def __enter__(self) -> Self:
        self.session.rows("BEGIN IMMEDIATE")
        self.now = self._clock()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._commit()
        except apsw.Error as failure:
            error = failure
        finally:
            self.session.roll_back()
        if isinstance(error, apsw.Error):
            raise self.session.explain(error) from error

    def row(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        """A query's only row, or None.

        Not `fetchone()`: a cursor that is not read to its end keeps the connection in the past while anything,
        such as a traceback, refers to it.
        """
        rows = self.sql(sql, parameters).fetchall()
        return rows[0] if rows else None

    def changes(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """Run a statement, and count the rows that it changed."""
        self.sql(sql, parameters)
        return self.session.db.changes()

    def run(self, which: int | str) -> RunRow | None:
        """By key or by id."""
        run = self._runs.get(which)
        if run is None:
            column = "id" if isinstance(which, str) else "key"
            row = self.row(f"SELECT {RUN_COLUMNS} FROM runs WHERE {column} = ?", (which,))
            if row is None:
                return None
            run = self._runs[row[0]] = self._runs[row[1]] = RunRow(*row)
        return run

    def run_of(self, step_key: int) -> RunRow:
        run = self.run(step_key >> STEP_BITS)
        if run is None:
            raise ValueError("A step has no run.")
        return run

    def refuse_if_paused(self, run: RunRow) -> None:
        if run.status == PAUSED:
            raise StoreUnavailableError(f"Run {run.id} is being resumed. Try again in a moment.")

    def steps(self, columns: str, keys: Sequence[int]) -> list[Any]:
        return list(self.sql(f"SELECT {columns} FROM steps WHERE key IN ({marks(len(keys))})", keys))

    def moved(self, run: RunRow, number: int, state: int) -> None:
        run.changes += (number, state)

    def ended(self, run: RunRow, number: int, state: int, cause: int, successors: str) -> None:
        """Account for a step whose row the caller ends. `release` counts down its successors."""
        run.changes += (number, state)
        run.ended.add(number)
        run.open -= 1
        if state in (FAILURE, REVOKED):
            run.failed += 1
        if successors and run.status != CANCELLED:
            self.releases.append((run, number, successors, cause))

    def revoke(self, key: int, successors: str) -> None:
        cause = ~(key & NUMBER)
        self.sql(
            "UPDATE steps SET state = ?, cause = ?, ended = ?, value = x'' WHERE key = ?",
            (REVOKED, cause, self.now, key),
        )
        self.ended(self.run_of(key), key & NUMBER, REVOKED, cause, successors)

    def log(self, run: RunRow, kind: int, number: int, data: bytes) -> None:
        self.sql(
            "INSERT INTO events VALUES (?, ?, ?, ?)",
            ((run.key << EVENT_BITS) + run.events, kind, number, data),
        )
        run.events += 1
        run.noisy |= kind in (OUTPUT, DISPLAY)
        run.dirty = True

    def add_chore(self, run: RunRow, kind: int, first: int | str, last: int) -> None:
        self.sql("INSERT INTO chores VALUES (NULL, ?, ?, ?, ?)", (run.key, kind, first, last))

    def release(self) -> None:
        """Count down what ended steps lead to, and what that ends in turn, as far as one piece goes."""
        budget = PIECE
        while self.releases:
            counts: dict[int, list[int]] = {}  # step key -> how many of its predecessors ended, least cause
            while self.releases:
                run, number, successors, cause = self.releases.popleft()
                if successors == WIDE or budget <= 0:
                    self.add_chore(run, RELEASE, number, 0)
                    continue
                for successor in successors.split():
                    count = counts.get(key := run.base + int(successor))
                    if count is None:
                        counts[key] = [1, cause]
                        budget -= 1
                    else:
                        count[0] += 1
                        count[1] = min(count[1], cause)
            if counts:
                self._count_down(counts)

    def _count_down(self, counts: dict[int, list[int]]) -> None:
        updates = []
        for row in self.steps(SETTLE_COLUMNS, list(counts)):
            if row[1] <= WAITING:
                fewer, cause = counts[row[0]]
                updates.append(self.advanced(row, row[3] - fewer, min(row[4], cause)))
        self.write(updates)

    def advanced(self, row: Any, waits: int, cause: int) -> tuple[Any, ...]:
        key, _, flags, _, _, floor, queue, delay, eta, successors = row
        if waits > 0:
            return WAITING, waits, cause, "", 0, 0, key
        run, number = self.run_of(key), key & NUMBER
        state, cause = settle(number, flags, floor, cause)
        if state >= SUCCESS:
            self.ended(run, number, state, cause, successors)
            return state, 0, cause, "", 0, self.now, key
        its_lane, due = lane(run.owner, queue), max(self.now + delay, eta)
        state = self.enqueued(its_lane, due)
        self.moved(run, number, state)
        return state, 0, cause, its_lane, due, 0, key

    def enqueued(self, its_lane: str, due: float) -> int:
        """The state of a step that is ready and due then. Its lane's executors are told at the commit."""
        if due > self.now:
            self.set_timer(its_lane, due)
            return DELAYED
        self.stirred.add(its_lane)
        return QUEUED

    def set_timer(self, its_lane: str, due: float) -> None:
        if due < self.now + SOON:
            self.new_timers.add(its_lane)

    def queue(self, which: str, parameter: Any) -> None:
        """Queue the DELAYED or THROTTLED steps that this condition picks."""
        rows = self.sql(f"SELECT key, lane FROM steps WHERE {which}", (parameter,)).fetchall()
        self.sql_many(f"UPDATE steps SET state = {QUEUED} WHERE key = ?", [(key,) for key, _ in rows])
        for key, its_lane in rows:
            self.moved(self.run_of(key), key & NUMBER, QUEUED)
            self.stirred.add(its_lane)

    def write(self, updates: list[tuple[Any, ...]]) -> None:
        self.sql_many(
            "UPDATE steps SET state = ?, waits = ?, cause = ?, lane = ?, due = ?, ended = ? WHERE key = ?",
            updates,
        )

    def _commit(self) -> None:
        self.release()
        for which, run in self._runs.items():
            if which == run.key and (run.changes or run.dirty):
                self._save(run)
        if self.stirred or self.new_timers or self.left_timers:
            self.ports += IdleExecutors(self.sql, self.now).to_ring(self.stirred, self.new_timers, self.left_timers)
        self.sql("COMMIT")
        self.session.ring(self.ports)

    def _save(self, run: RunRow) -> None:
        if run.changes:
            self.log(run, STATES, NO_STEP, str(run.changes).encode())
        waiting = []
        for listener in run.listeners.split():
            number, port = map(int, listener.split(":"))
            if number == ANY_STEP or number in run.ended:
                self.ports.append(port)
            else:
                waiting.append(listener)
        self.sql(
            "UPDATE runs SET status = ?, total = ?, open = ?, failed = ?, events = ?, noisy = ?, listeners = ?,"
            " updated = ? WHERE key = ?",
            (
                *(run.status, run.total, run.open, run.failed, run.events, run.noisy),
                *(" ".join(waiting), self.now, run.key),
            ),
        )
