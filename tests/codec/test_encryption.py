"""What someone who can read Redis, and has no secret, learns of a run."""

import contextlib
import re
import socket
import sqlite3

import numpy as np
import pytest
import redis

from nbtasks.exceptions import TrustError
from nbtasks.transactions.dbapi import transaction
from tests.support import ended, eventually, in_cell
from tests.support.servers import LOOPBACK, RedisServer
from tests.support.tasks import identity

SECRET = "correct horse battery staple"

CELL = """
import os
import numpy as np
from nbtasks import progress

GLOBAL = "private global"

class Card:
    def _repr_html_(self):
        return "<b>private display</b>"

@task(bind=True, cache=True)
def work(self, argument, large):
    print("private output")
    display(Card())
    self.update_state(meta={"status": "private label", "detail": "private meta"})
    return argument + GLOBAL, "private code", large * 2, self.request.headers

@task(bind=True)
def fail(self, argument):
    variable = "private variable"
    if not self.request.retries:
        self.retry(args=["private retry"], exc=KeyError("private attempt"), countdown=0)
    raise ValueError("private error")

@task(acks_late=False)
def die():
    print("private last words")
    os._exit(1)

@task(serializer="json")
def as_json(argument):
    return argument
"""


@contextlib.contextmanager
def overheard(server):
    """All that the server is told meanwhile, also what it does not keep."""
    heard = bytearray()
    with socket.create_connection((LOOPBACK, server.port)) as monitor:
        monitor.sendall(b"MONITOR\r\n")
        monitor.recv(5)
        yield heard
        with redis.Redis.from_url(server.url) as client:
            client.echo("that is all")
        while b"that is all" not in heard[-(1 << 21) :]:
            heard += monitor.recv(1 << 20)


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_with_a_secret_nothing_of_a_users_reaches_the_server_in_clear(make_fleet, monkeypatch, kind):
    with RedisServer() as server, overheard(server) as heard:
        fleet = make_fleet(kind, redis=server, secret=SECRET, capture_locals=True)
        fleet.worker(app=None)
        app = fleet.app("notebook")
        cell = in_cell(app, CELL, monkeypatch)
        large = cell.np.frombuffer(b"private!" * 20_000, dtype="u1")
        for _ in "miss", "hit":
            run = cell.work.apply_async(["private argument ", large], headers={"who": "private header"})
            text, _, doubled, headers = run.get(60)
            assert (text, doubled.size, headers) == (
                "private argument private global",
                large.size,
                {"who": "private header"},
            )
        assert run.to_dataframe().cached.all()
        assert app.runs()[1].output == "private output\n"
        assert "private display" in app.runs()[1]._repr_html_()
        failed = ended(cell.fail.delay("private argument"))
        assert failed.result.__traceback__.tb_frame.f_locals["variable"] == "private variable"
        assert repr(failed.attempts) == "[KeyError('private attempt')]"
        assert ended(cell.die.delay()).output == "private last words\n"
        for size in 1, 10_000:
            assert cell.as_json.delay("private json" * size).get(60) == "private json" * size
        name = app.add_periodic_task(3600, identity.s("private tick"))
        app.schedule.tick()
        assert list(fleet.app("notebook").schedule) == [name]
        fleet.close()
    assert b"notebook.work" in heard
    assert re.findall(rb".{0,40}(?:private|70726976617465).{0,40}", heard)[:3] == []  # also in hex


def test_a_sender_with_no_secret_reads_what_a_worker_with_one_gives_it(make_fleet):
    fleet = make_fleet()
    fleet.worker(secret=SECRET)
    app = fleet.app()
    assert identity.delay("x" * 100_000).get(60) == "x" * 100_000
    assert "failed with" in str(app.send_task("fail").get(60, propagate=False))


def test_a_reader_with_no_secret_sees_a_runs_state_and_is_told_why_it_sees_no_more(make_fleet, monkeypatch, gate):
    fleet = make_fleet(secret=SECRET)
    fleet.worker(app=None)
    cell = "@task(bind=True)\ndef wait(self, gate):\n    print('hello')\n    self.update_state(meta=1)\n    gate.wait()"
    run = in_cell(fleet.app(), cell, monkeypatch).wait.delay(gate)
    eventually(lambda: run.state == "PROGRESS" and run.output)
    theirs = fleet.app(secret=None).AsyncResult(run.id)
    assert theirs.state == "STARTED"
    assert "has no secret" in theirs.output
    gate.open()
    with pytest.raises(TrustError, match="NBTASKS_SECRET"):
        theirs.get(60)


def test_an_encrypted_value_is_stored_once(make_fleet):
    fleet = make_fleet(secret=SECRET)
    fleet.app()
    for _ in range(3):
        identity.delay(b"x" * 100_000)
    with redis.Redis.from_url(fleet.redis.url) as client:
        sizes = [client.memory_usage(key) for key in client.keys(f"{fleet.settings['key_prefix']}:/blob:*")]
    assert sum(size > 100_000 for size in sizes) == 1


def test_an_array_that_changes_before_the_commit_is_sent_as_it_was(make_fleet):
    fleet = make_fleet(secret=SECRET)
    fleet.worker()
    fleet.app()
    array = np.zeros(100_000)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection, transaction(connection):
        run = identity.delay_on_commit(array)
        array += 1
    assert run.get(60).sum() == 0
