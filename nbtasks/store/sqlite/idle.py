"""Idle executors, and which of them to wake. `store/timers.py` explains the timekeeper."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nbtasks.core.plan import QUEUED
from nbtasks.store.timers import TIMEKEEPER_TERM


class IdleExecutor(NamedTuple):
    since: float
    port: int
    lanes: str
    kept_time: float  # when it last looked, as its lanes' timekeeper


def join_lanes(lanes: Iterable[str]) -> str:
    return "\n".join(["", *sorted(lanes), ""])


def split_lanes(lanes: str) -> list[str]:
    return lanes.split("\n")[1:-1]


class IdleExecutors:
    """The executors that are asleep now, read once for a transaction."""

    def __init__(self, sql: Callable[..., Any], now: float) -> None:
        self._sql = sql
        self._now = now
        rows = sql("SELECT idle_since, port, lanes, kept_time FROM leases WHERE port > 0").fetchall()
        self._all = list(map(IdleExecutor._make, rows))

    def _serving(self, lane: str) -> list[IdleExecutor]:
        return [executor for executor in self._all if f"\n{lane}\n" in executor.lanes]

    def timekeeper(self, lane: str) -> int | None:
        """Its port."""
        for executor in self._serving(lane):
            if 0 <= self._now - executor.kept_time < TIMEKEEPER_TERM:
                return executor.port
        return None

    def to_wake(self, lanes_to_wake: set[str], new_timers: set[str], left_timers: set[str]) -> set[int]:
        """One for each lane with work; if it leaves some, it wakes the next. And one for each lane's timers."""
        ports = set()
        for lane in lanes_to_wake | new_timers | left_timers:
            serving = self._serving(lane)
            if not serving:
                continue
            needs_one = lane in lanes_to_wake and self._has_work(lane)
            if lane in new_timers or lane in left_timers:
                timekeeper = self.timekeeper(lane)
                if timekeeper is None:
                    needs_one = True
                elif lane in new_timers:
                    ports.add(timekeeper)
            if needs_one:
                ports.add(max(serving).port)  # the last to fall idle is the likeliest to be alive, and warm
        return ports

    def _has_work(self, lane: str) -> bool:
        query = f"SELECT 1 FROM steps WHERE state = {QUEUED} AND lane = ? LIMIT 1"
        return bool(self._sql(query, (lane,)).fetchall())
