"""Queues that hold another program's messages, which have to be kept.

AMQP cannot look at a message without taking it, and a quorum queue drops one that has been requeued too often. So the
first executor to meet one puts it back, and marks the queue in the store. No executor then consumes from that queue,
however many start later, and its steps are claimed straight from the store. The mark goes once the queue is empty.
"""

import logging
import time
from typing import Any, Final

import amqp

from nbtasks.exceptions import StoreError
from nbtasks.store.amqp.broker import Broker
from nbtasks.store.amqp.link import DELIVERY_COUNTS, Link
from nbtasks.store.amqp.messages import UNREADABLE
from nbtasks.store.amqp.publisher import Publisher
from nbtasks.store.contract import Store

logger = logging.getLogger("nbtasks.worker")
SPACE: Final = "amqp-foreign"
HOLD_TIME: Final = 2.0  # longer than an idle executor consumes before it reads the marks again
RECHECK_EVERY: Final = 4.0  # longer than HOLD_TIME, during which the queue looks empty


class ForeignQueues:
    """The marks on such queues, which are entries in the store."""

    def __init__(self, store: Store, broker: Broker) -> None:
        self._store = store
        self._broker = broker
        self._recheck_at: dict[str, float] = {}

    def marked(self) -> set[str]:
        return set(self._store.entries(SPACE))

    def to_avoid(self, queues: list[str]) -> set[str]:
        """Those of an executor's queues that are marked. Each is logged once, and unmarked if it has been emptied."""
        avoided = self.marked().intersection(queues)
        self._recheck_at = {queue: at for queue, at in self._recheck_at.items() if queue in avoided}
        for queue in avoided - self._recheck_at.keys():
            self._recheck_at[queue] = time.monotonic() + RECHECK_EVERY
            logger.error(
                "Queue %r has a message that is not from nbtasks. It is left there, and until the queue is empty its "
                "steps are taken straight from the store. Use another queue, or set key_prefix.",
                queue,
            )
        return avoided

    def recheck(self) -> None:
        for queue, at in list(self._recheck_at.items()):
            if at <= time.monotonic():
                self._recheck_at[queue] = time.monotonic() + RECHECK_EVERY
                if not self._broker.waiting(queue):
                    self._store.delete_entries(SPACE, queue)

    def put_back(self, link: Link, messages: dict[str, Any]) -> None:
        """Mark the queues that these came from, and return each message to its own."""
        try:
            for queue in messages:
                self._store.put_entry(SPACE, queue, b"1")
        finally:
            for queue, message in messages.items():
                self._put_back_one(link, queue, message)

    def _put_back_one(self, link: Link, queue: str, message: Any) -> None:
        is_unreadable = message.properties.get("type") == UNREADABLE  # so its headers tell nothing
        if not (is_unreadable or link.counts_deliveries(queue, message)):
            link.requeue(message)
        elif not is_unreadable and self._publish_copy(queue, message):
            link.acknowledge(message)
        else:
            time.sleep(HOLD_TIME)  # so that it is requeued once, not once by every idle executor
            link.requeue(message)

    def _publish_copy(self, queue: str, message: Any) -> bool:
        """Whether RabbitMQ confirmed it. It does not during an alarm, or for another user's `user_id`."""
        properties = dict(message.properties)
        if message.headers:
            if "CC" in message.headers:  # it would route the copy to other queues too
                return False
            headers = {name: value for name, value in message.headers.items() if name not in DELIVERY_COUNTS}
            properties["application_headers"] = headers or None
        try:
            self._broker.use_publisher(Publisher.probe)  # a copy that met an alarm would arrive later, as a double
            self._broker.publish(queue, amqp.Message(message.body, **properties))
        except (StoreError, amqp.FrameSyntaxError):
            return False
        return True
