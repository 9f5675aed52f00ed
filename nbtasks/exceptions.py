"""Every error that nbtasks raises, under one base class."""

import builtins
import types
from collections.abc import Iterable, Mapping
from typing import Any


class NbtasksError(Exception):
    """The base of all errors from nbtasks.

    Example:
        >>> from nbtasks.exceptions import NbtasksError
        >>> try:
        ...     app.send_task("reports.build")
        ... except NbtasksError as error:
        ...     print(type(error).__name__)
        NotRegistered
    """


class ConfigurationError(NbtasksError, ValueError):
    """A setting or an option is unknown, or its value cannot be used.

    Example:
        >>> app.conf.task_max_retrys = 5
        Traceback (most recent call last):
        nbtasks.exceptions.ConfigurationError: There is no setting 'task_max_retrys'. Did you mean ...
    """


class CanvasError(NbtasksError, TypeError):
    """A canvas cannot be built or sent as it is written.

    Example:
        >>> chain().delay()
        Traceback (most recent call last):
        nbtasks.exceptions.CanvasError: This chain is empty...
    """


class RoutingError(NbtasksError, ValueError):
    """A route reaches no queue.

    Example:
        >>> add.apply_async((1, 2), exchange="media", routing_key="video")
        Traceback (most recent call last):
        nbtasks.exceptions.RoutingError: Task ... goes to exchange 'media' ...
    """


class LimitExceededError(NbtasksError, ValueError):
    """A run or a value is past one of the stated limits.

    Example:
        >>> app.conf.max_steps = 2
        >>> square.each(range(5)).delay()
        Traceback (most recent call last):
        nbtasks.exceptions.LimitExceededError: ...max_steps...
    """


class DuplicateIdError(NbtasksError, ValueError):
    """A fixed id (`freeze`, `task_id`) was used twice.

    Example:
        >>> run = add.apply_async((1, 2), task_id="once")
        >>> add.apply_async((3, 4), task_id="once")
        Traceback (most recent call last):
        nbtasks.exceptions.DuplicateIdError: ...
    """


class EncodeError(NbtasksError, TypeError):
    """A value or a task's code cannot travel.

    Example:
        >>> import threading
        >>> square.delay(threading.Lock())
        Traceback (most recent call last):
        nbtasks.exceptions.EncodeError: ...
    """


class DecodeError(NbtasksError):
    """Stored data cannot be loaded in this process.

    Example:
        >>> from nbtasks.exceptions import DecodeError
        >>> try:
        ...     add.delay(1, 2).get()
        ... except DecodeError as error:
        ...     print(error)
        3
    """


class TrustError(DecodeError):
    """A pickle is unsigned, or signed with another secret.

    Example:
        >>> from nbtasks.exceptions import TrustError
        >>> try:
        ...     add.delay(1, 2).get()
        ... except TrustError as error:
        ...     print(error)
        3
    """


class StoreError(NbtasksError):
    """The store refuses to be used as it is set up.

    Example:
        >>> from nbtasks.exceptions import StoreError
        >>> try:
        ...     add.delay(1, 2).get()
        ... except StoreError as error:
        ...     print(error)
        3
    """


class StoreUnavailableError(StoreError):
    """The store cannot be reached or written for now. The same call is safe to repeat.

    Example:
        >>> from nbtasks.exceptions import StoreUnavailableError
        >>> try:
        ...     add.delay(1, 2).get()
        ... except StoreUnavailableError as error:
        ...     print(error)
        3
    """


class NotRegistered(NbtasksError, KeyError):
    """No task has this name.

    Example:
        >>> app.tasks["reports.build"]
        Traceback (most recent call last):
        nbtasks.exceptions.NotRegistered: There is no task 'reports.build'...
    """

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the sentence in quotes


