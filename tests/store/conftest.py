import uuid

import pytest

from nbtasks.store.sqlite import SQLiteStore
from tests.servers import RedisServer
from tests.store.driving import Clock, Driver


@pytest.fixture(scope="package")
def store_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(params=["sqlite"])
def store(request, tmp_path, clock):
    if request.param == "sqlite":
        store = SQLiteStore(tmp_path / "store", clock)
    else:
        from nbtasks.store.redis import RedisStore

        store = RedisStore(request.getfixturevalue("store_server").url, uuid.uuid4().hex, clock)
    yield store
    store.close()


@pytest.fixture
def drive(store):
    return Driver(store)
