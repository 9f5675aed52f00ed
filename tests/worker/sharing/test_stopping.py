"""Stopping one of the steps that share an executor, and losing the executor."""

import asyncio
import contextlib
import os
import signal
import sys
import time

import pytest

from nbtasks import group
from nbtasks.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded, WorkerLostError
from tests.support import eventually, is_running
from tests.worker.sharing.waiting import passing


@pytest.fixture
def on_loop(app, gate, log):
    @app.task(concurrency=9)
    async def on_loop(how):
        log.add(how)
        if how == "neighbour":
            await passing(gate)
            return "fine"
        await asyncio.to_thread(gate.arrived)
        if how == "waits":
            await asyncio.sleep(99)
        elif how == "blocks":
            time.sleep(99)
        elif how == "blocks in a child":
            await asyncio.gather(blocks())
        elif how == "holds the interpreter":
            sum(range(1 << 60))
        elif how == "crashes":
            os._exit(3)
        elif how == "exits in a child":
            await asyncio.gather(exits())
        while how == "refuses":
            with contextlib.suppress(BaseException):
                await asyncio.sleep(99)

    async def blocks():
        time.sleep(99)

    async def exits():
        sys.exit(1)

    return on_loop


@pytest.fixture
def in_thread(app, gate, log):
    @app.task(concurrency=9, threads=True)
    def in_thread(how):
        log.add(how)
        if how == "neighbour":
            gate.wait()
            return "fine"
        gate.arrived()
        while how == "loops":
            time.sleep(0.01)
        if how == "crashes":
            os._exit(3)
        time.sleep(99)

    return in_thread


def beside_a_neighbour(task, how, **options):
    return group(task.s("neighbour"), task.s(how).set(**options)).delay()


def assert_undisturbed(neighbour, gate):
    gate.open()
    assert (neighbour.get(60), len(gate.arrivals())) == ("fine", 1)


@pytest.mark.parametrize(
    ("kind", "how"),
    [("on_loop", "waits"), ("on_loop", "blocks"), ("on_loop", "blocks in a child"), ("in_thread", "loops")],
)
@pytest.mark.parametrize("limit", ["time_limit", "soft_time_limit"])
def test_a_time_limit_ends_only_its_own_step(request, gate, kind, how, limit):
    neighbour, slow = beside_a_neighbour(request.getfixturevalue(kind), how, **{limit: 0.15})
    with pytest.raises(TimeLimitExceeded if limit == "time_limit" else SoftTimeLimitExceeded, match=r"0\.15 s"):
        slow.get(60)
    assert_undisturbed(neighbour, gate)


@pytest.mark.parametrize(("kind", "how"), [("on_loop", "waits"), ("on_loop", "blocks"), ("in_thread", "loops")])
def test_terminating_a_step_ends_only_that_one(request, gate, log, kind, how):
    neighbour, slow = beside_a_neighbour(request.getfixturevalue(kind), how)
    eventually(lambda: how in log.lines() and gate.arrivals())
    slow.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        slow.get(60)
    assert_undisturbed(neighbour, gate)


@pytest.mark.parametrize(("kind", "how"), [("on_loop", "refuses"), ("in_thread", "sleeps")])
def test_a_step_that_cannot_be_stopped_fails_and_its_process_ends_after_its_neighbours(request, app, gate, kind, how):
    neighbour, stuck = beside_a_neighbour(request.getfixturevalue(kind), how, time_limit=0.1)
    with pytest.raises(TimeLimitExceeded):
        stuck.get(60)
    [process] = gate.arrivals()
    assert app.task(lambda: os.getpid()).delay().get(60) != process
    assert_undisturbed(neighbour, gate)
    eventually(lambda: not is_running(process))


def test_time_in_which_another_step_blocks_the_loop_does_not_count(app, gate, on_loop):
    neighbour, slow = group(on_loop.s("neighbour").set(time_limit=1), on_loop.s("blocks").set(time_limit=1.3)).delay()
    assert isinstance(slow.get(60, propagate=False), TimeLimitExceeded)
    assert_undisturbed(neighbour, gate)


def test_time_in_which_a_joining_task_is_loaded_does_not_count(app, gate, on_loop):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1,)

    model = SlowToLoad()

    @app.task(concurrency=2)
    async def joining():
        gate.open()
        return model, os.getpid()

    run = group(on_loop.s("neighbour").set(time_limit=0.95), joining.s()).delay()
    assert run.get(60) == ["fine", (None, *gate.arrivals())]


def test_a_step_that_holds_the_interpreter_past_its_limit_is_killed_and_its_neighbours_run_again(on_loop, gate):
    neighbour, stuck = beside_a_neighbour(on_loop, "holds the interpreter", time_limit=0.2)
    with pytest.raises(TimeLimitExceeded):
        stuck.get(60)
    gate.open()
    assert (neighbour.get(60), neighbour.attempts) == ("fine", [])


def test_an_exit_inside_a_step_fails_only_that_step(on_loop, gate):
    neighbour, leaving = beside_a_neighbour(on_loop, "exits in a child")
    assert leaving.get(60, propagate=False) and leaving.failed()
    assert_undisturbed(neighbour, gate)


@pytest.mark.parametrize("kind", ["on_loop", "in_thread"])
def test_only_the_step_that_kills_its_executor_is_blamed(request, gate, log, kind):
    neighbour, guilty = beside_a_neighbour(request.getfixturevalue(kind), "crashes")
    gate.arrived(2)
    gate.open()
    with pytest.raises(WorkerLostError, match="3 times"):
        guilty.get(60)
    assert (neighbour.get(60), neighbour.attempts) == ("fine", [])


def test_steps_whose_executor_was_killed_from_outside_run_side_by_side_again(in_thread, gate):
    run = in_thread.each(["neighbour"] * 3).delay()
    os.kill(gate.arrived(3)[0], signal.SIGKILL)
    gate.arrived(6)
    gate.open()
    assert run.get(60) == ["fine"] * 3
