"""Picking an executor's next steps."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Final

from nbtasks.core.plan import ALONE, CAPPED, DELAYED, NO_STEP, QUEUED, STARTED
from nbtasks.store.pieces import PIECE, pieces
from nbtasks.store.records import CANCELLED, NEEDS_MARK, Claim, ClaimRequest, Value
from nbtasks.store.sqlite.deferred import do_deferred
from nbtasks.store.sqlite.gates import Gate, Gates
from nbtasks.store.sqlite.transaction import NUMBER, Transaction
from nbtasks.store.sqlite.turns import GATE, LANE, Turn, next_turn

# Rows stay plain tuples here, since every step of every run passes through.
COLUMNS: Final = (
    f"key, token, flags, task, call, args, queue, priority, source, uses, retries, losses, interval, cap, {GATE}"
)
KEY, TOKEN, FLAGS, TASK, CALL, ARGS, QUEUE, PRIORITY, SOURCE, USES, RETRIES, LOSSES, INTERVAL, CAP = range(14)
GATE_NAME: Final = 14
UNBATCHED: Final = ALONE | CAPPED


def held_claims(tx: Transaction, holder: str, keys: Sequence[int]) -> list[Claim]:
    """Those of these steps that are still STARTED under this holder."""
    rows = [row for some in pieces(keys) for row in tx.steps(f"{COLUMNS}, state, holder", some)]
    return [as_claim(tx, row, row[TOKEN]) for row in rows if row[-2:] == (STARTED, holder)]


def still_held(tx: Transaction, holder: str, keys: Sequence[int]) -> list[int]:
    """As `held_claims`, where their keys are enough."""
    rows = [row for some in pieces(keys) for row in tx.steps("key, state, holder", some)]
    return [key for key, state, held_by in rows if (state, held_by) == (STARTED, holder)]


def as_claim(tx: Transaction, row: Any, token: int) -> Claim:
    run, source, given = tx.run_of(row[KEY]), row[SOURCE], None
    if source != NO_STEP:
        [given] = map(Value._make, tx.steps("state, flags, value", [run.base + source]))
    return Claim._make((run.id, run.context, row[KEY] & NUMBER, token, *row[FLAGS:INTERVAL], given))


class Claimer:
    """Makes one executor's claim, after queueing what has become due.

    `next_look` is when there will be more to do: the next timer, or a time that has passed.
    """

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self.keys: list[int] = []
        self.gates = Gates(tx)
        [(self.next_look, has_gates, has_deferred)] = tx.sql(
            f"SELECT coalesce((SELECT min(due) FROM steps WHERE state = {DELAYED}), 9e999),"
            " EXISTS (SELECT 1 FROM gates), EXISTS (SELECT 1 FROM chores)"
        )
        if has_deferred:
            do_deferred(tx)
        if self.next_look <= tx.now:
            tx.queue(f"state = {DELAYED} AND due <= ? ORDER BY due LIMIT {PIECE}", tx.now)
        if has_gates:
            self.next_look = min(self.next_look, self.gates.open_due())
        if has_deferred:
            self.next_look = 0

    def claim(self, holder: str, request: ClaimRequest) -> list[Claim]:
        for lane_name in request.lanes:
            rows = self._pick(lane_name, request)
            if rows:
                if NEEDS_MARK not in lane_name:  # nobody idles in such a lane, and its workers know of it
                    self.tx.lanes_to_wake.update(request.lanes)
                return self._start(holder, rows)
        return []

    def _start(self, holder: str, rows: list[Any]) -> list[Claim]:
        tx = self.tx
        if self.gates.has_cap_override:
            rows = list(map(self._with_override, rows))
        self.keys = [row[KEY] for row in rows]
        tx.sql_many(
            f"UPDATE steps SET state = {STARTED}, token = token + 1, holder = ?, started = ?,"
            " value = x'' WHERE key = ?",
            [(holder, tx.now, key) for key in self.keys],
        )
        for key in self.keys:
            tx.moved(tx.run_of(key), key & NUMBER, STARTED)
        return [as_claim(tx, row, row[TOKEN] + 1) for row in rows]

    def _with_override(self, row: Any) -> Any:
        """A step that was sent with no cap has to be counted too."""
        if row[FLAGS] & CAPPED or not self.gates.of(row[GATE_NAME]).cap:
            return row
        self.tx.sql(f"UPDATE steps SET flags = flags | {CAPPED} WHERE key = ?", (row[KEY],))
        return *row[:FLAGS], row[FLAGS] | CAPPED, *row[FLAGS + 1 :]

    def _pick(self, lane_name: str, request: ClaimRequest) -> list[Any]:
        budget = PIECE
        while budget > 0:
            turn = next_turn(self.tx, LANE, lane_name)
            if turn is None:
                break
            refused, picked = self._look_through(turn, request, budget)
            for row in refused:
                self._refuse(row, lane_name)
            budget -= len(refused)
            if picked:
                turn.end((row[KEY], row[RETRIES]) for row in reversed(picked))
                return self._pass_gate(picked, lane_name)
            if budget <= 0:  # others do not wait until all of a large run is throttled
                turn.end((row[KEY], row[RETRIES]) for row in reversed(refused))
        return []

    def _look_through(self, turn: Turn, request: ClaimRequest, budget: int) -> tuple[list[Any], list[Any]]:
        """The steps at the front that cannot start, and the batch after them."""
        refused: list[Any] = []
        with contextlib.closing(turn.steps(COLUMNS)) as rows:
            for first in rows:
                gate = self.gates.of(first[GATE_NAME])
                if self._can_start(first, gate):
                    return refused, self._batch(first, rows, gate, request)
                refused.append(first)
                if len(refused) == budget:
                    break
        return refused, []

    def _can_start(self, row: Any, gate: Gate) -> bool:
        if gate.interval(row[INTERVAL]) and gate.opens > self.tx.now:
            return False
        if (gate.cap or row[CAP]) and not self.gates.room(gate, row[CAP]):
            return False
        return not self._is_cancelled(row)

    def _batch(self, first: Any, following: Any, gate: Gate, request: ClaimRequest) -> list[Any]:
        batch, size = [first], request.batches.get(first[TASK], request.others)
        if size <= 1 or first[FLAGS] & UNBATCHED or gate.cap or gate.interval(first[INTERVAL]):
            return batch
        for row in following:
            if row[TASK] != first[TASK] or row[FLAGS] & UNBATCHED:
                break
            if row[GATE_NAME] != gate.task:
                gate = self.gates.of(row[GATE_NAME])
            if gate.cap or gate.interval(row[INTERVAL]) or self._is_cancelled(row):
                break
            batch.append(row)
            if len(batch) == size:
                break
        return batch

    def _pass_gate(self, picked: list[Any], lane_name: str, may_swap: Callable[[Any], bool] = bool) -> list[Any]:
        """A rate-limited step gives its place to the one that the gate let through, whose turn it is."""
        first = picked[0]
        gate = self.gates.of(first[GATE_NAME])
        if not gate.interval(first[INTERVAL]):
            return picked
        if gate.admitted not in (None, first[KEY]):
            admitted = self.tx.row(
                f"SELECT {COLUMNS} FROM steps WHERE key = ? AND state = {QUEUED} AND lane = ? AND priority = ?"
                f" AND {GATE} = ?",
                (gate.admitted, lane_name, first[PRIORITY], gate.task),
            )
            if admitted and may_swap(admitted) and admitted[CAP] == first[CAP] and not self._is_cancelled(admitted):
                first = admitted
        self.gates.close(gate, gate.interval(first[INTERVAL]), lane_name)
        return [first]

    def _is_cancelled(self, row: Any) -> bool:
        return self.tx.run_of(row[KEY]).status == CANCELLED

    def _refuse(self, row: Any, lane_name: str) -> None:
        if self._is_cancelled(row):
            self.tx.revoke(row[KEY], "")
        else:
            self.gates.throttle(row[KEY], self.gates.of(row[GATE_NAME]), lane_name)
        self.next_look = 0