class TimeoutError(NbtasksError, builtins.TimeoutError):
    """A wait ran out of time. The run goes on.

    Example:
        >>> run = add.apply_async((1, 2), countdown="1h")
        >>> run.get(timeout=0.01)
        Traceback (most recent call last):
        nbtasks.exceptions.TimeoutError: ...
        >>> run.revoke()
    """


class UnknownResultError(NbtasksError, LookupError):
    """The store has no run or step with this id.

    Example:
        >>> AsyncResult("never-sent").get()
        Traceback (most recent call last):
        nbtasks.exceptions.UnknownResultError: The store has nothing with the id 'never-sent'...
    """


class NotSentError(NbtasksError):
    """The run waits for a commit, or a rollback dropped it.

    Example:
        >>> import sqlite3
        >>> from nbtasks.integrations.dbapi import transaction
        >>> with transaction(sqlite3.connect(":memory:")):
        ...     add.delay_on_commit(1, 2).get()
        Traceback (most recent call last):
        nbtasks.exceptions.NotSentError: ...
    """


class RunInterruptedError(NbtasksError):
    """The process whose workers were running this run has ended.

    Example:
        >>> from nbtasks.exceptions import RunInterruptedError
        >>> try:
        ...     add.delay(1, 2).get()
        ... except RunInterruptedError as error:
        ...     print(error)
        3
    """


class ResumeError(NbtasksError):
    """A run cannot be resumed as asked.

    Example:
        >>> run = add.apply_async((1, 2), countdown="1h")
        >>> run.revoke()
        >>> from nbtasks.exceptions import ResumeError
        >>> try:
        ...     run = run.resume()
        ... except ResumeError as error:
        ...     print(error)
        >>> run.revoke()
    """


class StaleDataError(ResumeError):
    """Data that finished steps read has changed, and `resume()` was not told whether to run them again.

    Example:
        >>> from nbtasks.exceptions import StaleDataError
        >>> run = add.delay(1, 2)
        >>> try:
        ...     run = run.resume()
        ... except StaleDataError:
        ...     run = run.resume(stale=True)
        >>> run.get()
        3
    """


class BlockingInTaskError(NbtasksError, RuntimeError):
    """A task waited for another, which can deadlock the workers.

    Example:
        >>> @app.task
        ... def waits():
        ...     return add.delay(1, 2).get()
        >>> waits.delay().get(propagate=False)
        BlockingInTaskError(...)
    """


class ChordError(NbtasksError):
    """A chord's body did not run because members of its header failed.

    Example:
        >>> chord([fail.s()], total.s()).delay().get(propagate=False)
        ChordError(...)
    """

    failures: list[str]  # their ids


class TaskRevokedError(NbtasksError):
    """The step was cancelled, or expired before it started.

    Example:
        >>> run = add.apply_async((1, 2), countdown="1h")
        >>> run.revoke()
        >>> run.get(propagate=False)
        TaskRevokedError(...)
    """


class WorkerLostError(NbtasksError):
    """The process that ran the step died.

    Example:
        >>> import os
        >>> app.task(lambda: os._exit(1), acks_late=False).delay().get(propagate=False)
        WorkerLostError(...)
    """


class MaxRetriesExceededError(NbtasksError):
    """`retry()` was called with no retries left and no exception to raise.

    Example:
        >>> @app.task(bind=True, max_retries=0)
        ... def hopeless(self):
        ...     raise self.retry()
        >>> hopeless.delay().get(propagate=False)
        MaxRetriesExceededError(...)
    """

    task_args: tuple[Any, ...] = ()  # these two: of the call that was not tried again, for the task that catches this
    task_kwargs: Mapping[str, Any] = types.MappingProxyType({})

    def __reduce__(self) -> Any:
        return type(self), self.args  # the step has its arguments stored already


class SoftTimeLimitExceeded(NbtasksError):
    """Raised inside a task that passed its `soft_time_limit`, so that it can clean up.

    Example:
        >>> import time
        >>> app.task(time.sleep, soft_time_limit=0.05).delay(60).get(propagate=False)
        SoftTimeLimitExceeded(...)
    """


