"""The options of a task, with the reader that checks each."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, TypeAlias

from nbtasks.core import quantities, routing
from nbtasks.core.needs import GivenAmounts, read_amounts
from nbtasks.core.quantities import Duration
from nbtasks.exceptions import ConfigurationError

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]  # files, folders or patterns
Inputs: TypeAlias = tuple[str, ...] | Callable[..., Paths]

HOOKS: Final = ("before_start", "on_success", "on_failure", "on_retry", "after_return")


def _exception_classes(value: Any) -> tuple[type[BaseException], ...]:
    classes = (value,) if isinstance(value, type) else tuple(value)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise ValueError("exception classes")
    return classes


def _hook(value: Any) -> Any:
    if not callable(value) and not isinstance(value, classmethod):
        raise ValueError("a function that takes the task and the hook's arguments")
    return value


def _cache(value: Any) -> bool | float:
    """On, off, or the seconds for which a result is reused."""
    try:
        return quantities.flag(value)
    except ValueError:
        pass
    try:
        return quantities.positive_seconds(value)
    except ValueError:
        raise ValueError("True, False, or how long a result is reused, such as '1d' or a timedelta") from None


def read_paths(value: Any) -> tuple[str, ...]:
    wanted = "a path or a pattern such as 'data/*.csv', a list of them, or a function that returns them"
    given = [value] if isinstance(value, str | os.PathLike) else value
    try:
        paths = tuple(os.fspath(path) for path in given)
    except TypeError:
        raise ValueError(wanted) from None
    if not all(isinstance(path, str) and path and "\0" not in path for path in paths):
        raise ValueError(wanted)
    return paths


def _inputs(value: Any) -> Inputs:
    if callable(value):
        function: Callable[..., Paths] = value
        return function
    return read_paths(value)


def _parameter_names(value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a list of parameters' names")
    return names


class TaskOptions(routing.RouteOptions, total=False):
    """The keys of `TASK_OPTIONS`, for editors and type checkers."""

    name: str | None
    acks_late: bool
    ignore_result: bool
    serializer: str | None
    cache: bool | Duration
    cache_ignore: str | Iterable[str]
    inputs: Paths | Callable[..., Paths] | None
    typing: bool
    rate_limit: float | str | None
    concurrency: int | None
    threads: bool
    time_limit: Duration | None
    soft_time_limit: Duration | None
    expires: Duration | None
    needs: GivenAmounts | None
    max_tasks_per_child: int | None
    max_retries: int | None
    default_retry_delay: Duration
    autoretry_for: type[BaseException] | Iterable[type[BaseException]]
    dont_autoretry_for: type[BaseException] | Iterable[type[BaseException]]
    retry_kwargs: Mapping[str, Any]
    retry_backoff: Duration
    retry_backoff_max: Duration
    retry_jitter: bool
    reject_on_worker_lost: bool | None
    throws: type[BaseException] | Iterable[type[BaseException]]
    pydantic: bool
    pydantic_strict: bool
    pydantic_context: Mapping[str, Any] | None
    pydantic_dump_kwargs: Mapping[str, Any] | None
    before_start: Callable[..., Any]
    on_success: Callable[..., Any]
    on_failure: Callable[..., Any]
    on_retry: Callable[..., Any]
    after_return: Callable[..., Any]


TASK_OPTIONS: Final[Mapping[str, Callable[[Any], Any]]] = {
    **routing.READERS,
    "name": quantities.text,
    "acks_late": quantities.flag,
    "ignore_result": quantities.flag,
    "serializer": quantities.serializer,
    "cache": _cache,
    "cache_ignore": _parameter_names,
    "inputs": _inputs,
    "typing": quantities.flag,
    "rate_limit": quantities.rate,
    "concurrency": quantities.positive,
    "threads": quantities.flag,
    "time_limit": quantities.seconds,
    "soft_time_limit": quantities.seconds,
    "expires": quantities.seconds,
    "needs": read_amounts,
    "max_tasks_per_child": quantities.positive,
    "max_retries": quantities.count,
    "default_retry_delay": quantities.seconds,
    "autoretry_for": _exception_classes,
    "dont_autoretry_for": _exception_classes,
    "retry_kwargs": dict,
    "retry_backoff": quantities.seconds,
    "retry_backoff_max": quantities.seconds,
    "retry_jitter": quantities.flag,
    "reject_on_worker_lost": quantities.flag,
    "throws": _exception_classes,
    "pydantic": quantities.flag,
    "pydantic_strict": quantities.flag,
    "pydantic_context": dict,
    "pydantic_dump_kwargs": dict,
    **dict.fromkeys(HOOKS, _hook),
}
TIME_OPTIONS: Final = [name for name, reader in TASK_OPTIONS.items() if reader is quantities.seconds]


def is_option(name: str, value: Any) -> bool:
    """Whether a task's attribute is one of its options. Some are likely names for a user's own."""
    if name in ("cache", "threads"):
        return isinstance(value, bool)
    return name in TASK_OPTIONS and name not in ("inputs", "cache_ignore", *HOOKS)


def check_time_limits(task: str, soft: float | None, hard: float | None) -> None:
    if soft and hard and soft > hard:
        raise ConfigurationError(
            f"{task} has a soft_time_limit of {soft:g} s, above its time_limit of {hard:g} s, so it would be killed "
            "with no chance to clean up. Lower the first, or raise the second."
        )
