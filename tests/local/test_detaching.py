"""Detached runs of scripts and of apps that are closed, and the command line's part in them."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from nbtasks.exceptions import ConfigurationError, RunInterruptedError
from nbtasks.store.records import RESERVED
from tests.remote.thread_pool import PoolTask
from tests.support import ROOT, Gate, eventually, is_running, run_script
from tests.support.tasks import add, gated

SCRIPT = """
from nbtasks import App
from tests.support import Gate

app = App("night", worker_concurrency=1)
FACTOR = 7

@app.task
def held(x, gate):
    Gate(gate).wait()
    return FACTOR * x

held.apply_async((6, {gate!r}), detach=True, name="sweep")
"""


def command(folder, *words, code=0):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "NBTASKS_HOME": f"{folder}/home"}
    environment["NBTASKS_WORKER_CONCURRENCY"] = "1"
    words = [sys.executable, "-m", "nbtasks", "--app-name", "night", *words]
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=90)
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


def workers_at(gate, arrival):
    executor = gate.arrived(arrival)[-1]
    return [psutil.Process(executor).ppid(), executor]


def all_end(pids):
    eventually(lambda: not any(map(is_running, pids)), 30)


def test_a_script_leaves_a_detached_run_that_the_command_line_cancels_resumes_and_reads(tmp_path, gate):
    done = run_script(tmp_path, SCRIPT.format(gate=gate.path))  # this also waits until its pipes are closed
    assert (done.returncode, done.stderr) == (0, "")
    workers = workers_at(gate, 1)
    [run] = json.loads(command(tmp_path, "runs", "--name", "sw*", "--state", "running", "--json"))
    assert (run["name"], run["state"], run["kept"], run["detached"]) == ("sweep", "STARTED", True, True)
    command(tmp_path, "control", "revoke", "sweep", "--terminate")
    all_end(workers)

    assert command(tmp_path, "resume", "sweep") == f"{run['id']}\n"
    workers = workers_at(gate, 2)
    gate.open()
    assert command(tmp_path, "result", "sweep") == "42\n"
    all_end(workers)
    assert "is no longer kept" in command(tmp_path, "keep", "sweep", "--undo")
    assert "Deleted 1 run and 1 unused store" in command(tmp_path, "clean", "--older", "0")
    assert json.loads(command(tmp_path, "disk", "--json")) == []


def test_a_detached_run_is_running_for_as_long_as_its_supervisor_lives_and_then_interrupted(make_app, gate):
    app = make_app(worker_concurrency=1)
    run = gated.apply_async((5, gate.path), detach=True)
    supervisor, executor = workers_at(gate, 1)
    app.close()
    os.kill(supervisor, signal.SIGSTOP)  # as in a laptop's sleep, no heartbeat speaks for it
    try:
        store = app._engine.connection.store
        store.retire(store.workers()[0].id)
        assert run.state == "STARTED"
    finally:
        os.kill(supervisor, signal.SIGKILL)  # as in a power cut
    eventually(lambda: not psutil.pid_exists(supervisor))  # and is no zombie of this process
    with pytest.raises(RunInterruptedError):
        run.get(60)

    run.resume()
    workers = workers_at(gate, 2)
    app.close()  # it is still detached
    gate.open()
    assert run.get(60) == 5
    all_end([executor, *workers])


def test_what_a_step_sent_before_its_run_was_detached_goes_on_too(make_app, gate, tmp_path):
    app, other = make_app(worker_concurrency=1), Gate(tmp_path / "other")

    @app.task
    def parent(path):
        return gated.delay(1, path)

    run = parent.delay(gate.path)
    child = run.get(60)
    workers = workers_at(gate, 1)
    unrelated = gated.delay(2, other.path)
    run.detach()
    app.close()
    assert (child.state, unrelated.state) == ("STARTED", "INTERRUPTED")
    run.forget()
    gate.open()
    assert child.get(60) == 1
    all_end(workers)
    assert other.arrivals() == []


def test_a_run_with_steps_that_only_its_sender_hands_over_is_not_detached(app):
    flow = add.s(1, 2) | PoolTask("echo", RESERVED + "pool").s()
    with pytest.raises(ConfigurationError, match="cannot be detached"):
        flow.apply_async(detach=True)
    run = flow.apply_async(countdown=100)
    with pytest.raises(ConfigurationError, match="cannot be detached"):
        run.detach()
    run.revoke()


def test_a_detached_run_that_comes_to_such_a_step_is_interrupted_there(make_app, gate):
    app = make_app(worker_concurrency=1)

    @app.task(bind=True)
    def hand_on(self, x):
        from tests.remote.thread_pool import PoolTask

        return self.replace(PoolTask("echo", RESERVED + "pool").s(x))

    run = (gated.s(1, gate.path) | hand_on.s()).apply_async(detach=True)
    workers = workers_at(gate, 1)
    app.close()
    gate.open()
    all_end(workers)
    assert run.state == "INTERRUPTED"


def test_a_detached_run_does_not_outlive_the_pytest_fixture(gate, request):
    workers = []
    request.addfinalizer(lambda: all_end(workers))  # after the fixture's own end, and before the gate opens
    request.getfixturevalue("nbtasks_app")
    gated.apply_async((1, gate.path), detach=True)
    workers += workers_at(gate, 1)
