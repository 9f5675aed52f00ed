"""Putting task messages on RabbitMQ or Redis, so that none is dropped unnoticed."""

import contextlib
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, Final

import kombu
from amqp.exceptions import NotFound

from nbtasks.exceptions import RoutingError
from nbtasks.integrations.celery.errors import FleetError
from nbtasks.integrations.celery.messages import Message
from nbtasks.remote.protocol import Confirm

TIMEOUT: Final = 10.0  # for a connection, a write or a confirm
LAST_PRIORITY: Final = 9  # RabbitMQ serves the highest first
CELERYS_PRIORITY: Final = 0  # of a task that was given none: the first on Redis, and the last on RabbitMQ
PERSISTENT: Final = 2


def _publish(channel: Any, celery_id: str, message: Message, **options: Any) -> None:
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
    place = repr(message.routing_key)
    if message.exchange:
        place = f"bound to exchange {message.exchange!r} with routing key {place}"
    return RoutingError(f"The fleet's broker has no queue {place}. Check the name, or start a worker that declares it.")


def publish_redis(connection: Any, messages: Mapping[str, Message], confirm: Confirm) -> None:
    channel = connection.default_channel
    for celery_id, message in messages.items():
        queues = _bound_queues(channel, message)
        if queues:
            priority = CELERYS_PRIORITY if message.priority is None else message.priority
            _publish(channel, celery_id, message, routing_key=min(queues), priority=priority)
            confirm(celery_id, None)
        else:
            confirm(celery_id, _unroutable(message))


def _bound_queues(channel: Any, message: Message) -> list[str]:
    """kombu would take an exchange that this process did not declare for a direct one, and drop what misses."""
    key = message.routing_key
    if not message.exchange:
        return [key]
    bindings = channel.get_table(message.exchange)
    return [queue for bound, pattern, queue in bindings if bound == key or (pattern and re.match(pattern, key))]


def _has_exchange(connection: Any, exchange: str) -> bool:
    with connection.channel() as channel, contextlib.suppress(NotFound):
        channel.exchange_declare(exchange, "direct", passive=True)
        return True
    return False


def publish_amqp(connection: Any, messages: Mapping[str, Message], confirm: Confirm) -> None:
    """All go out before any confirm is waited for, since each wait is a write to the broker's disk."""
    named = {message.exchange for message in messages.values() if message.exchange}
    missing = {exchange for exchange in named if not _has_exchange(connection, exchange)}  # one would close the channel
    unconfirmed: dict[int, str] = {}  # by delivery tag, which counts a channel's messages from 1
    returned: set[str] = set()  # a return comes before its confirm

    def on_confirm(rejection: Exception | None, tag: int, multiple: bool) -> None:
        tags = [earlier for earlier in unconfirmed if earlier <= tag] if multiple else [tag]
        for confirmed in tags:
            celery_id = unconfirmed.pop(confirmed)
            if celery_id in returned:
                confirm(celery_id, _unroutable(messages[celery_id]))
            else:
                confirm(celery_id, rejection)

    channel = connection.channel()
    delivery_tags = itertools.count(1)
    channel.confirm_select()
    full = FleetError("The fleet's broker refused the message. Its queue may be full.")
    channel.events["basic_ack"].add(functools.partial(on_confirm, None))
    channel.events["basic_nack"].add(functools.partial(on_confirm, full))
    channel.events["basic_return"].add(lambda error, exchange, key, sent: returned.add(sent.correlation_id))
    for celery_id, message in messages.items():
        if message.exchange in missing:
            confirm(celery_id, RoutingError(f"The fleet's broker has no exchange {message.exchange!r}."))
            continue
        unconfirmed[next(delivery_tags)] = celery_id
        route = {"exchange": message.exchange, "routing_key": message.routing_key, "mandatory": True}
        priority = CELERYS_PRIORITY if message.priority is None else LAST_PRIORITY - message.priority
        _publish(channel, celery_id, message, **route, priority=priority, timeout=TIMEOUT)
    while unconfirmed:
        connection.drain_events(timeout=TIMEOUT)
    channel.close()
