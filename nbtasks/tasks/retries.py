"""When a step is tried again."""

import random
import sys
import time
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Final

from nbtasks.canvas.base import as_arguments
from nbtasks.canvas.options import checked_options, timestamp
from nbtasks.core import quantities
from nbtasks.core.quantities import Duration
from nbtasks.core.routing import ROUTE_OPTIONS, RouteOptions
from nbtasks.core.settings import checked
from nbtasks.exceptions import ConfigurationError, Retry, TaskPredicate
from nbtasks.tasks.options import check_time_limits
from nbtasks.tasks.request import Request

if TYPE_CHECKING:
    from nbtasks.tasks.task import Task

RETRY_OPTIONS: Final = frozenset(
    {"time_limit", "soft_time_limit", "expires", "headers", "shadow", "argsrepr", "kwargsrepr", *ROUTE_OPTIONS}
)
_jitter: Final = random.SystemRandom()  # a task may have seeded the global one


class RetryOptions(RouteOptions, total=False):
    """`RETRY_OPTIONS`, for editors and type checkers."""

    time_limit: Duration | None
    soft_time_limit: Duration | None
    expires: datetime | Duration | None
    headers: Mapping[str, Any] | None
    shadow: str | None
    argsrepr: str | None
    kwargsrepr: str | None


def next_try(
    task: "Task[Any, Any]",
    args: Any,
    kwargs: Any,
    error: BaseException | None,
    max_retries: int | None,
    given: Mapping[str, Any],
) -> Retry:
    """The retry that the step now ends in. With none left, or outside a step, an error is raised instead."""
    request = task.request
    options = checked_options(given)
    refused = options.keys() - RETRY_OPTIONS - {"countdown", "eta"}
    if refused:
        raise ConfigurationError(f"retry() cannot change the option {refused.pop()!r}.")
    check_time_limits(task.name, options.get("soft_time_limit"), options.get("time_limit", request.time_limit))
    _check_one_is_left(task, request, error, max_retries)
    countdown = options.pop("countdown", task.default_retry_delay)
    eta = options.pop("eta", None)
    if eta:
        countdown = timestamp(eta, task.app.conf.naive_zone()) - time.time()
    when = max(countdown, 0)
    changes = _changes_to(request) | options
    if args is not None:
        changes["args"] = as_arguments(args)
    if kwargs is not None:
        changes["kwargs"] = kwargs
    retry = Retry(f"Retry in {when:g} s", sys.exception() if error is None else error, when, changes)
    if request.attempt:
        if request.attempt.call.over and not changes.keys().isdisjoint(("args", "kwargs")):
            raise ConfigurationError("In a map, retry() tries all the items again, and cannot change their arguments.")
        request.attempt.retry = retry
    return retry


def _check_one_is_left(task: "Task[Any, Any]", request: Request, error: BaseException | None, most: int | None) -> None:
    most = task.max_retries if most is None else checked("max_retries", most, quantities.count, "Option")
    if not request.called_directly and (most is None or request.retries < most):
        return
    if error is not None:
        raise error
    if request.called_directly:
        raise Retry(f"{task.name} asked for a retry, but it was called as a plain function.")
    exceeded = task.MaxRetriesExceededError(f"{task.name} has used all its {most} retries (max_retries).")
    exceeded.task_args, exceeded.task_kwargs = request.args, request.kwargs
    raise exceeded


def _changes_to(request: Request) -> dict[str, Any]:
    """What the task has set in its request, which the next attempt gets too."""
    changes: dict[str, Any] = {}
    if request.attempt is None:
        return changes
    args, kwargs = request.attempt.arguments
    if request.args is not args:
        changes["args"] = as_arguments(request.args)
    if not has_same_items(request.kwargs, kwargs):
        changes["kwargs"] = request.kwargs
    if request.headers != request.attempt.headers():
        changes.update(checked_options({"headers": request.headers or {}}))
    return changes


def has_same_items(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """The very same values, since `==` on arrays gives no answer."""
    return one.keys() == other.keys() and all(one[name] is other[name] for name in one)


def retry_automatically(task: "Task[Any, Any]", error: BaseException) -> None:
    """Raise what `task.retry` does, if `autoretry_for` asks for a retry after this error."""
    is_exempt = isinstance(error, (TaskPredicate, KeyboardInterrupt, GeneratorExit, *task.dont_autoretry_for))
    if is_exempt or not isinstance(error, tuple(task.autoretry_for)):
        return
    options = dict(task.retry_kwargs)
    if task.retry_backoff:
        longest = min(task.retry_backoff * 2 ** min(task.request.retries, 64), task.retry_backoff_max)
        options["countdown"] = _jitter.uniform(0, longest) if task.retry_jitter else longest
    retry = task.retry(exc=error, **options)
    if isinstance(retry, BaseException):  # an override may return nothing, and the error then stands
        raise retry
