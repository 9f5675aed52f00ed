"""Writing runs, the steps that join them later, and their blobs."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from nbtasks.core.plan import (
    ERRBACK,
    GREW,
    NO_CODE,
    NO_STEP,
    REPLACED,
    REVOKED,
    STAGED,
    STARTED,
    SUCCESS,
    WAITING,
    Plan,
    Step,
)
from nbtasks.exceptions import DuplicateIdError, StoreUnavailableError
from nbtasks.store.contract.runs.sending import Sending
from nbtasks.store.deferred import Deferred
from nbtasks.store.pieces import NARROW, PIECE, WIDE, pieces
from nbtasks.store.records import ACTIVE, GROWN, HELD, STAGING, Growth, NewRun, lane
from nbtasks.store.sqlite.deferred import do_deferred
from nbtasks.store.sqlite.runs.housekeeping import SQLiteHousekeeping, first_review
from nbtasks.store.sqlite.transaction import STEP_BITS, RunRow, Transaction
from nbtasks.store.timers import GRACE_PERIOD

AT_ONCE: Final = 10_000  # steps written in one change


class SQLiteSending(SQLiteHousekeeping, Sending):
    """A large run is written in pieces as STAGING, and shown once it is whole."""

    def submit(self, run: NewRun, plan: Plan) -> None:
        self._write(run, plan, 0)

    def reserve(self, run: str, count: int) -> int:
        with self._change() as tx:
            query = "UPDATE runs SET size = size + ? WHERE key = ? RETURNING size"
            [(size,)] = tx.sql(query, (count, self._row(tx, run).key))
        return int(size) - count

    def stage(self, run: str, plan: Plan) -> None:
        self._stage(run, plan, STAGED)

    def extend(self, run: str, plan: Plan, growths: Sequence[Growth]) -> bool:
        self.stage(run, plan)
        with self._change() as tx:
            row = self._growing(tx, run)
            tx.refuse_if_paused(row)
            [(first_state,)] = tx.steps("state", [row.base + growths[0].head])
            if first_state == STAGED:
                [(join_state,)] = tx.steps("state", [row.base + row.head])
                if row.status != ACTIVE or join_state == REVOKED:
                    return False
                if join_state >= SUCCESS:
                    row.open += 1
                    tx.moved(row, row.head, WAITING)
                self._add_members(tx, row, plan, growths)
        self._finish_deferred()
        return True

    def withdraw(self, run: str, numbers: Sequence[int]) -> None:
        for some in pieces(numbers):
            with self._change() as tx:
                row = self._row(tx, run)
                tx.refuse_if_paused(row)
                keys = [row.base + number for number in some]
                for key, state, flags, successors in tx.steps("key, state, flags, next", keys):
                    if STAGED < state < STARTED and not flags & REPLACED:
                        tx.revoke(key, successors)
        self._finish_deferred()

    def put_blobs(self, run: str, step: int, blobs: Mapping[str, Any]) -> None:
        self._blobs.check_size(blobs)
        for some in map(dict, pieces(list(blobs.items()), PIECE)):
            with self._blobs.drafts(some) as drafts, self._change() as tx:
                self._blobs.keep(tx, self._growing(tx, run).key, step, some, drafts)

    def _write(self, run: NewRun, plan: Plan, lease: float) -> None:
        """With a lease the run is HELD, and with 0 it is sent."""
        self._blobs.check_size(plan.blobs)
        if len(plan.steps) + len(plan.blobs) > AT_ONCE:
            self._write_in_pieces(run, plan, lease)
            return
        unsettled = False
        with self._blobs.drafts(plan.blobs) as drafts, self._change() as tx:
            key = self._add_run(tx, run, plan, HELD if lease else ACTIVE, lease)
            if key is not None:
                self._add_fixed_ids(tx, key, list(plan.fixed_ids.items()))
                self._blobs.keep(tx, key, NO_STEP, plan.blobs, drafts)
                unsettled = self._add_steps(tx, key, 0, plan.steps, WAITING, None if lease else run.owner)
                if unsettled:
                    tx.defer(self._row(tx, run.id), Deferred.REOPEN, 0, len(plan.steps) - 1)
            elif not lease and self._row(tx, run.id).status == HELD:
                self._activate(tx, self._row(tx, run.id))
                unsettled = True
        if unsettled:
            self._finish_deferred()

    def _write_in_pieces(self, run: NewRun, plan: Plan, lease: float) -> None:
        with self._change() as tx:
            self._add_run(tx, run, plan, STAGING, 0)
            status = self._row(tx, run.id).status
        if status == STAGING:
            try:
                self._stage(run.id, plan, WAITING if lease else STAGED)
            except (DuplicateIdError, KeyError):
                self._delete(run.id)
                raise
        elif status != HELD:
            return
        with self._change() as tx:
            row = self._growing(tx, run.id)
            if lease and row.status == STAGING:
                row.status, row.dirty = HELD, True
                tx.sql("UPDATE runs SET review = ? WHERE key = ?", (tx.now + lease, row.key))
            elif not lease and row.status in (STAGING, HELD):
                self._activate(tx, row)
        self._finish_deferred()

    def _stage(self, run: str, plan: Plan, state: int) -> None:
        for fixed_ids in pieces(list(plan.fixed_ids.items()), AT_ONCE):
            with self._change() as tx:
                self._add_fixed_ids(tx, self._growing(tx, run).key, fixed_ids)
        self.put_blobs(run, NO_STEP, plan.blobs)
        for start in range(0, len(plan.steps), AT_ONCE):
            with self._change() as tx:
                steps = plan.steps[start : start + AT_ONCE]
                self._add_steps(tx, self._growing(tx, run).key, plan.first + start, steps, state, None)

    def _activate(self, tx: Transaction, run: RunRow) -> None:
        """Start a run whose steps are all written. Deferred work may be left."""
        run.status, run.dirty = ACTIVE, True
        times = tx.row("SELECT keep_success, keep_failure FROM runs WHERE key = ?", (run.key,))
        tx.sql("UPDATE runs SET review = ? WHERE key = ?", (first_review(tx.now, *times), run.key))
        tx.defer(run, Deferred.OPEN, 0, run.total - 1)
        do_deferred(tx)  # most often that is all of it, which saves a change

    def _add_run(self, tx: Transaction, run: NewRun, plan: Plan, status: int, lease: float) -> int | None:
        """Returns its key, or None if it is there already."""
        size = len(plan.steps)
        if status == ACTIVE:
            review = first_review(tx.now, run.keep_success, run.keep_failure)
        else:
            review = tx.now + (lease or GRACE_PERIOD)
        # The sender's thread is the likeliest to wait for the result, so it listens from the start.
        is_new = tx.changes(
            "INSERT OR IGNORE INTO runs (id, name, owner, context, keep_success, keep_failure, named, kept, status,"
            " head, size, total, open, created, updated, review, listeners)"
            " VALUES (?,?,?,?,?,?,?7,?7,?,?,?,?,?,?,?,?,?)",
            (
                *run,
                status,
                plan.head,
                size,
                size,
                size,
                tx.now,
                tx.now,
                review,
                f"{plan.head}:{tx.session.port}",
            ),
        )
        if not is_new:
            return None
        return tx.session.db.last_insert_rowid()

    def _growing(self, tx: Transaction, run: str) -> RunRow:
        """A run that is about to be written to, which keeps housekeeping away from it."""
        row = self._row(tx, run)
        if not tx.changes("UPDATE runs SET updated = ? WHERE key = ? AND updated > 0", (tx.now, row.key)):
            raise StoreUnavailableError(f"Run {run} was given up while it was being written. Send it again.")
        return row

    def _add_members(self, tx: Transaction, run: RunRow, plan: Plan, growths: Sequence[Growth]) -> None:
        tx.sql(
            f"UPDATE steps SET state = {WAITING}, ended = 0, flags = flags | {GREW}, waits = waits + ? WHERE key = ?",
            (len(growths), run.base + run.head),
        )
        # This is what tells a repeat, even before the deferred work is done.
        tx.sql(f"UPDATE steps SET state = {WAITING} WHERE key = ?", (run.base + growths[0].head,))
        for growth in growths:
            tx.log(run, GROWN, run.head, str([NO_STEP, growth.first, growth.size, growth.head]).encode())
        run.total += len(plan.steps)
        run.open += len(plan.steps)
        tx.defer(run, Deferred.OPEN, plan.first, plan.first + len(plan.steps) - 1)
        do_deferred(tx)  # most often that is all of it, which saves a change

    def _add_fixed_ids(self, tx: Transaction, key: int, fixed_ids: Sequence[tuple[str, int]]) -> None:
        for fixed_id, number in fixed_ids:
            # Within one run an id may move: a step that is tried again stages its replacement again.
            if not tx.changes(
                "INSERT INTO fixed_ids VALUES (?, ?, ?)"
                " ON CONFLICT DO UPDATE SET number = excluded.number WHERE run = excluded.run",
                (fixed_id, key, number),
            ):
                raise DuplicateIdError(f"The id {fixed_id!r} was sent before. Send a clone(), which drops fixed ids.")

    def _add_steps(
        self, tx: Transaction, key: int, first: int, steps: Sequence[Step], first_state: int, owner: str | None
    ) -> bool:
        """With an owner, those that are ready are queued instead. Says whether any is left to settle."""
        rows, unsettled = [], False
        for step_key, step in enumerate(steps, (key << STEP_BITS) + first):
            state, lane_name, due = first_state, "", 0.0
            if owner is not None and not step.waits:
                if step.flags & (NO_CODE | ERRBACK):
                    unsettled = True
                else:
                    lane_name, due = lane(owner, step.queue, step.needs), max(tx.now + step.delay, step.eta)
                    state = tx.enqueued(lane_name, due)
            if len(step.next) <= NARROW:
                successors = " ".join(map(str, step.next))
            else:
                successors = WIDE
                tx.sql_many(
                    "INSERT OR IGNORE INTO fanouts VALUES (?, ?, ?)",
                    [(step_key, n, " ".join(map(str, some))) for n, some in enumerate(pieces(step.next))],
                )
            rows.append(
                (
                    step_key, state, step.flags, step.waits, step.floor, step.uses, lane_name, step.queue,
                    step.priority, due, step.delay, step.eta, step.interval, step.source, successors,
                    step.task, step.call, step.args, step.cap, step.needs, step.scope,
                )
            )  # fmt: skip
        tx.sql_many(
            "INSERT OR IGNORE INTO steps (key, state, flags, waits, floor, uses, lane, queue, priority, due,"
            " delay, eta, interval, source, next, task, call, args, cap, needs, scope)"
            " VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
            rows,
        )
        return unsettled
