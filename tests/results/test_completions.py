import concurrent.futures
import os
import threading

import pytest

from nbtasks import as_completed, group
from nbtasks.exceptions import BlockingInTaskError, RunInterruptedError, TimeoutError
from nbtasks.results.completions import OLDEST
from tests.support import Gate
from tests.support.tasks import add, fail, gated


def test_handles_of_many_runs_come_as_they_end_with_their_arguments(app, gate):
    @app.task
    def work(number, slow=False):
        if slow:
            gate.wait()
        return 10 // number

    slow, quick, failing = work.delay(1, slow=True), work.delay(2), work.delay(0)
    handles = as_completed([slow, quick, failing, quick], 60)
    assert next(handles) is quick
    assert next(handles) is failing
    assert failing.failed()
    gate.open()
    assert [(it.args, it.kwargs, it.get()) for it in handles] == [((1,), {"slow": True}, 10)]


def test_a_group_gives_its_members_and_those_that_they_add(app, gate):
    @app.task(bind=True)
    def work(self, number):
        if number == 0:
            gate.wait()
        if number == 2:
            self.add_to_chord(work.s(9))
        return number

    run = work.each([0, 1, 2]).delay()
    handles = as_completed(run, 60)
    assert [next(handles).get() for _ in range(3)] == [1, 2, 9]
    gate.open()
    assert [handle.args for handle in handles] == [(0,)]
    assert sorted(handle.get() for handle in as_completed(run, 0)) == [0, 1, 2, 9]
    assert (run.args, run.kwargs) == ((), {})
    assert list(as_completed(group([]).delay())) == list(as_completed([])) == []


def test_a_young_run_is_seen_behind_many_old_ones_and_a_timeout_counts_those(app, gate):
    wait = app.task(Gate.wait)
    old = [wait.apply_async((gate,), countdown="1h") for _ in range(2 * OLDEST)]
    young = wait.delay(gate)
    handles = as_completed([*old, young], 60)
    gate.open()
    assert next(handles) is young
    with pytest.raises(TimeoutError, match=f"{len(old)} handles have not finished"):
        list(as_completed([*old, young], 0.05))
    for handle in old:
        handle.revoke()
    old[0].forget()
    assert set(handles) == set(old)


def test_the_reads_grow_in_step_with_the_handles(app, monkeypatch):
    task, store, read = app.task(abs), app._engine.connection.store, []
    records = store.records
    handles = [*task.each(range(300)).delay(), *(task.delay(number) for number in range(100))]
    monkeypatch.setattr(store, "records", lambda run, numbers: read.extend(numbers) or records(run, numbers))
    assert len(list(as_completed(handles, 60))) == len(handles)
    assert len(read) <= 3 * len(handles)


def test_handles_may_be_in_different_stores_and_one_that_is_interrupted_raises(app, make_app, gate):
    other = make_app(worker_concurrency=1)
    stuck = other.task(Gate.wait).delay(gate)
    done = app.task(os.getpid).delay()
    handles = as_completed([stuck, done], 60)
    assert next(handles) is done
    other.close()
    with pytest.raises(RunInterruptedError):
        next(handles)


def test_what_cannot_be_waited_for_is_refused_at_the_call(app):
    with pytest.raises(TypeError, match="a list of handles"):
        as_completed(app.task(abs).delay(1))
    with pytest.raises(TypeError, match=r"use concurrent\.futures\.as_completed"):
        as_completed([concurrent.futures.Future()])
    inner = app.task(abs)
    with pytest.raises(BlockingInTaskError):
        app.task(lambda: as_completed([inner.delay(1)])).delay().get(60)


def test_an_each_gives_its_members_once_they_are_made_or_else_itself(app, gate):
    members = as_completed(add.each(gated.lazy([1, 2], gate.path), y=10).delay(), 60)
    threading.Thread(target=lambda: (gate.arrived(), gate.open())).start()
    assert sorted((handle.args, handle.get()) for handle in members) == [((1,), 11), ((2,), 12)]
    without_a_list = add.each(fail.lazy(), y=10).delay()
    assert list(as_completed(without_a_list, 60)) == [without_a_list] and without_a_list.failed()
