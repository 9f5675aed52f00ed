"""When a step is tried again."""

import random
import time
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Final

from nbtasks.canvas.base import as_arguments
from nbtasks.canvas.options import checked_options, timestamp
from nbtasks.core.quantities import Duration
from nbtasks.core.routing import ROUTE_OPTIONS, RouteOptions
from nbtasks.exceptions import ConfigurationError, MaxRetriesExceededError, Retry, TaskPredicate

if TYPE_CHECKING:
    from nbtasks.tasks.task import Task

RETRY_OPTIONS: Final = frozenset({"countdown", "eta", "time_limit", "soft_time_limit", *ROUTE_OPTIONS})
_jitter: Final = random.SystemRandom()  # a task may have seeded the global one


class RetryOptions(RouteOptions, total=False):
    """`RETRY_OPTIONS` and `max_retries`, for editors and type checkers."""

    countdown: Duration | None
    eta: datetime | str | None
    time_limit: Duration | None
    soft_time_limit: Duration | None
    max_retries: int | None


def next_try(
    task: "Task[Any, Any]", args: Any, kwargs: Any, error: BaseException | None, given: Mapping[str, Any]
) -> Retry:
    """The retry to raise. With none left, or outside a step, the error is raised instead."""
    request = task.request
    given = dict(given)
    max_retries = given.pop("max_retries", None)
    if max_retries is None:
        max_retries = task.max_retries
    options = checked_options(given)
    refused = options.keys() - RETRY_OPTIONS
    if refused:
        raise ConfigurationError(f"retry() cannot change the option {refused.pop()!r}.")
    if request.attempt is None or (max_retries is not None and request.retries >= max_retries):
        if error is not None:
            raise error
        if request.called_directly:
            raise Retry(f"{task.name} asked for a retry, but it was called as a plain function.")
        raise MaxRetriesExceededError(f"{task.name} has used all its {max_retries} retries (max_retries).")
    if request.attempt.call.over and (args is not None or kwargs is not None):
        raise ConfigurationError("In a map, retry() tries all the items again, and cannot change their arguments.")
    countdown = options.pop("countdown", task.default_retry_delay)
    eta = options.pop("eta", None)
    if eta:
        countdown = timestamp(eta, task.app.conf.naive_zone()) - time.time()
    when = max(countdown, 0)
    if args is not None:
        options["args"] = as_arguments(args)
    if kwargs is not None:
        options["kwargs"] = kwargs
    return Retry(f"Retry in {when:g} s", error, when, options)


def automatic_retry(task: "Task[Any, Any]", error: BaseException) -> Retry | None:
    """The retry that `autoretry_for` asks for after this error, if any is left."""
    if not isinstance(error, tuple(task.autoretry_for)) or isinstance(error, (TaskPredicate, *task.dont_autoretry_for)):
        return None
    options = dict(task.retry_kwargs)
    if task.retry_backoff:
        longest = min(task.retry_backoff * 2 ** min(task.request.retries, 64), task.retry_backoff_max)
        options["countdown"] = _jitter.uniform(0, longest) if task.retry_jitter else longest
    try:
        return next_try(task, None, None, error, options)
    except BaseException as raised:
        if raised is not error:
            raise
    return None
