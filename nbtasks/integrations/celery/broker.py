"""The fleet's broker, through kombu: publishing tasks, and Celery's remote control."""

import contextlib
import hashlib
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import kombu
from amqp.exceptions import MessageNacked, NotFound
from kombu.exceptions import OperationalError
from kombu.pidbox import Mailbox

from nbtasks.connection import AMQP, scheme, without_password
from nbtasks.exceptions import ConfigurationError, RoutingError
from nbtasks.integrations.celery.errors import FleetError, reaching
from nbtasks.integrations.celery.messages import Message

PATIENCE: Final = 10.0  # for a connection, a write or a confirm
LAST_PRIORITY: Final = 9
PERSISTENT: Final = 2


class Broker:
    """`publish` and `close` belong to one thread. The rest opens a connection for each call."""

    def __init__(self, url: str, transport_options: Mapping[str, Any], timeout: float) -> None:
        if not isinstance(url, str) or scheme(url) not in (*AMQP, "redis", "rediss", "redis+socket"):
            raise ConfigurationError("A fleet's broker URL must begin with amqp://, amqps://, redis:// or rediss://.")
        self.is_amqp = scheme(url) in AMQP
        self.shown = without_password(url)
        self.timeout = timeout
        own = {"confirm_publish": True} if self.is_amqp else {"socket_timeout": PATIENCE}
        options = {"max_retries": 0, "socket_connect_timeout": PATIENCE, **own, **transport_options}
        # Left to itself, kombu would check no certificate.
        tls: Any = {"amqps": {"cert_reqs": ssl.CERT_REQUIRED}, "rediss": {"ssl_cert_reqs": ssl.CERT_REQUIRED}}
        try:
            model = kombu.Connection(url, ssl=tls.get(scheme(url)), transport_options=options, connect_timeout=PATIENCE)
        except (ValueError, TypeError):
            raise ConfigurationError(
                f"The fleet's broker URL ({self.shown}) cannot be read. Percent-encode any / ? # or @ in its password."
            ) from None
        if scheme(url) == "amqps":
            model.ssl.setdefault("server_hostname", model.hostname)
        place = model.hostname, model.port, model.virtual_host, options.get("global_keyprefix")
        self.identity = hashlib.sha256(repr(place).encode()).hexdigest()[:8]  # tells fleets apart, and no more
        self._model = model
        self._errors = (OSError, OperationalError, *model.connection_errors, *model.channel_errors)
        self._publisher: Any = None

    def publish(self, message: Message, celery_id: str) -> None:
        """Returns once the broker has confirmed it."""
        try:
            with reaching("broker", *self._errors):
                self._publisher = self._publisher or self._model.clone()
                self._publish(self._publisher.default_channel, message, celery_id)
        except FleetError:
            self.close()
            raise

    def _publish(self, channel: Any, message: Message, celery_id: str) -> None:
        exchange, key, returned = message.exchange, message.routing_key, []
        options = {
            "headers": {**message.headers, "id": celery_id, "root_id": celery_id},
            "correlation_id": celery_id,
            "content_type": "application/json",
            "content_encoding": "utf-8",
            "delivery_mode": PERSISTENT,
        }
        producer = kombu.Producer(channel, auto_declare=False)
        if self.is_amqp:
            channel.events["basic_return"] = {lambda *why: returned.append(why)}
            options.update(mandatory=True, timeout=PATIENCE, priority=LAST_PRIORITY - message.priority)
            try:
                producer.publish(message.body, exchange=exchange, routing_key=key, **options)
            except NotFound:
                self.close()
                raise RoutingError(f"The fleet's broker has no exchange {exchange!r}.") from None
            except MessageNacked:
                raise FleetError("The fleet's broker refused the message. Its queue may be full.") from None
            routed = not returned
        else:
            # kombu would take an exchange that this process did not declare for a direct one, and drop what misses.
            table = channel.get_table(exchange) if exchange else [(key, "", key)]
            queues = [queue for bound, pattern, queue in table if bound == key or (pattern and re.match(pattern, key))]
            if routed := bool(queues):
                producer.publish(message.body, routing_key=min(queues), priority=message.priority, **options)
        if not routed:
            place = f"bound to exchange {exchange!r} with routing key {key!r}" if exchange else repr(key)
            raise RoutingError(
                f"The fleet's broker has no queue {place}. Check the name, or start a worker that declares it."
            )

    def close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher:
            publisher.collect()  # no goodbyes, which a broker that is away would never answer

    @contextlib.contextmanager
    def remote(self) -> Iterator["Remote"]:
        with reaching("broker", *self._errors), self._model.clone() as connection:
            yield Remote(connection, self.timeout)

    def revoke(self, celery_ids: Sequence[str], terminate: bool = False) -> None:
        with self.remote() as remote:
            remote.tell("revoke", task_id=list(celery_ids), terminate=terminate, signal="SIGTERM")


class Remote:
    """Celery's remote control. Replies are taken only as JSON."""

    def __init__(self, connection: Any, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._mailbox = Mailbox("celery", type="fanout", accept=["json"], serializer="json")(connection)

    def tell(self, command: str, **arguments: Any) -> None:
        self._mailbox.abcast(command, arguments)

    def ask(self, command: str, expected: int | None = None, **arguments: Any) -> dict[str, Any]:
        """Answers by worker: until `expected` have come, or none has for the timeout."""
        try:
            replies = self._mailbox.multi_call(command, arguments, timeout=self._timeout, limit=expected)
        except kombu.exceptions.ContentDisallowed:
            return {}
        return {worker: answer for reply in replies for worker, answer in reply.items()}

    def places(self, celery_ids: Sequence[str], expected: int | None = None) -> dict[str, str]:
        """For each task that a worker has: "active", "reserved" or "ready"."""
        answers = self.ask("query_task", expected, ids=list(celery_ids)).values()
        return {name: answer[name][0] for answer in answers for name in answer.keys() & set(celery_ids)}

    def depth(self, queue: str) -> int:
        with self._connection.channel() as channel, contextlib.suppress(*self._connection.channel_errors):
            return int(channel.queue_declare(queue, passive=True).message_count)
        return 0  # to Redis, an empty queue does not exist
