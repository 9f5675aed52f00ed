"""Caps on how many of a task's steps run, and claiming while holding other steps."""

import itertools

import pytest

from nbtasks.core.plan import ALONE, CAPPED, DELAYED, FAILURE, NO_CAUSE, QUEUED, SCOPED, STARTED, THROTTLED, WAITING
from nbtasks.store.records import Change, ClaimRequest, SharingRequest
from tests.store.driving import MANY, outcome, step, with_owners

serials = itertools.count(1)


def capped(cap, count, task="label", flags=0, **options):
    return [step(task=task, flags=CAPPED | flags, cap=cap, **options) for _ in range(count)]


def asking(most=100, tasks=("label",), skipped=(), scope=""):
    return SharingRequest(next(serials), ["default"], tasks, most, skipped, scope)


def more(store, finished=(), holder="a", **options):
    return store.finish_and_claim_more(holder, [outcome(claim) for claim in finished], asking(**options))


def test_steps_past_the_cap_wait_in_the_store_and_hold_up_no_other_task(store, drive):
    drive.send([*capped(1, 3), step()])
    first = drive.claim("a", MANY)
    assert drive.claim("b", MANY).task == "add"
    assert drive.states() == [STARTED, THROTTLED, THROTTLED, STARTED]
    drive.finish(first)
    assert drive.states()[1:3] == [QUEUED, THROTTLED]


def test_every_way_to_stop_running_makes_room(store, drive, clock):
    drive.send(capped(1, 9))
    for state in FAILURE, QUEUED, DELAYED:
        claim = drive.claim()
        assert store.finish_and_claim("b", [], MANY) == []
        drive.finish(claim, state, delay=1000)
    claim = drive.claim()
    store.pause("r", "t")
    store.rewrite("r", "t", [Change(claim.number, WAITING, "{}", 0, 0, NO_CAUSE, 0, 0, NO_CAUSE)])
    store.unpause("r", "t", "", "{}")
    assert drive.claim("b")


@with_owners
def test_a_deleted_run_and_a_lane_with_no_worker_keep_no_room(store, drive, clock):
    drive.send(capped(1, 3), "dead", owner="gone", keep=(1, 1))
    theirs = ClaimRequest(["gone"], {})
    drive.claim("b", theirs)
    assert store.finish_and_claim("a", [], theirs) == []
    drive.send(capped(1, 3))
    assert drive.work() == []
    clock.ahead += 100
    drive.tidy(gone=True)
    assert len(drive.work()) == 3


def test_a_holder_claims_more_up_to_the_cap_and_its_lease_lists_them_all(store, drive):
    drive.send(capped(5, 2500))
    held = [drive.claim(), *more(store, most=3).claims]
    assert len(more(store, holder="b").claims) == 1
    while not more(store).again:
        pass
    assert drive.states().count(THROTTLED) == 2495
    held = held[2:] + more(store, held[:2]).claims
    assert [claim.number for claim in held] == [2, 3, 5, 6]
    assert sorted(store.leases(holder="a")[0].claims) == held


def test_a_repeated_request_gets_the_same_steps(store, drive):
    drive.send(capped(9, 9))
    first, request = drive.claim(), asking(most=2)
    replies = [sorted(store.finish_and_claim_more("a", [outcome(first)], request).claims) for _ in range(2)]
    assert replies[0] == replies[1]
    assert drive.states().count(STARTED) == 2


def test_a_holder_passes_what_it_cannot_share_with_and_is_told_that_it_waits(store, drive):
    drive.send([step(), step()], "plain")
    drive.send(capped(9, 2), "skipped")
    drive.send([*capped(9, 1, task="other"), *capped(9, 2), *capped(9, 1, flags=ALONE)])
    reply = more(store, skipped=["skipped"])
    assert ([(claim.run, claim.number) for claim in reply.claims], reply.others_wait) == ([("r", 1), ("r", 2)], True)
    assert drive.claim("b").run == "plain"


def test_a_holder_is_told_which_capped_step_waits(store, drive):
    drive.send([*capped(9, 1, task="other"), *capped(9, 1, task="other", flags=ALONE), step()])
    waiting = more(store).waiting
    assert (waiting.run, waiting.number, waiting.task, drive.states()[0]) == ("r", 0, "other", QUEUED)
    for _ in range(2):
        drive.finish(drive.claim("b"))
        reply = more(store)
        assert (reply.others_wait, reply.waiting) == (True, None)


