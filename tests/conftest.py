import contextlib
import os
import signal

import pytest

from nbtasks import App
from nbtasks.core import current
from tests.support import Gate, Log
from tests.support.servers import RabbitServer, RedisServer, shared
from tests.support.workers import KINDS, Fleet


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test, kernel or script that a test starts may touch the user's own stores or broker."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("NBTASKS_")]:
            patch.delenv(name)
        patch.setenv("NBTASKS_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores SIGINT, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_app(private_home):
    app = App("shared", worker_concurrency=2, set_as_current=False)
    yield app
    app.close()


@pytest.fixture
def app(shared_app):
    """An app whose two local workers are already running. Its settings are put back after the test."""
    before = dict(shared_app.conf)
    shared_app.set_current()
    yield shared_app
    shared_app.conf.update(before)
    current.latest_app = None


@pytest.fixture
def make_app(tmp_path):
    """Makes apps with a store and workers of their own."""
    made = []

    def make(main="own", **settings):
        made.append(App(main, **{"home": tmp_path / "home", "worker_concurrency": 2, **settings}))
        return made[-1]

    yield make
    for app in made:
        app.close()
    current.latest_app = None


@pytest.fixture
def make_gate(tmp_path):
    """Gates that are opened after the test, so that one that fails leaves no shared worker busy."""
    with contextlib.ExitStack() as stack:

        def make(name):
            gate = Gate(tmp_path / name)
            stack.callback(gate.open)
            return gate

        yield make


@pytest.fixture
def gate(make_gate):
    return make_gate("gate")


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


@pytest.fixture(params=["workers", "eager"])
def either(request, app):
    """The app, once with workers and once eager, since the two must agree."""
    app.conf.task_always_eager = request.param == "eager"
    return app


@pytest.fixture
def make_fleet(tmp_path):
    """Fleets on this process's shared servers, unless a test brings its own."""
    with contextlib.ExitStack() as stack:

        def make(kind="redis", redis=None, rabbit=None, **settings):
            redis = redis or (shared(RedisServer) if kind != "sqlite" else None)
            rabbit = rabbit or (shared(RabbitServer) if kind == "rabbitmq" else None)
            return stack.enter_context(Fleet(kind, tmp_path, redis=redis, rabbit=rabbit, **settings))

        yield make


@pytest.fixture(params=KINDS)
def fleet(request, make_fleet):
    return make_fleet(request.param)
