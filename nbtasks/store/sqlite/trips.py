"""An executor's trip to the store: saving outcomes and claiming the next steps."""

import math
from collections.abc import Sequence
from typing import Any, Final

from nbtasks.plan import (
    ALONE,
    DELAYED,
    DOOMED,
    GREW,
    NO_CAUSE,
    NO_STEP,
    QUEUED,
    REPLACED,
    STARTED,
    SUCCESS,
    THROTTLED,
    WAITING,
)
from nbtasks.store.chores import COUNT_USES, NARROW, OPEN, PIECE, pieces
from nbtasks.store.records import CANCELLED, GROWN, Appetite, Claim, Outcome, Value, lane
from nbtasks.store.sqlite.chores import count_uses, do_chore
from nbtasks.store.sqlite.transaction import NUMBER, RunRow, Transaction

CLAIM_COLUMNS: Final = "key, token, flags, task, call, args, queue, priority, source, uses, retries, losses"
READY: Final = (
    f"SELECT {CLAIM_COLUMNS}, interval, next FROM steps WHERE state = {QUEUED} AND lane = ? ORDER BY priority, due, key"
)


def save_outcomes(tx: Transaction, outcomes: Sequence[Outcome]) -> list[int]:
    """Returns the keys of the steps that are no longer held."""
    by_key: dict[int, tuple[RunRow, Outcome]] = {}
    for outcome in outcomes:
        run = tx.run(outcome.run)
        if run is None:
            continue
        tx.refuse_if_paused(run)
        by_key[run.base + outcome.number] = run, outcome
    if not by_key:
        return []
    current = {row[0]: row for keys in pieces(list(by_key)) for row in tx.steps("key, state, token, flags, next", keys)}
    saved, endings = [], []
    for key, (run, outcome) in by_key.items():
        _, state, token, flags, successors = current.get(key) or (key, None, 0, 0, "")
        if state != STARTED or token != outcome.token:
            continue
        saved.append(key)
        number = outcome.number
        for kind, data in outcome.notes:
            tx.log(run, kind, number, data)
        goes_on = outcome.state < SUCCESS or outcome.growths
        if flags & DOOMED or (goes_on and run.status == CANCELLED):
            tx.revoke(key, successors)
            continue
        if outcome.used or outcome.growths:
            _use_values(tx, run, outcome.used)
            _grow(tx, run, outcome)
        if outcome.state < SUCCESS:
            _go_on(tx, run, outcome)
            continue
        cause = NO_CAUSE if outcome.state == SUCCESS else number
        flags |= outcome.flags
        endings.append((outcome.state, flags, cause, outcome.value, outcome.started, outcome.ended or tx.now, key))
        tx.ended(run, number, outcome.state, cause, successors)
    tx.sql_many(
        "UPDATE steps SET state = ?, flags = ?, cause = ?, value = ?,"
        " started = coalesce(nullif(?, 0), started), ended = ? WHERE key = ?",
        endings,
    )
    tx.release()
    return saved


def _go_on(tx: Transaction, run: RunRow, outcome: Outcome) -> None:
    key, state = run.base + outcome.number, outcome.state
    if outcome.resend:
        tx.sql(
            "UPDATE steps SET call = ?, args = ?, queue = ?, priority = ? WHERE key = ?",
            (*outcome.resend, key),
        )
    [(queue, due, flags, value)] = tx.steps("queue, due, flags, value", [key])
    its_lane, flags = lane(run.owner, queue), flags | outcome.flags
    if state == WAITING:
        flags |= REPLACED
        [value] = [b"%d" % growth.head for growth in outcome.growths if growth.target == outcome.number]
    elif state == DELAYED:
        due, value = tx.now + outcome.delay, outcome.value
        state = tx.enqueued(its_lane, due)
    else:
        value = b""
        tx.stirred.add(its_lane)
    tx.sql(
        "UPDATE steps SET state = ?, flags = ?, lane = ?, due = ?, value = ?, retries = retries + ?,"
        " losses = losses + ? WHERE key = ?",
        (state, flags, its_lane, due, value, outcome.state == DELAYED, outcome.lost, key),
    )
    tx.moved(run, outcome.number, state)


def _grow(tx: Transaction, run: RunRow, outcome: Outcome) -> None:
    for first, size, head, target in outcome.growths:
        tx.sql(
            "UPDATE steps SET waits = waits + 1, flags = flags | ? WHERE key = ?",
            (0 if target == outcome.number else GREW, run.base + target),
        )
        run.total += size
        run.open += size
        tx.log(run, GROWN, target, str([outcome.number, first, size, head]).encode())
        tx.add_chore(run, OPEN, first, first + size - 1)


def _use_values(tx: Transaction, run: RunRow, used: Sequence[int]) -> None:
    count_uses(tx, run, used[:NARROW])
    for some in pieces(used[NARROW:]):
        tx.add_chore(run, COUNT_USES, " ".join(map(str, some)), 0)


def held_claims(tx: Transaction, holder: str, keys: Sequence[int]) -> list[Claim]:
    rows = [row for some in pieces(keys) for row in tx.steps(f"{CLAIM_COLUMNS}, state, holder", some)]
    return [_claim(tx, row, 0) for row in rows if row[-2:] == (STARTED, holder)]


