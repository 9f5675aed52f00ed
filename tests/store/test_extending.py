"""A run that its sender adds members to, and waiting on many runs."""

import json
import threading
import time

import pytest

from nbtasks.core.plan import FAILURE, QUEUED, REVOKED, SKIPPED, STAGED, STARTED, SUCCESS, WAITING, Plan
from nbtasks.exceptions import UnknownResultError
from nbtasks.store.pieces import PIECE
from nbtasks.store.records import GROWN, Growth
from tests.store.driving import join, step

JOIN = 1


def send_group(drive, run="r"):
    drive.send([step(JOIN), join(waits=1)], run)


def members(store, count):
    first = store.reserve("r", count)
    growths = [Growth(number, 1, number, JOIN) for number in range(first, first + count)]
    return Plan([step(JOIN) for _ in growths], growths[-1].head, first), growths


def test_a_finished_group_waits_again_for_new_members_however_often_they_are_sent(store, drive):
    send_group(drive)
    drive.work()
    addition = members(store, 2)
    assert store.extend("r", *addition) and store.extend("r", *addition)
    assert drive.states() == [SUCCESS, WAITING, QUEUED, QUEUED]
    assert drive.counts() == (4, 3, 0)
    assert [json.loads(it.data) for it in store.notes("r", [JOIN]) if it.kind == GROWN] == [
        [-1, 2, 1, 2],
        [-1, 3, 1, 3],
    ]
    drive.work()
    assert store.extend("r", *addition)
    assert (drive.states(), drive.counts()) == ([SUCCESS] * 4, (4, 0, 0))


def test_a_member_of_more_steps_than_one_change_takes_is_whole(store, drive):
    send_group(drive)
    first = store.reserve("r", PIECE + 2)
    head = first + PIECE + 1
    plan = Plan([*(step(head) for _ in range(PIECE + 1)), step(JOIN, waits=PIECE + 1)], head, first)
    assert store.extend("r", plan, [Growth(first, PIECE + 2, head, JOIN)])
    drive.work()
    assert drive.states() == [SUCCESS] * (PIECE + 4)


def test_a_group_that_has_failed_takes_members_and_stays_failed(store, drive):
    send_group(drive)
    drive.do(FAILURE)
    assert store.extend("r", *members(store, 1))
    drive.work()
    assert drive.states() == [FAILURE, SKIPPED, SUCCESS]


def test_a_cancelled_or_forgotten_run_takes_no_members(store, drive):
    send_group(drive)
    store.cancel("r")
    addition = members(store, 1)
    assert not store.extend("r", *addition)
    assert (drive.states(), drive.counts()) == ([REVOKED, REVOKED, STAGED], (2, 0, 2))
    store.forget("r")
    with pytest.raises(UnknownResultError):
        store.extend("r", *addition)


def test_withdrawing_leaves_a_started_step_its_result(store, drive):
    drive.send([step(2), step(2), join(waits=2)])
    claim = drive.claim()
    store.withdraw("r", [0, 1])
    assert drive.states() == [STARTED, REVOKED, WAITING]
    drive.finish(claim)
    assert drive.states() == [SUCCESS, REVOKED, SKIPPED]


def test_a_thread_is_woken_by_any_run_that_it_listens_to(store, drive):
    for run in "ab":
        send_group(drive, run)
    listening, slept = threading.Event(), []

    def listener():
        store.listen(["a", "b", "no such run"])
        listening.set()
        changed.wait()
        began = time.monotonic()
        store.sleep(1)
        slept.append(time.monotonic() - began)

    changed = threading.Event()
    thread = threading.Thread(target=listener)
    thread.start()
    listening.wait()
    store.cancel("b")
    changed.set()
    thread.join()
    assert slept[0] < 1
