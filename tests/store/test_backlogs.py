"""The lanes of steps that have needs."""

from nbtasks.core.plan import DELAYED, HAS_NEEDS, NO_CAUSE, QUEUED, WAITING
from nbtasks.store.records import BACKLOG_LETTER, MOST_COUNTED, Backlog, Change, ClaimRequest
from tests.store.driving import MANY, ONE, step, with_owners

GPU, CPU = "default\tgpu=1", "default\tcpu=2"


def needing(text, *next, **options):
    return step(*next, flags=HAS_NEEDS, needs=text, **options)


def from_lane(name):
    return ClaimRequest([name], {})


def test_steps_with_needs_wait_apart_and_still_count_for_their_queue(store, drive):
    drive.send([step(priority=7)], "plain")
    assert store.backlogs(["default"]) == []
    many = [needing("gpu=1") for _ in range(MOST_COUNTED + 1)]
    drive.send([*many, needing("cpu=2"), needing("cpu=2", priority=1), needing("cpu=2", queue="default2")])
    assert store.backlogs(["default"]) == [Backlog("default", 7, 1), Backlog(CPU, 1, 2), Backlog(GPU, 5, MOST_COUNTED)]
    assert store.queues() == {"default": MOST_COUNTED + 4, "default2": 1}
    assert [claim.run for claim in drive.work(MANY)] == ["plain"]
    assert [claim.priority for claim in drive.work(from_lane(CPU))] == [1, 5]
    store.cancel("r")
    assert store.backlogs(["default", "default2"]) == []


@with_owners
def test_an_owners_queues_share_a_lane_for_each_need_unless_they_run_elsewhere(store, drive):
    drive.send([needing("gpu=1"), needing("gpu=1", queue="big"), needing("gpu=1", queue="@far")], owner="me")
    assert store.backlogs(["me"]) == [Backlog("me\tgpu=1", 5, 2)]
    assert store.queues("me") == {"default": 1, "big": 1, "@far": 1}
    assert drive.claim("a", from_lane("me@far")).number == 2


@with_owners
def test_a_run_that_is_handed_over_takes_its_steps_with_needs_along(store, drive, clock):
    drive.send([needing("gpu=1"), needing("gpu=1"), needing("gpu=1", delay=5)], owner="old.")
    running = drive.claim("a", from_lane("old.\tgpu=1"))
    store.hand_over("r", "old.", "new.")
    drive.finish(running, QUEUED)
    clock.ahead += 6
    assert store.finish_and_claim("a", [], from_lane("new.")) == []
    assert (store.backlogs(["old."]), store.queues("old.")) == ([], {})
    assert (store.backlogs(["new."]), store.queues("new.")) == ([Backlog("new.\tgpu=1", 5, 3)], {"default": 3})


def test_workers_are_told_each_time_that_such_a_lane_gets_its_first_step(store, drive, clock):
    drive.send([step(1), needing("gpu=1", waits=1)])
    assert store.collect("worker", 0) == []
    drive.do()
    for state in QUEUED, DELAYED:
        assert store.collect("worker", 0) == [BACKLOG_LETTER]
        drive.finish(drive.claim("a", from_lane(GPU)), state, delay=5)
    assert store.backlogs(["default"]) == []
    clock.ahead += 6
    assert store.finish_and_claim("a", [], ONE) == []
    assert store.collect("worker", 0) == [BACKLOG_LETTER]
    assert store.backlogs(["default"]) == [Backlog(GPU, 5, 1)]


def test_a_resume_moves_steps_between_lanes(store, drive):
    drive.send([needing("gpu=1"), needing("gpu=1"), needing("gpu=1"), step()])
    store.pause("r", "t")
    changes = [
        Change(n, WAITING, "{}", 0, 0, NO_CAUSE, 0, 0, NO_CAUSE, needs=new)
        for n, new in enumerate([None, "", "cpu=2", "cpu=2"])
    ]
    for _ in range(2):
        store.rewrite("r", "t", changes)
    store.unpause("r", "t", "", "{}")
    assert store.backlogs(["default"]) == [Backlog("default", 5, 1), Backlog(CPU, 5, 2), Backlog(GPU, 5, 1)]
    assert [drive.record(number).flags for number in range(4)] == [HAS_NEEDS, 0, HAS_NEEDS, HAS_NEEDS]
