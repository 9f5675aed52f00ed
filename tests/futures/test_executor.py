import asyncio
import concurrent.futures
import functools
import itertools
import os
import queue
import re
import threading

import pytest

from nbtasks import as_completed
from nbtasks.exceptions import (
    BlockingInTaskError,
    CanvasError,
    EncodeError,
    RunInterruptedError,
    TimeLimitExceeded,
    TrustError,
)
from tests.support import eventually, in_cell, run_script
from tests.support.kernels import Kernel


def run_of(future):
    return future.handle._reference.place.run


def occupy(pool, gate):
    """Give both workers a call that waits."""
    futures = []
    for count in (1, 2):
        futures.append(pool.submit(lambda: gate.wait() or "through"))
        gate.arrived(count)
    return futures


def test_any_callable_gives_a_real_future_and_all_are_one_run(either):
    before = either.runs(1)
    with either.executor() as pool:
        first = pool.submit(pow, 2, 3)
        assert first.result(60) == 8  # the run has ended, and goes on
        futures = [
            first,
            pool.submit(lambda fn, self: fn + self, fn=1, self=2),
            pool.submit(functools.partial(int, base=2), "11"),
            pool.submit("a-b".split, "-"),
            pool.submit(either.task(abs), -4),
        ]
        assert concurrent.futures.wait(futures, 60).not_done == set()
        assert set(concurrent.futures.as_completed(futures)) == set(futures)
    assert isinstance(pool, concurrent.futures.Executor)
    run, *earlier = either.runs(2)
    assert earlier == list(before)
    assert run.get(60) == [future.result() for future in futures] == [8, 3, 3, ["a", "b"], 4]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_a_failure_is_its_futures_alone(app):
    with app.executor() as pool:
        failed, unfit = pool.submit(divmod, 1, 0), pool.submit(lambda: 1, 2)
        assert concurrent.futures.wait([failed], 60, concurrent.futures.FIRST_EXCEPTION).done == {failed}
        with pytest.raises(EncodeError, match="lock"):
            pool.submit(id, threading.Lock())
        with pytest.raises(TypeError, match="takes a function"):
            pool.submit(3)
        later = pool.submit(abs, -1)
    assert (type(failed.exception()), type(unfit.exception()), later.result()) == (ZeroDivisionError, TypeError, 1)
    assert run_of(later) == run_of(failed)


def test_a_cells_function_has_its_globals_as_they_were_at_each_submit(app, monkeypatch):
    cell = in_cell(app, "seen = [1]\ndef look():\n    seen.append(0)\n    return seen", monkeypatch)
    with app.executor() as pool:
        futures = [pool.submit(cell.look) for _ in range(3)]
        cell.seen.append(2)
        futures.append(pool.submit(cell.look))
    assert [future.result() for future in futures] == [[1, 0]] * 3 + [[1, 2, 0]]


def test_a_call_sees_the_environment_of_its_own_submit(app, monkeypatch):
    with app.executor() as pool:
        before = pool.submit(os.getenv, "SHADE")
        monkeypatch.setenv("SHADE", "teal")
        after = pool.submit(os.getenv, "SHADE")
    assert (before.result(), after.result()) == (None, "teal")


def test_a_later_call_can_send_a_task_by_name_as_it_is_defined_by_then(app):
    @app.task(bind=True)
    def hand_over(self):
        return self.replace(app.signature("greeting"))

    with app.executor() as pool:
        futures = [pool.submit(abs, 0)]
        for word in ("hello", "goodbye"):
            app.task(lambda word=word: word, name="greeting")
            futures.append(pool.submit(hand_over))
    assert [future.result() for future in futures] == [0, "hello", "goodbye"]
    assert len(set(map(run_of, futures))) == 1


def test_the_apps_settings_for_results_do_not_change_a_functions_value(app):
    app.conf.update(task_ignore_result=True, task_serializer="json")
    with app.executor() as pool:
        assert pool.submit(range, 3).result(60) == range(3)


def test_map_keeps_the_order_and_goes_on_in_another_run_at_the_limit(app):
    app.conf.max_steps = 450
    with app.executor() as pool:
        assert list(pool.map(pow, range(700), itertools.repeat(2), timeout=60)) == [n * n for n in range(700)]
        assert list(itertools.islice(pool.map(abs, itertools.count(), buffersize=2), 5)) == [0, 1, 2, 3, 4]


def test_a_map_that_times_out_cancels_what_has_not_started(app, gate, log):
    with app.executor() as pool:
        occupy(pool, gate)
        with pytest.raises(TimeoutError):
            next(pool.map(log.add, "abc", timeout=0.05))
        gate.open()
    assert log.lines() == []


def test_only_a_call_that_has_not_started_is_cancelled(app, gate, log):
    pool, told = app.executor(), []
    running = occupy(pool, gate)
    one, other = pool.submit(log.add, 1), pool.submit(log.add, 2)
    one.add_done_callback(told.append)
    assert (running[0].running(), running[0].cancel(), one.running(), one.cancel()) == (True, False, False, True)
    assert concurrent.futures.wait([one], 60).done == {one}
    pool.shutdown(wait=False, cancel_futures=True)
    assert other.cancelled()
    gate.open()
    pool.shutdown()
    assert ([future.result(0) for future in running], log.lines(), told) == (["through"] * 2, [], [one])


