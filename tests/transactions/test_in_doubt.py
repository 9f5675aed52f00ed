"""Senders that die, freeze or lose their connection around a real commit."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import apsw
import psycopg
import pytest

from nbtasks import group
from nbtasks.exceptions import ConfigurationError, NotSentError, ResumeError, RunInterruptedError
from nbtasks.store.records import HELD
from nbtasks.transactions.dbapi import transaction
from nbtasks.transactions.sends import SendAfterCommitError
from tests.display.reading import press, sees, text_of
from tests.support import eventually
from tests.support.kernels import Kernel
from tests.support.servers import RedisServer
from tests.support.tasks import add, mark
from tests.transactions.conftest import ON_POSTGRES

LEASE = 0.4


@pytest.fixture
def item():
    return os.urandom(6).hex()


@pytest.fixture
def start_sender(postgres, item, log):
    started = []

    def start(fleet, library, fate, **settings):
        words = [sys.executable, "-m", "tests.transactions.sender", library, postgres.url, item, log.path, fate]
        environment = fleet.environment(worker_lease=LEASE, **settings)
        options = {"cwd": fleet.folder, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        started.append(subprocess.Popen(words, env=environment, **options))
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


class Rival:
    """It has inserted the same item, so another's COMMIT waits until this one's transaction ends."""

    def __init__(self, url):
        self.connection, self._watcher = psycopg.connect(url), psycopg.connect(url, autocommit=True)

    def block(self, item):
        self.connection.execute("insert into orders (item) values (%s)", [item])

    def blocked(self):
        """The server process of that commit, once it waits."""
        query = "select pid from pg_stat_activity where %s = any(pg_blocking_pids(pid))"
        return eventually(lambda: self._watcher.execute(query, [self.connection.info.backend_pid]).fetchone())[0]

    def cut_off_the_blocked(self):
        self._watcher.execute("select pg_terminate_backend(%s)", [self.blocked()])

    def sees(self, item):
        return bool(self._watcher.execute("select 1 from orders where item = %s", [item]).fetchall())

    def close(self):
        self.connection.close()
        self._watcher.close()


@pytest.fixture
def rival(postgres):
    with contextlib.closing(Rival(postgres.url)) as rival:
        yield rival


def in_doubt(app):
    [handle] = eventually(lambda: app.runs(state="in doubt"))
    return handle


def output_of(fleet, *words):
    command = fleet.start("-A", "tests.support.project", *words)
    assert command.wait() == 0, command.log
    return command.log


@pytest.mark.parametrize(("kind", "library"), [("sqlite", "sqlalchemy"), ("redis", "django"), ("rabbitmq", "psycopg")])
def test_a_sender_that_is_killed_just_after_the_commit_does_not_lose_its_task(
    make_fleet, start_sender, rival, item, log, kind, library
):
    fleet = make_fleet(kind)
    sender, app = start_sender(fleet, library, "dies after the commit"), fleet.app()
    fleet.worker()
    assert (sender.wait(60), rival.sees(item)) == (-signal.SIGKILL, True)
    handle = in_doubt(app)
    assert (handle.state, app.runs(state="running"), log.lines()) == ("IN_DOUBT", [], [])
    with pytest.raises(RunInterruptedError, match=r"in doubt.*resume\(\) sends it"):
        handle.get(60)
    assert handle.resume().get(60) == handle.resume().get(60) == item
    assert (log.lines(), app.runs(state="in doubt")) == ([item], [])


def test_one_worker_logs_it_once_and_the_command_lists_and_sends_it(make_fleet, start_sender, item):
    fleet = make_fleet("redis")
    start_sender(fleet, "psycopg", "dies after the commit")
    workers = [fleet.worker(worker_lease=2) for _ in range(2)]
    id = in_doubt(fleet.app()).id
    reports = lambda: sum(worker.log.count(f"nbtasks resume {id}") for worker in workers)  # noqa: E731
    eventually(reports)
    [row] = json.loads(output_of(fleet, "runs", "--state", "in doubt", "--json"))
    assert (row["id"], row["state"]) == (id, "IN_DOUBT")
    assert item in output_of(fleet, "resume", id, "--wait")
    assert reports() == 1


def test_with_local_workers_the_next_process_sees_it_in_the_view_and_sends_it(make_fleet, start_sender, item, tmp_path):
    fleet = make_fleet("sqlite", broker_url=None, home=tmp_path / "home", worker_concurrency=1)
    start_sender(fleet, "psycopg", "dies after the commit").wait(60)
    with contextlib.chdir(fleet.folder):
        app = fleet.app()
    eventually(app._engine.connection.store.lapsed_holds)  # till then, workers that it was starting can speak for it
    handle = in_doubt(app)
    assert f"{item} ? in doubt" in text_of(app.runs())
    assert "If the data was committed, resume() sends it" in text_of(handle)
    assert handle.resume().get(60) == item


def test_a_sender_that_is_killed_in_its_transaction_leaves_nothing(make_fleet, start_sender, rival, item):
    fleet = make_fleet("redis")
    assert start_sender(fleet, "psycopg", "dies in the transaction").wait(60) == -signal.SIGKILL
    assert (rival.sees(item), fleet.app().runs()) == (False, [])


def test_one_that_is_killed_before_its_commit_went_through_runs_nothing(make_fleet, start_sender, rival, item, log):
    fleet = make_fleet("sqlite")
    rival.block(item)
    sender, app = start_sender(fleet, "psycopg", "lives"), fleet.app()
    fleet.worker()
    rival.blocked()
    sender.kill()
    rival.cut_off_the_blocked()
    handle = in_doubt(app)
    assert mark.delay("later", log.path).get(60) == "later"
    handle.revoke()
    assert (rival.sees(item), log.lines()) == (False, ["later"])
    assert (handle.state, app.runs(state="in doubt")) == ("REVOKED", [])


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_sender_that_was_given_up_for_dead_does_not_send_it_again(
    make_fleet, start_sender, rival, item, log, is_forgotten
):
    fleet = make_fleet("redis")
    rival.block(item)
    sender, app = start_sender(fleet, "psycopg", "lives"), fleet.app()
    fleet.worker()
    rival.blocked()
    sender.send_signal(signal.SIGSTOP)
    rival.connection.rollback()
    handle = in_doubt(app)
    assert handle.resume().get(60) == item
    if is_forgotten:
        handle.forget()
    sender.send_signal(signal.SIGCONT)
    _, errors = sender.communicate(timeout=60)
    assert (sender.returncode, "may have resumed it" in errors) == (int(is_forgotten), is_forgotten)
    assert mark.delay("later", log.path).get(60) == "later"
    assert log.lines() == [item, "later"]


def test_a_forked_child_vouches_for_its_own_slow_commit_and_not_for_its_parent(make_fleet, start_sender, rival, item):
    fleet = make_fleet("redis")
    rival.block(f"{item} of the child")
    start_sender(fleet, "psycopg", "forks and dies")
    rival.blocked()
    app = fleet.app()
    parents, childs = app.runs()[item], app.runs()[f"{item} of the child"]
    first_lapse = childs._reference.reader.info().created + LEASE
    eventually(lambda: time.time() > first_lapse and (parents.state, childs.state) == ("IN_DOUBT", "PENDING"))
    rival.connection.rollback()
    eventually(lambda: fleet.store.run(childs.id).status != HELD)
    assert parents.state == "IN_DOUBT"


@pytest.mark.parametrize("db", ON_POSTGRES, indirect=True)
def test_a_commit_that_gets_no_answer_leaves_its_send_in_doubt(app, db, rival, item):
    rival.block(item)
    (cutter := threading.Thread(target=rival.cut_off_the_blocked)).start()
    with pytest.raises(Exception, match="terminating connection"), db.atomic():
        db.insert(item)
        handle = add.apply_on_commit((1, 1), using=db.using)
    cutter.join()
    assert handle.state == "IN_DOUBT"
    assert handle.resume().get(60) == 2


@contextlib.contextmanager
def committing_with(hook):
    """A transaction whose commit calls `hook` first, when its sends are in the store."""

    class Connection(sqlite3.Connection):
        def commit(self):
            hook()
            super().commit()

    with contextlib.closing(sqlite3.connect(":memory:", factory=Connection)) as connection, transaction(connection):
        yield


def test_a_living_senders_run_cannot_be_resumed_or_stopped_in_part(app):
    def meddle():
        stored = app.AsyncResult(handle.id)
        with pytest.raises(ResumeError, match="sender is alive"):
            stored.resume()
        for stop in stored[0].revoke, stored[0].prune:
            with pytest.raises(NotSentError, match="one by one"):
                stop()

    with committing_with(meddle):
        handle = group(add.s(1, 1), add.s(2, 2)).delay_on_commit()
    assert handle.get(60) == [2, 4]


def test_a_sender_whose_run_was_discarded_while_in_doubt_says_so_after_its_commit(make_app, tmp_path, caplog):
    app = make_app(broker=f"sqlite:///{tmp_path}/store", worker_lease=0.001)  # too short to be kept up
    with committing_with(lambda: in_doubt(app).revoke()):
        handle = add.delay_on_commit(1, 1)
    assert handle.state == "REVOKED"
    assert "was revoked, though its data is committed" in caplog.text


def test_the_live_view_has_a_button_to_send_it_and_one_to_discard_it(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run("""
import contextlib, sqlite3, nbtasks
from nbtasks.integrations.dbapi import transaction

