"""The supervisor's side of `needs=`: it grants room to executors that ask, and takes it back.

Libraries read their devices and thread caps once, as they load. So a step that needs a GPU, or another number of
threads, runs in a *dedicated* executor that was started with those. An ordinary executor lends it its place and waits,
so no more steps run at once than the worker's concurrency allows. Between steps it stays, with what it has loaded.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Final

from nbtasks.core.capacity import find_capacity, local_refusal
from nbtasks.core.needs import CPU, GPU, Amounts
from nbtasks.exceptions import WorkerLostError
from nbtasks.local.processes import WorkerConfig
from nbtasks.worker.asking import MoreRoom
from nbtasks.worker.backlogs import Reading
from nbtasks.worker.supervising.allocation import Allocator, GpuWishes, Grant, WaitingLane
from nbtasks.worker.supervising.child import Child, Dedication

MOST_FAILED_STARTS: Final = 3
REFUSE_AFTER: Final = 1.0  # seconds: a larger capacity may be on its way from the sender


class Granter:
    """It belongs to the supervisor's thread, and `children` is the supervisor's own list.

    `start` starts a dedicated executor, or returns None if it cannot now. `fail_lane` ends a lane's queued steps.
    """

    def __init__(
        self,
        config: WorkerConfig,
        children: list[Child],
        start: Callable[[Dedication], Child | None],
        fail_lane: Callable[[str, Callable[[str], Exception]], None],
    ) -> None:
        self._config = config
        self._children = children
        self._start = start
        self._fail_lane = fail_lane
        self._allocator = Allocator(find_capacity(config.capacity), config.concurrency)
        self._grants: dict[Child, list[Grant]] = {}  # one for each step that it runs at once
        self._lenders: dict[Child, Child] = {}  # for each dedicated executor at work, whose place it has
        self._idle: dict[Child, Grant] = {}  # the other dedicated ones with their last grants, longest idle first
        self._invited: set[Child] = set()  # told that there is room, and yet to ask for it
        self._last_reading = -math.inf
        self._cannot_start = False  # until the next review
        self._failed_starts: Counter[str] = Counter()
        self._impossible_since: dict[str, float] = {}
        self.in_use: Amounts = {}  # these two are replaced, never changed, so other threads may read them
        self.capacity = self._allocator.capacity.amounts

    @property
    def places_left_behind(self) -> int:
        """How many dedicated executors still work in the place of one that has gone or is going."""
        return sum(not self._is_staying(lender) for lender in self._lenders.values())

    def follow_config(self) -> None:
        self._allocator.resize(find_capacity(self._config.capacity))
        self._allocator.most_passes = self._config.concurrency
        self.capacity = self._allocator.capacity.amounts
        for child, last in list(self._idle.items()):
            if not set(last.gpus) <= set(self._allocator.capacity.gpus):
                self._dismiss(child)
        self._invite()

    def review(self, reading: Reading) -> None:
        """After news from the store, and at each heartbeat."""
        self._cannot_start = False
        self._observe(reading)
        self._refuse_impossible()
        self._invite()

    def _observe(self, reading: Reading) -> None:
        if reading.began >= self._last_reading:
            self._last_reading = reading.began
            self._allocator.observe(reading.backlogs)

    # What executors say

    def on_asking(self, child: Child, reading: Reading) -> None:
        """It has no step, and waits for an answer."""
        self._invited.discard(child)
        last = self._release(child)
        lender: Child | None = child
        if child.dedication:
            lender = self._lenders.pop(child, None)
            if last and not child.leaving:
                self._idle[child] = last
                del self._failed_starts[last.lane]
        self._observe(reading)
        if lender:
            self._fill_place(lender)
        self._invite()

    def on_asking_for_more(self, child: Child, running: int, wanted: int, reading: Reading) -> None:
        """It runs several steps at once. One whose steps have all ended gets no more, and has to wait for its turn."""
        grants = self._grants[child]
        while len(grants) > max(running, 1):
            self._allocator.release(grants.pop(0))  # the oldest, or it would seem to hold that one for ever
        self._observe(reading)
        count = 0
        while running and count < wanted:
            grant = self._allocator.grant_beside(grants[0])
            if grant is None:
                break
            grants.append(grant)
            count += 1
        child.tell("answer", MoreRoom(count, self._allocator.can_start_other_than(grants[0].lane)))
        self._invite()

    def on_claimed(self, child: Child, running: int, reading: Reading) -> None:
        """It may have found fewer steps than it had room for."""
        grants = self._grants[child]
        while len(grants) > max(running, 1):
            self._allocator.release(grants.pop())
        for grant in grants:
            self._allocator.note_claimed(grant)
        self._observe(reading)
        self._invite()

    def return_place(self, child: Child) -> None:
        """If it is a dedicated executor at work, the one whose place it has goes on."""
        lender = self._lenders.pop(child, None)
        if lender:
            lender.tell("answer", None)

    def on_ended(self, child: Child) -> None:
        """Its process has gone, and with it all that its steps held."""
        self._invited.discard(child)
        self._idle.pop(child, None)
        last = self._release(child)
        self.return_place(child)
        if last and not child.ready:
            self._note_failed_start(last.lane, child.trouble or f"it {child.how_it_ended()}")
        self._invite()

    # Grants

    def _release(self, child: Child) -> Grant | None:
        grants = self._grants.pop(child, [])
        for grant in grants:
            self._allocator.release(grant)
        return grants[0] if grants else None

    def _is_staying(self, child: Child) -> bool:
        return child in self._children and not child.leaving

    def _invite(self) -> None:
        """Executors ask only when they are invited, so steps with no needs cost nothing more."""
        self.in_use = self._allocator.in_use()
        if self._cannot_start or not self._allocator.has_room_for_any():
            while self._invited:
                self._invited.pop().tell("no room")
            return
        engaged = {*self._invited, *self._grants, *self._lenders.values()}
        for child in self._children:
            if not (child.dedication or child.leaving or child in engaged):
                self._invited.add(child)
                child.tell("room")

    def _fill_place(self, ordinary: Child) -> None:
        """Decide what runs next in this executor's place."""
        lane = None
        if self._is_staying(ordinary):
            lane = self._allocator.next_lane(self._executors_by_lane())
        if lane is None:
            ordinary.tell("answer", None)
            return
        threads = max(int(lane.needs[CPU]), 1) if CPU in lane.needs else None
        grant = self._allocator.grant(lane, self._gpu_wishes(threads))
        runner: Child | None = ordinary
        if grant.gpus or not ordinary.has_threads(threads):
            runner = self._dedicated_for(grant, Dedication(grant.gpus, threads))
        if runner is None:
            self._allocator.release(grant)
            self._cannot_start = True
            ordinary.tell("answer", None)
            return
        if runner is not ordinary:
            self._lenders[runner] = ordinary
            ordinary.tell("lent")
        self._grants[runner] = [grant]
        runner.tell("answer", grant.lane)

    def _executors_by_lane(self) -> Counter[str]:
        """Without the one whose place is to be filled. Those with no grant count for every lane with no needs."""
        counts = Counter(grants[0].lane for grants in self._grants.values())
        ordinary = max(self._config.concurrency - 1 - counts.total(), 0)
        counts.update(dict.fromkeys(self._config.lanes, ordinary))
        return counts

    # Dedicated executors

    def _gpu_wishes(self, threads: int | None) -> GpuWishes:
        dedications = [child.dedication for child in reversed(self._idle) if child.dedication]
        ready = [it.gpus for it in dedications if it.threads == threads]
        return GpuWishes(ready, occupied={gpu for it in dedications for gpu in it.gpus})

    def _dedicated_for(self, grant: Grant, dedication: Dedication) -> Child | None:
        found = next((child for child in reversed(self._idle) if child.dedication == dedication), None)
        if found:
            del self._idle[found]
        for child, last in list(self._idle.items()):
            if _would_crowd(last, grant):
                self._dismiss(child)
        while self._idle and len(self._idle) + len(self._lenders) >= self._config.concurrency:
            self._dismiss(next(iter(self._idle)))
        return found or self._start(dedication)

    def _dismiss(self, child: Child) -> None:
        del self._idle[child]
        child.leaving = True
        child.tell("stop")

    # Steps that nobody will come for. Other workers may serve a broker's queues, but not a local run.

    def fail_waiting(self, error: Exception) -> None:
        for lane in self._allocator.lanes_with_needs():
            self._fail_lane(lane.name, lambda task: error)

    def _note_failed_start(self, lane: str, why: str) -> None:
        self._failed_starts[lane] += 1
        if self._config.owner and self._failed_starts[lane] >= MOST_FAILED_STARTS:
            del self._failed_starts[lane]
            error = WorkerLostError(f"No executor could start ({why}). Once that is fixed, resume() runs the step.")
            self._fail_lane(lane, lambda task: error)

    def _refuse_impossible(self) -> None:
        """A send is checked, but a step may add steps, and the capacity may have been lowered since."""
        now, lanes = time.monotonic(), self._allocator.impossible()
        self._impossible_since = {lane.name: self._impossible_since.get(lane.name, now) for lane in lanes}
        for lane in lanes:
            if self._config.owner and now - self._impossible_since[lane.name] >= REFUSE_AFTER:
                self._refuse(lane)

    def _refuse(self, lane: WaitingLane) -> None:
        self._fail_lane(lane.name, lambda task: local_refusal(task, lane.needs, self._config.capacity))


def _would_crowd(idle: Grant, new: Grant) -> bool:
    """An idle executor keeps what it has loaded on its devices, so only those with shares of one can stay together."""
    return not set(idle.gpus).isdisjoint(new.gpus) and idle.needs[GPU] + new.needs[GPU] > 1
