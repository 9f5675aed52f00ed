"""Senders that are interrupted at any point, or fork."""

import contextvars
import itertools
import os
import signal
import sys
import threading

import pytest

from nbtasks import group
from nbtasks.runs.compiler import Compiler
from tests.store.inspecting import connect
from tests.support import eventually
from tests.support.servers import RedisServer, shared
from tests.support.tasks import add, gated, xsum
from tests.support.workers import Fleet


def interrupted(point, action):
    """Send SIGINT at the nth place where Python looks for signals. The exception is returned, so that its frames
    stay alive as they do in a notebook. None if the action has fewer places."""
    left = point

    def count(frame, event, function):
        nonlocal left
        if event in ("call", "c_return") and (left := left - 1) < 0:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        action()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return left < 0 or None  # Python drops one that lands in a finalizer


def at_every_point(action, stride=1, least=20):
    for point in itertools.count(0, stride):
        if (interrupt := interrupted(point, action)) is None:
            assert point > least
            return
        yield interrupt


def chord():
    return group(add.s(1, 2), add.s(3, 4)) | xsum.s()


def check_whole(app):
    assert {run.get(60) for run in app.runs(10_000)} == {10}


pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def test_an_interrupted_send_leaves_the_store_unlocked_and_its_run_whole_or_absent(make_app):
    app, canvas = make_app(), chord()
    canvas.delay().get(60)
    with connect(app._engine.address.folder) as other:
        for _ in at_every_point(canvas.delay):
            other.execute("BEGIN IMMEDIATE; ROLLBACK")
    check_whole(app)


@pytest.mark.parametrize("name", ["a direct call", "a node's repr", "compiling"])
def test_an_interrupt_leaves_no_context_variable_set(app, name):
    def variables():
        return {variable.name: value for variable, value in contextvars.copy_context().items() if value}

    node, connection = add.lazy(add.lazy(1, 2), 3), app._engine.connection
    action = {
        "a direct call": lambda: add(1, 2),
        "a node's repr": lambda: repr(node),
        "compiling": lambda: Compiler(app.tasks, app.router, app.conf, connection.packer()).plan(add.s(1, 2)),
    }[name]
    action()  # or all that is done only once would be interrupted too
    before = variables()
    for _ in at_every_point(action, least=5):
        assert variables() == before


def test_an_interrupted_send_still_tells_the_workers_of_a_changed_environment(make_app, monkeypatch):
    app = make_app()
    read = app.task(lambda: os.environ["ROUND"], name="read")
    monkeypatch.setenv("ROUND", "first")
    assert read.delay().get(60) == "first"
    monkeypatch.setenv("ROUND", "second")
    for number, _ in enumerate(at_every_point(app._engine.connection.pool.environment_token, 7)):
        assert read.delay().get(60) == os.environ["ROUND"]
        monkeypatch.setenv("ROUND", str(number))


def test_an_interrupt_while_the_workers_start_leaves_one_working_set(make_app):
    app = make_app(worker_concurrency=1)
    chord().delay().get(60)
    workers = app._engine.connection.pool
    workers.stop()
    for _ in at_every_point(workers.keep_running, 150):
        assert chord().delay().get(60) == 10
        assert len(app._engine.connection.store.workers()) == 1
        workers.stop()


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_after_an_interrupted_send_or_wait_the_next_gets_its_own_answer(kind, tmp_path):
    with Fleet(kind, tmp_path, redis=shared(RedisServer) if kind == "redis" else None) as fleet:
        fleet.app()
        fleet.worker("-l", "warning")
        assert add.delay(0, 0).get(60) == 0
        for number, _ in enumerate(at_every_point(lambda: add.delay(-1, -1).get(60))):
            assert add.delay(number, 1).get(60) == number + 1


def in_a_fork(action):
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_sender_waits_and_sends_without_disturbing_its_parent(make_app, gate):
    app = make_app()
    run = gated.delay(1, gate.path)
    gate.arrived()
    supervisor = app._engine.connection.pool.process

    def child():
        with pytest.raises(TimeoutError):
            run.get(0.01)
        assert add.delay(1, 2).get(60) == 3
        threading.Timer(0.05, gate.open).start()
        assert run.get(60) == 1
        app.close()

    assert exit_code(in_a_fork(child)) == 0
    assert (run.get(60), add.delay(2, 2).get(60), len(gate.arrivals())) == (1, 4, 1)
    assert app._engine.connection.pool.process is supervisor
    eventually(lambda: len(app._engine.connection.store.workers()) == 1)


def test_an_interrupt_while_a_new_store_is_made_leaves_it_usable(make_app, tmp_path):
    apps = []

    def connect():
        return apps[-1]._engine.connection

    for point in itertools.count(0, 11):
        apps.append(make_app(home=tmp_path / str(point)))
        if not (interrupt := interrupted(point, connect)):
            break
        connect().store.put_entry("notes", "a", b"1")
        assert connect().store.entries("notes") == {"a": b"1"}, interrupt
        apps.pop().close()
    assert point > 100
