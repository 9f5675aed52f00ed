"""The fleet's broker, through kombu: publishing tasks, and Celery's remote control."""

import contextlib
import hashlib
import ssl
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import kombu
from kombu.exceptions import OperationalError
from kombu.pidbox import Mailbox

from nbtasks.connection import AMQP, scheme, without_password
from nbtasks.exceptions import ConfigurationError
from nbtasks.integrations.celery.errors import reaching
from nbtasks.integrations.celery.messages import Message
from nbtasks.integrations.celery.publishing import PATIENCE, Answer, publish_amqp, publish_redis


class Broker:
    """`publish` and `close` belong to one thread. The rest opens a connection for each call."""

    def __init__(self, url: str, transport_options: Mapping[str, Any], timeout: float) -> None:
        if not isinstance(url, str) or scheme(url) not in (*AMQP, "redis", "rediss", "redis+socket"):
            raise ConfigurationError("A fleet's broker URL must begin with amqp://, amqps://, redis:// or rediss://.")
        self.is_amqp = scheme(url) in AMQP
        self.shown = without_password(url)
        self.timeout = timeout
        options = {"max_retries": 0, "socket_connect_timeout": PATIENCE, "socket_timeout": PATIENCE}
        options |= {**transport_options, "confirm_publish": False}  # that would wait for each message in turn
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

    def publish(self, messages: Mapping[str, Message], answer: Answer) -> None:
        """Publish by Celery id, and call `answer` for each as the broker confirms or refuses it."""
        try:
            with reaching("broker", *self._errors):
                self._publisher = self._publisher or self._model.clone()
                (publish_amqp if self.is_amqp else publish_redis)(self._publisher, messages, answer)
        except BaseException:
            self.close()
            raise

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

    def places(self, celery_ids: Sequence[str], workers: int) -> dict[str, str]:
        """For each task that a worker has: "active", "reserved" or "ready". Slow workers are asked again."""
        answers: dict[str, Any] = {}
        for _ in range(3):
            answers |= self.ask("query_task", ids=list(celery_ids))
            if len(answers) >= workers:
                break
        return {name: answer[name][0] for answer in answers.values() for name in answer.keys() & set(celery_ids)}

    def depth(self, queue: str) -> int:
        with self._connection.channel() as channel, contextlib.suppress(*self._connection.channel_errors):
            return int(channel.queue_declare(queue, passive=True).message_count)
        return 0  # to Redis, an empty queue does not exist
