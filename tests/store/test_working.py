"""The contract: sending, claiming and finishing."""

import json

import pytest

from nbtasks.core import plan as p
from nbtasks.core.plan import (
    DELAYED,
    FAILURE,
    QUEUED,
    SKIPPED,
    STAGED,
    STARTED,
    SUCCESS,
    THROTTLED,
    UNUSED,
    WAITING,
    Plan,
)
from nbtasks.exceptions import DuplicateIdError, UnknownResultError
from nbtasks.store import records as r
from nbtasks.store.records import Claim, ClaimRequest, Event, Growth, Resend, Shape, Value
from tests.store.driving import MANY, ONE, chain, fan, join, outcome, step, with_owners


def test_a_step_is_claimed_as_it_was_sent_with_its_source_s_value(store, drive):
    last = step(waits=1, source=0, task="é\0\n", args=b"\0\xff", priority=3, uses=2, flags=p.ALONE, floor=0)
    drive.send([step(1), last])
    first = drive.claim()
    assert first.given is None
    [second] = store.finish_and_claim(
        "a", [outcome(first, value=b"\xfe", started=5.5, ended=6.25, flags=p.CACHED)], ONE
    )
    given = Value(SUCCESS, p.CACHED, b"\xfe")
    assert second == Claim("r", '{"c": 1}', 1, 1, p.ALONE, "é\0\n", "{}", b"\0\xff", "default", 3, 0, 2, 0, 0, given)
    record = drive.record(0)
    assert (record.holder, record.started, record.ended, record.cause) == ("a", 5.5, 6.25, p.NO_CAUSE)
    assert store.shapes("r", 1, 9) == {1: Shape(STARTED, p.ALONE, "é\0\n", "{}", "default", 0)}
    assert store.values("r", [1, 0, 1]) == [Value(STARTED, p.ALONE, b""), given, Value(STARTED, p.ALONE, b"")]
    assert drive.logged(1) == [QUEUED, STARTED]
    assert store.run("r")[:10] == ("r", "name", "", '{"c": 1}', r.ACTIVE, 1, 2, 2, 1, 0)


def test_what_the_store_does_not_have_is_unknown(store, drive):
    drive.send(chain(1))
    assert store.run("other") is store.locate("other") is None
    for run, number in ("other", 0), ("r", 1):
        for read in store.records, store.values:
            with pytest.raises(UnknownResultError):
                read(run, [number])
        with pytest.raises(UnknownResultError):
            store.wait(run, number, 60)
    for call in lambda run: store.events(run, 0), lambda run: store.reserve(run, 1):
        with pytest.raises(UnknownResultError):
            call("other")


@pytest.mark.parametrize("width", [3, 10_050])
def test_every_step_of_a_fan_runs_once_though_it_is_sent_twice(store, drive, width):
    steps = fan(width)
    drive.send(steps)
    drive.do()
    drive.send(steps)
    assert sorted(claim.number for claim in drive.work()) == list(range(1, width + 1))
    assert drive.counts() == (width + 2, 0, 0)
    assert list(store.successors("r")) == [(number, each.next) for number, each in enumerate(steps)]


def test_a_join_of_nothing_ends_at_the_send(drive):
    drive.send([join(1, waits=0), step(waits=1)])
    assert drive.states() == [SUCCESS, QUEUED]


def test_a_failure_skips_a_long_chain(drive):
    drive.send(chain(2500))
    drive.do(FAILURE)
    assert drive.states() == [FAILURE] + [SKIPPED] * 2499
    assert (drive.record(2499).cause, drive.counts()) == (0, (2500, 0, 1))


@pytest.mark.parametrize(("ending", "then"), [(SUCCESS, [UNUSED, UNUSED]), (FAILURE, [QUEUED, WAITING])])
def test_an_errback_runs_only_after_a_failure(drive, ending, then):
    drive.send([step(1), step(2, waits=1, flags=p.ERRBACK, floor=0), step(waits=1)])
    drive.do(ending)
    assert drive.states() == [ending, *then]


@pytest.mark.parametrize("size", [2, 10_050])
def test_a_fixed_id_is_used_once_and_its_second_run_leaves_no_trace(store, drive, size):
    drive.send(chain(2), fixed_ids={"mine": 1})
    with pytest.raises(DuplicateIdError, match="mine"):
        drive.send(chain(size), "second", fixed_ids={"free": 0, "mine": 1})
    assert (store.locate("mine"), store.locate("free"), store.run("second")) == (("r", 1), None, None)
    drive.send(chain(1), "third", fixed_ids={"free": 0})
    assert [run.id for run in store.runs(5)] == ["third", "r"]


