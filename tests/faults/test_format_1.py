"""Stores as the first format wrote them. Whatever comes later has to open them."""

import json

import pytest
import redis

from nbtasks import group
from nbtasks.exceptions import RunInterruptedError
from tests.faults.format_1.make import HERE, SETTINGS
from tests.servers import RedisServer
from tests.store.inspecting import alter
from tests.workers import Fleet


def check(app, start_workers):
    interrupted, finished = app.runs()
    assert (finished.id, finished.get(), finished.parent.get()) == ("finished", 1503, [3, 1500])
    assert app.AsyncResult("finished").state == "SUCCESS"
    with pytest.raises(RunInterruptedError):
        interrupted.get(60)
    start_workers()
    assert interrupted.resume().get(60) == 34
    assert interrupted.parent.results[1].record.holder.startswith("old")  # it did not run again
    assert group(app.signature("add", (1, 2))).delay().get(60) == [3]


def test_an_sqlite_store_of_format_1_is_read_and_resumed_on_local_workers(make_app, tmp_path):
    app = make_app()
    (folder := tmp_path / app.address.folder).mkdir(0o700, parents=True)
    (folder / "store.db").touch(0o600)
    alter(folder, (HERE / "sqlite.sql").read_text())
    check(app, lambda: None)


def test_a_redis_store_of_format_1_is_read_and_resumed(tmp_path):
    with RedisServer() as server, Fleet("redis", tmp_path, redis=server, **SETTINGS) as fleet:
        with redis.Redis.from_url(server.url) as client:
            for line in (HERE / "redis.jsonl").read_text().splitlines():
                client.execute_command(*(word.encode("latin-1") for word in json.loads(line)))
        check(fleet.app(), lambda: fleet.worker("-Q", "default,unserved"))
