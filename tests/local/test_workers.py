import importlib
import os
import signal
import stat
import subprocess
import sys
import textwrap

import psutil
import pytest

from nbtasks import group
from nbtasks.core.cpus import usable_cores
from nbtasks.core.plan import RAN_AGAIN
from nbtasks.exceptions import WorkerLostError
from tests.support import ended, eventually, is_running
from tests.support.tasks import add, gated


def script(tmp_path, source):
    (file := tmp_path / "script.py").write_text("from nbtasks import App\napp = App()\n" + textwrap.dedent(source))
    return subprocess.Popen([sys.executable, file], cwd=tmp_path, stdout=subprocess.PIPE, text=True)


def test_a_script_needs_no_guard_and_waits_at_exit_for_what_it_sent(tmp_path):
    (tmp_path / "queue_helper.py").write_text("def shout(text): return text.upper()")
    source = """
        import pathlib, sys, time, queue_helper

        @app.task
        def write(text):
            time.sleep(0.3)
            pathlib.Path("out").write_text(queue_helper.shout(text))

        @app.task
        def loaded():
            return sorted({"IPython", "ipywidgets", "graphviz", "kombu", "redis"} & sys.modules.keys())

        print(loaded(), loaded.delay().get())
        write.delay("sent")
    """
    assert script(tmp_path, source).communicate()[0] == "[] []\n"
    assert (tmp_path / "out").read_text() == "SENT"


def test_a_task_can_start_processes_of_its_own(tmp_path):
    source = """
        import multiprocessing, joblib

        def square(x):
            return x * x

        @app.task
        def parallel():
            with multiprocessing.Pool(2) as pool:
                return pool.map(square, [1, 2]), joblib.Parallel(n_jobs=-1)(joblib.delayed(square)(x) for x in [3, 4])

        print(parallel.delay().get())
    """
    assert script(tmp_path, source).communicate()[0] == "([1, 4], [9, 16])\n"


def test_workers_and_their_children_end_with_a_parent_that_is_killed(tmp_path):
    source = """
        import os, subprocess, time

        @app.task
        def lingers():
            subprocess.Popen(["sleep", "100"])
            print("started")
            time.sleep(100)

        run = lingers.delay()
        while not run.output:
            time.sleep(0.01)
        if not (forked := os.fork()):  # it holds the workers' pipe open
            time.sleep(100)
        print(forked, flush=True)
        time.sleep(100)
    """
    with script(tmp_path, source) as parent:
        forked = int(parent.stdout.readline())
        family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True) if child.pid != forked]
        parent.kill()
        try:
            assert len(family) >= 3
            eventually(lambda: not any(map(is_running, family)), 20)
        finally:
            os.kill(forked, signal.SIGKILL)


def test_the_store_is_private_and_one_for_each_name_and_folder(make_app, tmp_path, monkeypatch):
    umask = os.umask(0)
    try:
        first = make_app("a")
        add.delay(1, 1).get(60)
    finally:
        os.umask(umask)
    folder = first._engine.address.folder
    modes = {stat.S_IMODE(os.stat(os.path.join(folder, name)).st_mode) for name in os.listdir(folder)}
    assert (stat.S_IMODE(os.stat(folder).st_mode), modes) == (0o700, {0o600})
    same, renamed = make_app("a"), make_app("b")
    monkeypatch.chdir(tmp_path)
    assert [app._engine.address.folder == folder for app in (first, same, renamed, make_app("a"))] == [
        True,
        True,
        False,
        False,
    ]


def test_two_senders_on_one_store_never_run_each_others_steps(make_app):
    apps = [make_app(), make_app()]
    runs = [app.task(lambda _: os.getppid()).each(range(200)).delay() for app in apps]
    assert [set(run.get(60)) for run in runs] == [{app._engine.connection.pool.process.pid} for app in apps]


def test_each_run_keeps_the_folder_path_and_environment_that_it_was_sent_with(app, gate, tmp_path, monkeypatch):
    @app.task
    def where(*args):
        told = os.getcwd(), os.environ.get("STAGE"), str(tmp_path) in sys.path
        os.chdir("/")
        return told

    before = (gated.s(0, gate.path) | where.s() | where.s()).delay()
    expected = os.getcwd(), None, False
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STAGE", "after")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(~where.each(range(20))) == {(str(tmp_path), "after", True)}
    gate.open()
    assert before.get(60) == expected


def test_an_edited_and_reloaded_module_reaches_the_workers(app, tmp_path, monkeypatch, caplog):
    source = "from nbtasks import shared_task\n@shared_task\ndef step(x): return {}\n"
    (file := tmp_path / "edited_module.py").write_text(source.format("6 // x"))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_module")
    run = ended(module.step.each([0] * 10 + [1]).delay())
    file.write_text(source.format("x + 100"))
    importlib.reload(module)
    assert run.resume().get(60) == [100] * 10 + [6]
    assert "1 kept step ran older code" in caplog.text


def test_threads_are_capped_to_each_executors_share_unless_the_user_set_them(make_app, monkeypatch):
    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    names = "MKL_NUM_THREADS", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS"
    caps = make_app(worker_concurrency=None).task(lambda: [os.environ[name] for name in names])
    assert caps.delay().get(60) == ["7", "1", "1", "1", "1"]
    assert len(psutil.Process(caps.app._engine.connection.pool.process.pid).children()) == usable_cores()


def test_a_step_whose_executor_dies_runs_again_and_is_marked(app, gate):
    run = gated.delay(1, gate.path)
    os.kill(gate.arrived()[0], signal.SIGKILL)
    gate.arrived(2)
    gate.open()
    assert run.get(60) == 1
    assert run._reference.record.flags & RAN_AGAIN
    assert "SIGKILL" in str(run.attempts[0])


@pytest.mark.parametrize(("acks_late", "starts"), [(True, 3), (False, 1)])
def test_only_the_step_that_kills_its_executor_is_blamed(app, log, acks_late, starts):
    @app.task(acks_late=acks_late)
    def step(number):
        log.add(number)
        return os._exit(1) if number == 400 else number

    values = step.each(range(500)).delay().get(60, propagate=False)
    assert isinstance(values.pop(400), WorkerLostError)
    assert values == [number for number in range(500) if number != 400]
    assert sorted(map(int, log.lines())) == sorted([*values, *[400] * starts])


def test_a_slow_step_in_a_batch_holds_up_no_other(app, gate):
    step = app.task(lambda number: gate.wait() if number == 700 else number)
    run = step.each(range(1000)).delay()
    eventually(lambda: run.completed_count() == 999)
    gate.open()
    assert (run.get(60)[699:702], len(gate.arrivals())) == ([699, None, 701], 1)


def test_workers_that_were_killed_start_again(make_app, gate):
    app = make_app(worker_lease=1)
    run = group(gated.s(1, gate.path)).delay()
    [executor] = gate.arrived()
    app._engine.connection.pool.process.kill()
    eventually(lambda: not is_running(executor))
    gate.open()
    assert run.get(60) == [1]
