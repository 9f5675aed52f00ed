"""Stores as the first format wrote them. Whatever comes later has to open them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from nbtasks import group
from nbtasks.exceptions import RunInterruptedError, StoreError
from nbtasks.store.records import ClaimRequest
from nbtasks.store.redis import RedisStore
from nbtasks.store.sqlite import SQLiteStore, formats
from tests.faults.format_1.make import HERE, SETTINGS
from tests.store.driving import Driver, step
from tests.store.inspecting import alter
from tests.support.servers import RedisServer
from tests.support.workers import Fleet


def check(app, start_workers):
    interrupted, finished = app.runs()
    assert (finished.id, finished.get(), finished.parent.get()) == ("finished", 1503, [3, 1500])
    assert app.AsyncResult("finished").state == "SUCCESS"
    with pytest.raises(RunInterruptedError):
        interrupted.get(60)
    start_workers()
    assert interrupted.resume().get(60) == 34
    assert interrupted.parent.results[1]._reference.record.holder.startswith("old")  # it did not run again
    assert group(app.signature("add", (1, 2))).delay().get(60) == [3]


def make_sqlite(folder):
    folder.mkdir(0o700, parents=True)
    (folder / "store.db").touch(0o600)
    alter(folder, (HERE / "sqlite.sql").read_text())
    return folder


def fill_redis(client):
    for line in (HERE / "redis.jsonl").read_text().splitlines():
        client.execute_command(*(word.encode("latin-1") for word in json.loads(line)))


def test_an_sqlite_store_of_format_1_is_read_and_resumed_on_local_workers(make_app, tmp_path):
    app = make_app()
    make_sqlite(tmp_path / app._engine.address.folder)
    check(app, lambda: None)


def test_a_redis_store_of_format_1_is_read_and_resumed(tmp_path):
    with RedisServer() as server, Fleet("redis", tmp_path, redis=server, **SETTINGS) as fleet:
        with redis.Redis.from_url(server.url) as client:
            fill_redis(client)
        check(fleet.app(), lambda: fleet.worker("-Q", "default,unserved"))


def schema(folder):
    tables = alter(folder, "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY name")
    columns = {table: alter(folder, f"PRAGMA table_info({table})") for (table,) in tables}
    indexes = alter(folder, "SELECT name, sql FROM sqlite_schema WHERE type = 'index' ORDER BY name")
    return alter(folder, "PRAGMA user_version"), columns, [(name, sql and sql.split()) for name, sql in indexes]


def open_at_once(open_store):
    together = threading.Barrier(4)

    def count_runs(_):
        together.wait()
        return len(open_store().runs(9))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_runs, range(4))) == [2] * 4


def check_queued_steps_and_limits(store):
    """The fixture has one step queued, and a limit of one an hour on the task `limited`."""
    drive, request = Driver(store), ClaimRequest(["unserved"], {})
    drive.send([step(queue="unserved", task="limited")] * 2)
    assert [claim.task for claim in drive.work(request)] == ["mul", "limited"]


def test_a_migrated_sqlite_store_is_as_a_new_one_however_many_open_it_at_once(tmp_path):
    folder = make_sqlite(tmp_path / "old")
    open_at_once(lambda: SQLiteStore(folder))
    assert schema(folder) == schema(SQLiteStore(tmp_path / "new").folder)
    assert alter(folder, "PRAGMA user_version; PRAGMA integrity_check") == [(2,), ("ok",)]
    check_queued_steps_and_limits(SQLiteStore(folder))


def test_a_migration_that_fails_leaves_the_store_as_it_was(tmp_path, monkeypatch):
    folder = make_sqlite(tmp_path / "old")
    before = schema(folder)
    monkeypatch.setitem(formats.MIGRATIONS, 1, formats.MIGRATIONS[1] + "nonsense")
    with pytest.raises(StoreError):
        SQLiteStore(folder)
    assert schema(folder) == before


def test_a_redis_store_is_migrated_however_many_open_it_at_once_and_though_it_is_full():
    with RedisServer() as server, redis.Redis.from_url(server.url) as client:
        fill_redis(client)
        client.config_set("maxmemory", 1)
        open_at_once(lambda: RedisStore(server.url, "fixture"))
        assert client.get("fixture:/format") == b"2"
        client.config_set("maxmemory", 0)
        check_queued_steps_and_limits(RedisStore(server.url, "fixture"))
