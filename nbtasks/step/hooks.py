"""Telling a task's hooks, and the receivers of signals, how an attempt begins and ends."""

import logging
import time
import traceback
from typing import Any

from nbtasks import signals
from nbtasks.core.calls import calls_a_task
from nbtasks.core.plan import DELAYED, FAILURE, SUCCESS
from nbtasks.exceptions import Ignore, Reject, Retry, TimeLimitExceeded
from nbtasks.store.records import Outcome
from nbtasks.tasks.options import HOOKS
from nbtasks.tasks.request import Attempt, Request
from nbtasks.tasks.task import Task

logger = logging.getLogger("nbtasks.task")


class ExceptionInfo:
    """The `einfo` of hooks and signals."""

    def __init__(self, error: BaseException) -> None:
        self.exception, self.type, self.tb = error, type(error), error.__traceback__
        self.exc_info = self.type, error, self.tb

    @property
    def traceback(self) -> str:
        return "".join(traceback.format_exception(self.exception))

    def __str__(self) -> str:
        return self.traceback


def has_hooks(task: Task[Any, Any]) -> bool:
    kind = type(task)
    if kind is not Task and any(getattr(kind, name) is not getattr(Task, name) for name in HOOKS):
        return True
    return bool(task._internals.hooks) or not vars(task).keys().isdisjoint(HOOKS)


def _hook(task: Task[Any, Any], name: str) -> Any:
    """One that was given to the decorator is bound as a method of its class would be."""
    given = (task._internals.hooks or {}).get(name)
    if given is None or name in vars(task):
        return getattr(task, name)
    return given.__get__(task, type(task)) if hasattr(type(given), "__get__") else given


def _tell(task: Task[Any, Any], name: str, *args: Any) -> None:
    try:
        _hook(task, name)(*args)
    except Exception as error:
        attempt = task.request.attempt
        if attempt is None or error is not attempt.retry:
            logger.exception("The hook %s failed. The step's outcome stands.", name)


def _named(request: Request) -> dict[str, Any]:
    return {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}


def announce_start(task: Task[Any, Any], request: Request, attempt: Attempt) -> bool:
    """Says whether any hook or receiver is to hear of the attempt."""
    if not (has_hooks(task) or any(signals.RECEIVERS)) or not calls_a_task(task.name, attempt.call):
        return False
    signals.task_prerun.send(task, task=task, **_named(request))
    return True


def before_start(task: Task[Any, Any], request: Request) -> None:
    """What it raises is the step's own."""
    _hook(task, "before_start")(request.id, request.args, request.kwargs)


def announce_end(
    task: Task[Any, Any], request: Request, outcome: Outcome, value: Any, error: BaseException | None
) -> None:
    about = request.id, request.args, request.kwargs
    info = None if error is None else ExceptionInfo(error)
    status = "IGNORED"
    if isinstance(error, Reject):
        status = "REJECTED"
        if outcome.state == FAILURE:
            _signal_failure(task, request, ExceptionInfo(error))
    elif isinstance(error, Ignore):
        pass
    elif outcome.state == SUCCESS:
        status = "SUCCESS"
        _tell(task, "on_success", value, *about)
        signals.task_success.send(task, result=value, runtime=time.time() - outcome.started)
    elif outcome.state == FAILURE and info:
        status = "FAILURE"
        _tell(task, "on_failure", error, *about, info)
        _signal_failure(task, request, info)
    elif outcome.state == DELAYED and isinstance(error, Retry):
        status = "RETRY"
        _tell(task, "on_retry", error.reason, *about, ExceptionInfo(error.reason))
        signals.task_retry.send(task, request=request, reason=error, einfo=info)
    if status in ("SUCCESS", "FAILURE"):
        _tell(task, "after_return", status, value, *about, info)
    signals.task_postrun.send(task, task=task, retval=value, state=status, **_named(request))


def _signal_failure(task: Task[Any, Any], request: Request, info: ExceptionInfo) -> None:
    signals.task_failure.send(task, exception=info.exception, traceback=info.tb, einfo=info, **_named(request))


def announce_kill(task: Task[Any, Any], request: Request, error: BaseException) -> None:
    """Of a step that failed from outside. As in Celery, the hooks hear of a time limit but not of a lost process."""
    info = ExceptionInfo(error)
    if isinstance(error, TimeLimitExceeded):
        about = request.id, request.args, request.kwargs
        _tell(task, "on_failure", error, *about, info)
        _tell(task, "after_return", "FAILURE", error, *about, info)
    _signal_failure(task, request, info)


def announce_revoked(task: Task[Any, Any], request: Request, signum: int | None, expired: bool = False) -> None:
    """Of a step that was terminated, or has expired."""
    signals.task_revoked.send(task, request=request, terminated=not expired, signum=signum, expired=expired)
