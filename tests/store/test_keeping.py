"""Names, keeping, paging through the history, and handing a run to another owner."""

import math

import pytest

from nbtasks.core.plan import DELAYED, FAILURE, QUEUED, STARTED, SUCCESS, WAITING, Plan
from nbtasks.exceptions import UnknownResultError
from nbtasks.store.pieces import PIECE
from nbtasks.store.records import ClaimRequest, NewRun
from tests.store.driving import DAY, step, with_owners


def send_named(store, run, name, owner=""):
    store.submit(NewRun(run, name, owner, "{}", DAY, DAY, is_named=True), Plan([step()], 0))


def ids(store):
    return {run.id for run in store.runs(100)}


@with_owners
def test_kept_and_named_runs_never_expire_however_they_ended(store, drive, clock):
    for run, state in ("plain", SUCCESS), ("done", SUCCESS), ("failed", FAILURE):
        drive.send([step()], run)
        drive.do(state)
    drive.send([step()], "interrupted", owner="gone.")
    for run in "done", "failed", "interrupted":
        store.keep(run, True)
    send_named(store, "named", "sweep")
    drive.do()
    clock.ahead += 10_000 * DAY
    drive.tidy(gone=True)
    assert ids(store) == {"done", "failed", "interrupted", "named"}
    assert all(run.kept for run in store.runs(100))

    store.keep("named", False)
    drive.tidy()
    assert not store.named_run("sweep").kept  # it has its day again
    clock.ahead += 1.1 * DAY
    drive.tidy()
    assert store.named_run("sweep") is None
    with pytest.raises(UnknownResultError):
        store.keep("named", True)


def test_a_kept_run_that_is_forgotten_goes_when_it_ends(store, drive, clock):
    send_named(store, "r", "sweep")
    store.forget("r")
    drive.do()
    clock.ahead += 2
    drive.tidy()
    assert ids(store) == set()


def test_a_name_finds_its_newest_run_and_never_one_that_is_only_called_so(store, drive):
    odd = "name: '%*\N{SNOWMAN}"
    for run, name in ("first", "name"), ("second", "name"), ("odd", odd):
        send_named(store, run, name)
    drive.send([step()], "unnamed")  # its tasks make it "name" too
    drive.work()
    assert (store.named_run("name").id, store.named_run(odd).id, store.named_run("nam")) == ("second", "odd", None)
    store.forget("second")
    assert store.named_run("name").id == "first"


def test_pages_give_every_run_once_while_others_come_and_go(store, drive):
    for number in range(10):
        drive.send([step()], str(number))
    drive.work()
    seen, cursor = [], math.inf
    while cursor is not None:
        runs, cursor = store.older_runs(cursor, 3)
        seen += [run.id for run in runs]
        store.forget(seen[-1])
        drive.send([step()], f"new {len(seen)}")
    assert seen == list("9876543210")


@with_owners
def test_a_run_that_is_handed_over_leaves_its_owners_lane_whole(store, drive, clock):
    wide = PIECE + 5
    steps = [step(wide + 2), step(delay=50), *(step() for _ in range(wide)), step(waits=1), step(queue="@x")]
    drive.send(steps, owner="old.")
    old, new = ClaimRequest(["old."], {}, 500), ClaimRequest(["new."], {}, 500)
    [first] = store.finish_and_claim("a", [], ClaimRequest(["old."], {}))
    [second] = store.finish_and_claim("b", [], ClaimRequest(["old."], {}))
    drive.send([step()], "other", owner="old.")
    before = drive.states()
    assert set(before) == {STARTED, DELAYED, QUEUED, WAITING}

    store.hand_over("r", "stranger.", "new.")
    assert store.run("r").owner == "old."
    for _ in range(2):
        store.hand_over("r", "old.", "new.")
    assert (drive.states(), store.queues("new.")) == (before, {"default": wide - 1, "@x": 1})
    assert [run.id for run in store.runs(9, owner="new.")] == ["r"]
    drive.finish(first)
    drive.finish(second, QUEUED, holder="b")
    clock.ahead += 60
    store.heartbeat("worker", "{}", ["a"], 10)
    assert [claim.run for claim in drive.work(old)] == ["other"]
    assert len(drive.work(new)) == wide + 2
