"""The contract: reading many things at once."""

import weakref

import pytest

from nbtasks.exceptions import UnknownResultError
from nbtasks.store.records import OUTPUT, Event
from nbtasks.store.redis import connection
from nbtasks.store.redis.runs import reading
from tests.store.driving import MANY, chain, fan, step

only_redis = pytest.mark.parametrize("store", ["redis"], indirect=True)


def test_runs_their_sizes_and_their_steps_are_read_across_runs(store, drive):
    drive.send(chain(2), "one")
    drive.send(chain(3), "two", blobs={"code": bytes(5000)})
    drive.do()
    assert store.runs_by_id(["two", "absent", "one"]) == [store.run("two"), None, store.run("one")]
    assert store.footprints(["two", "absent", "one"]) == {run: store.footprints([run])[run] for run in ("one", "two")}
    places = [("two", 2), ("absent", 0), ("one", 2), ("one", 0)]
    assert store.records_at(places) == [drive.record(2, "two"), None, None, drive.record(0, "one")]
    assert (store.runs_by_id([]), store.footprints([]), store.records_at([]), store.blobs([])) == ([], {}, [], {})


def test_the_notes_of_several_steps_come_in_the_order_of_the_log(store, drive):
    drive.send([step()] * 5)
    claims = store.finish_and_claim("a", [], MANY)
    for number in 4, 0, 2, 1, 4:
        store.report("r", number, claims[number].token, [(OUTPUT, b"x")])
    assert store.notes("r", [0, 1, 4, 4, 99]) == [Event(OUTPUT, number, b"x") for number in (4, 0, 1, 4)]
    assert (len(store.notes("r", range(3000))), store.notes("r", [])) == (5, [])
    with pytest.raises(UnknownResultError):
        store.notes("absent", [0])


def test_the_first_blob_asked_for_comes_if_it_is_there(store, drive):
    drive.send(chain(1), blobs={"a": b"1", "b": b"2"})
    assert store.blobs(["b", "a"])["b"] == b"2"
    assert "absent" not in store.blobs(["absent", "a"])


@only_redis
def test_blobs_are_read_ahead_as_far_as_they_fit(store, drive, monkeypatch):
    monkeypatch.setattr(reading, "READ_AHEAD", 10)
    drive.send(chain(1), blobs={"a": b"1234", "b": b"5678", "large": bytes(11)})
    assert store.blobs(["a", "absent", "b", "large"]) == {"a": b"1234", "b": b"5678"}
    assert store.blobs(["large", "a"]) == {"large": bytes(11)}


@only_redis
def test_a_read_takes_a_few_round_trips_however_much_it_asks_for(store, drive, monkeypatch):
    ids = [str(number) for number in range(50)]
    for run in ids:
        drive.send([step(queue=run)], run, blobs={run: b"x"})
    drive.send(fan(7000))
    round_trips, exchange = [], connection.Session.exchange
    monkeypatch.setattr(connection.Session, "exchange", lambda *call: round_trips.append(1) or exchange(*call))
    for read, most in (
        (lambda: store.runs(50), 2),
        (lambda: store.footprints(ids), 1),
        (lambda: store.records_at([(run, 0) for run in ids]), 1),
        (lambda: store.blobs(ids), 2),
        (lambda: store.notes("r", range(0, 7000, 2)), 2),
        (lambda: store.records("r", range(7000)), 1),
        (lambda: list(store.successors("r")), 4),
        (store.queues, 2),
    ):
        round_trips.clear()
        read()
        assert 0 < len(round_trips) <= most


@only_redis
def test_a_lazy_blob_is_made_only_to_be_uploaded_and_not_kept(store, drive):
    made, alive = [], weakref.WeakSet()

    class Made(bytes):
        def __new__(cls, size):
            self = super().__new__(cls, size)
            self.sign = Lazy()  # bytes cannot be referred to weakly
            alive.add(self.sign)
            return self

    class Lazy:
        def __len__(self):
            return 5 << 20

        def __bytes__(self):
            made.append(len(alive))
            return Made(len(self))

    for run in "r", "again":
        drive.send(chain(1), run, blobs={digest: Lazy() for digest in "abc"})
    assert (made, store.blob("c")) == ([0, 0, 0], bytes(5 << 20))


def test_a_swapped_entry_goes_with_its_run(store, drive):
    drive.send(chain(1))
    drive.do()
    assert store.swap_entry("space", "tied", None, b"1", run="r")
    assert store.swap_entry("space", "freed", None, b"1", run="r") and store.swap_entry("space", "freed", b"1", b"2")
    assert not store.swap_entry("space", "freed", b"1", b"3", run="r")
    store.forget("r")
    assert store.entries("space") == {"freed": b"2"}
    with pytest.raises(UnknownResultError):
        store.swap_entry("space", "tied", None, b"1", run="r")