def test_callbacks_threads_and_an_event_loop_can_all_submit(app):
    results = queue.SimpleQueue()

    def again(future):
        pool.submit(abs, future.result() - 10).add_done_callback(lambda it: results.put(it.result()))

    async def from_a_loop():
        return await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(pool, abs, -n) for n in range(3)))

    with app.executor() as pool, concurrent.futures.ThreadPoolExecutor(4) as threads:
        pool.submit(abs, -1).add_done_callback(again)
        assert results.get(timeout=60) == 9
        assert asyncio.run(from_a_loop()) == [0, 1, 2]
        assert list(threads.map(lambda n: pool.submit(abs, -n).result(60), range(40))) == list(range(40))
    assert len(app.runs(1)[0]) == 45


def test_cancelling_or_forgetting_the_run_leaves_the_executor_usable(app, gate):
    with app.executor() as pool:
        futures = [*occupy(pool, gate), pool.submit(abs, 1)]
        app.runs(1)[0].revoke(terminate=True)
        assert concurrent.futures.wait(futures, 60).not_done == set()
        assert all(future.cancelled() for future in futures)
        assert pool.submit(abs, -2).result(60) == 2
        eventually(app.runs(1)[0].ready)
        app.runs(1)[0].forget()
        assert pool.submit(abs, -3).result(60) == 3


def test_an_interrupt_stops_the_calls_and_a_time_limit_stops_one(app, gate):
    with pytest.raises(KeyboardInterrupt), app.executor() as pool:
        futures = occupy(pool, gate)
        raise KeyboardInterrupt
    eventually(lambda: all(future.cancelled() for future in futures))
    with app.executor(time_limit=0.1) as pool:
        assert isinstance(pool.submit(gate.wait).exception(60), TimeLimitExceeded)


def test_when_the_workers_go_the_futures_fail_and_the_run_can_be_resumed(make_app, gate):
    app = make_app(worker_concurrency=1)
    pool = app.executor()
    futures = [pool.submit(gate.wait), pool.submit(abs, -1)]
    gate.arrived()
    app.close()
    assert [type(future.exception(60)) for future in futures] == [RunInterruptedError] * 2
    gate.open()
    assert app.runs(1)[0].resume().get(60) == [None, 1]


def test_a_task_may_not_wait_on_its_own_workers(app):
    with pytest.raises(BlockingInTaskError, match="ThreadPoolExecutor"):
        app.task(lambda: app.executor().submit(abs, 1)).delay().get(60)


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_a_fleet_serves_an_executor_that_has_the_secret(make_fleet, kind):
    fleet = make_fleet(kind, secret="a secret that is long enough")
    fleet.worker("-Q", "heavy", app=None)
    app = fleet.app()
    with app.executor(queue="heavy") as pool:
        assert [pool.submit(lambda n: bytes(n), n).result(60) for n in (1, 70_000)] == [bytes(1), bytes(70_000)]
        futures = [pool.submit(abs, -n) for n in range(5)]
        assert sorted(it.get() for it in as_completed([it.handle for it in futures], 60)) == list(range(5))
    assert [len(run) for run in app.runs()] == [7]
    with pytest.raises(TrustError, match="needs a secret"):
        fleet.app(secret=None).executor().submit(abs, 1)


def test_a_script_waits_for_its_callbacks_and_has_joblibs_backend_without_importing_joblib(tmp_path):
    done = run_script(
        tmp_path,
        "import sys, nbtasks\n"
        "app = nbtasks.App(worker_concurrency=1)\n"
        "print('joblib' in sys.modules)\n"
        "import joblib\n"
        "print(joblib.Parallel(backend='nbtasks')(joblib.delayed(abs)(-n) for n in range(2)))\n"
        "endless = joblib.Parallel(backend='nbtasks', return_as='generator')(\n"
        "    joblib.delayed(abs)(n) for n in iter(int, 1))\n"
        "app.executor().submit(abs, -3).add_done_callback(lambda future: print(future.result()))\n",
    )
    assert (done.stdout, done.returncode) == ("False\n[0, 1]\n3\n", 0), done.stderr


def test_a_cell_shows_the_output_and_the_view_and_its_cancel_button_stops_the_calls(tmp_path):
    with Kernel(tmp_path, NBTASKS_WORKER_CONCURRENCY="2") as kernel:
        kernel.run("import joblib, time\n%load_ext nbtasks\ndef nap(seconds): time.sleep(seconds)")
        assert "hello" in kernel.run("with app.executor() as pool: pool.submit(print, 'hello')").stdout
        for code, error in [
            ("with app.executor() as pool: list(pool.map(nap, [0, 600]))", "CancelledError"),
            ("joblib.Parallel(backend='nbtasks')(joblib.delayed(nap)(n) for n in [0, 600])", "TaskRevokedError"),
        ]:
            cell = kernel.start(code)
            kernel.until(lambda cell=cell: "nap(600)" in kernel.live(cell))
            run = re.search(r"[0-9a-f-]{36}", kernel.widget(cell, _model_name="AnyModel")["status"]["fetchLine"])[0]
            kernel.request(cell, {"do": "cancel", "run": run})
            kernel.until(lambda cell=cell: cell.done)
            assert cell.error["ename"] == error
        assert kernel.value("(len(app.runs()), as_completed.__name__)") == "(3, 'as_completed')"


def test_a_node_is_refused_as_an_argument_and_the_executor_goes_on(app):
    node = app.task(abs).lazy(-1)
    with app.executor() as pool:
        for _ in "first call", "later call":
            with pytest.raises(CanvasError, match="cannot take a node"):
                pool.map(abs, [-1, node])
            assert pool.submit(abs, -2).result(60) == 2
