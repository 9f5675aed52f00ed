"""Workers whose own machine turns against them."""

import contextlib
import glob
import os
import shutil
import signal
import time

import psutil
import pytest

from nbtasks import group
from nbtasks.core import plan
from nbtasks.exceptions import WorkerLostError
from tests.faults.bad_tasks import hold_the_gil, mostly_tiny
from tests.faults.ground import family, send
from tests.faults.rigging import Disk
from tests.store.inspecting import connect
from tests.support import eventually, is_running
from tests.support.servers import RedisServer, shared
from tests.support.tasks import add, gated
from tests.support.workers import Fleet


def outlives_its_executor():
    run = group(map(mostly_tiny.s, [*range(100), "os_exit"])).delay()
    *values, lost = run.get(60, propagate=False)
    return values == [*range(100)] and isinstance(lost, WorkerLostError)


def test_workers_go_on_when_their_temporary_folder_is_cleaned_away(make_app, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    make_app()
    assert add.delay(1, 2).get(60) == 3
    shutil.rmtree(temporary)
    assert outlives_its_executor()


def test_a_workers_files_have_no_names_that_a_kill_could_leave_behind(make_app):
    app = make_app()
    executor = app.task(os.getpid).delay().get(60)
    for pid in executor, app._engine.connection.pool.process.pid:
        targets = [os.path.realpath(link) for link in glob.glob(f"/proc/{pid}/fd/*")]
        shared_files = [target for target in targets if "nbtasks-worker-" in target]
        assert shared_files and all(target.endswith("(deleted)") for target in shared_files)


def test_workers_go_on_when_their_temporary_folder_is_full(tmp_path, monkeypatch):
    with contextlib.closing(Disk(tmp_path / "tmp", 1)) as disk:
        if not disk.is_mounted:
            pytest.skip("this user cannot mount a file system")
        monkeypatch.setenv("TMPDIR", str(disk.folder))
        with Fleet("redis", tmp_path, redis=shared(RedisServer), secret="s") as fleet:
            app = fleet.app()
            fleet.worker()
            assert add.delay(1, 2).get(60) == 3
            with disk.full():
                assert outlives_its_executor()
                assert app.task(lambda data: len(data), name="size").delay(bytes(17 << 20)).get(60) == 17 << 20
                talker = app.task(lambda: print("unheard") or 1, name="talk").delay()
                assert talker.get(60) == 1 and "temporary folder is full" in talker.output


def test_a_detached_run_goes_on_though_the_disk_was_full_as_its_sender_ended(make_app, tmp_path, gate):
    with contextlib.closing(Disk(tmp_path / "disk", 8)) as disk:
        if not disk.is_mounted:
            pytest.skip("this user cannot mount a file system")
        app = make_app(home=disk.folder / "home", worker_concurrency=1)
        add.apply_async([1, 2], countdown=3600)  # to interrupt this one takes a write
        run = gated.apply_async([5, gate.path], detach=True)
        [executor] = gate.arrived()
        with connect(app._engine.address.folder) as database:  # so that the very next change needs room
            database.set_busy_timeout(10_000)
            database.execute("PRAGMA wal_checkpoint(truncate)").fetchall()
        with disk.full():
            app._engine.connection.pool.stop()
        gate.open()
        assert (run.get(60), gate.arrivals()) == (5, [executor])
        eventually(lambda: not is_running(executor))
        app.close()  # before its disk goes


@pytest.fixture
def at_start(tmp_path, monkeypatch):
    """Sets code that each new Python process runs first. `command` is its command line."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return lambda code: (tmp_path / "sitecustomize.py").write_text(
        f"import os, sys\ncommand = sys.orig_argv[4]\n{code}"
    )


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("os._exit(7)", "exited with code 7"),
        ("os.environ['NBTASKS_WORKER_LEASE'] = 'soon'", "soon"),
    ],
)
def test_when_no_executor_can_start_the_steps_fail_and_can_be_resumed(make_app, at_start, code, said):
    at_start(f"if 'worker.executor' in command: {code}")
    make_app(worker_concurrency=1)
    run = (add.s(1, 2) | add.s(3)).delay()
    with pytest.raises(WorkerLostError, match=f"No executor could start.*{said}"):
        run.get(60)
    at_start("")
    eventually(lambda: run.resume().get(60, propagate=False) == 6)


def test_when_the_supervisor_cannot_start_get_says_so_and_the_run_waits(make_app, at_start):
    at_start("os._exit(7)")
    make_app()
    run = add.delay(1, 2)
    with pytest.raises(WorkerLostError, match=r"cannot start.*code 7"):
        run.get(60)
    at_start("")
    assert run.get(60) == 3


def test_what_python_prints_as_it_starts_confuses_no_supervisor(make_app, at_start, gate):
    at_start("print('Welcome', end='')")
    make_app()
    assert (
        type(gated.s(1, gate.path).set(time_limit=0.1).delay().get(60, propagate=False)).__name__ == "TimeLimitExceeded"
    )


def test_an_executor_inside_c_code_ends_with_its_supervisor(make_app, tmp_path):
    app, marker = make_app(), tmp_path / "pid"
    hold_the_gil.delay(str(marker))
    executor = int(eventually(lambda: marker.exists() and marker.read_text()))
    app._engine.connection.pool.process.kill()
    eventually(lambda: not is_running(executor))


def test_an_at_most_once_step_is_not_started_again_by_restarted_local_workers(make_app, gate):
    app = make_app(worker_concurrency=1, task_acks_late=False)
    run = app.task(lambda: gate.wait(), name="once").delay()
    gate.arrived()
    app._engine.connection.pool.process.kill()
    with pytest.raises(WorkerLostError, match="acks_late=False"):
        run.get(60)
    assert len(gate.arrivals()) == 1


def test_outcomes_that_overflow_the_journal_are_saved_and_none_runs_twice(make_app, log):
    @make_app().task
    def step(number):
        log.add(number)
        print("x" * (400_000 if number % 100 == 99 else 20_000))
        return number

    run = step.each(range(300)).delay()
    assert run.get(60) == sorted(map(int, log.lines())) == list(range(300))
    assert len(run.results[199].output) == 400_001


def test_after_a_sleep_the_first_worker_to_wake_takes_nothing_from_the_others(tmp_path, gate):
    with Fleet("redis", tmp_path, redis=shared(RedisServer), worker_lease=3) as fleet:
        busy = fleet.worker()
        run = fleet.app().send_task("gated", [1, gate.path])
        gate.arrived()
        early = fleet.worker()
        early, late = (family(psutil.Process(worker.pid)) for worker in (early, busy))
        try:
            send(early + late, signal.SIGSTOP)
            eventually(lambda: not fleet.store.workers())
            send(early, signal.SIGCONT)
            eventually(fleet.store.workers)
            time.sleep(0.3)  # in which it would have taken the step back
        finally:
            send(early + late, signal.SIGCONT)
        gate.open()
        assert (run.get(60), len(gate.arrivals()), run._reference.record.flags & plan.RAN_AGAIN) == (1, 1, 0)
