"""What a step leaves in its executor is freed. Sizes and times are in benchmarks/memory.py."""

import contextlib
import gc
import os
import resource
import sys
import time
import weakref

import numpy as np
import psutil
import pytest

from tests.support import eventually

LARGE = 40 << 20


@pytest.fixture
def app(make_app):
    return make_app(worker_concurrency=1)


def cell(source, **names):
    namespace = {"__name__": "__main__", **names}
    exec(source, namespace)
    return namespace


def count_alive(value):
    """In an executor: how many of the values that it was given are alive, this one included."""
    seen = vars(sys.modules[__name__]).setdefault("seen", [])
    seen.append(weakref.ref(value))
    return sum(reference() is not None for reference in seen)


def age():
    """Move what exists to the oldest generation, as a step that makes many objects does."""
    gc.collect()


@pytest.mark.parametrize("meanwhile", ["pass", "age()"])
def test_a_global_that_steps_read_through_a_helper_does_not_pile_up(app, meanwhile):
    source = f"def helper(): return count_alive(table)\ndef step(_): {meanwhile}; return helper()"
    step = cell(source, table=np.ones(12_000_000 // 8), count_alive=count_alive, age=age)["step"]
    assert max(app.task(step).each(range(50)).delay().get(60)) == 1


def test_the_maps_of_a_wide_frame_do_not_pile_up(app):
    source = "def helper(): return len(columns) and psutil.Process().num_fds()\ndef step(_): return helper()"
    step = cell(source, columns=[np.full(17 << 17, number) for number in range(3)], psutil=psutil)["step"]
    counts = app.task(step).each(range(100)).delay().get(60)
    assert max(counts) <= counts[0] + 6


@pytest.mark.parametrize("is_old", [False, True])
def test_the_locals_of_failed_steps_do_not_pile_up(app, is_old):
    @app.task
    def fail(_):
        held = np.ones(LARGE // 8)
        alive = count_alive(held)
        time.sleep(0.05)
        if is_old:
            age()
        raise ValueError(alive)

    errors = fail.each(range(6)).delay().get(60, propagate=False)
    assert [error.args for error in errors] == [(1,)] * 6


@pytest.mark.parametrize("ending", ["return", "raise ValueError", "display(Shown())"])
def test_an_idle_executor_keeps_nothing_of_its_last_step(app, log, ending):
    source = f"""
class Shown:
    def _repr_html_(self): return "<b>shown</b>"
def helper(): weakref.finalize(table, log.add, "freed")
def step():
    helper()
    {ending}
"""
    run = app.task(cell(source, table=np.ones(LARGE // 8), log=log, weakref=weakref)["step"]).delay()
    run.get(60, propagate=False)
    eventually(lambda: log.lines() == ["freed"], 20)


def test_garbage_that_holds_every_file_descriptor_is_freed_before_the_next_step(app):
    @app.task
    def hoard(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        files = []
        files.append(files)
        with contextlib.suppress(OSError):
            while True:
                files.append(open(os.devnull))  # noqa: SIM115
        time.sleep(0.6)
        return os.getpid(), len(files) > 50

    first, second = hoard.each(range(2)).delay().get(60)
    assert first == second and second[1]


def test_steps_that_leave_no_garbage_cause_no_full_collections(app):
    @app.task
    def step(_):
        time.sleep(0.01)
        np.ones(LARGE // 8)
        return gc.get_stats()[2]["collections"]

    counts = step.each(range(40)).delay().get(60)
    assert counts[-1] - counts[0] <= 3
