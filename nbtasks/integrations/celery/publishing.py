"""Putting task messages on RabbitMQ or Redis, so that none is dropped unnoticed."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, Final

import kombu
from amqp.exceptions import NotFound

from nbtasks.exceptions import RoutingError
from nbtasks.integrations.celery.errors import FleetError
from nbtasks.integrations.celery.messages import Message

PATIENCE: Final = 10.0  # for a connection, a write or a confirm
LAST_PRIORITY: Final = 9  # RabbitMQ serves the highest first
PERSISTENT: Final = 2

Answer = Callable[[str, Exception | None], None]  # a Celery id, and why the broker did not take it


def _put(channel: Any, celery_id: str, message: Message, **options: Any) -> None:
    kombu.Producer(channel, auto_declare=False).publish(
        message.body,
        headers={**message.headers, "id": celery_id, "root_id": celery_id},
        correlation_id=celery_id,
        content_type="application/json",
        content_encoding="utf-8",
        delivery_mode=PERSISTENT,
        **options,
    )


def _unroutable(message: Message) -> RoutingError:
    exchange, key = message.exchange, message.routing_key
    place = f"bound to exchange {exchange!r} with routing key {key!r}" if exchange else repr(key)
    return RoutingError(f"The fleet's broker has no queue {place}. Check the name, or start a worker that declares it.")


def publish_redis(connection: Any, messages: Mapping[str, Message], answer: Answer) -> None:
    channel = connection.default_channel
    for celery_id, message in messages.items():
        # kombu would take an exchange that this process did not declare for a direct one, and drop what misses.
        key = message.routing_key
        table = channel.get_table(message.exchange) if message.exchange else [(key, "", key)]
        queues = [queue for bound, pattern, queue in table if bound == key or (pattern and re.match(pattern, key))]
        if queues:
            _put(channel, celery_id, message, routing_key=min(queues), priority=message.priority)
        answer(celery_id, None if queues else _unroutable(message))


def _has_exchange(connection: Any, exchange: str) -> bool:
    with connection.channel() as channel, contextlib.suppress(NotFound):
        channel.exchange_declare(exchange, "direct", passive=True)
        return True
    return False


def publish_amqp(connection: Any, messages: Mapping[str, Message], answer: Answer) -> None:
    """All go out before any confirm is waited for, since each wait is a write to the broker's disk."""
    named = {message.exchange for message in messages.values() if message.exchange}
    missing = {exchange for exchange in named if not _has_exchange(connection, exchange)}  # one would close the channel
    unconfirmed: dict[int, str] = {}  # by delivery tag, which counts a channel's messages from 1
    returned: set[str] = set()  # a return comes before its confirm

    def confirm(refusal: Exception | None, tag: int, multiple: bool) -> None:
        for celery_id in [unconfirmed.pop(at) for at in list(unconfirmed) if at == tag or (multiple and at < tag)]:
            answer(celery_id, _unroutable(messages[celery_id]) if celery_id in returned else refusal)

    channel, tags = connection.channel(), itertools.count(1)
    channel.confirm_select()
    full = FleetError("The fleet's broker refused the message. Its queue may be full.")
    channel.events["basic_ack"].add(functools.partial(confirm, None))
    channel.events["basic_nack"].add(functools.partial(confirm, full))
    channel.events["basic_return"].add(lambda error, exchange, key, sent: returned.add(sent.correlation_id))
    for celery_id, message in messages.items():
        if message.exchange in missing:
            answer(celery_id, RoutingError(f"The fleet's broker has no exchange {message.exchange!r}."))
            continue
        unconfirmed[next(tags)] = celery_id
        route = {"exchange": message.exchange, "routing_key": message.routing_key, "mandatory": True}
        _put(channel, celery_id, message, **route, priority=LAST_PRIORITY - message.priority, timeout=PATIENCE)
    while unconfirmed:
        connection.drain_events(timeout=PATIENCE)
    channel.close()
