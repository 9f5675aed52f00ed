import asyncio
import contextlib
import sqlite3
import threading

import psycopg
import pytest

from nbtasks.exceptions import ConfigurationError
from nbtasks.transactions.dbapi import transaction
from nbtasks.transactions.sends import SendAfterCommitError
from tests.support.servers import RedisServer
from tests.support.tasks import add


@pytest.fixture
def connection(postgres):
    with contextlib.closing(psycopg.connect(postgres.url)) as connection:
        yield connection


def swallow_an_error(connection):
    with pytest.raises(psycopg.errors.DivisionByZero):
        connection.execute("select 1 / 0")


@pytest.mark.parametrize("spoil", [swallow_an_error, psycopg.Connection.rollback])
def test_a_transaction_that_was_lost_inside_the_block_sends_nothing(app, connection, was_sent, spoil):
    with pytest.raises(psycopg.Error, match="its tasks were not sent"), transaction(connection):
        handle = add.delay_on_commit(1, 1)
        spoil(connection)
    assert not was_sent(handle)
    assert connection.execute("select 1").fetchall() == [(1,)]


def test_with_two_connections_open_it_asks_which(app, connection):
    with transaction(connection):
        with transaction(sqlite3.connect(":memory:")) as other:
            with pytest.raises(ConfigurationError, match="using=connection"):
                add.delay_on_commit(1, 1)
            outer, inner = (add.apply_on_commit((1, 1), using=using) for using in (connection, other))
        assert inner.get(60) == 2
        assert outer._reference.unsent
    assert outer.get(60) == 2


@pytest.mark.parametrize("wrong", [sqlite3.connect(":memory:"), 5])
def test_what_cannot_tell_of_its_commit_is_refused(app, wrong):
    with pytest.raises(ConfigurationError, match=r"dbapi.transaction\(connection\)"):
        add.apply_on_commit((1, 1), using=wrong)


def test_an_async_connection_is_refused(postgres):
    async def main():
        async with await psycopg.AsyncConnection.connect(postgres.url) as connection:
            with pytest.raises(ConfigurationError, match="blocking"), transaction(connection):
                pass

    asyncio.run(main())


def test_a_coroutine_that_outlives_the_block_sends_at_once(app, connection):
    async def later():
        return await add.delay_on_commit(1, 1)

    async def main():
        with transaction(connection):
            started = asyncio.create_task(later())
        return await started

    assert asyncio.run(main()) == 2


def test_a_send_rides_out_a_short_outage(make_app, connection):
    with RedisServer() as redis:
        app = make_app(broker=redis.url, broker_connection_timeout=60)
        with transaction(connection):
            handle = add.delay_on_commit(1, 1)
            redis.kill()
            (restart := threading.Timer(0.2, redis.start)).start()
        restart.join()
        assert app.runs() == [handle]


def test_an_outage_is_waited_for_once_however_many_sends_there_are(make_app, connection, monkeypatch):
    with RedisServer() as redis:
        client = make_app(broker=redis.url, broker_connection_timeout=0.1)._engine.connection
    patient_submits, submit = [], client.store.submit
    monkeypatch.setattr(client.store, "submit", lambda run, plan: patient_submits.append(run) or submit(run, plan))
    with pytest.raises(SendAfterCommitError, match="and 15 more") as raised, transaction(connection):
        for n in range(20):
            add.delay_on_commit(n, n)
    assert (len(raised.value.unsent), len(patient_submits)) == (20, 1)
