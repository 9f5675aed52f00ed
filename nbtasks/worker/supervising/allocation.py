"""A worker's account of its capacity, and the rule for which waiting step gets it next.

The account is the worker's own, and not the store's. So a step counts for as long as its process runs it, also after
the store has taken it back, and nothing is left to clean up when the worker dies.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, TypeAlias

from nbtasks.core import needs
from nbtasks.core.capacity import Capacity
from nbtasks.core.needs import GPU, Amounts
from nbtasks.store.records import Backlog, split_lane

WHOLE: Final = 1000  # amounts are counted in thousandths, so that sums are exact
DEVICE: Final = "gpu:"  # each GPU is counted under a name of its own, which begins with this
UNREADABLE: Final = "(unreadable)"  # no worker can have any of this

Usage: TypeAlias = Counter[str]


@dataclass(eq=False, frozen=True)
class Grant:
    """Room for one step of a lane, or for a batch of them, one after another."""

    lane: str
    needs: Amounts
    gpus: tuple[str, ...]
    usage: Usage
    serial: int


class GpuWishes(NamedTuple):
    """Where a step had best run, since executors stay with their devices."""

    ready: Sequence[tuple[str, ...]] = ()  # the devices of idle executors that could run it
    occupied: Collection[str] = ()  # devices on which an idle executor would have to make way


@dataclass(eq=False)
class WaitingLane:
    """A lane with queued steps. Its wait begins when it is first seen, and again at each of its turns."""

    name: str
    parent: str  # the lane of its queue's steps that have no needs
    needs: Amounts
    since: int  # a serial, as grants have
    older: Usage  # what the grants from before then still hold
    priority: int = 0
    steps: int = 0
    passed: int = 0  # how many later grants took some of what it needs


class Allocator:
    """`most_passes` is how often a lane may be passed before what it needs is kept for it."""

    def __init__(self, capacity: Capacity, most_passes: int) -> None:
        self.most_passes = most_passes
        self._used: Usage = Counter()
        self._waiting: dict[str, WaitingLane] = {}
        self._unclaimed: set[Grant] = set()  # their steps are still counted among the queued ones
        self._serials = itertools.count()
        self.resize(capacity)

    def resize(self, capacity: Capacity) -> None:
        """Running steps keep what they have."""
        self.capacity = capacity
        self._total = _in_thousandths(capacity.amounts) + Counter({DEVICE + gpu: WHOLE for gpu in capacity.gpus})

    def in_use(self) -> Amounts:
        return {name: amount / WHOLE for name, amount in self._used.items() if amount and not name.startswith(DEVICE)}

    def observe(self, backlogs: Iterable[Backlog]) -> None:
        """Take note of all the lanes that have steps now."""
        known, self._waiting = self._waiting, {}
        # Of lanes that are first seen together, those with needs have the first turns.
        for backlog in sorted(backlogs, key=lambda backlog: not split_lane(backlog.lane)[1]):
            lane = known.get(backlog.lane)
            if lane is None:
                parent, text = split_lane(backlog.lane)
                try:
                    wanted = needs.from_text(text)
                except ValueError:  # damaged in the store
                    wanted = {UNREADABLE: 1}
                lane = WaitingLane(backlog.lane, parent, wanted, next(self._serials), self._used.copy())
            lane.priority, lane.steps = backlog.priority, backlog.steps
            self._waiting[lane.name] = lane

    def lanes_with_needs(self) -> list[WaitingLane]:
        return [lane for lane in self._waiting.values() if lane.needs]

    def impossible(self) -> list[WaitingLane]:
        """Those that would not fit even with nothing running."""
        return [lane for lane in self._waiting.values() if not self._fits(lane, Counter())]

    def has_room_for_any(self) -> bool:
        return any(lane.needs for lane in self._startable())

    def can_start_other_than(self, name: str) -> bool:
        return any(lane.name != name for lane in self._startable())

    def next_lane(self, executors: Mapping[str, int]) -> WaitingLane | None:
        """For a free executor, given how many others work for each lane. None leaves it to steps with no needs.

        Within a queue the best priority goes first. Then lanes share the executors evenly, and take turns.
        """
        startable = self._startable()
        foremost = [lane for lane in startable if not any(_outranks(other, lane) for other in startable)]
        lane = min(foremost, key=lambda lane: (executors.get(lane.name, 0), lane.since), default=None)
        if lane and not lane.needs:
            self._restart_wait(lane)
            return None
        return lane

    def grant(self, lane: WaitingLane, wishes: GpuWishes) -> Grant:
        gpus = self._place(lane.needs, self._used, wishes)
        assert gpus is not None
        return self._grant(lane, gpus)

    def grant_beside(self, running: Grant) -> Grant | None:
        """Room for one more step in the process that runs this one, and so on the same devices."""
        lane = self._waiting.get(running.lane)
        if lane is None or lane not in self._startable():
            return None
        if self._place(lane.needs, self._used, GpuWishes([running.gpus])) != running.gpus:
            return None
        return self._grant(lane, running.gpus)

    def note_claimed(self, grant: Grant) -> None:
        self._unclaimed.discard(grant)

    def release(self, grant: Grant) -> None:
        self._unclaimed.discard(grant)
        self._used -= grant.usage
        for lane in self._waiting.values():
            if grant.serial < lane.since:
                lane.older -= grant.usage

    def _grant(self, lane: WaitingLane, gpus: tuple[str, ...]) -> Grant:
        usage = _in_thousandths(lane.needs)
        usage.update({DEVICE + gpu: usage[GPU] // len(gpus) for gpu in gpus})
        grant = Grant(lane.name, lane.needs, gpus, usage, next(self._serials))
        self._used += usage
        self._unclaimed.add(grant)
        for other in self._waiting.values():
            if not other.needs.keys().isdisjoint(lane.needs):
                other.passed += 1
        self._restart_wait(lane)
        return grant

    def _restart_wait(self, lane: WaitingLane) -> None:
        lane.since, lane.older, lane.passed = next(self._serials), self._used.copy(), 0

    def _startable(self) -> list[WaitingLane]:
        promised = Counter(grant.lane for grant in self._unclaimed)
        lanes = [lane for lane in self._waiting.values() if lane.steps > promised[lane.name]]
        starving = [lane for lane in lanes if self._is_starving(lane)]
        return [
            lane
            for lane in lanes
            if self._fits(lane, self._used) and not any(self._must_yield(lane, other) for other in starving)
        ]

    def _is_starving(self, lane: WaitingLane) -> bool:
        """Passing costs it nothing while the steps that it found running keep it out anyway."""
        return lane.passed >= self.most_passes and self._fits(lane, lane.older)

    def _must_yield(self, lane: WaitingLane, starving: WaitingLane) -> bool:
        """Of two starving lanes only the later one yields, so they cannot deadlock."""
        if _outranks(lane, starving) or (self._is_starving(lane) and lane.since <= starving.since):
            return False
        ours, theirs = _in_thousandths(lane.needs), _in_thousandths(starving.needs)
        if ours[GPU] and theirs[GPU]:  # a sum would not show that the only whole device is taken
            return True
        shared = ours.keys() & theirs.keys()
        return any(self._used[name] + ours[name] + theirs[name] > self._total[name] for name in shared)

    def _fits(self, lane: WaitingLane, used: Usage) -> bool:
        return self._place(lane.needs, used, GpuWishes()) is not None

    def _place(self, wanted: Amounts, used: Usage, wishes: GpuWishes) -> tuple[str, ...] | None:
        """The devices that it would get, or None if it does not fit."""
        amounts = _in_thousandths(wanted)
        if any(used[name] + amount > self._total[name] for name, amount in amounts.items()):
            return None
        if not amounts[GPU]:
            return ()
        count, share = max(amounts[GPU] // WHOLE, 1), min(amounts[GPU], WHOLE)
        free = [gpu for gpu in self.capacity.gpus if used[DEVICE + gpu] + share <= WHOLE]
        if len(free) < count:
            return None
        for gpus in wishes.ready:
            if len(gpus) == count and set(gpus) <= set(free):
                return gpus
        best = sorted(free, key=lambda gpu: (used[DEVICE + gpu], gpu in wishes.occupied))[:count]
        return tuple(gpu for gpu in free if gpu in best)


def _outranks(lane: WaitingLane, other: WaitingLane) -> bool:
    return lane.parent == other.parent and lane.priority < other.priority


def _in_thousandths(amounts: Mapping[str, float]) -> Usage:
    return Counter({name: round(amount * WHOLE) for name, amount in amounts.items()})
