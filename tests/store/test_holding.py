"""Runs that are held until a database's commit."""

import pytest

from nbtasks.core.plan import DELAYED, REVOKED, WAITING, Plan
from nbtasks.exceptions import DuplicateIdError
from nbtasks.store.records import ACTIVE, CANCELLED, HELD, ClaimRequest, NewRun
from tests.store.driving import DAY, chain, join, step, with_owners

LEASE = 100


def hold(store, steps, run="r", owner="", **options):
    """Returns what `submit` takes."""
    sent = NewRun(run, "name", owner, '{"c": 1}', DAY, DAY), Plan(steps, len(steps) - 1, **options)
    store.hold(*sent, LEASE)
    return sent


def test_a_held_run_can_be_read_and_cannot_be_claimed(store, drive):
    sent = hold(store, chain(2))
    store.hold(*sent, LEASE)  # as after a lost reply
    assert (store.run("r").status, drive.states(), [run.id for run in store.runs(5)]) == (HELD, [WAITING] * 2, ["r"])
    assert (drive.work(), store.queues(), store.runs(5, owner=""), store.lapsed_holds()) == ([], {}, [], [])


@pytest.mark.parametrize("first", ["submit", "release"])
def test_it_runs_once_whoever_sends_it_and_however_often(store, drive, clock, first):
    sent = hold(store, chain(2))
    ways = {"submit": lambda: store.submit(*sent), "release": lambda: store.release("r", "", "{}")}
    ways[first]()
    assert (store.run("r").status, len(store.runs(5, owner=""))) == (ACTIVE, 1)
    assert [claim.number for claim in drive.work()] == [0, 1]
    for again in [*ways.values(), lambda: store.hold(*sent, LEASE), lambda: store.discard("r")]:
        again()
    store.renew_holds(["r"], 0)
    assert (drive.work(), drive.counts(), store.lapsed_holds()) == ([], (2, 0, 0), [])
    clock.ahead += 2 * DAY
    drive.tidy()
    assert store.run("r") is None


@with_owners
def test_a_run_that_is_written_in_pieces_is_held_whole(store, drive):
    width = 10_001
    sent = hold(store, [*(step(width) for _ in range(width)), join(waits=width)])
    assert (store.run("r").status, set(drive.states()), store.queues()) == (HELD, {WAITING}, {})
    store.submit(*sent)
    assert store.queues() == {"default": width}


def test_a_delay_counts_from_the_send(store, drive, clock):
    sent = hold(store, [step(delay=50)])
    clock.ahead += 60
    store.submit(*sent)
    assert drive.states() == [DELAYED]
    assert drive.record(0).due > clock() + 25


@with_owners
def test_a_release_gives_it_to_new_workers(store, drive):
    hold(store, chain(1), owner="1-1.")
    store.release("r", "2-2.", '{"c": 2}')
    assert drive.claim(request=ClaimRequest(["2-2."], {})).context == '{"c": 2}'


def test_a_hold_lapses_unless_it_is_renewed_and_a_late_renewal_counts(store, clock):
    for run in "renewed", "left":
        hold(store, chain(1), run)
    clock.ahead += LEASE / 2
    store.renew_holds(["renewed", "unknown"], LEASE)
    clock.ahead += LEASE * 0.6
    assert store.lapsed_holds() == ["left"]
    store.renew_holds(["left"], LEASE)
    assert store.lapsed_holds() == []


@with_owners
def test_a_run_in_doubt_never_expires(store, drive, clock):
    hold(store, chain(1), owner="1-1.")
    store.keep("r", True)
    store.keep("r", False)
    clock.ahead += 2 * LEASE
    assert store.lapsed_holds() == ["r"]
    clock.ahead += 1000 * DAY
    drive.tidy(gone=True)
    assert (store.run("r").status, store.lapsed_holds()) == (HELD, ["r"])


def test_a_cancelled_one_is_not_sent_by_its_sender_and_expires(store, drive, clock):
    sent = hold(store, chain(2))
    store.cancel("r")
    store.submit(*sent)
    assert (store.run("r").status, drive.states(), drive.work()) == (CANCELLED, [REVOKED] * 2, [])
    clock.ahead += 2 * DAY
    assert store.lapsed_holds() == []
    drive.tidy()
    assert store.run("r") is None


def test_a_discarded_one_leaves_nothing_and_frees_its_ids(store, clock):
    hold(store, chain(1), fixed_ids={"mine": 0}, blobs={"d" * 64: b"data"})
    with pytest.raises(DuplicateIdError):
        hold(store, chain(1), "other", fixed_ids={"mine": 0})
    store.discard("r")
    clock.ahead += 2 * LEASE
    assert (store.runs(5), store.locate("mine"), store.blobs(["d" * 64]), store.lapsed_holds()) == ([], None, {}, [])
