"""Bad input, fleets that are set up otherwise, outages, and a holder that goes away."""

import pickle

import pytest
import redis

from nbtasks import exceptions
from nbtasks.codec.notes import Progress
from nbtasks.integrations.celery import CeleryFleet, FleetAccessError, FleetError, FleetUnavailableError
from nbtasks.remote.submissions import Submissions
from tests.integrations.celery.conftest import CeleryWorker, celery_id, database, lines, stopped
from tests.support import eventually
from tests.support.servers import RedisServer
from tests.support.tasks import add


@pytest.fixture(scope="module")
def urls(redis_fleet):
    return redis_fleet


def attach(app, urls, **options):
    """For tests that need no answer from remote control."""
    return CeleryFleet(app, **urls, control_timeout=0.1, **options)


def pending_reason(handle):
    value = handle._reference.record.value
    return Progress.unpack(value, handle._reference.reader.codec).label if value else ""


@pytest.mark.parametrize(
    "change, words",
    [
        ({"broker": "sqs://key:hunter2@"}, "amqp://"),
        ({"backend": "rpc://"}, "Redis"),
        ({"broker": "amqp://me:hunter2/x@localhost//"}, "Percent-encode"),
        ({"backend": "redis://:hunter2/x@localhost/0"}, "Percent-encode"),
        ({"max_out": 0}, "max_out"),
    ],
)
def test_bad_settings_are_refused_without_showing_a_password(app, urls, change, words):
    with pytest.raises(exceptions.ConfigurationError, match=words) as error:
        CeleryFleet(app, **urls | change)
    assert "hunter2" not in str(error.value)


def test_what_a_fleet_cannot_do_is_refused(app, fleet):
    with pytest.raises(exceptions.ConfigurationError, match="Did you mean 'queue'"):
        fleet.task("echo", queu="images")
    echo = fleet.task("echo")
    with pytest.raises(exceptions.RoutingError, match="no exchange"):
        echo.apply_async(routing_key="image.png")
    with pytest.raises(exceptions.EncodeError, match="set"):
        echo.delay({1})
    for here in (echo, echo.apply):
        with pytest.raises(exceptions.CanvasError, match="echo"):
            here()
    with pytest.raises(exceptions.EncodeError, match="means nothing to a Celery worker"):
        echo.delay(add.s(1)).get(60)
    with pytest.raises(exceptions.EncodeError, match=r"cannot go to the fleet.*set"):
        (app.task(lambda: {1}).s() | echo.s()).delay().get(60)
    with pytest.raises(exceptions.EncodeError, match="URLs"):
        pickle.dumps(fleet)
    assert b"127.0.0.1" not in pickle.dumps(echo)


def test_two_declarations_of_one_task_keep_their_own_queues(fleet):
    tasks = [fleet.task("request", queue=queue) for queue in ("images", "celery")]
    assert [task.delay().get(60)["delivery_info"]["routing_key"] for task in tasks] == ["images", "celery"]


def test_a_step_that_stays_silent_says_why(fleet):
    unserved, vanished = fleet.task("add", queue="imgaes").delay(1, 2), fleet.task("vanish").delay()
    eventually(lambda: "Did you mean 'images'?" in pending_reason(unserved))
    eventually(lambda: "raised Ignore" in pending_reason(vanished))
    for run in (unserved, vanished):
        assert run.state == "PENDING"
        run.revoke(terminate=True)
        assert run.state == "REVOKED"


def test_a_backend_with_another_database_than_the_workers_is_an_error(make_app, urls, fleet_redis):
    fleet = CeleryFleet(make_app(), broker=urls["broker"], backend=database(fleet_redis, 9))
    with pytest.raises(FleetError, match="uses Redis database 1, and `backend` names database 9"):
        fleet.task("add").delay(1, 2).get(60)


def test_workers_with_no_backend_are_an_error(fleet, urls):
    with (
        CeleryWorker("-P", "solo", "-Q", "bare", broker=urls["broker"]),
        pytest.raises(FleetError, match="no result b"),
    ):
        fleet.task("add", queue="bare").delay(1, 2).get(60)


def test_a_pickled_result_under_a_key_prefix_is_found_and_not_loaded(make_app, urls):
    fleet = attach(make_app(), urls, backend_prefix="team[1]")
    with (
        CeleryWorker("-P", "solo", "-Q", "pickles", **urls, serializer="pickle", prefix="team[1]"),
        pytest.raises(exceptions.DecodeError, match="result_serializer"),
    ):
        fleet.task("add", queue="pickles").delay(1, 2).get(60)


