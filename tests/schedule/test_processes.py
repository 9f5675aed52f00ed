"""Schedulers as they really run: `nbtasks beat`, `worker -B`, and a kernel's thread."""

import signal

import pytest

from nbtasks.schedule.states import StateStore
from tests.support import eventually
from tests.support.kernels import Kernel
from tests.support.workers import Fleet

PROJECT = "tests.schedule.project"


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_every_tick_fires_once_though_schedulers_are_killed(kind, redis, tmp_path, monkeypatch):
    def ticks():
        return sorted(map(float, (tmp_path / "ticks").read_text().split()))

    (tmp_path / "ticks").touch()
    with Fleet(kind, tmp_path, redis=redis) as fleet:
        app = fleet.app()
        states = StateStore(app, app._engine.connection)
        doomed = []
        for point in "before sending", "after sending":
            monkeypatch.setenv("DIE", point)
            doomed.append(fleet.start("-A", PROJECT, "beat", worker_lease=600))
        monkeypatch.delenv("DIE")
        # Only once they are dead does a third start, which could otherwise win every tick from them.
        assert [beat.wait() for beat in doomed] == [-signal.SIGKILL] * 2
        assert len(states.read()["note"].unsent) == 2
        third = fleet.start("-A", PROJECT, "beat", worker_lease=1)
        worker = fleet.worker("-B", app=PROJECT, worker_lease=5)
        eventually(lambda: len(ticks()) > 10 and not states.read()["note"].unsent)
        third.kill()  # at any point, while the worker's scheduler is running too
        killed_at = states.read()["note"].last
        eventually(lambda: ticks()[-1] > killed_at + 0.5)
        app.schedule.pause("note")
        eventually(lambda: not states.read()["note"].unsent and not any(run.open for run in fleet.store.runs(9999)))
        found = ticks()
        assert [round((tick - found[0]) * 10) for tick in found] == list(range(len(found)))
        assert found[-1] == pytest.approx(states.read()["note"].last, abs=1e-3, rel=0)
        worker.signal()
        assert worker.wait() == 0


def test_a_kernel_runs_its_schedule_and_a_cell_run_again_replaces_its_entry(tmp_path):
    log = tmp_path / "log"
    log.touch()
    make_app = f"app = nbtasks.App(worker_concurrency=1, home={str(tmp_path)!r})"
    beats = "sum(thread.name == 'nbtasks beat' for thread in threading.enumerate())"

    def define(word):
        return f"""
@app.task
def note(x):
    with open({str(log)!r}, "a") as file:
        print({word!r}, x, file=file)
"""

    def has_logged(line):
        return eventually(lambda: line in log.read_text().splitlines())

    with Kernel(tmp_path) as kernel:
        run = kernel.run
        run(f"import nbtasks, threading; {make_app}\n%load_ext nbtasks" + define("old"))
        run("app.conf.beat_schedule['in place'] = {'task': note, 'schedule': 0.1, 'args': [0]}")
        has_logged("old 0")
        run("app.add_periodic_task(0.1, note.s(1))", cell_id="a")
        has_logged("old 1")
        run(define("new"))
        has_logged("new 1")
        run("app.add_periodic_task(0.1, note.s(2))", cell_id="a")
        has_logged("new 2")
        run("app.conf.beat_schedule = {'b': {'task': note, 'schedule': 0.1, 'args': [3]}}", cell_id="b")
        has_logged("new 3")
        assert kernel.value("sorted(app.schedule)") == "['__main__.note(2)', 'b']"
        assert "does not fit" in run("app.add_periodic_task(0.1, note.s(1, 2))", may_fail=True).error["evalue"]

        run(f"{make_app}" + define("anew") + "app.add_periodic_task(0.1, note.s(4), name='b')")
        has_logged("anew 4")
        eventually(lambda: kernel.value(beats) == "1")
        assert kernel.value("list(app.schedule)") == "['b']"
        run("app.close()")
        eventually(lambda: kernel.value(beats) == "0")
