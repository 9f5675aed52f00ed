"""Opening a connection to RabbitMQ, keeping it between uses, and closing it."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any, Final, Generic, TypeVar

import kombu
from kombu.transport import pyamqp  # now, since a fork must not find a background thread importing it

from nbtasks.exceptions import StoreError
from nbtasks.store.amqp.errors import BROKER_ERRORS, BlockedError, QueueRefusedError, explain
from nbtasks.store.amqp.messages import tolerant_frame_handler
from nbtasks.store.amqp.url import Endpoint

TIMEOUT: Final = 4.0
CLOSE_TIMEOUT: Final = 0.2


class Connection:
    """It is closed by `close()`, or when the last reference to it goes."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.pid = os.getpid()
        self._endpoint = endpoint
        for option, path in endpoint.tls_files.items():
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                raise StoreError(f"The AMQP URL's {option} ({path}) is not a file that can be read.")
        # No heartbeats: an executor says nothing while its step runs, and holds no message then.
        settings = kombu.Connection(
            **endpoint.options,
            transport=pyamqp.Transport,
            connect_timeout=TIMEOUT,
            transport_options={"frame_handler": tolerant_frame_handler},
        )
        self._amqp = settings.transport.establish_connection()  # kombu's own connect() would retry and log
        self.close = weakref.finalize(self, _close, self._amqp, self._amqp.transport, self.pid)
        self._amqp.sock.settimeout(TIMEOUT)
        self._channel = self._amqp.channel()


def _close(connection: Any, transport: Any, pid: int) -> None:
    """`transport` is passed in because a closed connection that is asked for it connects again."""
    if pid != os.getpid():  # a forked child shares the socket, and must say nothing on it
        if transport.sock:
            transport.sock.close()
        transport.sock = None
        return
    with contextlib.suppress(Exception):
        transport.sock.settimeout(CLOSE_TIMEOUT)
        connection.close()
    connection.collect()


C = TypeVar("C", bound=Connection)
T = TypeVar("T")


class Reconnecting(Generic[C]):
    """A connection that is opened at first use, and again after a failure or a fork. For one thread at a time."""

    def __init__(self, endpoint: Endpoint, connect: Callable[[Endpoint], C]) -> None:
        self._endpoint = endpoint
        self._connect = connect
        self._idle: C | None = None

    def use(self, action: Callable[[C], T]) -> T:
        """A connection that turns out to be dead is replaced once, so `action` must be safe to repeat."""
        while True:
            connection, self._idle = self._idle, None
            if connection and connection.pid != os.getpid():
                connection = None
            was_open = connection is not None
            try:
                return self._run(action, connection or self._connect(self._endpoint))
            except BROKER_ERRORS as error:
                failure = explain(error, self._endpoint.name)
            if not was_open:
                raise failure

    def _run(self, action: Callable[[C], T], connection: C) -> T:
        try:
            result = action(connection)
        except (BlockedError, QueueRefusedError):
            self._idle = connection
            raise
        except BaseException:  # it may have been interrupted in the middle of a frame
            connection.close()
            raise
        self._idle = connection
        return result
