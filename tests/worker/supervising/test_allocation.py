"""The rule for which step gets a worker's capacity, with no processes."""

import random
from collections import Counter

import pytest

from nbtasks.core import needs
from nbtasks.core.capacity import Capacity
from nbtasks.store.records import Backlog, lane
from nbtasks.worker.supervising.allocation import Allocator, GpuWishes

HAS = {"cpu": 4, "db": 1, "gpu": 2}


def backlog(priority=5, steps=99, queue="q", **wanted):
    return Backlog(lane("", queue, needs.to_text(wanted)), priority, steps)


def allocator(*backlogs):
    made = Allocator(Capacity(HAS, ("0", "1")), most_passes=3)
    made.observe(backlogs)
    return made


def start(made, executors={}, wishes=GpuWishes()):  # noqa: B006, B008
    chosen = made.next_lane(executors)
    if chosen is None:
        return None
    grant = made.grant(chosen, wishes)
    made.note_claimed(grant)
    return grant


@pytest.mark.parametrize("seed", range(8))
def test_under_endless_work_nothing_is_exceeded_and_every_lane_keeps_getting_turns(seed):
    rng = random.Random(seed)
    kinds = [{"cpu": 1}, {"cpu": 0.5}, {"cpu": 4}, {"cpu": 3, "db": 1}, {"db": 0.25}, {"gpu": 0.25}, {"gpu": 0.6}]
    kinds += [{"gpu": 1, "cpu": 1}, {"gpu": 2}, HAS]
    backlogs = [backlog(**kind) for kind in rng.sample(kinds, 5)]
    made, running, last_turn = allocator(*backlogs), [], {each.lane: 0 for each in backlogs}
    for now in range(600):
        while len(running) < 6 and (grant := start(made, Counter(it.lane for it, _ in running))):
            running.append((grant, now + rng.randint(1, 5)))
            last_turn[grant.lane] = now
        used = sum((Counter(grant.needs) for grant, _ in running), Counter())
        for grant, _ in running:
            used.update({gpu: grant.needs["gpu"] / len(grant.gpus) for gpu in grant.gpus})
        assert all(amount <= HAS.get(name, 1) for name, amount in used.items())
        assert now - min(last_turn.values()) < 60
        for grant, ends in running:
            if ends == now:
                made.release(grant)
        running = [(grant, ends) for grant, ends in running if ends > now]
    for grant, _ in running:
        made.release(grant)
    assert made.in_use() == {}


def test_small_steps_pass_a_large_one_for_as_long_as_it_could_not_have_started_anyway():
    made = allocator(backlog(cpu=2))
    long_one = start(made)
    made.observe([backlog(cpu=4), backlog(cpu=1)])
    for _ in range(20):
        made.release(start(made))
    passing = start(made)
    made.release(long_one)
    assert start(made) is None
    made.release(passing)
    assert start(made).needs == {"cpu": 4}


def test_a_step_that_can_never_fit_holds_nobody_up():
    made = allocator(backlog(cpu=5), backlog(cpu=1), Backlog("q\tnonsense", 5, 1))
    for _ in range(20):
        made.release(start(made))
    assert len(made.impossible()) == 2


def test_priority_goes_first_within_a_queue_and_then_lanes_share_the_executors():
    assert start(allocator(backlog(priority=1), backlog(cpu=1))) is None
    assert start(allocator(backlog(priority=1, queue="other"), backlog(cpu=1)))
    assert start(allocator(backlog(cpu=1), backlog(priority=1, db=1))).needs == {"db": 1}
    made = allocator(backlog(), backlog(cpu=1))
    assert [start(made) is None for _ in range(4)] == [False, True, False, True]
    assert start(made, {backlog(cpu=1).lane: 2, "q": 1}) is None


def test_one_step_gets_one_grant():
    made = allocator(backlog(steps=1, gpu=1))
    made.grant(made.next_lane({}), GpuWishes())
    assert not made.has_room_for_any()


def test_a_step_goes_to_the_device_of_an_idle_executor_or_else_to_an_empty_one():
    assert start(allocator(backlog(gpu=1)), wishes=GpuWishes([("1",)])).gpus == ("1",)
    assert start(allocator(backlog(gpu=1)), wishes=GpuWishes(occupied={"0"})).gpus == ("1",)


def test_steps_that_share_a_process_share_its_device():
    made = allocator(backlog(gpu=0.5))
    first = start(made)
    assert made.grant_beside(first).gpus == first.gpus
    assert made.grant_beside(first) is None