class TimeLimitExceeded(NbtasksError):
    """The step passed its `time_limit`, and its process was killed.

    Example:
        >>> import time
        >>> app.task(lambda: time.sleep(60), time_limit=0.05).delay().get(propagate=False)
        TimeLimitExceeded(...)
    """


class RemoteError(NbtasksError):
    """Stands in for a task's exception that cannot be rebuilt in this process.

    Example:
        >>> from nbtasks.exceptions import RemoteError
        >>> try:
        ...     add.delay(1, 2).get()
        ... except RemoteError as error:
        ...     print(error)
        3
    """


class TaskPredicate(NbtasksError):
    """Raised inside a task to tell its worker how the attempt ends. A broad `except` has to let it pass.

    Example:
        >>> from nbtasks.exceptions import TaskPredicate
        >>> @app.task(bind=True)
        ... def careful(self):
        ...     try:
        ...         return self.replace(add.s(1, 2))
        ...     except TaskPredicate:
        ...         raise
        ...     except Exception:
        ...         return None
        >>> careful.delay().get()
        3
    """


class Retry(TaskPredicate):
    """Raised by `Task.retry`: run this step again.

    Args:
        message: What to show.
        exc: The error that led to the retry.
        when: Seconds until the next attempt.
        changes: New options, `args` and `kwargs` for the step.

    Example:
        >>> from nbtasks.exceptions import Retry
        >>> Retry("Retry in 5 s", when=5).when
        5
    """

    def __init__(
        self, message: str = "", exc: BaseException | None = None, when: float = 0, changes: Any = None
    ) -> None:
        super().__init__(message)
        self.exc = exc
        self.when = when
        self.changes = changes  # to the step's options, `args` and `kwargs`

    @property
    def reason(self) -> BaseException:
        """The error that led to the retry, or else the retry itself.

        Example:
            >>> from nbtasks.exceptions import Retry
            >>> Retry(exc=ConnectionError("down")).reason
            ConnectionError('down')
        """
        return self if self.exc is None else self.exc


class Replace(TaskPredicate):
    """Raised by `Task.replace`: a canvas takes this step's place.

    Args:
        canvas: What runs in its place.

    Example:
        >>> @app.task(bind=True)
        ... def hand_over(self):
        ...     raise self.replace(add.s(1, 2))
        >>> hand_over.delay().get()
        3
    """

    def __init__(self, canvas: Any) -> None:
        super().__init__()
        self.canvas = canvas


class Ignore(TaskPredicate):
    """Raise it to end a step with no result and no failure. Neither what follows it nor its errbacks run.

    Example:
        >>> from nbtasks.exceptions import Ignore
        >>> @app.task
        ... def duplicate():
        ...     raise Ignore()
        >>> duplicate.apply().state
        'IGNORED'
    """


class Reject(TaskPredicate):
    """Raise it to refuse a step. It fails, or goes back to its queue.

    Args:
        reason: Why: a text or an exception.
        requeue: Whether it starts again, which does not count as a retry. That needs `acks_late`.

    Example:
        >>> from nbtasks.exceptions import Reject
        >>> @app.task(bind=True)
        ... def choosy(self):
        ...     if not self.request.delivery_info["redelivered"]:
        ...         raise Reject("not now", requeue=True)
        ...     return "done"
        >>> choosy.delay().get()
        'done'
    """

    def __init__(self, reason: Any = None, requeue: bool = False) -> None:
        super().__init__(*([] if reason is None else [reason]))
        self.reason = reason
        self.requeue = requeue


# Celery's names for three of these.
CeleryError = NbtasksError
ImproperlyConfigured = ConfigurationError
OperationalError = StoreUnavailableError


def suggestion(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """The sentence ` Did you mean 'x'?` for the nearest known name, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
