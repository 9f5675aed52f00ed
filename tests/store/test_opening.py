"""Ways of reaching Redis, and losing it."""

import pytest
import redis

from nbtasks import group
from tests.support import eventually
from tests.support.servers import RedisServer
from tests.support.tasks import add, gated, xsum


@pytest.mark.parametrize(
    "how",
    [
        {"tls": True, "password": "p@ss/word"},
        {"unix": True},
        {"user": "jobs", "password": "p@ss/word", "keys": "~nbtasks:*"},
    ],
    ids=str,
)
def test_an_app_and_a_worker_meet_through_tls_a_socket_or_an_acl_user(make_fleet, how):
    with RedisServer(**how) as server:
        fleet = make_fleet(redis=server, key_prefix=None)
        worker = fleet.worker(name="w")
        app = fleet.app()
        assert (group(add.s(1, 1), add.s(2, 2)) | xsum.s()).delay().get(60) == 6
        assert app.control.shutdown(timeout=60)
        assert worker.wait() == 0
        assert "word" not in worker.log + repr(app)


def test_senders_and_workers_ride_out_a_restart_and_a_dropped_connection(make_fleet, gate):
    with RedisServer(append_only=True) as server:
        fleet = make_fleet(redis=server, worker_lease=2, broker_connection_timeout=60)
        worker = fleet.worker(name="w", concurrency=2)
        app = fleet.app()
        run = (gated.s(1, gate.path) | add.s(1)).delay()
        gate.arrived()
        server.kill()
        gate.open()
        eventually(lambda: "Waiting for it" in worker.log)
        server.start()
        assert (run.get(60), len(gate.arrivals())) == (2, 1)
        assert redis.Redis.from_url(server.url).client_kill_filter(_type="normal", skipme=True)
        assert add.delay(2, 2).get(60) == 4
        assert eventually(lambda: app.control.ping(timeout=60)) == [{"w": {"ok": "pong"}}]
        fleet.close()


def test_a_worker_goes_on_after_its_server_has_lost_everything(make_fleet):
    with RedisServer() as server:
        fleet = make_fleet("rabbitmq", redis=server, broker_connection_timeout=60)
        fleet.worker()
        fleet.app()
        assert add.delay(1, 1).get(60) == 2
        server.kill()
        server.start()
        assert add.delay(2, 2).get(60) == 4
        fleet.close()


def test_apps_with_different_prefixes_share_a_server_and_see_nothing_of_each_other(make_fleet):
    served, other = make_fleet(), make_fleet()
    served.worker()
    waiting = other.app().send_task("add", [1, 1])
    app = served.app()
    done = app.send_task("add", [2, 2])
    assert (done.get(60), waiting.state, app.runs(), other.names()) == (4, "PENDING", [done], [])
