import json
import uuid
from datetime import datetime

import pytest

import tests.support.tasks  # noqa: F401 (entries name its tasks)
from tests.support.servers import RedisServer


class Clock:
    """Stands still until a test sets it."""

    def __init__(self):
        self.set("2031-01-01T00:00Z")

    def set(self, moment):
        self.now = datetime.fromisoformat(moment).timestamp()

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(scope="session")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def store_settings(request, tmp_path):
    """SQLite, unless a test asks for "redis" through indirect parameters."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return {"broker_url": f"sqlite:///{tmp_path / 'store'}"}
    return {"broker_url": request.getfixturevalue("redis").url, "key_prefix": uuid.uuid4().hex}


@pytest.fixture
def clocked_app(make_app, store_settings, clock):
    """Makes apps that share a store with no workers and the injected clock, as separate processes would."""

    def make(**settings):
        app = make_app(**store_settings | settings)
        app.schedule._clock = clock
        return app

    return make


def sent(app):
    """The tick of each run in the store, in order."""
    return sorted(json.loads(run.context)["scheduled_at"] for run in app._engine.connection.store.runs(10_000))


def fire(*apps):
    """Let each scheduler do all that is due."""
    for app in apps:
        while app.schedule.tick() == 0:
            pass
