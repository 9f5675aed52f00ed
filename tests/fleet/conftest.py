import contextlib

import pytest

from tests.servers import RabbitServer, RedisServer, shared
from tests.workers import KINDS, Fleet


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
