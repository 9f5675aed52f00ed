"""Rate limits. A task's gate closes for one interval at each start, and its steps wait as THROTTLED meanwhile."""

import contextlib
import math
from dataclasses import astuple, dataclass
from typing import Final

from nbtasks.core.plan import QUEUED, THROTTLED
from nbtasks.store.pieces import PIECE
from nbtasks.store.sqlite.transaction import NUMBER, Transaction
from nbtasks.store.sqlite.turns import RATE_LIMIT, next_turn

TRY_ANOTHER_AFTER: Final = 1.0  # seconds, in case the step that was let through never starts


@dataclass(slots=True)
class Gate:
    """A row of `gates`."""

    task: str
    opens: float = 0
    wake: float | None = None
    override: float | None = None
    written: float = 0
    admitted: int | None = None

    def interval(self, steps_own: float) -> float:
        return steps_own if self.override is None else self.override


class Gates:
    """The rate limits, as one transaction sees them."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self._gates: dict[str, Gate] = {}

    def of(self, task: str) -> Gate:
        return self._gates.get(task) or Gate(task)

    def open_due(self) -> float:
        """Read the gates, and let steps through those whose time has come. Returns when the next is due."""
        now, due = self.tx.now, math.inf
        for row in self.tx.sql("SELECT * FROM gates").fetchall():
            gate = Gate(*row)
            self._gates[gate.task] = gate
            if gate.written > now:
                self._follow_clock_back(gate)
            if gate.wake is not None and gate.wake <= now:
                self._let_through(gate)
            if gate.wake is not None:
                due = min(due, gate.wake)
        return due

    def close(self, gate: Gate, interval: float, lane_name: str) -> None:
        gate.opens = gate.wake = self.tx.now + interval
        gate.admitted = None
        self._save(gate)
        self.tx.set_timer(lane_name, gate.opens)

    def throttle(self, key: int, gate: Gate, lane_name: str) -> None:
        self.tx.sql(f"UPDATE steps SET state = {THROTTLED} WHERE key = ?", (key,))
        self.tx.moved(self.tx.run_of(key), key & NUMBER, THROTTLED)
        if gate.wake != gate.opens:
            gate.wake = gate.opens
            self._save(gate)
        self.tx.set_timer(lane_name, gate.opens)

    def _follow_clock_back(self, gate: Gate) -> None:
        step_back = gate.written - self.tx.now
        gate.opens -= step_back
        if gate.wake is not None:
            gate.wake -= step_back
        self._save(gate)

    def _let_through(self, gate: Gate) -> None:
        """Queue the step whose turn it is. It sets a better `wake` when it starts."""
        tx, turn = self.tx, next_turn(self.tx, RATE_LIMIT, gate.task)
        if turn is None:
            gate.wake = None
            self._save(gate)
            return
        with contextlib.closing(turn.steps("key, retries, interval")) as steps:
            key, retries, interval = next(steps)
        if not gate.interval(interval):
            tx.queue(f"state = {THROTTLED} AND task = ? ORDER BY priority LIMIT {PIECE}", gate.task)
            gate.wake = tx.now
        else:
            if gate.admitted is None or tx.steps("state", [gate.admitted]) != [(QUEUED,)]:
                gate.admitted = key
                turn.end([(key, retries)])
            tx.queue("key = ?", key)
            gate.wake = tx.now + TRY_ANOTHER_AFTER
        self._save(gate)

    def _save(self, gate: Gate) -> None:
        gate.written = self.tx.now
        self._gates[gate.task] = gate
        self.tx.sql("INSERT OR REPLACE INTO gates VALUES (?, ?, ?, ?, ?, ?)", astuple(gate))
