"""Each thread's connection to RabbitMQ, the few things that it is asked, and what its errors mean."""

import contextlib
import json
import os
import ssl
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeVar
from urllib.parse import urlsplit

import kombu
from amqp import exceptions
from kombu.utils.url import parse_url

from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.routing import Binding

T = TypeVar("T")
TIMEOUT: Final = 4.0
MESSAGE_TYPE: Final = "nbtasks.ready"
TLS_OPTIONS: Final = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}


def _options(url: str) -> dict[str, Any]:
    parts, given = urlsplit(url), parse_url(url)
    tls = given.pop("ssl", {})
    options = {key: given.pop(key) for key in ("hostname", "port", "userid", "password", "virtual_host")}
    # After an "@" that comes this late, a piece of the password would be taken for the host.
    if "@" in parts.path + parts.query + parts.fragment or ";" in (parts.hostname or ""):
        raise ValueError
    if given.keys() - {"transport"} or tls.keys() - (TLS_OPTIONS if parts.scheme == "amqps" else set()):
        raise ValueError
    if parts.scheme == "amqps":  # kombu's default would check no certificate
        options["ssl"] = {key.removeprefix("ssl_"): file for key, file in tls.items()}
        options["ssl"].update(cert_reqs=ssl.CERT_REQUIRED, server_hostname=parts.hostname or "localhost")
    return options | {"transport": "amqps" if parts.scheme == "amqps" else "pyamqp"}


class Broker:
    """`prefix` goes in front of the names of queues and exchanges."""

    def __init__(self, url: str, prefix: str, bindings: Sequence[Binding]) -> None:
        self.prefix = prefix
        self.bindings = bindings
        self._local = threading.local()
        self._options: dict[str, Any] = {}
        with contextlib.suppress(ValueError, KeyError, AttributeError):
            self._options = _options(url)
        if not self._options:  # raised here, where it does not carry an error that quotes the URL
            raise StoreError(
                "The AMQP URL cannot be used. Write it as amqp://user:password@host:5672/vhost, and percent-encode "
                f"the password. Only amqps:// takes options: {', '.join(sorted(TLS_OPTIONS))}."
            )
        parts = urlsplit(url)
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def use(self, action: Callable[["Link"], T]) -> T:
        """A connection that turns out to be dead is replaced once, so `action` must be safe to repeat."""
        while True:
            link: Link | None = vars(self._local).pop("link", None)  # whatever interrupts it, it is not used again
            was_open = link is not None and link.pid == os.getpid()
            try:
                link = link if link and was_open else Link(self, self._options)
                result = action(link)
            except (OSError, exceptions.AMQPError, exceptions.MessageNacked) as error:
                failure = self._explain(error)
                if link:
                    link.close()
            except BaseException:
                if link:
                    link.close()
                raise
            else:
                self._local.link = link
                return result
            if not was_open:
                raise failure

    def close(self) -> None:
        # Another thread may be inside a call, so its link closes when the thread lets go of it.
        self._local = threading.local()

    def _explain(self, error: Exception) -> StoreError:
        where = f"RabbitMQ at {self.location}"
        said = (getattr(error, "reply_text", None) or str(error) or type(error).__name__).rstrip(".")
        if isinstance(error, exceptions.AccessRefused) and "Login" in said:
            return StoreError(f"{where} refused the login. Check the user name and the password in the URL.")
        if isinstance(error, exceptions.AccessRefused | exceptions.NotAllowed):
            return StoreError(f"{where} denied access: {said}. Check the virtual host and the user's permissions.")
        if isinstance(error, ssl.SSLCertVerificationError):
            return StoreError(f"{where} is not trusted: {said}. Name its authority with ?ssl_ca_certs=FILE.")
        return StoreUnavailableError(f"{where} cannot be used for now: {said}.")


class Link:
    def __init__(self, broker: Broker, options: dict[str, Any]) -> None:
        self.pid = os.getpid()
        self._broker = broker
        self._declared: set[str] = set()
        # No heartbeats: an executor says nothing while its step runs, and holds no message then.
        settings = kombu.Connection(**options, connect_timeout=TIMEOUT, transport_options={"confirm_publish": True})
        self._connection = settings.transport.establish_connection()  # kombu's own connect() would retry and log
        self.close = weakref.finalize(self, _close, self._connection, self.pid)
        self._connection.sock.settimeout(TIMEOUT)
        self._channel = self._connection.channel()
        self._channel.basic_qos(0, 1, False)
        self._producer = kombu.Producer(self._channel)

    def declare(self, queues: Iterable[str]) -> None:
        """Declare queues with their exchanges and bindings, where this connection has not yet.

        One that exists in another form, such as a quorum queue, is used as it is.
        """
        prefix = self._broker.prefix
        for queue in set(queues) - self._declared:
            bindings = [binding for binding in self._broker.bindings if binding.queue == queue]
            with self._connection.channel() as channel:  # of its own, since a refusal resets it
                entity = kombu.Queue(prefix + queue, channel=channel)
                with contextlib.suppress(exceptions.PreconditionFailed):
                    entity.queue_declare()
                for _, name, kind, key in bindings:
                    exchange = kombu.Exchange(prefix + name, kind, channel=channel)
                    with contextlib.suppress(exceptions.PreconditionFailed):
                        exchange.declare()
                    entity.bind_to(exchange, key)
            self._declared.add(queue)

    def waiting(self, queue: str) -> int:
        self.declare([queue])
        return int(self._channel.queue_declare(self._broker.prefix + queue, passive=True).message_count)

    def publish(self, queue: str, body: dict[str, Any]) -> None:
        """Straight to the queue that the sender resolved, whatever else is bound to the same key.

        A lost message is published again, so it is not worth a write to the broker's disk.
        """
        self._producer.publish(
            body, self._broker.prefix + queue, delivery_mode=1, type=MESSAGE_TYPE, confirm_timeout=TIMEOUT
        )

    def receive(self, queues: Sequence[str], wait: float, accept: Callable[[str, dict[str, Any] | None], bool]) -> None:
        """Take at most one message from each queue, waiting for the first. One that is not accepted is requeued."""
        self.declare(queues)
        channel, prefix = self._channel, self._broker.prefix
        messages: dict[str, Any] = {}
        if wait <= 0:
            messages = {queue: message for queue in queues if (message := channel.basic_get(prefix + queue))}
        else:
            tags = [
                channel.basic_consume(prefix + queue, callback=lambda got, queue=queue: messages.update({queue: got}))
                for queue in queues
            ]
            if not messages:
                with contextlib.suppress(TimeoutError):
                    self._connection.drain_events(timeout=wait)
            for tag in tags:  # or the next message would be kept from idle executors while this one is busy
                channel.basic_cancel(tag)
        for queue, message in messages.items():
            if accept(queue, _body(message)):
                channel.basic_ack(message.delivery_tag)
            else:
                channel.basic_reject(message.delivery_tag, requeue=True)


def _body(message: Any) -> dict[str, Any] | None:
    """None if it is not from nbtasks."""
    if message.properties.get("type") != MESSAGE_TYPE:
        return None
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(message.body))
    return {}


def _close(connection: Any, pid: int) -> None:
    """A forked child shares the socket, and must say nothing on it."""
    if pid != os.getpid():
        if connection.transport.sock:
            connection.transport.sock.close()
        connection.transport.sock = None
        return
    with contextlib.suppress(Exception):
        connection.sock.settimeout(0.2)
        connection.close()
    connection.collect()
