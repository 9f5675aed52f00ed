"""One atomic change to the store: ending steps, counting down their successors, and logging it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Final, NamedTuple, Self

import apsw

from nbtasks.core.plan import DELAYED, FAILURE, LEFT_OUT, NO_STEP, PRUNED, QUEUED, REVOKED, SUCCESS, WAITING, settle
from nbtasks.exceptions import StoreUnavailableError
from nbtasks.store.deferred import Deferred
from nbtasks.store.pieces import PIECE, WIDE
from nbtasks.store.records import (
    ANY_STEP,
    BACKLOG_LETTER,
    CANCELLED,
    DISPLAY,
    NEEDS_MARK,
    OUTPUT,
    PAUSED,
    STATES,
    lane,
    split_lane,
)
from nbtasks.store.sqlite.idle import IdleExecutors
from nbtasks.store.sqlite.session import Session
from nbtasks.store.timers import SOON

STEP_BITS: Final = 24
NUMBER: Final = (1 << STEP_BITS) - 1
EVENT_BITS: Final = 32

RUN_COLUMNS: Final = "key, id, owner, context, status, head, total, open, failed, events, noisy, listeners"


class WaitingRow(NamedTuple):
    """The columns of `steps` that decide what becomes of a step when its predecessors end."""

    key: int
    state: int
    flags: int
    waits: int
    cause: int
    floor: int
    queue: str
    needs: str
    delay: float
    eta: float
    next: str


WAITING_COLUMNS: Final = ", ".join(WaitingRow._fields)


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
    has_output: int
    listeners: str
    changes: list[int] = field(default_factory=list)  # number, state, ... not yet logged
    ended: set[int] = field(default_factory=set)
    dirty: bool = False

    @property
    def base(self) -> int:
        return self.key << STEP_BITS


def marks(count: int) -> str:
    """Placeholders for that many parameters."""
    return "?" + ",?" * (count - 1)


class Transaction:
    """A context manager for one atomic change. After the commit, it wakes whoever waits for what changed.

    Use it only within a `guarded` method.
    """

    def __init__(self, session: Session, clock: Callable[[], float], dropped_files: list[str]) -> None:
        self.session = session
        self.sql: Callable[..., Any] = session.db.execute
        self.sql_many = session.db.executemany
        self.now = 0.0
        self.dropped_files = dropped_files  # blobs whose files may be unused now
        self.ports: list[int] = []  # to wake after the commit
        self.lanes_to_wake: set[str] = set()  # lanes whose idle executors may have work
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
            run = RunRow(*row)
            self._runs[run.key] = self._runs[run.id] = run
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
        """Note a step's new state for the run's log."""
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
        self._stop(key, successors, REVOKED, ~(key & NUMBER))

    def prune(self, key: int, successors: str) -> None:
        self._stop(key, successors, PRUNED, LEFT_OUT)

    def _stop(self, key: int, successors: str, state: int, cause: int) -> None:
        self.sql(
            "UPDATE steps SET state = ?, cause = ?, ended = ?, value = x'' WHERE key = ?",
            (state, cause, self.now, key),
        )
        self.ended(self.run_of(key), key & NUMBER, state, cause, successors)

    def log(self, run: RunRow, kind: int, number: int, data: bytes) -> None:
        self.sql(
            "INSERT INTO events VALUES (?, ?, ?, ?)",
            ((run.key << EVENT_BITS) + run.events, kind, number, data),
        )
        run.events += 1
        if kind in (OUTPUT, DISPLAY):
            run.has_output = 1
        run.dirty = True

    def defer(self, run: RunRow, kind: Deferred, first: int | str, last: int) -> None:
        self.sql("INSERT INTO chores VALUES (NULL, ?, ?, ?, ?)", (run.key, kind, first, last))

    def release(self) -> None:
        """Count down what ended steps lead to, and what that ends in turn, as far as one piece goes."""
        budget = PIECE
        while self.releases:
            counts: dict[int, list[int]] = {}  # step key -> how many of its predecessors ended, least cause
            while self.releases:
                run, number, successors, cause = self.releases.popleft()
                if successors == WIDE or budget <= 0:
                    self.defer(run, Deferred.RELEASE, number, 0)
                    continue
                for successor in successors.split():
                    key = run.base + int(successor)
                    count = counts.get(key)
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
        for step in map(WaitingRow._make, self.steps(WAITING_COLUMNS, list(counts))):
            if step.state <= WAITING:
                fewer, cause = counts[step.key]
                updates.append(self.advanced(step, step.waits - fewer, min(step.cause, cause)))
        self.write(updates)

    def advanced(self, step: WaitingRow, waits: int, cause: int) -> tuple[Any, ...]:
        """The update, for `write`, of a step that now waits for `waits` others. With none, it is settled."""
        key = step.key
        if waits > 0:
            return WAITING, waits, cause, "", 0, 0, key
        run, number = self.run_of(key), key & NUMBER
        state, cause = settle(number, step.flags, step.floor, cause)
        if state >= SUCCESS:
            self.ended(run, number, state, cause, step.next)
            return state, 0, cause, "", 0, self.now, key
        lane_name, due = lane(run.owner, step.queue, step.needs), max(self.now + step.delay, step.eta)
        state = self.enqueued(lane_name, due)
        self.moved(run, number, state)
        return state, 0, cause, lane_name, due, 0, key

    def enqueued(self, lane_name: str, due: float) -> int:
        """The state of a step that is ready and due then. Its lane's executors are told at the commit."""
        if due > self.now:
            self.set_timer(lane_name, due)
            return DELAYED
        self.lanes_to_wake.add(lane_name)
        return QUEUED

    def set_timer(self, lane_name: str, due: float) -> None:
        if due < self.now + SOON:
            self.new_timers.add(split_lane(lane_name)[0])

    def queue(self, which: str, parameter: Any) -> None:
        """Queue the DELAYED or THROTTLED steps that this condition picks."""
        self.queue_steps(self.sql(f"SELECT key, lane FROM steps WHERE {which}", (parameter,)).fetchall())

    def queue_steps(self, rows: Sequence[tuple[int, str]]) -> None:
        """Each is given by its key and its lane."""
        self.sql_many(f"UPDATE steps SET state = {QUEUED} WHERE key = ?", [(key,) for key, _ in rows])
        for key, lane_name in rows:
            self.moved(self.run_of(key), key & NUMBER, QUEUED)
            self.lanes_to_wake.add(lane_name)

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
        if self.lanes_to_wake or self.new_timers or self.left_timers:
            if NEEDS_MARK in "".join(self.lanes_to_wake):
                self._announce_backlog()
            idle = IdleExecutors(self.sql, self.now)
            self.ports += idle.to_wake(self.lanes_to_wake, self.new_timers, self.left_timers)
        self.sql("COMMIT")
        self.session.wake(self.ports)

    def _announce_backlog(self) -> None:
        """A worker has one such letter at most."""
        self.sql(
            "INSERT INTO mail SELECT NULL, id, ?1, ?2 FROM workers WHERE until > ?2"
            " AND id NOT IN (SELECT box FROM mail WHERE message = ?1)",
            (BACKLOG_LETTER, self.now),
        )
        waiters = "SELECT port FROM mail_waiters WHERE box IN (SELECT id FROM workers WHERE until > ?)"
        self.ports += [port for (port,) in self.sql(waiters, (self.now,)).fetchall()]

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
                run.status,
                run.total,
                run.open,
                run.failed,
                run.events,
                run.has_output,
                " ".join(waiting),
                self.now,
                run.key,
            ),
        )