def test_steps_are_claimed_by_lane_then_priority_then_turn_then_age(drive):
    drive.send([step(), step(priority=0), step(), step(queue="other", priority=9)] + [step()] * 8)
    drive.send([step(), step(priority=1)], "later")
    order = [(claim.run, claim.number) for claim in drive.work(ClaimRequest(["none", "other", "default"], {}))]
    assert order[:3] == [("r", 3), ("r", 1), ("later", 1)]
    assert order[3:] == [("r", 0), ("later", 0), ("r", 2), *(("r", n) for n in range(4, 12))]


def test_a_batch_is_of_one_task_and_has_no_step_that_runs_alone(store, drive):
    drive.send([step(), step(), step(), step(task="b"), step(task="b"), step(task="b", flags=p.ALONE), step(task="b")])
    batches, claims = [], []
    while claims := store.finish_and_claim(
        "a", [outcome(claim) for claim in claims], ClaimRequest(["default"], {"add": 2}, 9)
    ):
        batches.append([claim.number for claim in claims])
    assert batches == [[0, 1], [2], [3, 4], [5], [6]]


@with_owners
def test_an_owner_s_steps_are_for_its_own_workers(store, drive):
    drive.send([step(), step(queue="gpu"), step(queue="@here")], owner="me")
    drive.send([step()], "theirs", owner="me2")
    assert store.finish_and_claim("a", [], ONE) == []
    assert (store.queues(), store.queues("me")) == ({}, {"default": 1, "gpu": 1, "@here": 1})
    assert [run.id for run in store.runs(5, owner="me")] == ["r"]
    assert [claim.number for claim in drive.work(ClaimRequest(["me"], {}))] == [0, 1]
    assert [claim.number for claim in drive.work(ClaimRequest(["me@here"], {}))] == [2]
    assert (store.runs(5, owner="me"), store.queues("me")) == ([], {})


def test_the_first_step_of_each_queue_and_the_next_timer_are_known(store, drive):
    assert store.ready() == ({}, float("inf"))
    drive.send([step(), step(priority=1), step(queue="other"), step(queue="later", delay=500)])
    drive.send([step(queue="owned")], "mine", owner="me")
    assert store.ready() == ({"default": ("r", 1), "other": ("r", 2)}, pytest.approx(500, abs=100))
    drive.work()
    drive.send([step(interval=100), step(interval=100)], "limited")
    drive.work()
    assert store.ready() == ({"other": ("r", 2)}, pytest.approx(100, abs=50))


def test_a_finish_and_claim_whose_reply_was_lost_can_be_repeated(store, drive):
    drive.send(fan(2))
    done = [outcome(drive.claim(), notes=[(r.OUTPUT, b"hi")])]
    claims = store.finish_and_claim("a", done, MANY)
    assert store.finish_and_claim("a", done, MANY) == claims
    assert (len(claims), store.notes("r", [0])) == (2, [Event(r.OUTPUT, 0, b"hi")])


def test_a_lost_step_keeps_its_place_and_its_late_outcome_changes_nothing(store, drive, clock):
    drive.send([step(), step()])
    lost = drive.claim()
    assert store.leases(expired=True) == []
    clock.ahead += 11
    store.heartbeat("other", "info", ["b"], 10)
    store.retire("a")
    assert store.leases(expired=True) == store.leases(holder="a") == [r.Lease("a", True, [lost])]
    assert [worker[:2] for worker in store.workers()] == [("other", "info")]
    drive.finish(lost, QUEUED, lost=True, flags=p.RAN_AGAIN, holder="reaper")
    store.retire("a")
    assert store.finish_and_claim("a", [], ONE) == []
    again = drive.claim("b")
    assert (again.number, again.token, again.losses, again.flags) == (0, 2, 1, p.RAN_AGAIN)
    drive.finish(lost)
    store.report("r", 0, lost.token, [(r.OUTPUT, b"late")])
    assert (drive.states(), store.notes("r", [0])) == ([STARTED, QUEUED], [])
    store.retire("other")
    assert (store.workers(), store.leases()) == ([], [r.Lease("b", False, [again])])


def test_a_retry_waits_and_may_change_its_call(store, drive, clock):
    drive.send(chain(1))
    drive.do(DELAYED, b"error", delay=100, resend=Resend("[1]", b"new", "other", 1))
    other = ClaimRequest(["other"], {})
    assert (store.values("r", [0]), store.finish_and_claim("a", [], other)) == ([Value(DELAYED, 0, b"error")], [])
    clock.ahead += 100
    claim = drive.claim("a", other)
    assert (claim.call, claim.args, claim.queue, claim.priority, claim.retries) == ("[1]", b"new", "other", 1, 1)


