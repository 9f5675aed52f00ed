"""What a Dask worker, and other users of its machine, can get at."""

import stat
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from pathlib import Path

import pytest

from nbtasks import current_app
from nbtasks.core.plan import NO_STEP
from nbtasks.exceptions import ConfigurationError


@pytest.fixture
def from_a_step(app):
    @app.task(bind=True)
    def call_store(self, method, args):
        return getattr(self.request.attempt.connection.store, method)(*args)

    return lambda method, *args: call_store.delay(method, args).get(60)


def test_a_step_is_told_that_it_cannot_list_the_senders_history(app):
    with pytest.raises(ConfigurationError, match=r"A step on a Dask cluster cannot do this, which needs runs\(\)"):
        app.task(lambda: current_app().runs(), name="history").delay().get(60)


@pytest.mark.parametrize(
    "call",
    [
        ("finish_and_claim", "another/1", []),
        ("collect", "another", 0),
        ("post", "another", '{"command": "shutdown"}'),
        ("entries", "schedule"),
        ("put_entry", "ordered rate limits", "add", b"1"),
        ("purge", "", None),
        ("put_blobs", "run", NO_STEP, {"../elsewhere": None}),
    ],
    ids=lambda call: call[0],
)
def test_the_rest_of_the_store_is_refused(from_a_step, call):
    with pytest.raises(ConfigurationError, match=f"needs {call[0]}"):
        from_a_step(*call)


def test_a_workers_housekeeping_asks_for_nothing_that_is_refused(app):
    @app.task(bind=True)
    def keep_house(self):
        from nbtasks.local.processes import WorkerConfig
        from nbtasks.worker.supervising.housekeeping import Housekeeper

        config = WorkerConfig(self.request.attempt.holder.partition("/")[0], None, 1, [], "")
        keeper = Housekeeper(self.request.attempt.connection.store, config, str, list, list, print)
        keeper._last_beat = time.time()  # as once it has been in touch for a whole lease
        keeper._round()

    keep_house.delay().get(60)


def test_a_step_sees_who_holds_other_steps_but_not_their_arguments(app, from_a_step, gate):
    run = app.task(lambda password: gate.wait(), name="logs_in").delay("open sesame")
    gate.arrived()
    leases = repr(from_a_step("leases"))
    gate.open()
    run.get(60)
    assert "logs_in" in leases and "open sesame" not in leases


def test_a_workers_copies_and_its_relay_are_its_users_alone(app):
    @app.task(bind=True)
    def relay(self):
        return self.request.attempt.connection.store.drain.__wrapped__.__self__._relay

    found = relay.delay().get(60)
    for folder in Path(found.folder), Path(found.address).parent:
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with pytest.raises(AuthenticationError):
        Client(found.address, authkey=b"another key")
