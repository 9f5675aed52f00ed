import uuid

import pytest

from nbtasks.store.amqp import BrokeredStore
from nbtasks.store.redis import RedisStore
from nbtasks.store.sqlite import SQLiteStore
from tests.store.driving import Clock, Driver
from tests.support.servers import RabbitServer, RedisServer, shared


@pytest.fixture(scope="package")
def store_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(params=["sqlite", "redis", "rabbitmq"])
def store(request, tmp_path, clock):
    if request.param == "sqlite":
        store = SQLiteStore(tmp_path / "store", clock)
    else:
        store = RedisStore(request.getfixturevalue("store_server").url, uuid.uuid4().hex, clock)
    if request.param == "rabbitmq":
        store = BrokeredStore(store, shared(RabbitServer).url, f"{uuid.uuid4().hex}.", (), "test")
    yield store
    store.close()


@pytest.fixture
def drive(store):
    return Driver(store)
