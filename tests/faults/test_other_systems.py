"""Workers whose Python has only the calls that macOS or Windows has."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from nbtasks.exceptions import TimeLimitExceeded, WorkerLostError
from tests.faults import other_systems
from tests.support import ended, eventually, is_running


@pytest.fixture(params=["macOS", "Windows"])
def app(request, make_app, tmp_path, monkeypatch):
    shutil.copy(other_systems.__file__, tmp_path / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PRETENDED_SYSTEM", request.param)
    app = make_app()
    calls = app.task(lambda: (hasattr(os, "sched_getaffinity"), hasattr(os, "killpg")), name="calls")
    assert calls.delay().get(60) == (False, request.param == "macOS")
    return app


def test_each_step_keeps_its_own_output_however_long(app):
    app.conf.max_output_size = 2000
    long = app.task(lambda _: print("a" * 1000 + "b" * 20_000_000 + "c" * 999))
    expected = "a" * 1000 + "\n[… 20,000,000 bytes of output left out …]\n" + "c" * 999 + "\n"
    assert [member.output for member in ended(long.each(range(3)).delay())] == [expected] * 3
    run = ended(app.task(print).each(range(300)).delay())
    assert [member.output for member in run] == [f"{number}\n" for number in range(300)]


def test_a_slow_step_in_a_batch_holds_up_no_other(app, gate):
    run = app.task(lambda number: gate.wait() if number == 700 else number).each(range(1000)).delay()
    eventually(lambda: run.completed_count() == 999)
    gate.open()
    assert (run.get(60)[699:702], len(gate.arrivals())) == ([699, None, 701], 1)


def test_a_time_limit_ends_a_step(app):
    with pytest.raises(TimeLimitExceeded):
        app.task(time.sleep).s(100).set(time_limit=0.1).delay().get(60)


def test_only_the_step_that_kills_its_executor_is_blamed_and_its_last_words_are_kept(app, log):
    @app.task(acks_late=True)
    def step(number):
        log.add(number)
        print(f"step {number}")
        return os._exit(1) if number == 400 else number

    run = step.each(range(500)).delay()
    values = run.get(60, propagate=False)
    assert isinstance(values.pop(400), WorkerLostError)
    assert sorted(map(int, log.lines())) == sorted([*values, 400, 400, 400])
    assert run.results[400].output == "step 400\n" * 3


@pytest.mark.parametrize("killed", ["executor", "supervisor"])
def test_a_steps_children_end_with_a_process_that_is_killed(app, gate, log, killed):
    @app.task(acks_late=False)
    def parent():
        log.add(subprocess.Popen(["sleep", "100"]).pid)
        gate.wait()

    parent.delay()
    [executor] = gate.arrived()
    [child] = map(int, log.lines())
    os.kill(executor if killed == "executor" else app._engine.connection.pool.process.pid, signal.SIGKILL)
    eventually(lambda: not is_running(executor) and not is_running(child))
