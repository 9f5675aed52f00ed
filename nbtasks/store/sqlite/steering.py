"""The SQLite store's ways to stop, resume and delete runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

from nbtasks.core.plan import (
    DELAYED,
    DOOMED,
    FAILURE,
    FORGOTTEN,
    QUEUED,
    REVOKED,
    STAGED,
    STARTED,
    SUCCESS,
    THROTTLED,
)
from nbtasks.exceptions import ResumeError, UnknownResultError
from nbtasks.store.deferred import Deferred
from nbtasks.store.pieces import PIECE, pieces
from nbtasks.store.records import ACTIVE, ANY_STEP, PAUSED, RESUMED, STAGING, Change
from nbtasks.store.sqlite import turns
from nbtasks.store.sqlite.blobs import release_blobs
from nbtasks.store.sqlite.damage import set_damage_aside
from nbtasks.store.sqlite.deferred import cancel, do_deferred, drop_value, visit_all
from nbtasks.store.sqlite.guarding import guarded
from nbtasks.store.sqlite.reading import SQLiteReader
from nbtasks.store.sqlite.transaction import EVENT_BITS, STEP_BITS, RunRow, Transaction
from nbtasks.store.timers import GRACE_PERIOD

FORGET: Final = 1e-9  # as a time to keep a run

Result = TypeVar("Result")


def first_review(now: float, keep_success: float, keep_failure: float) -> float:
    """The soonest that a run could expire."""
    return now + min(keep_success or math.inf, keep_failure or math.inf)


class SQLiteSteering(SQLiteReader):
    @guarded
    def _despite_damage(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """For changes that all workers make, where one malformed row would stop them all."""
        try:
            return action(*arguments)
        except (ValueError, TypeError):
            with self._change() as tx:
                set_damage_aside(tx)  # another process may have done so first
        return action(*arguments)

    def drain(self) -> bool:
        return self._despite_damage(self._drain)

    def _drain(self) -> bool:
        if not self._rows("SELECT 1 FROM chores LIMIT 1"):
            return False
        with self._change() as tx:
            do_deferred(tx)
            return bool(tx.row("SELECT 1 FROM chores LIMIT 1"))

    def _finish_deferred(self) -> None:
        while self.drain():
            pass

    def cancel(self, run: str) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row and row.open and row.status in (ACTIVE, PAUSED):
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

    def _paused_by(self, tx: Transaction, run: RunRow) -> str:
        pauser: str = tx.row("SELECT pauser FROM runs WHERE key = ?", (run.key,))[0]
        return pauser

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
        if change.state is None:
            return
        tx.sql(
            "UPDATE steps SET state = ?, waits = ?, cause = ?, value = x'', retries = 0, losses = 0,"
            " holder = '', started = 0, ended = 0 WHERE key = ?",
            (change.state, change.waits, change.cause, key),
        )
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

    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row and row.status == PAUSED and self._paused_by(tx, row) == token:
                row.status, row.owner, row.context = ACTIVE, owner, context
                tx.sql("UPDATE runs SET owner = ?, context = ? WHERE key = ?", (owner, context, row.key))
                tx.log(row, RESUMED, ANY_STEP, b"")
                visit_all(tx, row, Deferred.REOPEN)
        self._finish_deferred()

    def forget(self, run: str, number: int | None = None) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row is None:
                return
            if number is not None:
                tx.sql(f"UPDATE steps SET flags = flags | {FORGOTTEN} WHERE key = ?", (row.base + number,))
                if not row.open:
                    drop_value(tx, row, number)
            else:
                tx.sql(
                    "UPDATE runs SET keep_success = ?, keep_failure = ?, review = 0 WHERE key = ?",
                    (FORGET, FORGET, row.key),
                )
        if number is None and not row.open:
            self._delete(run)
        self._delete_dropped_files()

    def _delete(self, run: str) -> None:
        while True:
            with self._change() as tx:
                row = tx.run(run)
                if row is None or (row.open and row.status != STAGING):
                    break
                self._delete_piece(tx, row)
        self._delete_dropped_files()

    def set_interval(self, task: str, interval: float | None) -> None:
        with self._change() as tx:
            tx.sql("INSERT OR REPLACE INTO gates (task, wake, override) VALUES (?, 0, ?)", (task, interval))
            tx.ports += [port for (port,) in tx.sql("SELECT port FROM leases WHERE port > 0")]  # of whichever lane

    def tidy(self, owner_is_gone: Callable[[str], bool]) -> bool:
        now = self._clock()
        due = self._rows("SELECT key FROM runs WHERE review <= ? ORDER BY review LIMIT 20", now)
        with self._change() as tx:
            for (key,) in due:
                run = tx.run(key)
                if run:
                    self._review(tx, run, owner_is_gone)
            tx.sql("DELETE FROM mail WHERE posted < ?", (now - GRACE_PERIOD,))
            for table in ("mail_waiters", "workers"):
                tx.sql(f"DELETE FROM {table} WHERE until < ?", (now - GRACE_PERIOD,))
            tx.sql("DELETE FROM gates WHERE wake IS NULL AND override IS NULL AND opens < ?", (now,))
            turns.drop_finished_rounds(tx)
        self._delete_dropped_files()
        free_pages = self._rows("PRAGMA freelist_count")[0][0]
        if free_pages > PIECE // 10:
            self._rows(f"PRAGMA incremental_vacuum({PIECE})")
        [(needed,)] = self._rows("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        if self._database.path.stat().st_size > needed:  # the file shrinks only at a checkpoint
            self._rows("PRAGMA wal_checkpoint(passive)")
        return bool(due) or free_pages > PIECE

    def _delete_dropped_files(self) -> None:
        digests = self._dropped_files[:]
        if digests:
            del self._dropped_files[: len(digests)]
            with self._change() as tx:
                self._blobs.delete_unused_files(tx, digests)

    def _review(self, tx: Transaction, run: RunRow, owner_is_gone: Callable[[str], bool]) -> None:
        """Delete a piece of an expired run, cancel one that was left paused, or set when to look at it again."""
        [(review, updated, keep_success, keep_failure)] = tx.sql(
            "SELECT review, updated, keep_success, keep_failure FROM runs WHERE key = ?", (run.key,)
        )
        if review > tx.now:
            return
        if run.status in (STAGING, PAUSED):
            keep = GRACE_PERIOD
        elif run.failed or run.open:
            keep = keep_failure or math.inf
        else:
            keep = keep_success or math.inf
        review = updated + keep
        if run.status == PAUSED:
            if review <= tx.now:
                cancel(tx, run)
        elif run.status != STAGING and run.open and not (run.owner and owner_is_gone(run.owner)):
            review = max(first_review(tx.now, keep_success, keep_failure), tx.now + 1)
        elif review <= tx.now:
            self._delete_piece(tx, run)
            return
        tx.sql("UPDATE runs SET review = ? WHERE key = ?", (review, run.key))

    def _delete_piece(self, tx: Transaction, run: RunRow) -> None:
        """Hide the run, and delete its row once nothing else of it is left."""
        tx.sql(f"UPDATE runs SET status = {STAGING}, updated = 0, review = 0 WHERE key = ?", (run.key,))
        tx.sql("DELETE FROM chores WHERE run = ?", (run.key,))
        steps, events = (
            (run.base, run.key + 1 << STEP_BITS),
            (run.key << EVENT_BITS, run.key + 1 << EVENT_BITS),
        )
        for table, row_id, which, bounds in (
            ("steps", "key", "key >= ? AND key < ?", steps),
            ("fanouts", "rowid", "step >= ? AND step < ?", steps),
            ("events", "key", "key >= ? AND key < ?", events),
            ("fixed_ids", "id", "run = ?", (run.key,)),
            ("entries", "rowid", "run = ?", (run.key,)),
        ):
            some = f"SELECT {row_id} FROM {table} WHERE {which} LIMIT {PIECE}"
            if tx.changes(f"DELETE FROM {table} WHERE {row_id} IN ({some})", bounds) == PIECE:
                return
        if not release_blobs(tx, run.key, None):
            tx.sql("DELETE FROM runs WHERE key = ?", (run.key,))
            turns.forget_run(tx, run.key)
