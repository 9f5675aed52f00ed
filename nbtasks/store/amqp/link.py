"""The connection that declares and consumes. It never publishes, so an alarm in RabbitMQ does not block it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import kombu
from amqp import exceptions

from nbtasks.core.routing import Binding
from nbtasks.store.amqp.connection import Connection
from nbtasks.store.amqp.errors import CHANNEL_REFUSALS, QueueRefusedError, reason
from nbtasks.store.amqp.url import Endpoint

LONGEST_NAME: Final = 255  # in bytes
LOOK_UP_EVERY: Final = 0.1  # seconds, to see whether another thread wants a wait to end
DELIVERY_COUNTS: Final = frozenset({"x-delivery-count", "x-acquired-count"})  # headers that a quorum queue adds


class Link(Connection):
    """`prefix` goes in front of the names of queues and exchanges."""

    def __init__(self, endpoint: Endpoint, prefix: str, bindings: Sequence[Binding]) -> None:
        super().__init__(endpoint)
        self._prefix = prefix
        self._bindings = bindings
        self._declared: set[str] = set()
        self._quorum_queues: set[str] = set()
        self._channel.auto_decode = False  # a copy must have the same bytes
        self._channel.basic_qos(0, 1, False)

    def waiting(self, queue: str) -> int:
        self._declare([queue])
        return int(self._channel.queue_declare(self._prefix + queue, passive=True).message_count)

    def receive(self, queues: Sequence[str], wait: float, is_woken: Callable[[], bool] = bool) -> dict[str, Any]:
        """At most one message from each queue, waiting for the first. Each has to be acknowledged or requeued."""
        self._declare(queues)
        channel = self._channel
        messages: dict[str, Any] = {}
        if wait <= 0:
            for queue in queues:
                message = channel.basic_get(self._prefix + queue)
                if message:
                    messages[queue] = message
            return messages
        tags = [
            channel.basic_consume(self._prefix + queue, callback=functools.partial(messages.__setitem__, queue))
            for queue in queues
        ]
        deadline = time.monotonic() + wait
        while not (messages or is_woken()) and wait > 0:
            with contextlib.suppress(TimeoutError):
                self._amqp.drain_events(timeout=min(wait, LOOK_UP_EVERY))
                break
            wait = deadline - time.monotonic()
        for tag in tags:  # or the next message would be kept from idle executors while this one is busy
            channel.basic_cancel(tag)
        return messages

    def acknowledge(self, message: Any) -> None:
        self._channel.basic_ack(message.delivery_tag)

    def requeue(self, message: Any) -> None:
        self._channel.basic_reject(message.delivery_tag, requeue=True)

    def counts_deliveries(self, queue: str, message: Any) -> bool:
        """Whether a requeue may count against a delivery limit.

        AMQP cannot ask for the limit, which a policy may set, and which is 20 by default from RabbitMQ 4.0 on.
        So every quorum queue is taken to have one. A first delivery need not have the headers.
        """
        return queue in self._quorum_queues or not DELIVERY_COUNTS.isdisjoint(message.headers or {})

    def _declare(self, queues: Iterable[str]) -> None:
        """Declare queues with their exchanges and bindings, where this connection has not yet."""
        for queue in set(queues) - self._declared:
            bindings = [binding for binding in self._bindings if binding.queue == queue]
            names = [self._prefix + queue]
            for _, exchange, _, key in bindings:
                names += [self._prefix + exchange, key]
            if any(len(name.encode()) > LONGEST_NAME for name in names):
                raise self._refusal(queue, f"a name or a routing key has more than {LONGEST_NAME} bytes")
            with self._amqp.channel() as channel:  # of its own, since a refusal resets it
                try:
                    self._declare_one(channel, queue, bindings)
                except CHANNEL_REFUSALS as error:
                    raise self._refusal(queue, reason(error)) from None
            self._declared.add(queue)

    def _declare_one(self, channel: Any, queue: str, bindings: Sequence[Binding]) -> None:
        entity = kombu.Queue(self._prefix + queue, channel=channel)
        difference = _declare_or_use(entity.queue_declare)
        if "'quorum'" in difference or "'x-delivery-limit'" in difference:
            self._quorum_queues.add(queue)
        for _, name, kind, key in bindings:
            exchange = kombu.Exchange(self._prefix + name, kind, channel=channel)
            _declare_or_use(exchange.declare)
            entity.bind_to(exchange, key)

    def _refusal(self, queue: str, why: str) -> QueueRefusedError:
        return QueueRefusedError(
            f"Queue {queue!r} cannot be declared in {self._endpoint.name}: {why}. "
            "Check its name, the virtual host and the user's permissions."
        )


def _declare_or_use(declare: Callable[[], object]) -> str:
    """One that exists in another form is used as it is. Returns what RabbitMQ says of the difference."""
    try:
        declare()
    except exceptions.PreconditionFailed as error:
        if "inequivalent arg" not in reason(error):
            raise
        return reason(error)
    return ""