class Connection(sqlite3.Connection):
    def commit(self):
        raise TimeoutError

double = nbtasks.App(worker_concurrency=1).task(lambda x: 2 * x, name="double")
with contextlib.suppress(TimeoutError), transaction(sqlite3.connect(":memory:", factory=Connection)):
    wanted, unwanted = double.delay_on_commit(21), double.delay_on_commit(1)
""")
        for name, button, outcome in ("wanted", "Resume", "Result 42"), ("unwanted", "Discard", "cancelled"):
            view = kernel.run(name)
            sees(kernel, view, "? in doubt")
            press(kernel, view, button)
            sees(kernel, view, outcome)


def test_an_interrupt_during_the_commit_leaves_the_send_in_doubt(app):
    with pytest.raises(KeyboardInterrupt), committing_with(lambda: signal.raise_signal(signal.SIGINT)):
        handle = add.delay_on_commit(1, 1)
    assert handle.state == "IN_DOUBT"
    handle.forget()
    assert handle.state == "UNKNOWN"


def test_a_send_in_doubt_stays_so_where_its_needs_cannot_be_met(make_app):
    app = make_app(worker_capacity={"db": 1})
    with pytest.raises(KeyboardInterrupt), committing_with(lambda: signal.raise_signal(signal.SIGINT)):
        handle = add.apply_on_commit((1, 1), needs={"db": 1})
    app.conf.worker_capacity = None
    with pytest.raises(ConfigurationError, match="NBTASKS_WORKER_CAPACITY"):
        handle.resume()
    assert handle.state == "IN_DOUBT"
    app.conf.worker_capacity = {"db": 1}
    assert handle.resume().get(60) == 2


def test_a_store_that_is_down_only_before_the_commit_costs_nothing(make_app):
    with RedisServer() as redis:
        app = make_app(broker=redis.url, broker_connection_timeout=120)
        redis.kill()
        with committing_with(redis.start):
            handle = add.delay_on_commit(1, 1)
        assert (app.runs(), app._engine.connection.store.queues()) == ([handle], {"default": 1})


def test_a_store_that_restarts_empty_during_the_commit_is_given_the_send_again(make_app):
    with RedisServer() as redis:
        app = make_app(broker=redis.url)
        with committing_with(lambda: (redis.kill(), redis.start())):
            handle = add.delay_on_commit(1, 1)
        assert (app.runs(), app._engine.connection.store.queues()) == ([handle], {"default": 1})


def test_a_send_that_the_store_misses_after_the_commit_is_in_doubt_when_it_is_back(make_app):
    with RedisServer(append_only=True) as redis:
        app = make_app(broker=redis.url, broker_connection_timeout=0.1, worker_lease=LEASE)
        with pytest.raises(SendAfterCommitError, match="in doubt") as raised, committing_with(redis.kill):
            handle = add.delay_on_commit(1, 1)
        redis.start()
        app.conf.broker_connection_timeout = 60
        assert in_doubt(app) == handle
        raised.value.send_again()
        assert (handle.state, app._engine.connection.store.queues()) == ("PENDING", {"default": 1})


def test_a_refused_commits_send_is_removed_when_the_store_is_back(make_app):
    def refuse():
        redis.kill()
        raise sqlite3.IntegrityError

    with RedisServer(append_only=True) as redis:
        app = make_app(broker=redis.url, worker_lease=LEASE)
        with pytest.raises(sqlite3.IntegrityError), committing_with(refuse):
            add.delay_on_commit(1, 1)
        redis.start()
        eventually(lambda: not app.runs())


def test_a_locked_store_holds_up_the_commit_once_and_briefly(make_app, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("nbtasks.store.sqlite.runs.holding.LOCK_TIMEOUT", 0.1)
    monkeypatch.setattr("nbtasks.store.sqlite.session.LOCK_TIMEOUT", 3600)
    app = make_app(broker=f"sqlite:///{tmp_path}/store")
    assert app.runs() == []
    with contextlib.closing(apsw.Connection(f"{tmp_path}/store/store.db")) as locker:
        locker.execute("BEGIN IMMEDIATE")
        with committing_with(lambda: locker.execute("ROLLBACK")):
            for n in range(5):
                add.delay_on_commit(n, n)
    assert caplog.text.count("is not stored before its commit") == 1
    assert app._engine.connection.store.queues() == {"default": 5}
