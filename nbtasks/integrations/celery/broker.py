"""The fleet's broker, through kombu: publishing tasks, and Celery's remote control."""

import contextlib
import hashlib
import ssl
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final
from urllib.parse import parse_qsl, urlencode, urlsplit

import kombu
from kombu.exceptions import OperationalError
from kombu.pidbox import Mailbox

from nbtasks.exceptions import ConfigurationError
from nbtasks.integrations.celery.errors import translating_errors
from nbtasks.integrations.celery.messages import Message
from nbtasks.integrations.celery.publishing import TIMEOUT, publish_amqp, publish_redis
from nbtasks.remote.protocol import Confirm
from nbtasks.store.opening import AMQP, scheme, without_password

CERT_REQS: Final = {"required": ssl.CERT_REQUIRED, "optional": ssl.CERT_OPTIONAL, "none": ssl.CERT_NONE}
FALSE: Final = ("false", "f", "no", "n", "0")  # as redis-py reads the backend's URL
AMQP_TLS_OPTIONS: Final = ("ssl_ca_certs", "ssl_cert_reqs", "ssl_certfile", "ssl_check_hostname", "ssl_keyfile")


def _split_tls_options(url: str) -> tuple[str, dict[str, str]]:
    """The URL without its TLS options, and those. Left in it, they would replace all that kombu is given as `ssl`."""
    addresses: list[str] = []
    tls: dict[str, str] = {}
    for alternate in url.split(";"):
        address, _, query = alternate.partition("?")
        others = {}
        for name, value in parse_qsl(query):
            if name == "ssl" or name.startswith("ssl_"):
                tls.setdefault(name, value)
            else:
                others[name] = value
        if others:
            address += f"?{urlencode(others)}"
        addresses.append(address)
    return ";".join(addresses), tls


def _tls_settings(url: str, given: Mapping[str, str]) -> dict[str, Any] | None:
    """The certificate and its host name are checked unless the URL says not to. kombu's defaults check neither."""
    if scheme(url) not in ("amqps", "rediss") and not given:
        return None
    settings: dict[str, Any] = {name: value for name, value in given.items() if name != "ssl"}
    cert_reqs = CERT_REQS.get(settings.pop("ssl_cert_reqs", "required").lower().removeprefix("cert_"))
    if cert_reqs is None:
        raise ConfigurationError("In the fleet's broker URL, ssl_cert_reqs must be required, optional or none.")
    checks_name = settings.pop("ssl_check_hostname", "true").lower() not in FALSE and cert_reqs != ssl.CERT_NONE
    if scheme(url) not in AMQP:
        return settings | {"ssl_cert_reqs": cert_reqs, "ssl_check_hostname": checks_name}
    if settings.keys() - AMQP_TLS_OPTIONS:
        raise ConfigurationError(f"The TLS options of a fleet's AMQP URL are {', '.join(AMQP_TLS_OPTIONS)}.")
    settings = {name.removeprefix("ssl_"): value for name, value in settings.items()}
    settings["cert_reqs"] = cert_reqs
    if checks_name:
        settings["server_hostname"] = urlsplit(url.partition(";")[0]).hostname or "localhost"
    return settings


class Broker:
    """`publish` and `close` belong to one thread. The rest opens a connection for each call."""

    def __init__(self, url: str, transport_options: Mapping[str, Any], timeout: float) -> None:
        if not isinstance(url, str) or scheme(url) not in (*AMQP, "redis", "rediss", "redis+socket"):
            raise ConfigurationError("A fleet's broker URL must begin with amqp://, amqps://, redis:// or rediss://.")
        self.is_amqp = scheme(url) in AMQP
        self.safe_url = without_password(url)
        self.timeout = timeout
        options = {"max_retries": 0, "socket_connect_timeout": TIMEOUT, "socket_timeout": TIMEOUT}
        options |= {**transport_options, "confirm_publish": False}  # that would wait for each message in turn
        try:
            address, tls_options = _split_tls_options(url)
            tls = _tls_settings(address, tls_options)
            template = kombu.Connection(address, ssl=tls, transport_options=options, connect_timeout=TIMEOUT)
        except ConfigurationError:
            raise
        except (ValueError, TypeError):
            raise ConfigurationError(
                f"The fleet's broker URL ({self.safe_url}) cannot be read. "
                "Percent-encode any / ? # or @ in its password."
            ) from None
        address_parts = template.hostname, template.port, template.virtual_host, options.get("global_keyprefix")
        self.identity = hashlib.sha256(repr(address_parts).encode()).hexdigest()[:8]  # tells fleets apart, and no more
        self._template = template
        self._errors = (OSError, OperationalError, *template.connection_errors, *template.channel_errors)
        self._publisher: Any = None

    def publish(self, messages: Mapping[str, Message], confirm: Confirm) -> None:
        """Publish by Celery id, and call `confirm` for each as the broker accepts or rejects it."""
        try:
            with translating_errors("broker", *self._errors):
                if self._publisher is None:
                    self._publisher = self._template.clone()
                if self.is_amqp:
                    publish_amqp(self._publisher, messages, confirm)
                else:
                    publish_redis(self._publisher, messages, confirm)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        publisher = self._publisher
        self._publisher = None
        if publisher:
            publisher.collect()  # no closing handshake, which a broker that is down would never answer

    @contextlib.contextmanager
    def control(self) -> Iterator["RemoteControl"]:
        with translating_errors("broker", *self._errors), self._template.clone() as connection:
            yield RemoteControl(connection, self.timeout)

    def revoke(self, celery_ids: Sequence[str], terminate: bool = False) -> None:
        with self.control() as control:
            control.broadcast("revoke", task_id=list(celery_ids), terminate=terminate, signal="SIGTERM")


class _Mailbox(Mailbox):  # type: ignore[misc]
    def get_reply_queue(self) -> Any:
        """RabbitMQ 4.3 denies a queue that is neither durable nor exclusive, which is what kombu before 5.7 makes."""
        queue = super().get_reply_queue()
        queue.exclusive = True
        return queue


class RemoteControl:
    """Celery's remote control. Replies are taken only as JSON."""

    def __init__(self, connection: Any, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._mailbox = _Mailbox("celery", type="fanout", accept=["json"], serializer="json")(connection)

    def broadcast(self, command: str, **arguments: Any) -> None:
        self._mailbox.abcast(command, arguments)

    def ask(self, command: str, expected: int | None = None, **arguments: Any) -> dict[str, Any]:
        """Answers by worker: until `expected` have come, or none has for the timeout."""
        try:
            replies = self._mailbox.multi_call(command, arguments, timeout=self._timeout, limit=expected)
        except kombu.exceptions.ContentDisallowed:
            return {}
        return {worker: answer for reply in replies for worker, answer in reply.items()}

    def task_states(self, celery_ids: Sequence[str], workers: int) -> dict[str, str]:
        """For each task that a worker has: "active", "reserved" or "ready". Slow workers are asked again."""
        answers: dict[str, Any] = {}
        for _ in range(3):
            answers |= self.ask("query_task", ids=list(celery_ids))
            if len(answers) >= workers:
                break
        states = {}
        for answer in answers.values():
            for celery_id in answer.keys() & set(celery_ids):
                states[celery_id] = answer[celery_id][0]
        return states

    def depth(self, queue: str) -> int:
        with self._connection.channel() as channel, contextlib.suppress(*self._connection.channel_errors):
            return int(channel.queue_declare(queue, passive=True).message_count)
        return 0  # to Redis, an empty queue does not exist
