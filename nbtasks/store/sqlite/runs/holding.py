"""Runs that are written before a database's commit, and start only after it."""

from collections.abc import Sequence
from typing import Final

from nbtasks.core.plan import Plan
from nbtasks.store.contract.runs.holding import Holding
from nbtasks.store.pieces import pieces
from nbtasks.store.records import HELD, NewRun
from nbtasks.store.sqlite.runs.sending import SQLiteSending

LOCK_TIMEOUT: Final = 2.0  # the sender's own transaction waits meanwhile, with its locks


class SQLiteHolding(SQLiteSending, Holding):
    """A HELD run's `review` is when its hold lapses."""

    def hold(self, run: NewRun, plan: Plan, lease: float) -> None:
        with self._database.session().waiting_at_most(LOCK_TIMEOUT):
            self._write(run, plan, lease)

    def renew_holds(self, runs: Sequence[str], lease: float) -> None:
        for some in pieces(runs):
            with self._change() as tx:
                query = f"UPDATE runs SET review = ? WHERE id = ? AND status = {HELD}"
                tx.sql_many(query, [(tx.now + lease, run) for run in some])

    def lapsed_holds(self) -> list[str]:
        return [
            run for (run,) in self._rows(f"SELECT id FROM runs WHERE review <= ? AND status = {HELD}", self._clock())
        ]

    def release(self, run: str, owner: str, context: str) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row and row.status == HELD:
                row.owner, row.context = owner, context
                tx.sql("UPDATE runs SET owner = ?, context = ? WHERE key = ?", (owner, context, row.key))
                self._activate(tx, row)
        self._finish_deferred()

    def discard(self, run: str) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row is None or row.status != HELD:
                return
            self._delete_piece(tx, row)
        self._delete(run)