def test_steps_wait_for_their_countdown_or_eta(store, drive, clock):
    drive.send([step(2, delay=200), step(eta=clock() + 100), step(waits=1, delay=100)])
    assert (store.scheduled(5), drive.work()) == ([("r", 1), ("r", 0)], [])
    for number in 1, 0, 2:
        clock.ahead += 100
        assert [claim.number for claim in drive.work()] == [number]


def test_a_rate_limit_spaces_starts_and_holds_up_no_other_task(store, drive, clock):
    drive.send([step(interval=100)] * 5 + [step(task="free")])
    assert [claim.number for claim in drive.work()] == [0, 5]
    assert drive.states()[1:5] == [THROTTLED] * 4
    clock.ahead += 100
    assert [claim.number for claim in drive.work()] == [1]
    store.set_interval("add", 0)
    assert [claim.number for claim in drive.work()] == [2, 3, 4]
    store.set_interval("add", 100)
    drive.send([step()] * 3, "second")
    assert len(drive.work()) == 1
    store.set_interval("add", None)
    assert len(drive.work()) == 2


@pytest.mark.parametrize(("ending", "then"), [(SUCCESS, [SUCCESS, QUEUED]), (FAILURE, [SKIPPED, SKIPPED])])
def test_a_replacement_takes_its_step_s_place(store, drive, ending, then):
    drive.send(chain(2))
    claim = drive.claim()
    assert store.reserve("r", 1) == 2
    for _ in range(2):
        store.stage("r", Plan([step(0)], 2, 2, {"inner": 2}))
    assert (drive.states()[2], drive.counts()) == (STAGED, (2, 2, 0))
    drive.finish(claim, WAITING, growths=[Growth(2, 1, 2, 0)])
    assert store.values("r", [0]) == [Value(WAITING, p.REPLACED, b"2")]
    assert [json.loads(note.data) for note in store.notes("r", [0])] == [[0, 2, 1, 2]]
    drive.do(ending)
    assert (drive.states(), store.locate("inner")) == ([*then, ending], ("r", 2))


def test_a_join_waits_for_a_member_that_was_added(store, drive):
    drive.send([step(1), join(waits=1)])
    claim = drive.claim()
    store.stage("r", Plan([step(1)], 2, store.reserve("r", 1)))
    drive.finish(claim, growths=[Growth(2, 1, 2, 1)])
    assert drive.states() == [SUCCESS, WAITING, QUEUED]
    drive.do()
    assert (store.values("r", [1]), drive.counts()) == ([Value(SUCCESS, p.JOIN | p.GREW, b"")], (3, 0, 0))


def test_notes_are_logged_in_order_and_progress_is_the_running_value(store, drive):
    drive.send(chain(1))
    claim = drive.claim()
    store.report("r", 0, claim.token, [(r.PROGRESS, b"half")])
    assert store.wait("r", 0, 0) == (Value(STARTED, 0, b"half"), False)
    drive.finish(claim, notes=[(r.OUTPUT, b"\xff")])
    assert store.wait("r", 0, 0) == (Value(SUCCESS, 0, b"1"), True)
    assert store.notes("r", [0]) == [Event(r.PROGRESS, 0, b"half"), Event(r.OUTPUT, 0, b"\xff")]
    log = store.events("r", 0)
    assert (len(log), log[-1].kind, store.events("r", 1, 2)) == (store.run("r").events, r.STATES, log[1:3])


def test_a_transient_value_goes_with_its_blobs_after_its_last_use(store, drive):
    drive.send([step(1, 2, flags=p.TRANSIENT, uses=2), step(waits=1), step(waits=1)])
    store.put_blobs("r", 0, {"big": b"x" * 300_000})
    drive.do()
    drive.do(used=[0])
    assert (drive.record(0).value, len(store.blob("big"))) == (b"1", 300_000)
    drive.do(used=[0])
    assert drive.record(0).value == b""
    with pytest.raises(KeyError):
        store.blob("big")


def test_one_step_can_be_the_last_user_of_many_values(store, drive):
    drive.send([step(flags=p.TRANSIENT, uses=1)] * 1200)
    drive.work()
    drive.send([step(flags=p.TRANSIENT, uses=1)] * 1200 + [step(queue="last")], "wide")
    drive.work()
    drive.finish(drive.claim("a", ClaimRequest(["last"], {})), used=range(1200))
    assert [value.value for value in store.values("wide", range(1201))] == [b""] * 1200 + [b"1"]
    assert {value.value for value in store.values("r", range(1200))} == {b"1"}
