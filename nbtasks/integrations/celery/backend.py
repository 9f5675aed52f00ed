"""Celery's Redis result backend: a key for each task, whose every change is also published under that key."""

import re
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import redis
from kombu.utils import json as kombu_json

from nbtasks.exceptions import ConfigurationError, DecodeError
from nbtasks.integrations.celery.errors import translating_errors
from nbtasks.store.opening import scheme, without_password

READY: Final = frozenset({"SUCCESS", "FAILURE", "REVOKED"})
BATCH_SIZE: Final = 1000


class TaskMeta(NamedTuple):
    """What Celery stores for a task."""

    state: str
    result: Any = None
    traceback: str | None = None

    @property
    def has_error(self) -> bool:
        return self.state in ("FAILURE", "REVOKED", "RETRY")

    @classmethod
    def decode(cls, data: bytes | None) -> "TaskMeta":
        if data is None:
            return cls("PENDING")
        try:
            fields = kombu_json.loads(data)
            return cls(str(fields["status"]), fields.get("result"), fields.get("traceback"))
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
        self.safe_url = without_password(url)
        try:
            # Celery's URLs may say CERT_REQUIRED for redis-py's "required".
            self._redis = redis.Redis.from_url(re.sub(r"(?<=ssl_cert_reqs=)CERT_(\w+)", lambda m: m[1].lower(), url))
        except ValueError:
            raise ConfigurationError(
                f"The fleet's backend URL ({self.safe_url}) cannot be read. "
                "Percent-encode any / ? # or @ in its password."
            ) from None
        options = self._redis.connection_pool.connection_kwargs
        if scheme(url) == "rediss":  # redis-py 5 checks the host name only if it is asked to
            verifies = options.get("ssl_cert_reqs") != "none"
            options["ssl_check_hostname"] = verifies and options.get("ssl_check_hostname", True)
        self.database = int(options.get("db", 0))
        if key_prefix and key_prefix[-1] not in ":_-.":  # as Celery joins them
            key_prefix += "_"
        self._prefix = f"{key_prefix}celery-task-meta-"

    def read(self, celery_ids: Sequence[str]) -> dict[str, bytes]:
        """What is stored, for those that have anything."""
        found: dict[str, bytes] = {}
        for start in range(0, len(celery_ids), BATCH_SIZE):
            some = celery_ids[start : start + BATCH_SIZE]
            with translating_errors("backend", redis.RedisError):
                values: Any = self._redis.mget([self._prefix + name for name in some])
            found.update((name, value) for name, value in zip(some, values, strict=True) if value is not None)
        return found

    def subscribe(self, id_suffix: str) -> "Subscription":
        """To the changes of the tasks whose ids end like this."""
        pubsub: Any = self._redis.pubsub()
        try:
            with translating_errors("backend", redis.RedisError):
                pubsub.psubscribe(f"{_escape_pattern(self._prefix)}*{_escape_pattern(id_suffix)}")
                pubsub.get_message(timeout=5)  # the confirmation: from here on, no change is missed
        except BaseException:
            pubsub.close()
            raise
        return Subscription(pubsub, self._prefix)

    def close(self) -> None:
        self._redis.close()


class Subscription:
    def __init__(self, pubsub: Any, key_prefix: str) -> None:
        self._pubsub = pubsub
        self._key_prefix = key_prefix

    def changes(self, timeout: float) -> list[tuple[str, bytes]]:
        """Those that have come, as id and data, after waiting for the first."""
        changes: list[tuple[str, bytes]] = []
        while len(changes) < BATCH_SIZE:
            with translating_errors("backend", redis.RedisError):
                message = self._pubsub.get_message(timeout=timeout)
            if not message:
                break
            if message["type"] == "pmessage":
                celery_id = message["channel"].decode(errors="replace").removeprefix(self._key_prefix)
                changes.append((celery_id, message["data"]))
                timeout = 0
        return changes

    def close(self) -> None:
        self._pubsub.close()


def _escape_pattern(text: str) -> str:
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", text)
