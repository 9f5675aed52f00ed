"""A process's connections to RabbitMQ: a link for each thread, and one publisher for all of them."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nbtasks.core.forks import fork_safe_lock
from nbtasks.core.routing import Binding
from nbtasks.exceptions import StoreUnavailableError
from nbtasks.store.amqp import connection
from nbtasks.store.amqp.connection import Reconnecting
from nbtasks.store.amqp.link import Link
from nbtasks.store.amqp.publisher import Publisher
from nbtasks.store.amqp.url import read_url

T = TypeVar("T")


class Broker:
    """`prefix` goes in front of the names of queues and exchanges."""

    def __init__(self, url: str, prefix: str, bindings: Sequence[Binding]) -> None:
        self._endpoint = read_url(url)
        self._prefix = prefix
        self._open_link = functools.partial(Link, prefix=prefix, bindings=bindings)
        self._local = threading.local()
        # Shared, or during an alarm every thread that came and went would leave a blocked connection behind.
        self._publisher = Reconnecting(self._endpoint, Publisher)
        self._publisher_lock = fork_safe_lock()

    def use_link(self, action: Callable[[Link], T]) -> T:
        """`action` must be safe to repeat."""
        local = self._local
        if not hasattr(local, "link"):
            local.link = Reconnecting(self._endpoint, self._open_link)
        link: Reconnecting[Link] = local.link
        return link.use(action)

    def waiting(self, queue: str) -> int:
        """How many messages wait in a queue, which is declared if need be."""
        return self.use_link(lambda link: link.waiting(queue))

    def use_publisher(self, action: Callable[[Publisher], None]) -> None:
        if not self._publisher_lock.acquire(timeout=connection.TIMEOUT):
            raise StoreUnavailableError(f"{self._endpoint.name} cannot be used for now: timed out.")
        try:
            self._publisher.use(action)
        finally:
            self._publisher_lock.release()

    def publish(self, queue: str, message: Any) -> None:
        self.use_publisher(lambda publisher: publisher.publish(self._prefix + queue, message))

    def close(self) -> None:
        # Another thread may be inside a call, so its connection closes when the thread lets go of it.
        self._local = threading.local()
        self._publisher = Reconnecting(self._endpoint, Publisher)
