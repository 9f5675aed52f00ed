"""Rate limits and caps.

A task's gate is closed for one interval after each start, and while as many of its steps run as its cap allows.
Its steps wait as THROTTLED meanwhile.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Final

from nbtasks.core.plan import CAPPED, QUEUED, STARTED, THROTTLED
from nbtasks.store.pieces import PIECE
from nbtasks.store.sqlite.transaction import NUMBER, STEP_BITS, Transaction
from nbtasks.store.sqlite.turns import GATE, RATE_LIMIT, Turn, next_turn

TRY_ANOTHER_AFTER: Final = 1.0  # seconds, in case the step that was let through never starts
SILENT_FOR: Final = 3.0  # seconds, after which local workers are taken to be gone


@dataclass(slots=True)
class Gate:
    """A row of `gates`. `task` is a task's name, followed by its steps' scope if they have one."""

    task: str
    opens: float = 0
    wake: float | None = None
    override: float | None = None
    written: float = 0
    admitted: int | None = None
    cap: int | None = None

    def interval(self, steps_own: float) -> float:
        return steps_own if self.override is None else self.override


class Gates:
    """The rate limits and caps, as one transaction sees them."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self.has_cap_override = False
        self._gates: dict[str, Gate] = {}
        self._running: dict[str, int] = {}

    def of(self, task: str) -> Gate:
        return self._gates.get(task) or Gate(task)

    def room(self, gate: Gate, steps_own_cap: int) -> int:
        """How many more steps of its task may start, up to a piece."""
        cap = gate.cap or steps_own_cap
        if not cap:
            return PIECE
        if gate.task not in self._running:
            query = f"SELECT count(*) FROM steps WHERE flags & {CAPPED} AND {GATE} = ? AND state = {STARTED}"
            [(self._running[gate.task],)] = self.tx.sql(query, (gate.task,))
        return max(min(cap - self._running[gate.task], PIECE), 0)

    def count_start(self, task: str) -> None:
        """For a step that `room` has allowed, and that is about to be claimed."""
        if task in self._running:
            self._running[task] += 1

    def refill(self, stopped: Mapping[str, int]) -> None:
        """Queue steps in place of capped ones that have stopped running: so many of each task."""
        for task, count in stopped.items():
            row = self.tx.row("SELECT * FROM gates WHERE task = ? AND wake IS NOT NULL", (task,))
            if row is None:
                continue
            gate = Gate(*row)
            if gate.opens > self.tx.now:
                continue
            due = gate.wake or 0
            if due <= self.tx.now:
                self._let_through(gate, PIECE)
                continue
            self._let_through(gate, count)
            if gate.wake is not None and gate.wake > due:  # that look finds room which came about in other ways
                gate.wake = due
                self._save(gate)

    def open_due(self) -> float:
        """Read the gates, and let steps through those whose time has come. Returns when the next is due."""
        now, due = self.tx.now, math.inf
        for row in self.tx.sql("SELECT * FROM gates").fetchall():
            gate = Gate(*row)
            self._gates[gate.task] = gate
            self.has_cap_override |= gate.cap is not None
            if gate.written > now:
                self._follow_clock_back(gate)
            if gate.wake is not None and gate.wake <= now:
                self._let_through(gate, PIECE)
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
        if gate.opens <= self.tx.now:  # it waits for the cap, which `refill` sees to
            if gate.wake is None:
                gate.wake = self.tx.now + TRY_ANOTHER_AFTER
                self._save(gate)
            return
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

    def _let_through(self, gate: Gate, most: int) -> None:
        """Queue the steps whose turn it is. With a rate limit that is one, which sets a better `wake` as it starts."""
        tx, turn = self.tx, next_turn(self.tx, RATE_LIMIT, gate.task)
        if turn is None:
            gate.wake = None
            self._save(gate)
            return
        with contextlib.closing(turn.steps("key, retries, interval, cap")) as steps:
            key, retries, interval, cap = next(steps)
        if not self._has_workers(tx.run_of(key).owner):
            self._set_run_aside(turn, key)
            gate.wake = tx.now
            self._save(gate)
            return
        room = min(self.room(gate, cap), most)
        gate.wake = tx.now + TRY_ANOTHER_AFTER
        if room and not gate.interval(interval):
            count = self._queue_in_turn(turn, room)
            if count < room or count == PIECE:  # there may be more, in another round or at another priority
                gate.wake = tx.now
        elif room:
            if gate.admitted is None or tx.steps("state", [gate.admitted]) != [(QUEUED,)]:
                gate.admitted = key
                turn.end([(key, retries)])
            tx.queue("key = ?", key)
        self._save(gate)

    def _has_workers(self, owner: str) -> bool:
        query = "SELECT 1 FROM workers WHERE instr(info, ?) AND seen > ?"
        return not owner or self.tx.row(query, (json.dumps(owner), self.tx.now - SILENT_FOR)) is not None

    def _set_run_aside(self, turn: Turn, first_key: int) -> None:
        """Queue a piece of an interrupted run's steps, or each would use up a turn. A claim still asks the gate."""
        run = first_key >> STEP_BITS
        with contextlib.closing(turn.steps("key, lane")) as rows:
            steps = [step for step in itertools.islice(rows, PIECE) if step[0] >> STEP_BITS == run]
        self.tx.queue_steps(steps)

    def _queue_in_turn(self, turn: Turn, most: int) -> int:
        with contextlib.closing(turn.steps("key, retries, lane")) as rows:
            steps = list(itertools.islice(rows, most))
        turn.end((key, retries) for key, retries, _ in reversed(steps))
        self.tx.queue_steps([(key, lane_name) for key, _, lane_name in steps])
        return len(steps)

    def _save(self, gate: Gate) -> None:
        gate.written = self.tx.now
        self._gates[gate.task] = gate
        self.tx.sql("INSERT OR REPLACE INTO gates VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(gate))
