"""The contract: who wakes for a delayed step or a rate limit, and what a clock that goes back does to those."""

import queue
import sys
import threading
import time

import pytest

from nbtasks.core.plan import THROTTLED
from tests.store.driving import ONE, step
from tests.support import eventually

pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)


class StillClock:
    """Moves only when a test moves it, so that a timer stays near however slow the machine is."""

    ahead, start = 0.0, time.time()

    def __call__(self):
        return self.start + self.ahead


@pytest.fixture
def clock():
    return StillClock()


class IdleExecutors:
    """Threads that each wait for one step, and keep it. They never look of their own accord."""

    def __init__(self, store, count):
        self.store, self.wakeups, self.claims = store, [], queue.Queue()
        self.holders = [f"idle {number}" for number in range(count)]
        store.heartbeat("worker", "{}", self.holders, 1e6)
        listening = threading.Barrier(count + 1)
        self.threads = [threading.Thread(target=self.work, args=[it, listening], daemon=True) for it in self.holders]
        for thread in self.threads:
            thread.start()
        listening.wait()

    def work(self, holder, listening):
        claims = self.store.finish_and_claim(holder, [], ONE)
        listening.wait()
        while not claims:
            claims = self.store.finish_and_claim(holder, [], ONE, 600)
            self.wakeups.append(holder)
        self.claims.put(claims[0])


@pytest.fixture
def idle(store, drive, monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("nbtasks.store") and hasattr(module, "LONGEST_SLEEP"):
            monkeypatch.setattr(module, "LONGEST_SLEEP", 600.0)
    made = []
    yield lambda count: made.append(IdleExecutors(store, count)) or made[0]
    drive.send([step(task="last")] * 64, "last")
    for thread in made[0].threads:
        thread.join()


def test_delayed_sends_wake_one_executor_of_many(drive, idle):
    executors = idle(64)
    for number in range(300):
        before = len(executors.wakeups)
        drive.send([step(delay=0.9)], str(number))
        eventually(lambda before=before: len(executors.wakeups) > before)
    assert len(executors.wakeups) < 2 * 300 and len(set(executors.wakeups)) <= 4


def test_sends_for_much_later_wake_nobody(drive, idle):
    executors = idle(4)
    for number in range(20):
        drive.send([step(delay=3600)], str(number))
    drive.send([step()])
    assert executors.claims.get(timeout=60).run == "r"
    assert len(executors.wakeups) <= 2  # the one that is woken for it, and one that may have got there first


@pytest.mark.parametrize("kind", ["delayed", "limited"])
def test_another_executor_takes_over_the_timers_from_one_that_goes_to_work(drive, clock, idle, kind):
    executors = idle(32)
    if kind == "delayed":
        drive.send([step(delay=number / 16) for number in range(8)])
    else:
        drive.send([step(interval=1 / 16)] * 8)
    started = set()
    for _ in range(8):
        started.add(executors.claims.get(timeout=60).number)
        clock.ahead += 1 / 16
    assert started == set(range(8))
    assert len(set(executors.wakeups)) <= 2 * 8


def test_another_executor_takes_over_the_timers_from_one_that_is_retired(store, drive, clock, idle):
    drive.send([step(delay=0.1)])
    assert store.finish_and_claim("a", [], ONE) == []
    executors = idle(1)
    clock.ahead += 0.2
    store.retire("a")
    assert executors.claims.get(timeout=30).run == "r"


@pytest.mark.parametrize("are_throttled", [True, False])
def test_a_rate_limit_goes_on_when_the_clock_steps_back(drive, clock, are_throttled):
    drive.send([step(interval=0.2)] * 4)
    drive.do()
    if are_throttled:
        assert (drive.work(), drive.states()[1:]) == ([], [THROTTLED] * 3)
    clock.ahead -= 3600
    assert drive.work() == []
    for number in 1, 2, 3:
        clock.ahead += 0.21
        assert [claim.number for claim in drive.work()] == [number]
