"""Celery's Redis result backend: a key for each task, whose every change is also published under that key."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final, NamedTuple

import redis
from kombu.utils import json as kombu_json

from nbtasks.exceptions import ConfigurationError, DecodeError
from nbtasks.integrations.celery.errors import reaching
from nbtasks.store.opening import scheme, without_password

READY: Final = frozenset({"SUCCESS", "FAILURE", "REVOKED"})
AT_ONCE: Final = 1000


class News(NamedTuple):
    state: str
    result: Any = None
    traceback: str | None = None

    @classmethod
    def read(cls, data: bytes | None) -> "News":
        if data is None:
            return cls("PENDING")
        try:
            told = kombu_json.loads(data)
            return cls(str(told["status"]), told.get("result"), told.get("traceback"))
        except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
            raise DecodeError(
                "The fleet stored a result that is not JSON with kombu's own types, and nothing else is loaded. "
                "Its workers need result_serializer = 'json'."
            ) from None


class Backend:
    def __init__(self, url: str, key_prefix: str) -> None:
        if not isinstance(url, str) or scheme(url) not in ("redis", "rediss", "unix"):
            raise ConfigurationError(
                "A fleet's backend is the Redis that its workers store results in: redis://, rediss:// or unix://."
            )
        self.shown = without_password(url)
        try:
            # Celery's URLs may say CERT_REQUIRED for redis-py's "required".
            self._redis = redis.Redis.from_url(re.sub(r"(?<=ssl_cert_reqs=)CERT_(\w+)", lambda m: m[1].lower(), url))
        except ValueError:
            raise ConfigurationError(
                f"The fleet's backend URL ({self.shown}) cannot be read. Percent-encode any / ? # or @ in its password."
            ) from None
        options = self._redis.connection_pool.connection_kwargs
        if scheme(url) == "rediss":  # redis-py 5 checks the host name only if it is asked to
            verifies = options.get("ssl_cert_reqs") != "none"
            options["ssl_check_hostname"] = verifies and options.get("ssl_check_hostname", True)
        self.database = int(options.get("db", 0))
        joint = "_" if key_prefix and key_prefix[-1] not in ":_-." else ""  # as Celery joins them
        self._prefix = f"{key_prefix}{joint}celery-task-meta-"

    def read(self, celery_ids: Sequence[str]) -> dict[str, bytes]:
        """What is stored, for those that have anything."""
        found: dict[str, bytes] = {}
        for start in range(0, len(celery_ids), AT_ONCE):
            some = celery_ids[start : start + AT_ONCE]
            with reaching("backend", redis.RedisError):
                values: Any = self._redis.mget([self._prefix + name for name in some])
            found.update((name, value) for name, value in zip(some, values, strict=True) if value is not None)
        return found

    @contextmanager
    def listening(self, ending: str) -> Iterator["Listener"]:
        """Hear of the tasks whose ids have this ending."""
        subscription: Any = self._redis.pubsub()
        with reaching("backend", redis.RedisError), subscription:
            subscription.psubscribe(f"{_literal(self._prefix)}*{_literal(ending)}")
            subscription.get_message(timeout=5)  # the confirmation: from here on, no change is missed
            yield Listener(subscription, self._prefix)

    def close(self) -> None:
        self._redis.close()


class Listener(NamedTuple):
    subscription: Any
    prefix: str

    def changes(self, timeout: float) -> list[tuple[str, bytes]]:
        """Those that have come, as id and data, after waiting for the first."""
        heard: list[tuple[str, bytes]] = []
        while len(heard) < AT_ONCE and (message := self.subscription.get_message(timeout=0 if heard else timeout)):
            if message["type"] == "pmessage":
                heard.append((message["channel"].decode(errors="replace").removeprefix(self.prefix), message["data"]))
        return heard


def _literal(text: str) -> str:
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", text)
