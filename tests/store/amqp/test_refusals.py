"""What waiting cannot cure is raised, with its reason."""

import uuid

import pytest

from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.store.records import ClaimRequest
from tests.support import eventually
from tests.support.servers import LOOPBACK
from tests.support.tasks import add

ALL = ".*"


def new_user(fleet, configure=ALL, write=ALL, read=ALL):
    """Its name and its URL."""
    name, password = uuid.uuid4().hex, uuid.uuid4().hex  # a plain word would be masked in later tests' messages
    fleet.rabbit.control("add_user", name, password)
    fleet.rabbit.control("set_permissions", name, configure, write, read)
    return name, fleet.rabbit.url.replace("guest:guest", f"{name}:{password}")


def assert_send_is_refused(fleet, said, **settings):
    with pytest.raises(StoreError, match=said) as caught:
        fleet.app(**settings).send_task("add", [1, 1])
    assert not isinstance(caught.value, StoreUnavailableError)
    assert fleet.store.runs(1) == []


def test_a_user_who_may_not_publish_can_neither_send_nor_start_a_worker(fleet):
    _, url = new_user(fleet, write=fleet.settings["key_prefix"])
    assert_send_is_refused(fleet, "denied access.*amq.default", broker_url=url)
    worker = fleet.start("worker", "-c", 1, broker_url=url)
    assert worker.wait() != 0
    assert "denied access" in worker.log


def test_a_queue_that_cannot_be_declared_fails_the_send(fleet, outsider):
    assert_send_is_refused(fleet, "cannot be declared.*255 bytes", key_prefix="x" * 250)
    assert_send_is_refused(fleet, "cannot be declared.*reserved prefix", key_prefix="amq")
    outsider.channel.queue_declare(outsider.queue, exclusive=True)
    assert_send_is_refused(fleet, "'default' cannot be declared.*RESOURCE_LOCKED")


def test_a_virtual_host_with_no_room_for_a_queue_fails_the_send(fleet):
    host = uuid.uuid4().hex
    fleet.rabbit.control("add_vhost", host)
    fleet.rabbit.control("set_permissions", "-p", host, "guest", ALL, ALL, ALL)
    fleet.rabbit.control("set_vhost_limits", "-p", host, '{"max-queues": 0}')
    assert_send_is_refused(fleet, "cannot be declared.*queue limit", broker_url=fleet.rabbit.url[:-1] + host)


def test_tls_that_cannot_work_fails_the_send(fleet, tmp_path):
    address = fleet.rabbit.tls_url.partition("?")[0]
    authority = tmp_path / "authority.pem"
    assert_send_is_refused(fleet, "ssl_ca_certs.*not a file", broker_url=f"{address}?ssl_ca_certs={authority}")
    authority.write_text("not a certificate")
    assert_send_is_refused(fleet, "TLS with.*failed", broker_url=f"{address}?ssl_ca_certs={authority}")
    assert_send_is_refused(fleet, "TLS with.*failed", broker_url=f"amqps://{LOOPBACK}:{fleet.rabbit.port}//")


def test_an_executor_whose_login_is_withdrawn_raises_and_does_not_wait(fleet):
    user, url = new_user(fleet)
    store, request = fleet.app(broker_url=url)._engine.connection.store, ClaimRequest(["default"], {})
    assert store.finish_and_claim("w/1", [], request, 0.01) == []
    fleet.rabbit.control("delete_user", user)  # which closes its connections
    with pytest.raises(StoreError, match="refused the login"):
        eventually(lambda: store.finish_and_claim("w/1", [], request, 0.01))


def test_a_queue_that_a_worker_may_not_use_does_not_keep_it_from_the_others(fleet, outsider):
    _, url = new_user(fleet, configure="default$")
    fleet.app()
    add.apply_async((1, 1), queue="closed")
    run = add.delay(2, 2)
    outsider.take()
    worker = fleet.worker(broker_url=url)
    assert run.get(60) == 4
    eventually(lambda: "'closed' cannot be declared" in worker.log)


def test_a_worker_whose_login_is_withdrawn_stops_with_the_reason(fleet):
    user, url = new_user(fleet)
    worker = fleet.worker(broker_url=url)
    fleet.rabbit.control("delete_user", user)
    assert worker.wait() != 0
    assert "refused the login" in worker.log