def test_a_cap_and_a_rate_limit_both_hold(store, drive, clock):
    drive.send(capped(2, 4, interval=10))
    first = drive.claim()
    assert more(store).claims == []
    assert 9 < more(store).again <= 10
    clock.ahead += 11
    assert len(more(store).claims) == 1
    clock.ahead += 11
    assert more(store).claims == []
    assert more(store).again > 0.1  # nobody spins at a gate whose time has come
    assert len(more(store, [first]).claims) == 1


def test_a_cap_can_be_changed_and_given_to_steps_that_were_sent_without(store, drive):
    drive.send([step(task="label") for _ in range(9)])
    store.set_cap("label", 2)
    store.set_interval("label", None)
    drive.tidy()
    held = [drive.claim("a", MANY), *more(store).claims, *more(store).claims]
    assert len(held) == 2
    store.set_cap("label", 4)
    held += more(store).claims
    assert len(held) == 4
    store.set_cap("label", 1)
    assert more(store, held[:3]).claims == []
    store.set_cap("label", None)
    drive.finish(held[3])
    assert len(drive.work()) == 5


def test_runs_take_turns_under_a_cap(store, drive):
    for run in "xy":
        drive.send(capped(1, 4), run)
    claim, order = drive.claim(), []
    assert more(store).claims == more(store).claims == []
    for _ in range(6):
        [claim] = more(store, [claim]).claims
        order.append(claim.run)
    assert "".join(order) in ("xyxyxy", "yxyxyx")


def test_each_scope_has_its_own_cap_rate_limit_and_orders(store, drive):
    drive.send([step(), step()], "plain")
    for run, scope in ("one", "@1"), ("two", "@2"):
        drive.send(capped(2, 5, flags=SCOPED, scope=scope), run)
    store.set_cap("label@2", 3)
    store.set_cap("label", 1)
    claims = [claim for scope in ["@1", "@2"] * 3 for claim in more(store, scope=scope).claims]
    assert [claim.run for claim in claims] == ["one"] * 2 + ["two"] * 3
    assert [claim.run for claim in more(store, claims[:1], scope="@1").claims] == ["one"]
    drive.work()

    for run, scope in ("three", "@1"), ("four", "@2"), ("five", "@3"):
        drive.send([step(flags=SCOPED, scope=scope, interval=1000) for _ in range(3)], run)
    store.set_interval("add@3", 0)
    drive.work()
    drive.tidy()
    assert [drive.states(run).count(THROTTLED) for run in ("three", "four", "five")] == [2, 2, 0]


@with_owners
def test_a_run_that_was_handed_over_is_out_of_reach_of_a_holder_that_wants_more(store, drive):
    drive.send([step(), step()], "plain", owner="here.")
    drive.send(capped(9, 2), owner="here.")
    store.hand_over("r", "here.", "there.")
    counts = []
    for lane in "here.", "there.":
        counts.append(len(store.finish_and_claim_more("a", [], asking()._replace(lanes=[lane])).claims))
    assert counts == [0, 2]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)  # the store of local workers
@pytest.mark.parametrize("limit", [{"interval": 0.1}, {"flags": CAPPED, "cap": 1}])
def test_an_interrupted_run_uses_up_no_turns_at_a_gate(store, drive, clock, limit):
    for run in "dead", "live":
        drive.send([step(**limit) for _ in range(9)], run, owner=f"{run}.")
    dead, live = ClaimRequest(["dead."], {}), ClaimRequest(["live."], {})
    store.heartbeat("dead", '{"owner": "dead."}', [], 10)
    claim = drive.claim("a", dead)
    assert store.finish_and_claim("b", [], dead) == store.finish_and_claim("b", [], live) == []
    store.retire("dead")
    for _ in range(9):
        store.heartbeat("live", '{"owner": "live."}', [], 10)
        drive.finish(claim)
        clock.ahead += 0.11
        [claim] = store.finish_and_claim("a", [], live) or store.finish_and_claim("a", [], live)