def test_a_fleet_that_was_never_reached_fails_and_an_outage_is_waited_out(make_app, log):
    with RedisServer(append_only=True, tls=True) as broker, RedisServer() as backend:
        fleet = CeleryFleet(make_app(), broker=broker.url, backend=backend.url, control_timeout=0.1)
        mark = fleet.task("mark")
        with stopped(broker):
            with pytest.raises(FleetUnavailableError, match="broker") as error:
                (first := mark.delay("first", log)).get(60)
            assert str(broker.port) not in str(error.value)
            assert "cannot be used" in fleet.table().title
        first.resume()
        eventually(lambda: first._reference.record.value)
        with stopped(broker):
            second = mark.delay("second", log)
            eventually(lambda: "broker cannot be used" in pending_reason(second))
            backend.stop()
            eventually(lambda: "backend cannot be used" in pending_reason(second))
            backend.start()
        with CeleryWorker("-P", "solo", broker=f"{broker.url}&ssl_cert_reqs=required", backend=backend.url):
            assert first.get(60) != second.get(60)
    assert lines(log) == ["first", "second"]


@pytest.mark.parametrize("part", ["broker", "backend"])
def test_a_login_that_is_refused_after_it_has_worked_fails_the_step_with_the_reason(make_app, part):
    with RedisServer(password="first-pass") as broker, RedisServer(password="first-pass") as backend:
        urls = {"broker": broker.url, "backend": backend.url}
        with attach(make_app(worker_concurrency=1), urls) as fleet:
            assert fleet.task("quiet", wait=False).delay().get(60) is None
            with redis.Redis.from_url(urls[part]) as client:
                client.config_set("requirepass", "second-pass")
                client.client_kill_filter(_type="normal", skipme=True)
            with pytest.raises(FleetAccessError, match=f"{part} refused the login") as error:
                fleet.task("add").delay(1, 2).get(60)
    assert "first-pass" not in str(error.value)


def test_a_certificate_that_is_not_trusted_fails_the_step_with_the_reason(make_app, urls):
    with RedisServer(tls=True) as broker:
        untrusted = urls | {"broker": broker.url.partition("?")[0]}
        with (
            attach(make_app(worker_concurrency=1), untrusted) as fleet,
            pytest.raises(FleetAccessError, match=r"not trusted: self.signed.*ssl_ca_certs"),
        ):
            fleet.task("add").delay(1, 2).get(60)


@pytest.mark.parametrize("confirmed", [True, False])
def test_only_an_unconfirmed_publish_is_repeated_and_under_the_same_id(make_app, urls, confirmed):
    app, queue = make_app(), f"idle-{confirmed}"
    with attach(app, urls) as fleet:
        run = fleet.task("add", queue=queue).delay(1, 2)
        eventually(lambda: run._reference.record.value)
    submissions = Submissions(app._engine.connection.store, fleet._attachment.queue)
    [(key, submission)] = submissions.all().items()
    submissions.put(key, submission._replace(confirmed=confirmed))  # False: as a death just after the publish leaves it
    with attach(app, urls) as fleet, fleet._broker.control() as control:
        eventually(lambda: run._reference.record.value)
        assert submissions.all() == {key: submission}
        assert control.depth(queue) == (1 if confirmed else 2)


def test_with_a_broker_of_its_own_a_run_is_interrupted_while_nobody_holds_the_fleet(make_app, urls, fleet_redis, gate):
    app = make_app(broker=database(fleet_redis, 5))
    with attach(app, urls) as fleet:
        run = (fleet.task("gated").s(1, gate.path) | fleet.task("add").s(1)).delay()
        celery_id(run.parent)
    with pytest.raises(exceptions.RunInterruptedError):
        run.get(60)
    gate.open()
    with attach(app, urls):
        assert run.get(60) == 2
    assert len(gate.arrivals()) == 1


def test_a_run_that_is_revoked_while_interrupted_is_revoked_on_the_fleet(make_app, urls, gate):
    app = make_app()
    fleet = attach(app, urls)
    run = fleet.task("gated").delay(1, gate.path)
    out = celery_id(run)
    app.close()
    app.AsyncResult(run.id).revoke()  # which connects the app again, and the fleet with it
    eventually(lambda: urls.was_revoked(out))


def test_a_second_fleet_for_one_broker_takes_over_and_max_out_holds(make_app, urls, gate):
    app = make_app()
    run = attach(app, urls, max_out=2).task("gated").each(range(3), gate=gate.path).delay()
    celery_id(run[0]), celery_id(run[1])
    assert not run[2]._reference.record.holder
    attach(app, urls)
    gate.arrived(3)
    gate.open()
    assert run.get(60) == [0, 1, 2]
    assert len(gate.arrivals()) == 3
