"""Shared steps with each store and broker, and their workers' ends."""

import asyncio
import os
import time

import psutil
import pytest

from nbtasks import group, progress, record
from nbtasks.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from tests.support import Gate, eventually, is_running
from tests.worker.sharing.waiting import passing

SECRET = "for tasks that travel by value"


def test_each_step_keeps_what_is_its_own_while_others_are_pruned_stopped_and_lost(fleet, gate):
    fleet.settings["secret"] = SECRET
    fleet.worker()
    app = fleet.app()

    def begin(task, how):
        print(how)
        record(how=how)
        next(progress(range(len(how))))
        if how == "retries" and not task.request.retries:
            raise task.retry(countdown=0)

    @app.task(bind=True, concurrency=9, rate_limit="200/s")
    async def on_loop(self, how):
        begin(self, how)
        if how == "crashes":
            os._exit(3)
        await passing(gate)
        return self.request.id

    @app.task(bind=True, concurrency=9, threads=True)
    def in_thread(self, how):
        begin(self, how)
        gate.wait()
        return self.request.id

    for task in on_loop, in_thread:  # the executor now knows that both share
        assert task.apply_async(["first"], expires=0).get(60, propagate=False)
    members = [task.s(how) for how in ("stays", "retries", "pruned", "stopped") for task in (on_loop, in_thread)]
    run = list(group(members).delay())
    [process] = set(gate.arrived(8))
    eventually(lambda: [step.output for step in run[:4]] == ["stays\n"] * 2 + ["retries\n" * 2] * 2)
    eventually(lambda: [step.state for step in run] == ["PROGRESS"] * 8)
    assert [step.info["total"] for step in run[:4]] == [5, 5, 7, 7]
    for task in on_loop, in_thread:
        with pytest.raises(TimeLimitExceeded):
            task.apply_async(["late"], time_limit=0.05).get(60)
    assert run[4].prune() and run[5].prune()
    for step in run[6:]:
        step.revoke(terminate=True)
        with pytest.raises(TaskRevokedError):
            step.get(60)
    assert is_running(process) and [step.state for step in run[:4]] == ["PROGRESS"] * 4

    guilty = on_loop.delay("crashes")
    eventually(lambda: not is_running(process))
    gate.open()
    with pytest.raises(WorkerLostError, match="3 times"):
        guilty.get(60)
    assert [step.get(60) for step in run[:4]] == [step.id for step in run[:4]]
    assert [len(step.attempts) for step in run[:4]] == [0, 0, 1, 1]
    assert [step.metrics()["how"].tolist() for step in run[4:]] == [["pruned"]] * 2 + [["stopped"]] * 2


def test_a_worker_that_exits_when_idle_counts_short_shared_steps_as_work(make_fleet):
    fleet = make_fleet("sqlite", secret=SECRET)
    app = fleet.app()

    @app.task(concurrency=9)
    async def quick():
        await asyncio.sleep(0)

    first = quick.delay()
    worker = fleet.worker("--exit-when-idle", "1")
    first.get(60)
    until = time.monotonic() + 2
    while time.monotonic() < until:
        last_sent = time.monotonic()
        quick.delay().get(10)
        time.sleep(0.2)
    assert worker.wait() == 0
    assert time.monotonic() - last_sent >= 1


def test_a_senders_shared_steps_stop_with_it_and_its_detached_ones_beside_them_go_on(make_app, gate, tmp_path):
    app, never = make_app(worker_concurrency=1), Gate(tmp_path / "never")

    @app.task(concurrency=9, acks_late=False)
    async def once(gate):
        await passing(gate)
        return "done"

    @app.task(concurrency=9)
    async def wait(gate):
        await passing(gate)
        return "done"

    assert wait.apply_async([never], expires=0).get(60, propagate=False)  # the executor now knows that it shares
    detached = once.each([gate] * 2).apply_async(detach=True)
    gate.arrived(2)
    others, only_once = wait.each([never] * 2).delay(), once.delay(never)
    [executor] = set(gate.arrivals() + never.arrived(3))
    supervisor = psutil.Process(executor).ppid()
    app.close()
    store = app._engine.connection.store
    eventually(lambda: sum(len(lease.claims) for lease in store.leases()) == 2)
    assert (detached[0].state, others.state, type(only_once.result)) == ("STARTED", "INTERRUPTED", WorkerLostError)
    gate.open()
    assert (detached.get(60), len(gate.arrivals()), len(never.arrivals())) == (["done"] * 2, 2, 3)
    eventually(lambda: not is_running(supervisor))
    never.open()
    others.resume()
    assert others.get(60) == ["done"] * 2
