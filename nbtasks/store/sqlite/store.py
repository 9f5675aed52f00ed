"""The SQLite store: sending and working, on top of its reads and its steering."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from nbtasks.core.plan import ERRBACK, NO_CODE, NO_STEP, STAGED, STARTED, WAITING, Plan, Step
from nbtasks.exceptions import DuplicateIdError, StoreUnavailableError, UnknownResultError
from nbtasks.store.deferred import Deferred
from nbtasks.store.pieces import NARROW, PIECE, WIDE, pieces
from nbtasks.store.records import (
    ACTIVE,
    PROGRESS,
    STAGING,
    Claim,
    ClaimRequest,
    Lease,
    NewRun,
    Outcome,
    lane,
)
from nbtasks.store.sqlite.claims import Claimer, held_claims
from nbtasks.store.sqlite.deferred import do_deferred
from nbtasks.store.sqlite.guarding import guard_contract
from nbtasks.store.sqlite.idle import IdleExecutors, join_lanes, split_lanes
from nbtasks.store.sqlite.outcomes import save_outcomes
from nbtasks.store.sqlite.reading import LONGEST_SLEEP
from nbtasks.store.sqlite.steering import SQLiteSteering, first_review
from nbtasks.store.sqlite.transaction import STEP_BITS, RunRow, Transaction
from nbtasks.store.timers import GRACE_PERIOD, SOON

AT_ONCE: Final = 10_000  # steps written in one change


class LeaseRow(NamedTuple):
    """What `finish_and_claim` changes in an executor's row of `leases`."""

    held: str
    port: int
    lanes: str
    kept_time: float


