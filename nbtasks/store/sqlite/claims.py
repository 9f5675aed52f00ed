"""Picking an executor's next steps."""

import contextlib
from collections.abc import Sequence
from typing import Any, Final

from nbtasks.core.plan import ALONE, DELAYED, NO_STEP, QUEUED, STARTED
from nbtasks.store.chores import PIECE, pieces
from nbtasks.store.records import CANCELLED, Claim, ClaimRequest, Value
from nbtasks.store.sqlite.chores import do_chore
from nbtasks.store.sqlite.gates import Gate, Gates
from nbtasks.store.sqlite.transaction import NUMBER, Transaction
from nbtasks.store.sqlite.turns import LANE, Turn, next_turn

# Rows stay plain tuples here, since every step of every run passes through.
COLUMNS: Final = "key, token, flags, task, call, args, queue, priority, source, uses, retries, losses, interval"
KEY, TOKEN, FLAGS, TASK, CALL, ARGS, QUEUE, PRIORITY, SOURCE, USES, RETRIES, LOSSES, INTERVAL = range(13)


def held_claims(tx: Transaction, holder: str, keys: Sequence[int]) -> list[Claim]:
    rows = [row for some in pieces(keys) for row in tx.steps(f"{COLUMNS}, state, holder", some)]
    return [_claim(tx, row, 0) for row in rows if row[-2:] == (STARTED, holder)]


def _claim(tx: Transaction, row: Any, new_token: int) -> Claim:
    run, source, given = tx.run_of(row[KEY]), row[SOURCE], None
    if source != NO_STEP:
        [given] = map(Value._make, tx.steps("state, flags, value", [run.base + source]))
    return Claim._make((run.id, run.context, row[KEY] & NUMBER, row[TOKEN] + new_token, *row[FLAGS:INTERVAL], given))


class Claimer:
    """`again` is when there will be more to do: the next timer, or a time that has passed."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self.keys: list[int] = []
        self.gates = Gates(tx)
        [(self.again, gated, chores)] = tx.sql(
            f"SELECT coalesce((SELECT min(due) FROM steps WHERE state = {DELAYED}), 9e999),"
            " EXISTS (SELECT 1 FROM gates), EXISTS (SELECT 1 FROM chores)"
        )
        if chores:
            do_chore(tx)
        if self.again <= tx.now:
            tx.queue(f"state = {DELAYED} AND due <= ? ORDER BY due LIMIT {PIECE}", tx.now)
        if gated:
            self.again = min(self.again, self.gates.open_due())
        if chores:
            self.again = 0

    def claim(self, holder: str, appetite: ClaimRequest) -> list[Claim]:
        tx = self.tx
        for its_lane in appetite.lanes:
            rows = self._pick(its_lane, appetite)
            if rows:
                self.keys = [row[KEY] for row in rows]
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

    def _pick(self, its_lane: str, appetite: ClaimRequest) -> list[Any]:
        budget = PIECE
        while budget > 0:
            turn = next_turn(self.tx, LANE, its_lane)
            if turn is None:
                break
            refused, picked = self._look_through(turn, appetite, budget)
            for row in refused:
                self._refuse(row, its_lane)
            budget -= len(refused)
            if picked:
                turn.end((row[KEY], row[RETRIES]) for row in reversed(picked))
                return self._pass_gate(picked, its_lane)
            if budget <= 0:  # others do not wait until all of a large run is throttled
                turn.end((row[KEY], row[RETRIES]) for row in reversed(refused))
        return []

    def _look_through(self, turn: Turn, appetite: ClaimRequest, budget: int) -> tuple[list[Any], list[Any]]:
        """The steps at the front that cannot start, and the batch after them."""
        refused: list[Any] = []
        with contextlib.closing(turn.steps(COLUMNS)) as rows:
            for first in rows:
                gate = self.gates.of(first[TASK])
                is_throttled = gate.interval(first[INTERVAL]) and gate.opens > self.tx.now
                if not is_throttled and not self._is_cancelled(first):
                    return refused, self._batch(first, rows, gate, appetite)
                refused.append(first)
                if len(refused) == budget:
                    break
        return refused, []

    def _batch(self, first: Any, following: Any, gate: Gate, appetite: ClaimRequest) -> list[Any]:
        batch, size = [first], appetite.batches.get(gate.task, appetite.others)
        if size <= 1 or first[FLAGS] & ALONE or gate.interval(first[INTERVAL]):
            return batch
        for row in following:
            if row[TASK] != gate.task or row[FLAGS] & ALONE or gate.interval(row[INTERVAL]) or self._is_cancelled(row):
                break
            batch.append(row)
            if len(batch) == size:
                break
        return batch

    def _pass_gate(self, picked: list[Any], its_lane: str) -> list[Any]:
        """A rate-limited step gives its place to the one that the gate let through, whose turn it is."""
        first = picked[0]
        gate = self.gates.of(first[TASK])
        if not gate.interval(first[INTERVAL]):
            return picked
        if gate.admitted not in (None, first[KEY]):
            admitted = self.tx.row(
                f"SELECT {COLUMNS} FROM steps WHERE key = ? AND state = {QUEUED} AND lane = ? AND priority = ?"
                " AND task = ?",
                (gate.admitted, its_lane, first[PRIORITY], gate.task),
            )
            if admitted and not self._is_cancelled(admitted):
                first = admitted
        self.gates.close(gate, gate.interval(first[INTERVAL]), its_lane)
        return [first]

    def _is_cancelled(self, row: Any) -> bool:
        return self.tx.run_of(row[KEY]).status == CANCELLED

    def _refuse(self, row: Any, its_lane: str) -> None:
        if self._is_cancelled(row):
            self.tx.revoke(row[KEY], "")
        else:
            self.gates.throttle(row[KEY], self.gates.of(row[TASK]), its_lane)
        self.again = 0
