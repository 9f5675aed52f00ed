"""Stopping and resuming runs, and changing rate limits and caps."""

from collections.abc import Sequence

from nbtasks.core.plan import (
    CAPPED,
    DELAYED,
    DOOMED,
    FAILURE,
    HAS_NEEDS,
    QUEUED,
    REVOKED,
    STAGED,
    STARTED,
    SUCCESS,
    THROTTLED,
    TO_PRUNE,
)
from nbtasks.exceptions import ResumeError, UnknownResultError
from nbtasks.store.contract.runs.steering import Steering
from nbtasks.store.deferred import Deferred
from nbtasks.store.pieces import PIECE, pieces
from nbtasks.store.records import ACTIVE, ANY_STEP, HELD, PAUSED, RESUMED, STAGING, Change
from nbtasks.store.sqlite.blobs import release_blobs
from nbtasks.store.sqlite.deferred import cancel, do_deferred, visit_all
from nbtasks.store.sqlite.runs.housekeeping import SQLiteHousekeeping
from nbtasks.store.sqlite.transaction import STEP_BITS, RunRow, Transaction
from nbtasks.store.timers import GRACE_PERIOD


class SQLiteSteering(SQLiteHousekeeping, Steering):
    """Each change takes a piece of the steps, and the call returns when all are done."""

    def cancel(self, run: str) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row and row.open and row.status in (ACTIVE, PAUSED, HELD):
                cancel(tx, row)
        self._finish_deferred()

    def revoke(self, run: str, numbers: Sequence[int]) -> None:
        self._finish_deferred()  # a step that is still STAGED could not be told from one outside the run
        for some in pieces(numbers):
            with self._change() as tx:
                row = tx.run(run)
                if row is None:
                    return
                tx.refuse_if_paused(row)
                for key, state, successors in tx.steps("key, state, next", [row.base + n for n in some]):
                    if state == STARTED:
                        tx.sql(f"UPDATE steps SET flags = flags | {DOOMED} WHERE key = ?", (key,))
                    elif STAGED < state < STARTED:
                        tx.revoke(key, successors)
        self._finish_deferred()

    def prune(self, run: str, head: int, numbers: Sequence[int]) -> bool:
        self._finish_deferred()
        for some in pieces([head, *(number for number in numbers if number != head)]):
            with self._change() as tx:
                row = tx.run(run)
                if row is None:
                    return False
                tx.refuse_if_paused(row)
                if tx.steps("state", [row.base + head]) in ([], [(SUCCESS,)]):
                    return False
                for key, state, successors in tx.steps("key, state, next", [row.base + n for n in some]):
                    if state == STAGED:
                        continue
                    flags = TO_PRUNE | DOOMED if state == STARTED else TO_PRUNE
                    tx.sql("UPDATE steps SET flags = flags | ? WHERE key = ?", (flags, key))
                    if state < STARTED:
                        tx.prune(key, successors)
        self._finish_deferred()
        return True

    def purge(self, owner: str, queue: str | None) -> int:
        self._finish_deferred()
        waiting: dict[str, list[int]] = {}
        for state in (DELAYED, THROTTLED, QUEUED):
            for run, number in self._rows(
                f"SELECT id, steps.key - (runs.key << {STEP_BITS}) FROM steps"
                f" CROSS JOIN runs ON runs.key = steps.key >> {STEP_BITS}"
                f" WHERE state = {state} AND owner = ? AND queue = coalesce(?, queue)",
                owner,
                queue,
            ):
                waiting.setdefault(run, []).append(number)
        for run, numbers in waiting.items():
            self.revoke(run, numbers)
        return sum(map(len, waiting.values()))

    def pause(self, run: str, token: str) -> bool:
        while True:
            with self._change() as tx:
                row = tx.run(run)
                if row is None or row.status == STAGING:
                    raise UnknownResultError(f"The store has no run {run}.")
                if row.status == PAUSED:
                    return self._paused_by(tx, row) == token
                if not tx.row("SELECT 1 FROM chores WHERE run = ? LIMIT 1", (row.key,)):
                    row.status, row.dirty = PAUSED, True
                    tx.sql(
                        "UPDATE runs SET pauser = ?, review = min(review, ?) WHERE key = ?",
                        (token, tx.now + GRACE_PERIOD, row.key),
                    )
                    return True
                do_deferred(tx)

    def rewrite(self, run: str, token: str, changes: Sequence[Change]) -> None:
        for some in pieces(changes):
            with self._change() as tx:
                row = tx.run(run)
                if row is None or row.status != PAUSED or self._paused_by(tx, row) != token:
                    raise ResumeError(f"Run {run} was cancelled while it was being resumed. Resume it again.")
                row.dirty = True
                states = dict(tx.steps("key, state", [row.base + change.number for change in some]))
                for change in some:
                    self._rewrite(tx, row, change, states[row.base + change.number])
        self._delete_dropped_files()

    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row and row.status == PAUSED and self._paused_by(tx, row) == token:
                row.status, row.owner, row.context = ACTIVE, owner, context
                tx.sql("UPDATE runs SET owner = ?, context = ? WHERE key = ?", (owner, context, row.key))
                tx.log(row, RESUMED, ANY_STEP, b"")
                visit_all(tx, row, Deferred.REOPEN)
        self._finish_deferred()

    def swap_context(self, run: str, old: str, new: str) -> bool:
        with self._change() as tx:
            query = "UPDATE runs SET context = ?3 WHERE id = ?1 AND context IN (?2, ?3)"
            return bool(tx.changes(query, (run, old, new)))

    def hand_over(self, run: str, owner: str, new_owner: str) -> None:
        with self._change() as tx:
            tx.sql("UPDATE runs SET owner = ? WHERE id = ? AND owner = ?", (new_owner, run, owner))
            found = tx.row("SELECT size FROM runs WHERE id = ?", (run,))
        for first in range(0, found[0] if found else 0, PIECE):
            with self._change() as tx:
                row = tx.run(run)
                if row is None or row.owner != new_owner:  # it has been resumed meanwhile
                    return
                moved = tx.sql(
                    "UPDATE steps SET lane = ?1 || substr(lane, length(?2) + 1) WHERE key >= ?3 AND key < ?4"
                    f" AND state BETWEEN {DELAYED} AND {STARTED} AND substr(lane, 1, length(?2)) = ?2 RETURNING lane",
                    (new_owner, owner, row.base + first, row.base + min(first + PIECE, found[0])),
                )
                tx.lanes_to_wake.update(lane_name for (lane_name,) in moved.fetchall())

    def set_interval(self, task: str, interval: float | None) -> None:
        self._change_gate(task, "opens = 0, admitted = NULL, override = ?", interval)

    def set_cap(self, task: str, cap: int | None) -> None:
        self._change_gate(task, "cap = ?", cap)

    def _change_gate(self, task: str, change: str, value: float | None) -> None:
        with self._change() as tx:
            tx.sql("INSERT OR IGNORE INTO gates (task) VALUES (?)", (task,))
            tx.sql(f"UPDATE gates SET wake = 0, {change} WHERE task = ?", (value, task))
            # Every idle executor, of whichever lane.
            tx.ports += [port for (port,) in tx.sql("SELECT port FROM leases WHERE port > 0").fetchall()]

    def _paused_by(self, tx: Transaction, run: RunRow) -> str:
        pauser: str = tx.row("SELECT pauser FROM runs WHERE key = ?", (run.key,))[0]
        return pauser

    def _rewrite(self, tx: Transaction, run: RunRow, change: Change, was: int) -> None:
        key = run.base + change.number
        tx.sql(
            "UPDATE steps SET flags = flags & ~? | ?, floor = ?, uses = ?, call = iif(?, call, ?) WHERE key = ?",
            (
                change.clear_flags,
                change.set_flags,
                change.floor,
                change.uses,
                was == STARTED and change.state is None,
                change.call,
                key,
            ),
        )
        if change.cap is not None:
            tx.sql(f"UPDATE steps SET flags = flags | {CAPPED}, cap = ? WHERE key = ?", (change.cap, key))
        if change.state is None:
            return
        tx.sql(
            "UPDATE steps SET state = ?, waits = ?, cause = ?, value = x'', retries = 0, losses = 0,"
            " holder = '', started = 0, ended = 0 WHERE key = ?",
            (change.state, change.waits, change.cause, key),
        )
        if change.needs is not None:
            query = (
                f"UPDATE steps SET needs = ?1, flags = flags & ~{HAS_NEEDS} | {HAS_NEEDS} * (?1 != '') WHERE key = ?2"
            )
            tx.sql(query, (change.needs, key))
        release_blobs(tx, run.key, change.number)
        # Take the step out of the run's counts as what it was, and put it back as what it is.
        if was != STAGED:
            run.total -= 1
        if STAGED < was < SUCCESS:
            run.open -= 1
        if was in (FAILURE, REVOKED):
            run.failed -= 1
        if change.state != STAGED:
            run.total += 1
            run.open += 1
