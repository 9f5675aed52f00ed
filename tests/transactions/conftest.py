import contextlib
import os
import sqlite3
from types import SimpleNamespace

import psycopg
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from nbtasks import App
from nbtasks.store.records import HELD
from nbtasks.transactions.dbapi import transaction
from tests.support.servers import PostgresServer


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        with psycopg.connect(server.url) as connection:
            connection.execute(
                "create table orders (id serial primary key, item text unique deferrable initially deferred)"
            )
        yield server


@pytest.fixture(scope="package")
def shared_app(private_home):
    """Apart from other tests', as an executor that has set Django up keeps its receivers, which cache keys include."""
    app = App("shared", worker_concurrency=2, set_as_current=False)
    yield app
    app.close()


@pytest.fixture
def django_project(postgres, monkeypatch):
    """Django, set up in this process, and named in the environment for the workers that a test starts."""
    import django
    from django.db import connections

    monkeypatch.setenv("SHOP_PORT", str(postgres.port))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "tests.transactions.shop.settings")
    django.setup()
    yield
    connections.close_all()


@pytest.fixture
def was_sent(app):
    def was_sent(handle):
        run = app._engine.connection.store.run(handle.id)
        return run is not None and run.status != HELD

    return was_sent


ON_POSTGRES = ["django", "sqlalchemy", "psycopg", "psycopg in autocommit"]


@pytest.fixture(params=[*ON_POSTGRES, "sqlite3"])
def db(request, tmp_path):
    """`atomic()` nests, `using` is what a send names, and `committed(item)` looks from another connection."""
    if request.param == "sqlite3":
        connect = lambda: sqlite3.connect(tmp_path / "shop.db")  # noqa: E731
        with contextlib.closing(connect()) as connection:
            connection.execute("create table orders (item text)")
    else:
        url = request.getfixturevalue("postgres").url
        connect = lambda: psycopg.connect(url, autocommit="autocommit" in request.param)  # noqa: E731

    def committed(item):
        with contextlib.closing(connect()) as other:
            return bool(other.execute(f"select 1 from orders where item = '{item}'").fetchall())

    with contextlib.ExitStack() as stack:
        using = None
        if request.param == "django":
            request.getfixturevalue("django_project")
            from django.db import connection
            from django.db.transaction import atomic

            execute = lambda sql: connection.cursor().execute(sql)  # noqa: E731
        elif request.param == "sqlalchemy":
            engine = create_engine(url.replace("postgresql", "postgresql+psycopg", 1))
            stack.callback(engine.dispose)
            using = stack.enter_context(Session(engine))
            atomic = lambda: using.begin_nested() if using.in_transaction() else using.begin()  # noqa: E731
            execute = lambda sql: using.execute(text(sql))  # noqa: E731
        else:
            connection = stack.enter_context(contextlib.closing(connect()))
            atomic, execute = lambda: transaction(connection), connection.execute

        def insert(item=None):
            execute(f"insert into orders (item) values ('{(item := item or os.urandom(6).hex())}')")
            return item

        yield SimpleNamespace(atomic=atomic, using=using, execute=execute, insert=insert, committed=committed)
