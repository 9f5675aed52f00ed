"""Doing deferred work, and deleting runs."""

import math
from collections.abc import Callable
from typing import Final

from nbtasks.core.plan import FORGOTTEN, THROTTLED
from nbtasks.exceptions import UnknownResultError
from nbtasks.store.contract.runs.housekeeping import Housekeeping
from nbtasks.store.pieces import PIECE
from nbtasks.store.records import HELD, PAUSED, STAGING
from nbtasks.store.sqlite import turns
from nbtasks.store.sqlite.base import SQLiteBase
from nbtasks.store.sqlite.blobs import release_blobs
from nbtasks.store.sqlite.deferred import cancel, do_deferred, drop_value
from nbtasks.store.sqlite.transaction import EVENT_BITS, STEP_BITS, RunRow, Transaction
from nbtasks.store.timers import GRACE_PERIOD

FORGET: Final = 1e-9  # as a time to keep a run


def first_review(now: float, keep_success: float, keep_failure: float) -> float:
    """The soonest that a run could expire."""
    return now + min(keep_success or math.inf, keep_failure or math.inf)


class SQLiteHousekeeping(SQLiteBase, Housekeeping):
    """A run is hidden first, and its row goes once nothing else of it is left."""

    def drain(self) -> bool:
        return self._despite_damage(self._drain)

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
                    "UPDATE runs SET keep_success = ?, keep_failure = ?, kept = 0,"
                    f" review = iif(status = {HELD}, review, 0) WHERE key = ?",
                    (FORGET, FORGET, row.key),
                )
        if number is None and not row.open:
            self._delete(run)
        self._delete_dropped_files()

    def keep(self, run: str, is_kept: bool) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row is None or row.status == STAGING:
                raise UnknownResultError(f"The store has no run {run}.")
            has_changed = tx.changes("UPDATE runs SET kept = ?1 WHERE key = ?2 AND kept != ?1", (is_kept, row.key))
            if has_changed and not is_kept and row.status not in (PAUSED, HELD):
                times = tx.row("SELECT keep_success, keep_failure FROM runs WHERE key = ?", (row.key,))
                tx.sql("UPDATE runs SET review = ? WHERE key = ?", (first_review(tx.now, *times), row.key))

    def tidy(self, owner_is_gone: Callable[[str], bool]) -> bool:
        now = self._clock()
        due = self._rows(f"SELECT key FROM runs WHERE review <= ? AND status != {HELD} ORDER BY review LIMIT 20", now)
        with self._change() as tx:
            for (key,) in due:
                run = tx.run(key)
                if run:
                    self._review(tx, run, owner_is_gone)
            tx.sql("DELETE FROM mail WHERE posted < ?", (now - GRACE_PERIOD,))
            for table in ("mail_waiters", "workers"):
                tx.sql(f"DELETE FROM {table} WHERE until < ?", (now - GRACE_PERIOD,))
            tx.sql(
                "DELETE FROM gates WHERE override IS NULL AND cap IS NULL AND opens < ?"
                f" AND NOT EXISTS (SELECT 1 FROM steps WHERE state = {THROTTLED} AND {turns.GATE} = +gates.task)",
                (now,),
            )
            turns.drop_finished_rounds(tx)
        self._delete_dropped_files()
        free_pages = self._rows("PRAGMA freelist_count")[0][0]
        if free_pages > PIECE // 10:
            self._rows(f"PRAGMA incremental_vacuum({PIECE})")
        [(needed,)] = self._rows("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        if self._database.path.stat().st_size > needed:  # the file shrinks only at a checkpoint
            self._rows("PRAGMA wal_checkpoint(passive)")
        return bool(due) or free_pages > PIECE

    def _drain(self) -> bool:
        if not self._rows("SELECT 1 FROM chores LIMIT 1"):
            return False
        with self._change() as tx:
            do_deferred(tx)
            return bool(tx.row("SELECT 1 FROM chores LIMIT 1"))

    def _finish_deferred(self) -> None:
        while self.drain():
            pass

    def _delete(self, run: str) -> None:
        while True:
            with self._change() as tx:
                row = tx.run(run)
                if row is None or (row.open and row.status != STAGING):
                    break
                self._delete_piece(tx, row)
        self._delete_dropped_files()

    def _review(self, tx: Transaction, run: RunRow, owner_is_gone: Callable[[str], bool]) -> None:
        """Delete a piece of an expired run, cancel one that was left paused, or set when to look at it again."""
        [(review, updated, keep_success, keep_failure, is_kept)] = tx.sql(
            "SELECT review, updated, keep_success, keep_failure, kept FROM runs WHERE key = ?", (run.key,)
        )
        if review > tx.now or run.status == HELD:
            return
        if is_kept:
            keep_success = keep_failure = math.inf
        if run.status in (STAGING, PAUSED):
            keep: float = GRACE_PERIOD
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
