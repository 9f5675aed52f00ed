"""The contract: stopping, resuming and deleting runs."""

import pytest

from nbtasks.core import plan as p
from nbtasks.core.plan import DELAYED, FAILURE, QUEUED, REVOKED, SKIPPED, STAGED, STARTED, SUCCESS, WAITING
from nbtasks.exceptions import ResumeError, StoreUnavailableError
from nbtasks.store import records as r
from nbtasks.store.records import Change, ClaimRequest, Value
from tests.store.driving import DAY, ONE, chain, fan, step, with_owners


def change(number, state=WAITING, waits=0, call="{}", set_flags=0):
    return Change(number, state, call, set_flags, p.DOOMED, p.NO_CAUSE, 0, waits, p.NO_CAUSE)


@pytest.mark.parametrize(("ending", "then"), [(SUCCESS, SUCCESS), (DELAYED, REVOKED)])
def test_cancelling_ends_all_but_the_running_steps(store, drive, ending, then):
    drive.send(fan(1500))
    drive.do()
    claim = drive.claim()
    store.cancel("r")
    assert drive.states() == [SUCCESS, STARTED] + [REVOKED] * 1500
    drive.finish(claim, ending)
    assert (drive.states()[1], store.run("r").status, store.run("r").open) == (then, r.CANCELLED, 0)
    assert (drive.work(), store.queues(), store.scheduled(1)) == ([], {}, [])


def test_revoking_skips_what_depends_on_a_step_and_no_errback_catches_it(store, drive):
    drive.send([step(2), step(3), step(waits=1), step(waits=1, flags=p.ERRBACK, floor=0), step()])
    claim = drive.claim()
    store.revoke("r", [0, 1, 1])
    assert drive.states() == [STARTED, REVOKED, WAITING, p.UNUSED, QUEUED]
    drive.finish(claim)
    assert (drive.states()[:3], drive.record(2).cause) == ([REVOKED, REVOKED, SKIPPED], ~0)
    assert drive.counts() == (5, 1, 2)


def test_purging_revokes_one_owner_s_ready_steps(store, drive):
    drive.send([step(interval=99), step(interval=99), step(delay=99), step(queue="other")] + [step()] * 1200)
    drive.send([step()], "owned", owner="me")
    drive.do()
    drive.claim()
    assert (store.purge("", "default"), store.queues()) == (1201, {"other": 1})
    assert (store.purge("", None), drive.counts(), drive.states("owned")) == (1, (1204, 1, 1202), [QUEUED])


@with_owners
def test_a_resume_runs_again_what_it_resets(store, drive):
    drive.send([*chain(3), step(priority=8), step(priority=9), step(priority=9)])
    drive.do()
    drive.do(FAILURE)
    running = drive.claim("b")
    assert [store.pause("r", token) for token in ("t", "t", "other")] == [True, True, False]
    with pytest.raises(StoreUnavailableError):
        drive.finish(running)
    with pytest.raises(ResumeError):
        store.rewrite("r", "other", [change(1)])
    changes = [change(1, call="new"), change(2, waits=1), change(3, None, call="new", set_flags=p.STALE)]
    for _ in range(2):
        store.rewrite("r", "t", [*changes, change(4), change(5, STAGED)])
    for _ in range(2):
        store.unpause("r", "t", "me", "context")
    assert (drive.states(), drive.counts()) == ([SUCCESS, QUEUED, WAITING, STARTED, QUEUED, STAGED], (5, 4, 0))
    assert (drive.record(3).call, drive.record(3).flags, store.queues()) == ("{}", p.STALE, {})
    assert [event.kind for event in store.events("r", 0)].count(r.RESUMED) == 1
    assert [run.id for run in store.runs(5, owner="me")] == ["r"]
    drive.finish(running)
    claims = [(claim.number, claim.call, claim.context) for claim in drive.work(ClaimRequest(["me"], {}))]
    assert claims == [(1, "new", "context"), (2, "{}", "context"), (4, "{}", "context")]


def test_a_run_whose_resumer_died_is_cancelled(store, drive, clock):
    drive.send(chain(2))
    store.pause("r", "t")
    drive.tidy()
    assert store.run("r").status == r.PAUSED
    clock.ahead += 61
    drive.tidy()
    assert (drive.work(), drive.states()) == ([], [REVOKED, REVOKED])


def test_a_forgotten_run_goes_once_it_has_ended(store, drive, clock):
    drive.send(chain(2))
    drive.do()
    store.forget("r", 0)
    assert store.values("r", [0]) == [Value(SUCCESS, p.FORGOTTEN, b"1")]
    store.forget("r")
    drive.do()
    store.forget("r", 1)
    assert store.values("r", [1]) == [Value(SUCCESS, p.FORGOTTEN, b"")]
    clock.ahead += 2
    drive.tidy()
    drive.send(chain(1), "ended")
    drive.do()
    store.forget("ended")
    assert store.runs(5) == []


def test_runs_expire_by_how_they_ended_and_open_ones_only_without_their_owner(store, drive, clock):
    for name, ending, keep in ("good", SUCCESS, DAY), ("bad", FAILURE, DAY), ("forever", SUCCESS, 0):
        drive.send(chain(1), name, keep=(keep, 30 * DAY))
        drive.do(ending)
    drive.send(chain(1), "queued")
    drive.send(chain(1), "owned", owner="me")
    for days, gone, left in (2, True, "bad forever queued owned"), (30, False, "forever queued owned"):
        clock.ahead += days * DAY
        drive.tidy(gone)
        assert [run.id for run in store.runs(9)] == left.split()[::-1]
    clock.ahead += 2 * DAY
    drive.tidy(gone=True)
    assert ([run.id for run in store.runs(9)], store.queues("me")) == (["queued", "forever"], {})
    assert store.finish_and_claim("a", [], ONE)[0].run == "queued"


@pytest.mark.parametrize("size", [10, 300_000])
def test_a_blob_stays_as_long_as_any_run_uses_it(store, drive, size):
    data = bytes(range(10)) * (size // 10)
    with pytest.raises(KeyError):
        drive.send(chain(1), blobs={"d": None})
    assert store.run("r") is None
    drive.send(chain(1), blobs={"d": memoryview(data)}, fixed_ids={"id": 0})
    drive.send(chain(1), "second", blobs={"d": None})
    store.put_entry("cache", "k", b"v", run="r")
    store.put_entry("cache", "moved", b"old", run="r")
    store.put_entry("cache", "moved", b"new", run="second")
    drive.work()
    assert size < store.footprints(["r"])["r"] < size + 2000
    store.forget("r")
    assert (bytes(store.blob("d")), store.entries("cache"), store.locate("id")) == (data, {"moved": b"new"}, None)
    store.forget("second")
    with pytest.raises(KeyError):
        store.blob("d")


def test_entries_are_set_swapped_and_deleted(store):
    swaps = (None, b""), (None, b""), (None, b"x"), (b"", b"\xff")
    assert [store.swap_entry("a", "b:c", old, new) for old, new in swaps] == [True, True, False, True]
    store.put_entry("a:b", "c", b"other")
    store.put_entry("a", "é", b"2")
    assert store.entries("a") == {"b:c": b"\xff", "é": b"2"}
    store.delete_entries("a", "é")
    assert (store.entry("a", "é"), store.entry("a", "b:c")) == (None, b"\xff")
    store.delete_entries("a")
    assert (store.entries("a"), store.entries("a:b")) == ({}, {"c": b"other"})
