"""The connection that publishes.

During a memory or disk alarm, RabbitMQ stops reading from every connection that publishes. So nothing else is asked
on this one, and it is kept while it is blocked: RabbitMQ would not notice its closing, and new ones would pile up.
"""

import contextlib
from typing import Any

import amqp

from nbtasks.store.amqp import connection
from nbtasks.store.amqp.errors import BlockedError, QueueRefusedError
from nbtasks.store.amqp.url import Endpoint


class _Replies:
    """What RabbitMQ has said. Apart from the publisher, which py-amqp's callbacks would otherwise keep open."""

    def __init__(self) -> None:
        self.is_blocked = False
        self.latest = 0  # the delivery tag of the latest message; they count from 1
        self.was_taken: bool | None = None  # that message's confirm, once it has come

    def blocked(self, reason: str) -> None:
        self.is_blocked = True

    def unblocked(self) -> None:
        self.is_blocked = False

    def ack(self, tag: int, multiple: bool) -> None:
        if tag == self.latest:
            self.was_taken = True

    def nack(self, tag: int, multiple: bool) -> None:
        if tag == self.latest:
            self.was_taken = False


class Publisher(connection.Connection):
    """Publishes one message at a time, with a publisher confirm."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._replies = replies = _Replies()
        self._amqp.on_blocked = replies.blocked
        self._amqp.on_unblocked = replies.unblocked
        self._channel.events["basic_ack"].add(replies.ack)
        self._channel.events["basic_nack"].add(replies.nack)
        self._channel.confirm_select()

    def publish(self, queue: str, message: Any) -> None:
        """Straight to one queue, whatever else is bound to the same key, and wait for the confirm.

        After `BlockedError` the message may still arrive, when the alarm clears.
        """
        replies = self._replies
        with contextlib.suppress(TimeoutError):
            while True:
                self._amqp.drain_events(timeout=0)
        self._raise_if_blocked()
        replies.latest += 1
        replies.was_taken = None
        self._channel.basic_publish(message, routing_key=queue)
        while replies.was_taken is None:
            self._raise_if_blocked()
            self._amqp.drain_events(timeout=connection.TIMEOUT)
        if not replies.was_taken:
            raise QueueRefusedError(
                f"{self._endpoint.name} did not take a message for queue {queue!r}. It may be full."
            )

    def probe(self) -> None:
        """Raise what publishing would, with an empty message that goes to no queue."""
        self.publish("", amqp.Message(b""))

    def check_permission(self) -> None:
        if not self._replies.latest:  # a refusal would have ended this connection
            self.probe()

    def _raise_if_blocked(self) -> None:
        if self._replies.is_blocked:
            raise BlockedError(f"{self._endpoint.name} has a memory or disk alarm, and takes no messages.")
