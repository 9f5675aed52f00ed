"""What is let go of, in the sender and in the store. How much memory that saves is in the benchmarks."""

import gc
import os
import weakref

import pytest

from nbtasks import group
from nbtasks.step.failures import FOR_A_RUN
from nbtasks.step.loading import ConstantTasks
from tests.support import ended


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_task_made_inside_a_function_is_freed_with_its_data(make_app, no_collector):
    app = make_app()

    def measure(data):
        @app.task
        def size():
            return len(data)

        return weakref.ref(size), size.name, size.delay()

    made = [measure(os.urandom(200_000 + number)) for number in range(20)]
    assert [run.get(60) for _, _, run in made] == list(range(200_000, 200_020))
    assert [task() is None for task, _, _ in made] == [True] * 19 + [False]
    assert len({name for _, name, _ in made}) == 20


def test_a_freed_products_run_resumes_with_a_new_product_of_the_same_data(make_app):
    app = make_app()

    def make(data):
        @app.task
        def share():
            return sum(data) // DIVISOR

        return share

    global DIVISOR
    DIVISOR = 0
    run = ended(make([2, 4]).delay())
    held = [make([1]), make([2, 4]), make([3])]
    assert held[1].name in app.tasks and run.name not in app.tasks
    DIVISOR = 2
    assert run.resume().get(60) == 3


def test_loaded_tasks_are_kept_up_to_a_size():
    kept = ConstantTasks()
    for version in "abc":
        kept.add(version, version, 20 << 20)
    assert [kept.get(version) for version in "abc"] == [None, None, "c"]


@pytest.fixture
def heavy_failures(make_app):
    app = make_app()

    @app.task(name="heavy")
    def heavy(number):
        data = os.urandom(5 << 20)
        raise ValueError(number, len(data))

    return app, ended(heavy.each(range(30)).delay())


def test_a_runs_failures_keep_a_bounded_amount_of_variables_until_a_good_resume(heavy_failures):
    app, run = heavy_failures
    store = app._engine.connection.store
    assert FOR_A_RUN - (5 << 20) < store.footprints([run.id])[run.id] < FOR_A_RUN + (1 << 20)
    variables = [error.__traceback__.tb_frame.f_locals for error in run.get(propagate=False)]
    assert [its["number"] for its in variables] == list(range(30))
    assert (len(variables[0]["data"]), repr(variables[-1]["data"])) == (5 << 20, "‹5,242,880 bytes›")
    app.task(name="heavy")(lambda number: number)
    assert run.resume().get(60) == list(range(30))
    assert store.footprints([run.id])[run.id] < 1 << 20
    assert sum(entry.stat().st_size for entry in os.scandir(f"{app._engine.address.folder}/blobs")) == 0


def test_a_failures_variables_are_loaded_only_when_they_are_looked_at(heavy_failures):
    app, run = heavy_failures
    codec = app._engine.connection.codec
    fetched, fetch = [], codec.fetch
    codec.fetch = lambda digest: fetched.append(digest) or fetch(digest)
    errors = run.get(propagate=False)
    with pytest.raises(ValueError, match="5242880"):
        group(run.app.signature("heavy", (0,))).delay().get(60)
    assert fetched == []
    assert eval("len(data)", {}, errors[0].__traceback__.tb_frame.f_locals) == 5 << 20
    assert len(fetched) == 1
