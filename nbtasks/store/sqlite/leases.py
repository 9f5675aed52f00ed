"""Workers, their executors' leases, and the steps that are claimed under them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nbtasks.core.plan import STARTED
from nbtasks.store.contract.leases import Leases
from nbtasks.store.records import PROGRESS, Claim, ClaimRequest, Lease, MoreClaims, Outcome, SharingRequest, Worker
from nbtasks.store.sqlite.base import LONGEST_SLEEP, SQLiteBase
from nbtasks.store.sqlite.claims import Claimer, held_claims, still_held
from nbtasks.store.sqlite.deferred import do_deferred
from nbtasks.store.sqlite.idle import IdleExecutors, join_lanes, split_lanes
from nbtasks.store.sqlite.outcomes import save_outcomes
from nbtasks.store.sqlite.sharing import SharingClaimer
from nbtasks.store.sqlite.transaction import Transaction
from nbtasks.store.timers import SOON


class LeaseRow(NamedTuple):
    """What `finish_and_claim` changes in an executor's row of `leases`."""

    held: str
    port: int
    lanes: str
    kept_time: float


class SQLiteLeases(SQLiteBase, Leases):
    """An executor's row of `leases` lists what it holds or, while it is idle, where to wake it."""

    def finish_and_claim(
        self, holder: str, outcomes: Sequence[Outcome], request: ClaimRequest | None = None, wait: float = 0
    ) -> list[Claim]:
        claims, sleep = self._despite_damage(self._finish_and_claim, holder, outcomes, request)
        if request and not claims and wait:
            self._database.session().sleep(min(wait, sleep, LONGEST_SLEEP))
            return self.finish_and_claim(holder, (), request)
        return claims

    def finish_and_claim_more(self, holder: str, outcomes: Sequence[Outcome], request: SharingRequest) -> MoreClaims:
        more = self._despite_damage(self._finish_and_claim_more, holder, outcomes, request)
        self._delete_dropped_files()
        return more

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

    def workers(self) -> list[Worker]:
        now = self._clock()
        rows = self._rows("SELECT id, info, ? - seen FROM workers WHERE until > ?", now, now)
        return list(map(Worker._make, rows))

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

    def _finish_and_claim_more(self, holder: str, outcomes: Sequence[Outcome], request: SharingRequest) -> MoreClaims:
        with self._change() as tx:
            saved = save_outcomes(tx, outcomes)
            row = tx.row("SELECT held, serial, newest FROM leases WHERE holder = ?", (holder,))
            if row is None:
                return MoreClaims([], False, math.inf)
            held, serial, newest = row
            if serial == request.serial:
                return MoreClaims(held_claims(tx, holder, [int(key) for key in newest.split()]), False, 0)
            claimer = SharingClaimer(tx, request)
            claims = claimer.claim_more(holder)
            keys = set(held.split()).difference(map(str, saved))
            if len(saved) < len(outcomes):  # some were taken from it, and it may hold one of those again
                keys = set(map(str, still_held(tx, holder, [int(key) for key in keys])))
            claimed = list(map(str, claimer.keys))
            tx.sql(
                "UPDATE leases SET held = ?, serial = ?, newest = ?, port = 0, kept_time = 0 WHERE holder = ?",
                (" ".join(keys.union(claimed)), request.serial, " ".join(claimed), holder),
            )
        return MoreClaims(claims, claimer.others_wait, max(claimer.next_look - tx.now, 0), claimer.waiting)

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
