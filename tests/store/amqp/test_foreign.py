"""Another program's message is kept, also by a queue that drops what is requeued too often."""

import amqp
import pytest

from nbtasks import group
from tests.store.amqp.outsider import Outsider
from tests.support import eventually
from tests.support.tasks import add


@pytest.fixture
def outsider(fleet):
    with (found := Outsider(fleet)).connection:
        found.channel.auto_decode = False
        yield found


def declare_quorum_queue(outsider, delivery_limit):
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": delivery_limit}
    outsider.channel.queue_declare(outsider.queue, durable=True, auto_delete=False, arguments=arguments)


def theirs(outsider):
    """Take all that is in the queue, and return what is not from nbtasks."""
    eventually(lambda: outsider.state()[0])
    return [message for message in iter(outsider.take, None) if message.properties.get("type") != "nbtasks.ready"]


def test_it_is_kept_unchanged_through_many_executors_and_restarts_while_steps_run(fleet, outsider):
    declare_quorum_queue(outsider, delivery_limit=0)
    first = fleet.worker(concurrency=3)
    eventually(lambda: outsider.state() == (0, 3))
    headers = {"list": [1, "two"], "big": 2**40}
    properties = {"content_encoding": "utf-16", "correlation_id": "7", "delivery_mode": 2, "timestamp": 1234}
    outsider.put(amqp.Message("theirs".encode("utf-16"), application_headers=headers, **properties))
    eventually(lambda: first.log.count("not from nbtasks") == 3)
    fleet.app()
    assert add.delay(1, 1).get(60) == 2
    first.signal()
    first.wait()
    second = fleet.worker("--max-tasks-per-child", 1, "-Q", "default,other")
    assert group(add.s(n, n) for n in range(3)).delay().get(60) == [0, 2, 4]
    second.kill()
    [message] = theirs(outsider)
    message.headers.pop("x-delivery-count", None)
    assert message.body == "theirs".encode("utf-16")
    assert message.properties == properties | {"application_headers": headers}


def test_an_alarm_neither_drops_it_nor_doubles_it(fleet, outsider):
    declare_quorum_queue(outsider, delivery_limit=1)
    with (sender := Outsider(fleet)).connection:
        sender.put(amqp.Message(b"theirs"))
    with fleet.rabbit.memory_alarm():
        worker = fleet.worker(concurrency=2)
        eventually(lambda: worker.log.count("not from nbtasks") == 2)
    fleet.app()
    assert add.delay(1, 1).get(60) == 2
    assert [message.body for message in theirs(outsider)] == [b"theirs"]


def test_one_whose_properties_cannot_be_decoded_is_kept_too(fleet, outsider):
    declare_quorum_queue(outsider, delivery_limit=1)
    worker = fleet.worker(concurrency=2)
    eventually(lambda: outsider.state() == (0, 2))
    outsider.put(amqp.Message(b"theirs", correlation_id=b"\xff\xfe"))
    eventually(lambda: worker.log.count("not from nbtasks") == 2)
    eventually(lambda: outsider.state() == (1, 0))
    assert "Traceback" not in worker.log


def test_workers_consume_from_the_queue_again_once_it_is_empty(fleet, outsider):
    declare_quorum_queue(outsider, delivery_limit=1)
    outsider.put(amqp.Message(b"theirs"))
    worker = fleet.worker()
    eventually(lambda: "not from nbtasks" in worker.log)
    assert len(theirs(outsider)) == 1
    eventually(lambda: outsider.state() == (0, 1))
    fleet.app()
    assert add.delay(1, 1).get(60) == 2