@guard_contract
class SQLiteStore(SQLiteSteering):
    private = True
    max_value_size = 4 << 30
    keep_success = 30 * 86400.0

    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        super().__init__(folder, clock)
        self.folder = folder
        self.location = str(folder)

    def submit(self, run: NewRun, plan: Plan) -> None:
        self._blobs.check_size(plan.blobs)
        if len(plan.steps) + len(plan.blobs) > AT_ONCE:
            self._submit_in_pieces(run, plan)
            return
        with self._blobs.drafts(plan.blobs) as drafts, self._change() as tx:
            key = self._add_run(tx, run, plan, ACTIVE)
            if key is None:
                return
            self._add_fixed_ids(tx, key, list(plan.fixed_ids.items()))
            self._blobs.keep(tx, key, NO_STEP, plan.blobs, drafts)
            unsettled = self._add_steps(tx, key, 0, plan.steps, run.owner)
            if unsettled:
                tx.defer(self._row(tx, run.id), Deferred.REOPEN, 0, len(plan.steps) - 1)
        if unsettled:
            self._finish_deferred()

    def _submit_in_pieces(self, run: NewRun, plan: Plan) -> None:
        with self._change() as tx:
            self._add_run(tx, run, plan, STAGING)
            if self._row(tx, run.id).status != STAGING:
                return
        try:
            self.stage(run.id, plan)
        except (DuplicateIdError, KeyError):
            self._delete(run.id)
            raise
        with self._change() as tx:
            row = self._growing(tx, run.id)
            if row.status == STAGING:
                row.status, row.dirty = ACTIVE, True
                tx.defer(row, Deferred.OPEN, 0, len(plan.steps) - 1)
        self._finish_deferred()

    def _add_run(self, tx: Transaction, run: NewRun, plan: Plan, status: int) -> int | None:
        """Returns its key, or None if it is there already."""
        size = len(plan.steps)
        if status == STAGING:
            review = tx.now + GRACE_PERIOD
        else:
            review = first_review(tx.now, run.keep_success, run.keep_failure)
        # The sender's thread is the likeliest to wait for the result, so it listens from the start.
        is_new = tx.changes(
            "INSERT OR IGNORE INTO runs (id, name, owner, context, keep_success, keep_failure, status, head,"
            " size, total, open, created, updated, review, listeners) VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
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

    def _row(self, tx: Transaction, run: str) -> RunRow:
        row = tx.run(run)
        if row is None:
            raise UnknownResultError(f"The store has no run {run}.")
        return row

    def _growing(self, tx: Transaction, run: str) -> RunRow:
        """A run that is about to be written to, which keeps housekeeping away from it."""
        row = self._row(tx, run)
        if not tx.changes("UPDATE runs SET updated = ? WHERE key = ? AND updated > 0", (tx.now, row.key)):
            raise StoreUnavailableError(f"Run {run} was given up while it was being written. Send it again.")
        return row

    def _add_fixed_ids(self, tx: Transaction, key: int, fixed_ids: Sequence[tuple[str, int]]) -> None:
        for fixed_id, number in fixed_ids:
            # Within one run an id may move: a step that is tried again stages its replacement again.
            if not tx.changes(
                "INSERT INTO fixed_ids VALUES (?, ?, ?)"
                " ON CONFLICT DO UPDATE SET number = excluded.number WHERE run = excluded.run",
                (fixed_id, key, number),
            ):
                raise DuplicateIdError(f"The id {fixed_id!r} was sent before. Send a clone(), which drops fixed ids.")

    def _add_steps(self, tx: Transaction, key: int, first: int, steps: Sequence[Step], owner: str | None) -> bool:
        """STAGED with no owner given, or else queued where ready. Says whether any is left to settle."""
        rows, unsettled = [], False
        first_state = STAGED if owner is None else WAITING
        for step_key, step in enumerate(steps, (key << STEP_BITS) + first):
            state, lane_name, due = first_state, "", 0.0
            if owner is not None and not step.waits:
                if step.flags & (NO_CODE | ERRBACK):
                    unsettled = True
                else:
                    lane_name, due = lane(owner, step.queue), max(tx.now + step.delay, step.eta)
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
                    step.task, step.call, step.args,
                )
            )  # fmt: skip
        tx.sql_many(
            "INSERT OR IGNORE INTO steps (key, state, flags, waits, floor, uses, lane, queue, priority, due,"
            " delay, eta, interval, source, next, task, call, args)"
            " VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
            rows,
        )
        return unsettled

    def reserve(self, run: str, count: int) -> int:
        with self._change() as tx:
            query = "UPDATE runs SET size = size + ? WHERE key = ? RETURNING size"
            [(size,)] = tx.sql(query, (count, self._row(tx, run).key))
        return int(size) - count

    def stage(self, run: str, plan: Plan) -> None:
        for fixed_ids in pieces(list(plan.fixed_ids.items()), AT_ONCE):
            with self._change() as tx:
                self._add_fixed_ids(tx, self._growing(tx, run).key, fixed_ids)
        self.put_blobs(run, NO_STEP, plan.blobs)
        for start in range(0, len(plan.steps), AT_ONCE):
            with self._change() as tx:
                steps = plan.steps[start : start + AT_ONCE]
                self._add_steps(tx, self._growing(tx, run).key, plan.first + start, steps, None)

    def put_blobs(self, run: str, step: int, blobs: Mapping[str, Any]) -> None:
        self._blobs.check_size(blobs)
        for some in map(dict, pieces(list(blobs.items()), PIECE)):
            with self._blobs.drafts(some) as drafts, self._change() as tx:
                self._blobs.keep(tx, self._growing(tx, run).key, step, some, drafts)

    def finish_and_claim(
        self, holder: str, outcomes: Sequence[Outcome], request: ClaimRequest | None = None, wait: float = 0
    ) -> list[Claim]:
        claims, sleep = self._despite_damage(self._finish_and_claim, holder, outcomes, request)
        if request and not claims and wait:
            self._database.session().sleep(min(wait, sleep, LONGEST_SLEEP))
            return self.finish_and_claim(holder, (), request)
        return claims

    def _finish_and_claim(
        self, holder: str, outcomes: Sequence[Outcome], request: ClaimRequest | None
    ) -> tuple[list[Claim], float]:
        """Returns the claims, and how soon to look again if there are none."""
        claims: list[Claim] = []
        next_look = math.inf
        with self._change() as tx:
            saved = set(save_outcomes(tx, outcomes))
            row = tx.row("SELECT held, port, lanes, kept_time FROM leases WHERE holder = ?", (holder,))
            if request is None:
                do_deferred(tx)
            elif row:
                lease = LeaseRow._make(row)
                held = [key for key in map(int, lease.held.split()) if key not in saved]
                claims = held_claims(tx, holder, held)
                if not claims:
                    claims, next_look = self._claim(tx, holder, lease, request)
        self._delete_dropped_files()
        return claims, next_look - tx.now

    def _claim(
        self, tx: Transaction, holder: str, before: LeaseRow, request: ClaimRequest
    ) -> tuple[list[Claim], float]:
        """Claim steps, or else list the executor as idle. Returns the claims, and when to look again."""
        claimer = Claimer(tx)
        claims = claimer.claim(holder, request)
        next_look, keeps_time = claimer.next_look, False
        if claims:
            if before.port and next_look < tx.now + SOON:
                tx.left_timers.update(split_lanes(before.lanes))
        elif next_look > tx.now:
            if next_look < tx.now + SOON:
                idle = IdleExecutors(tx.sql, tx.now)
                keeps_time = any(idle.timekeeper(lane_name) in (None, tx.session.port) for lane_name in request.lanes)
            if not keeps_time:
                next_look = math.inf
        after = LeaseRow(
            held=" ".join(map(str, claimer.keys)),
            port=0 if claims else tx.session.port,
            lanes=join_lanes(request.lanes),
            kept_time=tx.now if keeps_time else 0,
        )
        if after != before:
            query = "UPDATE leases SET held = ?, port = ?, lanes = ?, kept_time = ?, idle_since = ? WHERE holder = ?"
            tx.sql(query, (*after, tx.now, holder))
        return claims, next_look

    def report(self, run: str, number: int, token: int, notes: Sequence[tuple[int, bytes]]) -> None:
        with self._change() as tx:
            row = tx.run(run)
            if row and tx.steps("state, token", [row.base + number]) == [(STARTED, token)]:
                for kind, data in notes:
                    tx.log(row, kind, number, data)
                    if kind == PROGRESS:
                        tx.sql("UPDATE steps SET value = ? WHERE key = ?", (data, row.base + number))

    def heartbeat(self, worker: str, info: str, holders: Sequence[str], lease: float) -> None:
        with self._change() as tx:
            tx.sql("INSERT OR REPLACE INTO workers VALUES (?, ?, ?, ?)", (worker, info, tx.now, tx.now + lease))
            tx.sql_many(
                "INSERT INTO leases (holder, until) VALUES (?, ?) ON CONFLICT DO UPDATE SET until = excluded.until",
                [(holder, tx.now + lease) for holder in holders],
            )

    def leases(self, *, holder: str | None = None, expired: bool = False) -> list[Lease]:
        return self._despite_damage(self._leases, holder, expired)

    def _leases(self, holder: str | None, expired: bool) -> list[Lease]:
        query = "SELECT holder, until, held FROM leases WHERE holder = coalesce(?, holder) AND until <= ?"
        parameters = holder, self._clock() if expired else float("inf")
        if not self._rows(query, *parameters):
            return []
        with self._change() as tx:
            return [
                Lease(name, until <= tx.now, held_claims(tx, name, [int(key) for key in held.split()]))
                for name, until, held in tx.sql(query, parameters).fetchall()
            ]

    def retire(self, name: str) -> None:
        with self._change() as tx:
            tx.sql("DELETE FROM workers WHERE id = ?", (name,))
            query = "SELECT held, lanes, kept_time FROM leases WHERE holder = ?"
            for held, lanes, kept_time in tx.sql(query, (name,)).fetchall():
                if not held_claims(tx, name, [int(key) for key in held.split()]):
                    tx.sql("DELETE FROM leases WHERE holder = ?", (name,))
                    tx.lanes_to_wake.update(split_lanes(lanes))  # it may have been woken for work that it never took
                    if kept_time:
                        tx.left_timers.update(split_lanes(lanes))
        self._dropped_files += self._blobs.abandoned_files()

    def post(self, box: str, message: str) -> None:
        with self._change() as tx:
            tx.sql("INSERT INTO mail VALUES (NULL, ?, ?, ?)", (box, message, tx.now))
            tx.ports += [port for (port,) in tx.sql("SELECT port FROM mail_waiters WHERE box = ?", (box,))]

    def collect(self, box: str, timeout: float) -> list[str]:
        deadline, listening = time.monotonic() + timeout, None
        while True:
            session = self._database.session()
            if session is not listening:  # at first, and after the store was replaced
                waiter = box, session.port, self._clock() + timeout
                session.rows("INSERT OR REPLACE INTO mail_waiters VALUES (?, ?, ?)", waiter)
                listening = session
            if session.rows("SELECT 1 FROM mail WHERE box = ? LIMIT 1", (box,)):
                break
            left = deadline - time.monotonic()
            if left <= 0:
                return []
            session.sleep(min(left, LONGEST_SLEEP))
        rows = self._rows("DELETE FROM mail WHERE box = ? RETURNING key, message", box)
        return [message for _, message in sorted(rows)]

    def put_entry(self, space: str, key: str, value: bytes, *, run: str | None = None) -> None:
        with self._change() as tx:
            run_key = self._row(tx, run).key if run else None
            tx.sql("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", (space, key, value, run_key))

    def swap_entry(self, space: str, key: str, old: bytes | None, new: bytes, *, run: str | None = None) -> bool:
        with self._change() as tx:
            run_key = self._row(tx, run).key if run else None
            found = self.entry(space, key)
            if found == old:
                tx.sql("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", (space, key, new, run_key))
        return found in (old, new)

    def delete_entries(self, space: str, key: str | None = None) -> None:
        with self._change() as tx:
            tx.sql("DELETE FROM entries WHERE space = ? AND key = coalesce(?, key)", (space, key))

    def close(self) -> None:
        self._database.close()
