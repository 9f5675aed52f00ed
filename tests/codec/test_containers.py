import numpy as np
import pytest

from nbtasks import group
from nbtasks.codec import quick_digests
from nbtasks.codec.containers import FEWEST_ITEMS, LoadedContainers, is_long_and_flat
from tests.support.tasks import identity

LENGTH = 2 * FEWEST_ITEMS


def footprint(app, run):
    return app._engine.connection.store.footprints([run.id])[run.id]


@pytest.mark.parametrize(
    "shared",
    [list(range(LENGTH)), dict.fromkeys(range(LENGTH), 0), [[0] for _ in range(LENGTH)], [([0],)] * LENGTH],
    ids=["list", "dict", "nested", "in a tuple"],
)
def test_no_step_sees_anothers_changes_to_a_long_container(app, shared):
    def spoil(container):
        before = repr(container[0])
        while not isinstance(container[0], int):
            container = container[0]
        container[0] = -1
        return before

    change = app.task(lambda given, argument: (spoil(given), spoil(argument), spoil(shared)))
    run = (identity.s(shared) | group(change.s(shared) for _ in range(8))).delay()
    assert run.get(60) == [(repr(shared[0]),) * 3] * 8


def test_two_names_for_one_long_list_stay_one_and_two_equal_lists_stay_two(app):
    first, equal = list(range(LENGTH)), list(range(LENGTH))
    holder, array = {"same": first}, np.ones(LENGTH)
    compare = app.task(lambda _: (holder["same"] is first, equal is first, equal == first, array.sum()))
    assert compare.each(range(8)).delay().get(60) == [(True, False, True, LENGTH)] * 8


def test_a_long_tuple_reaches_a_second_run_after_the_first_is_forgotten(app):
    numbers = tuple(range(LENGTH))
    last = app.task(lambda: numbers[-1])
    for _ in range(2):
        run = last.delay()
        assert run.get(60) == LENGTH - 1
        assert footprint(app, run) > LENGTH
        run.forget()


def test_a_shared_container_is_unpickled_twice_however_many_steps_take_it():
    containers, loads = LoadedContainers(), []

    def load():
        loads.append(1)
        return [(number, ("text", None)) for number in range(LENGTH)]

    copies = [containers.get("digest", load) for _ in range(10)]
    assert len(loads) == 2
    assert len(set(map(id, copies))) == 10


@pytest.mark.parametrize("item", [[], {}, bytearray(), (1, ([],)), object(), type("Number", (int,), {})()])
def test_one_item_that_can_change_is_enough_to_load_a_container_afresh(item):
    assert not is_long_and_flat([*range(LENGTH), item])
    assert not is_long_and_flat({**dict.fromkeys(range(LENGTH)), "last": item})


def test_a_very_large_array_is_stored_once_whoever_makes_it(app):
    array = np.zeros(quick_digests.SMALLEST, "u1")
    again = app.task(lambda array: array.copy())
    run = (again.s(array) | again.s()).delay()
    assert not run.get(60).any()
    assert footprint(app, run) < array.nbytes + 40_000


def test_a_quick_digest_depends_on_the_key_the_length_and_every_byte():
    data, key = bytes(100), bytes(quick_digests.KEY_SIZE)
    changed = [data[:at] + b"\1" + data[at + 1 :] for at in range(len(data))]
    digests = [quick_digests.quick_digest(key, each) for each in (data, data + b"\0", *changed)]
    digests.append(quick_digests.quick_digest(b"\1" * len(key), data))
    assert len(set(digests)) == len(digests)
