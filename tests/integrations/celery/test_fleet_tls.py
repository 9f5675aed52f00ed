"""The bridge checks certificates and their host names.

Only one of these tests needs Celery. They matter most with redis-py 5, which needs kombu 5.5: kombu 5.7 refuses it.
"""

import contextlib

import pytest
from amqp.exceptions import ResourceLocked

from nbtasks.exceptions import ConfigurationError
from nbtasks.integrations.celery import CeleryFleet, FleetAccessError
from nbtasks.integrations.celery.backend import Backend
from nbtasks.integrations.celery.broker import Broker
from tests.support.servers import LOOPBACK, RabbitServer, RedisServer, shared

OTHER_NAME = "localhost"  # the same server, whose certificate has only its address


@pytest.fixture(scope="module")
def rediss_url():
    with RedisServer(tls=True) as server:
        yield server.url


@pytest.fixture
def amqps_url():
    return shared(RabbitServer).tls_url


def use_backend(url):
    with contextlib.closing(Backend(url, "")) as backend:
        assert backend.read(["absent"]) == {}


def use_broker(url):
    with Broker(url, {}, 1).control() as control:
        assert control.depth("absent") == 0


@pytest.fixture(params=["rediss-backend", "rediss-broker", "amqps-broker"])
def connect(request, monkeypatch):
    """Uses a server under a host name. Its authority is `{authority}` in the query, or else among the system's."""
    monkeypatch.setattr("kombu.utils.functional.sleep", lambda seconds: None)  # its pause before a second try
    url = request.getfixturevalue(f"{request.param.partition('-')[0]}_url")
    use = use_backend if request.param == "rediss-backend" else use_broker
    address, _, authority = url.partition("?ssl_ca_certs=")

    def connect(host, query, trusted=True):
        if trusted and "{authority}" not in query:
            monkeypatch.setenv("SSL_CERT_FILE", authority)
        use(address.replace(LOOPBACK, host) + query.format(authority=authority))

    return connect


@pytest.mark.parametrize(
    "query",
    [
        "",
        "?ssl_ca_certs={authority}",
        "?ssl_cert_reqs=required",
        "?ssl_cert_reqs=CERT_REQUIRED&ssl_ca_certs={authority}",
        "?ssl_cert_reqs=optional&ssl_ca_certs={authority}",
        "?ssl_check_hostname=true&ssl_ca_certs={authority}",
    ],
)
def test_a_certificate_is_accepted_only_for_its_own_host_name(connect, query):
    connect(LOOPBACK, query)
    with pytest.raises(FleetAccessError, match="for another host"):
        connect(OTHER_NAME, query)


def test_a_certificate_from_an_unknown_authority_is_refused(connect):
    with pytest.raises(FleetAccessError, match="ssl_ca_certs"):
        connect(LOOPBACK, "", trusted=False)


@pytest.mark.parametrize(
    "query", ["?ssl_cert_reqs=none", "?ssl_cert_reqs=CERT_NONE", "?ssl_check_hostname=false&ssl_ca_certs={authority}"]
)
def test_the_url_can_turn_the_check_off(connect, query):
    connect(OTHER_NAME, query, trusted=False)


def test_a_task_goes_to_a_fleet_through_amqps_and_its_result_comes_back(make_app, fleet_rabbit, rabbitmq_fleet):
    with CeleryFleet(make_app(), broker=fleet_rabbit.tls_url, backend=rabbitmq_fleet["backend"]) as fleet:
        assert fleet.task("add").delay(1, 2).get(60) == 3
        assert rabbitmq_fleet.worker.name in [worker.name for worker in fleet.workers()]


def test_the_reply_queue_is_exclusive_as_rabbitmq_4_3_requires(amqps_url):
    with Broker(amqps_url, {}, 0.01).control() as control, Broker(amqps_url, {}, 0.01).control() as other:
        mailbox = control._mailbox
        mailbox.queue_exclusive = False  # the default of kombu 5.6, and all that 5.5 can do
        mailbox.reply_queue(control._connection.default_channel).declare()
        with pytest.raises(ResourceLocked):
            other._connection.default_channel.queue_declare(mailbox.reply_queue.name, passive=True)


@pytest.mark.parametrize("url", ["rediss://host/0?ssl_cert_reqs=maybe", "amqps://host//?ssl_cacerts=file"])
def test_a_mistyped_tls_option_is_an_error(url):
    with pytest.raises(ConfigurationError, match="ssl_cert_reqs"):
        Broker(url, {}, 1)
