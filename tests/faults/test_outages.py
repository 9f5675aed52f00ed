"""What a person sees while the store is locked, away or damaged."""

import os
import threading
from pathlib import Path

import pytest

from nbtasks.exceptions import DecodeError, StoreUnavailableError
from nbtasks.store.sqlite import session
from tests.store.inspecting import connect
from tests.support import eventually
from tests.support.servers import RedisServer
from tests.support.tasks import add, gated, identity
from tests.support.workers import Fleet


def test_a_process_that_keeps_the_write_lock_stops_sends_and_loses_nothing(make_app, gate, monkeypatch):
    app = make_app(broker_connection_timeout=0.01)
    done, running = add.delay(1, 2), gated.delay(1, gate.path)
    done.get(60)
    gate.arrived()
    with connect(app._engine.address.folder) as frozen:
        frozen.execute("BEGIN IMMEDIATE")
        gate.open()
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailableError, match="keeps it locked"):
            patch.setattr(session, "LOCK_TIMEOUT", 0.1)
            add.delay(2, 2)
        assert app.AsyncResult(done.id).result == 3
    assert (running.get(60), len(gate.arrivals()), len(app.runs())) == (1, 1, 2)


def test_a_wait_says_once_that_the_store_is_away_and_goes_on(tmp_path, caplog):
    with RedisServer(append_only=True) as server, Fleet("redis", tmp_path, redis=server) as fleet:
        fleet.app(broker_connection_timeout=0.05)
        run, values = add.delay(1, 2), []
        server.kill()
        (waiter := threading.Thread(target=lambda: values.append(run.get(60)))).start()
        eventually(lambda: "Waiting for it" in caplog.text)
        server.start()
        fleet.worker()
        waiter.join()
    assert (values, caplog.text.count("Waiting for it")) == ([3], 1)


def test_a_large_value_that_a_power_cut_left_short_is_never_loaded_or_used_again(make_app):
    app, value = make_app(), os.urandom(1 << 20)
    first = identity.delay(value)
    assert first.get(60) == value
    for file in Path(app._engine.address.folder).glob("blobs/*"):
        os.truncate(file, 4096)
    with pytest.raises(DecodeError, match="no longer in the store"):
        app.AsyncResult(first.id).get()
    assert identity.delay(value).get(60) == value
