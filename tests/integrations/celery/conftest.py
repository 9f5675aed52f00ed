import contextlib
import itertools
import os
import sys
from pathlib import Path

import pytest

from nbtasks.integrations.celery import CeleryFleet
from nbtasks.integrations.celery.tasks import FleetTask
from tests.support import Gate, eventually
from tests.support.servers import RabbitServer, RedisServer, Server

ROOT = Path(__file__).parents[3]
_serials = itertools.count()


class CeleryWorker(Server):
    """A real Celery worker. `environment` has the FLEET_ settings of celery_project.py."""

    def __init__(self, *words, **environment):
        super().__init__()
        self.name = f"w{next(_serials)}@test"
        self.words = ["-n", self.name, "-l", "info", "--without-mingle", "--without-gossip", *words]
        given = {f"FLEET_{name.upper()}": value for name, value in environment.items() if value}
        self.environment = os.environ | given | {"PYTHONPATH": str(ROOT), "C_FORCE_ROOT": "1"}

    def _launch(self):
        command = [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "tests.integrations.celery.celery_project",
            "worker",
            *self.words,
        ]
        return self._spawn(command, env=self.environment)

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _accepts(self):
        return f"{self.name} ready." in self.log


class Urls(dict):
    """A fleet's `broker` and `backend`, with its worker."""

    def __init__(self, urls, worker):
        super().__init__(urls)
        self.worker = worker

    def was_revoked(self, celery_id):
        return f"flagged as revoked: {celery_id}" in self.worker.log


@pytest.fixture(scope="session")
def fleet_redis():
    with RedisServer(password="fleet-pass-9") as server:
        yield server


def database(server, number):
    return f"{server.url.removesuffix('/0')}/{number}"


@pytest.fixture(scope="session")
def redis_fleet(fleet_redis):
    urls = {"broker": database(fleet_redis, 0), "backend": database(fleet_redis, 1)}
    with CeleryWorker("-c", "3", "-Q", "celery,images", **urls) as worker:
        yield Urls(urls, worker)


@pytest.fixture(scope="session")
def fleet_rabbit():
    with RabbitServer() as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_fleet(fleet_redis, fleet_rabbit):
    urls = {"broker": fleet_rabbit.url, "backend": database(fleet_redis, 2)}
    with CeleryWorker("-c", "3", "-Q", "celery,images", **urls) as worker:
        yield Urls(urls, worker)


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def urls(request):
    return request.getfixturevalue(f"{request.param}_fleet")


@pytest.fixture(scope="module")
def shared_fleet(shared_app, urls):
    with CeleryFleet(shared_app, **urls) as fleet:
        yield fleet
    for name in [name for name, task in shared_app.tasks.items() if isinstance(task, FleetTask)]:
        shared_app.tasks.unregister(name)


@pytest.fixture
def fleet(app, shared_fleet):
    return shared_fleet


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log").touch()
    return str(path)


def lines(log):
    return Path(log).read_text().split()


def celery_id(handle):
    """Of a `gated` step."""
    eventually(lambda: handle.state == "WORKING")
    return handle.info["id"]


@contextlib.contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()
