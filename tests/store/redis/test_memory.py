"""Writes that are too large for a Redis with a maxmemory."""

import os

import pytest
import redis

from nbtasks.exceptions import LimitExceededError, StoreUnavailableError
from nbtasks.store.redis import RedisStore, memory
from tests.store.driving import chain, step
from tests.support.servers import RedisServer
from tests.support.workers import Fleet

MB = 1 << 20


@pytest.fixture
def server():
    with RedisServer(maxmemory="20mb") as server:
        yield server


@pytest.fixture
def client(server):
    with redis.from_url(server.url) as client:
        yield client


@pytest.fixture
def store(server):
    return RedisStore(server.url, "app")


def send(drive, shape, megabytes, run="r"):
    if shape == "inline":
        drive.send([step(args=bytes(MB // 128))] * 128 * megabytes, run)
    else:
        drive.send(chain(2), run, blobs={f"{run}{number}": bytes(MB - 100) for number in range(megabytes)})


def received(client):
    return client.info("stats")["total_net_input_bytes"]


shapes = pytest.mark.parametrize("shape", ["blobs", "inline"])


@shapes
@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_more_than_maxmemory_is_past_a_limit_and_is_not_sent(drive, client, shape, policy):
    client.config_set("maxmemory-policy", policy)
    before = set(client.keys())
    with pytest.raises(LimitExceededError, match=r"3\d\.\d MB.*maxmemory is 20\.0 MB.*Raise"):
        send(drive, shape, 30)
    assert set(client.keys()) == before and received(client) < MB


@shapes
def test_more_than_is_free_is_not_sent_until_there_is_room(store, drive, client, shape):
    send(drive, "blobs", 10, "old")
    drive.work()
    before = received(client)
    with pytest.raises(StoreUnavailableError, match="is free"):
        send(drive, shape, 10)
    assert received(client) - before < MB
    store.forget("old")
    send(drive, shape, 10)


@shapes
def test_a_send_that_took_the_room_itself_can_be_repeated(store, drive, shape):
    for _ in range(2):
        send(drive, shape, 10)
    assert store.run("r")


def test_blobs_that_the_server_has_need_no_room(store, drive):
    for run in "r", "second":
        drive.send(chain(1), run, blobs={str(number): bytes(MB - 100) for number in range(12)})
    assert store.run("second")


@pytest.mark.parametrize("megabytes", [6, 7.9, 8.1, 9, 11, 19])
def test_a_value_for_an_empty_server_is_stored_or_past_a_limit_and_never_waits(store, drive, megabytes):
    drive.send(chain(1))
    try:
        store.put_blobs("r", 0, {"value": bytes(int(megabytes * MB))})
    except LimitExceededError:
        assert megabytes > 8


@shapes
@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_a_send_that_is_refused_halfway_leaves_nothing(store, drive, client, monkeypatch, shape, policy):
    monkeypatch.setattr(memory.Memory, "lacks_room_for", lambda *_: False)  # as if another sender took it meanwhile
    client.config_set("maxmemory-policy", policy)
    send(drive, "blobs", 10, "old")
    keys, before = set(client.keys()), received(client)
    with pytest.raises(StoreUnavailableError, match="maxmemory"):
        send(drive, shape, 15)
    assert set(client.keys()) == keys and received(client) - before < 3 * 16 * MB
    assert len(store.blob("old9")) == MB - 100


def test_a_result_that_could_never_fit_fails_its_step(server, tmp_path):
    with Fleet("redis", tmp_path, redis=server, secret="s") as fleet:
        make = fleet.app().task(lambda size: os.urandom(size), name="make")
        fleet.worker("-l", "critical", app=None)
        with pytest.raises(LimitExceededError, match=r"result of make.*maxmemory"):
            make.delay(30 * MB).get(60)
        assert len(make.delay(2 * MB).get(60)) == 2 * MB