def _claim(tx: Transaction, row: Any, new_token: int) -> Claim:
    run, source, given = tx.run_of(row[0]), row[8], None
    if source != NO_STEP:
        [given] = map(Value._make, tx.steps("state, flags, value", [run.base + source]))
    return Claim._make((run.id, run.context, row[0] & NUMBER, row[1] + new_token, *row[2:12], given))


class Claimer:
    """Picks an executor's next steps. `again` is when it should look again if it gets none."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self.keys: list[int] = []
        self.gates: dict[str, tuple[float, float | None]] = {}
        [(self.again, gated, chores)] = tx.sql(
            f"SELECT coalesce((SELECT min(due) FROM steps WHERE state = {DELAYED}), 9e999),"
            " EXISTS (SELECT 1 FROM gates), EXISTS (SELECT 1 FROM chores)"
        )
        if chores:
            do_chore(tx)
        if self.again <= tx.now:
            self._queue(f"state = {DELAYED} AND due <= ? ORDER BY due LIMIT {PIECE}", tx.now)
        if gated:
            self._open_gates()
        if chores:
            self.again = 0

    def _queue(self, which: str, parameter: Any) -> None:
        tx = self.tx
        rows = tx.sql(f"SELECT key, lane FROM steps WHERE {which}", (parameter,)).fetchall()
        tx.sql_many(f"UPDATE steps SET state = {QUEUED} WHERE key = ?", [row[:1] for row in rows])
        for key, its_lane in rows:
            tx.moved(tx.run_of(key), key & NUMBER, QUEUED)
            tx.stirred.add(its_lane)

    def _open_gates(self) -> None:
        tx = self.tx
        for task, opens, wake, override in tx.sql("SELECT * FROM gates").fetchall():
            self.gates[task] = opens, override
            if wake is not None and wake <= tx.now:
                wake = self._let_through(task, override)
                tx.sql("UPDATE gates SET wake = ? WHERE task = ?", (wake, task))
            self.again = min(self.again, math.inf if wake is None else wake)

    def _let_through(self, task: str, override: float | None) -> float | None:
        """Returns the gate's next `wake`. A step that is let through sets a better one when it starts."""
        which = f"state = {THROTTLED} AND task = ? ORDER BY priority, due, key LIMIT"
        first = self.tx.sql(f"SELECT coalesce(?, interval) FROM steps WHERE {which} 1", (override, task)).fetchone()
        if first is None:
            return None
        self._queue(f"{which} {1 if first[0] else PIECE}", task)
        return self.tx.now + bool(first[0])

    def claim(self, holder: str, appetite: Appetite) -> list[Claim]:
        tx = self.tx
        for its_lane in appetite.lanes:
            rows = self._pick(its_lane, appetite)
            if rows:
                self.keys = [row[0] for row in rows]
                tx.sql_many(
                    f"UPDATE steps SET state = {STARTED}, token = token + 1, holder = ?, started = ?,"
                    " value = x'' WHERE key = ?",
                    [(holder, tx.now, key) for key in self.keys],
                )
                for key in self.keys:
                    tx.moved(tx.run_of(key), key & NUMBER, STARTED)
                tx.stirred.update(appetite.lanes)
                return [_claim(tx, row, 1) for row in rows]
        return []

    def _pick(self, its_lane: str, appetite: Appetite) -> list[Any]:
        tx = self.tx
        picked: list[Any] = []
        refused: list[Any] = []
        size = 0
        cursor = tx.sql(READY, (its_lane,))
        for row in cursor:
            flags, task = row[2:4]
            opens, override = self.gates.get(task) or (0, None)
            interval = row[12] if override is None else override
            cancelled = tx.run_of(row[0]).status == CANCELLED
            if picked:
                if task != picked[0][3] or flags & ALONE or interval or cancelled:
                    break
            elif cancelled or (interval and opens > tx.now):
                refused.append(row)
                if len(refused) < PIECE:
                    continue
                break
            elif interval:
                size = 1
                self._set_gate(task, tx.now + interval)
            else:
                size = 1 if flags & ALONE else appetite.batches.get(task, appetite.others)
            picked.append(row)
            if len(picked) >= size:
                break
        cursor.close()
        for row in refused:
            self._refuse(row)
        return picked

    def _set_gate(self, task: str, opens: float) -> None:
        self.tx.sql(
            "INSERT INTO gates (task, opens, wake) VALUES (:task, :opens, :opens)"
            " ON CONFLICT DO UPDATE SET opens = :opens, wake = :opens",
            {"task": task, "opens": opens},
        )
        self.tx.timers_changed = True

    def _refuse(self, row: Any) -> None:
        tx, key, task = self.tx, row[0], row[3]
        run = tx.run_of(key)
        if run.status == CANCELLED:
            tx.revoke(key, "")
        else:
            tx.sql(f"UPDATE steps SET state = {THROTTLED} WHERE key = ?", (key,))
            tx.sql("UPDATE gates SET wake = opens WHERE task = ?", (task,))
            tx.moved(run, key & NUMBER, THROTTLED)
        self.again = 0
