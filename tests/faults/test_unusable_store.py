"""A store error that waiting cannot cure is never waited on."""

import subprocess
import sys

import pytest

from nbtasks import App
from nbtasks.exceptions import StoreError
from tests.support.tasks import add, gated
from tests.support.workers import Fleet

EXECUTE = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=60).executescript(sys.argv[2])"


def execute(folder, sql):
    """In another process, since one process must not open a database with two copies of SQLite."""
    subprocess.run([sys.executable, "-c", EXECUTE, f"{folder}/store.db", sql], check=True)


def refuse(folder, change):
    execute(folder, f"CREATE TRIGGER refusal BEFORE {change} BEGIN SELECT RAISE(ABORT, 'no such luck'); END")


def cure(folder):
    execute(folder, "DROP TRIGGER refusal")


CLAIMS = "UPDATE ON steps WHEN new.holder != ''"
HEARTBEATS = "INSERT ON workers"


@pytest.mark.parametrize("change", [CLAIMS, HEARTBEATS])
def test_get_raises_the_workers_error_until_it_is_cured(make_app, change):
    app = make_app()
    app.runs()
    refuse(app._engine.address.folder, change)
    run = add.delay(1, 2)
    for _ in range(2):
        with pytest.raises(StoreError, match="no such luck"):
            run.get(60)
    cure(app._engine.address.folder)
    assert run.get(60) == 3


def test_an_outcome_that_cannot_be_saved_is_an_error_and_not_a_hang(make_app, gate):
    app = make_app()
    run = gated.delay(1, gate.path)
    gate.arrived()
    refuse(app._engine.address.folder, "UPDATE ON steps")
    gate.open()
    with pytest.raises(StoreError, match="no such luck"):
        run.get(60)
    cure(app._engine.address.folder)
    assert run.get(60) == 1


def test_a_send_after_the_cure_does_not_raise_the_old_error(make_app):
    app = make_app()
    app.runs()
    refuse(app._engine.address.folder, CLAIMS)
    first = add.delay(1, 2)
    app._engine.connection.pool.process.wait(60)
    cure(app._engine.address.folder)
    assert (add.delay(3, 4).get(60), first.get(60)) == (7, 3)


def test_leaving_an_apps_block_raises_the_workers_error(tmp_path):
    with (
        pytest.raises(StoreError, match="no such luck"),
        App(home=tmp_path, worker_concurrency=1, set_as_current=False) as app,
    ):
        app.runs()
        refuse(app._engine.address.folder, CLAIMS)
        app.task(abs).delay(1)


@pytest.mark.parametrize("change", [CLAIMS, HEARTBEATS])
def test_a_worker_logs_the_error_and_exits(tmp_path, change):
    with Fleet("sqlite", tmp_path) as fleet:
        worker, app = fleet.worker(), fleet.app()
        refuse(tmp_path / "store", change)
        app.send_task("add", [1, 2])
        assert worker.wait() == 1
        assert worker.log.count("no such luck") == 1 and "Traceback" not in worker.log
