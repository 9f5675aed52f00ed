"""The options of a task, with the reader that checks each."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from nbtasks.core import quantities, routing
from nbtasks.core.quantities import Duration


def _exception_classes(value: Any) -> tuple[type[BaseException], ...]:
    classes = (value,) if isinstance(value, type) else tuple(value)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise ValueError("exception classes")
    return classes


class TaskOptions(routing.RouteOptions, total=False):
    """The keys of `TASK_OPTIONS`, for editors and type checkers."""

    name: str | None
    acks_late: bool
    ignore_result: bool
    serializer: str | None
    cache: bool
    typing: bool
    rate_limit: float | str | None
    time_limit: Duration | None
    soft_time_limit: Duration | None
    expires: Duration | None
    max_retries: int | None
    default_retry_delay: Duration
    autoretry_for: type[BaseException] | Iterable[type[BaseException]]
    dont_autoretry_for: type[BaseException] | Iterable[type[BaseException]]
    retry_kwargs: Mapping[str, Any]
    retry_backoff: Duration
    retry_backoff_max: Duration
    retry_jitter: bool


TASK_OPTIONS: Final[Mapping[str, Callable[[Any], Any]]] = {
    **routing.READERS,
    "name": quantities.text,
    "acks_late": quantities.flag,
    "ignore_result": quantities.flag,
    "serializer": quantities.serializer,
    "cache": quantities.flag,
    "typing": quantities.flag,
    "rate_limit": quantities.rate,
    "time_limit": quantities.seconds,
    "soft_time_limit": quantities.seconds,
    "expires": quantities.seconds,
    "max_retries": quantities.count,
    "default_retry_delay": quantities.seconds,
    "autoretry_for": _exception_classes,
    "dont_autoretry_for": _exception_classes,
    "retry_kwargs": dict,
    "retry_backoff": quantities.seconds,
    "retry_backoff_max": quantities.seconds,
    "retry_jitter": quantities.flag,
}
TIME_OPTIONS: Final = [name for name, reader in TASK_OPTIONS.items() if reader is quantities.seconds]


def is_option(name: str, value: Any) -> bool:
    """Whether a task's attribute is one of its options. `cache` is also a likely name for one of a user's own."""
    return isinstance(value, bool) if name == "cache" else name in TASK_OPTIONS
