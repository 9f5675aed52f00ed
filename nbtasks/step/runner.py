"""From a claimed step to its outcome."""

import contextvars
import logging
import os
import time
import traceback
import types
from collections.abc import Callable
from typing import Any, Final, Protocol

from nbtasks import signals
from nbtasks.canvas.signatures import call_over
from nbtasks.codec import classes, shared
from nbtasks.codec.plain_errors import plain_error
from nbtasks.core import current
from nbtasks.core.calls import read_call
from nbtasks.core.plan import DELAYED, FAILURE, RAN_AGAIN, REVOKED, SUCCESS, TRANSIENT, WAITING
from nbtasks.exceptions import (
    EncodeError,
    LimitExceededError,
    Replace,
    Retry,
    TaskRevokedError,
    WorkerLostError,
)
from nbtasks.results.connection import Connection
from nbtasks.step import failures, growing
from nbtasks.step.calling import Coroutines, end_forked_child, soft_limit
from nbtasks.step.inputs import arguments_of
from nbtasks.step.loading import TaskLoader
from nbtasks.store.records import ATTEMPT, Claim, Outcome
from nbtasks.tasks.files.usage import note_usage
from nbtasks.tasks.files.watching import Watch, listen, watches
from nbtasks.tasks.internals import is_cached
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.request import Attempt, Request
from nbtasks.tasks.retries import automatic_retry
from nbtasks.tasks.task import Task

logger = logging.getLogger("nbtasks.task")
HOOKS: Final = ("before_start", "on_success", "on_failure", "on_retry", "after_return")

# Set only where steps share a process.
task_of_step: Final[contextvars.ContextVar[Task[Any, Any] | None]] = contextvars.ContextVar(
    "nbtasks_task", default=None
)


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


class Setup(Protocol):
    """What makes a process as a step's sender was. Both are called in the step's own context."""

    def before_loading(self) -> None: ...

    def before_calling(self, task: Task[Any, Any], request: Request, outcome: Outcome) -> bool:
        """Says whether the step only computes."""


class Watches(Protocol):
    """Where a step's watch is while its function runs."""

    def append(self, watch: Watch, /) -> None: ...

    def remove(self, watch: Watch, /) -> None: ...


class Runner:
    """`watch` is told a step's hard time limit, and `passes` are the exceptions that are not the step's own."""

    def __init__(
        self,
        app: TaskApp,
        connection: Connection,
        holder: str,
        watch: Callable[[Claim, float], None] | None = None,
        passes: tuple[type[BaseException], ...] = (),
    ) -> None:
        self.app = app
        self.connection = connection
        self.loader = TaskLoader(app, connection.codec, holder)
        self.running: Request | None = None
        self.holder = holder
        self.watch = watch
        self.passes = passes
        self.setup: Setup | None = None
        self.after_call: Callable[[], None] | None = None  # runs while the step's request is still current
        self.coroutines = Coroutines()
        self.watches: Watches = watches
        self.pid = os.getpid()
        self._sees_files = False
        self.task: Task[Any, Any] | None = None  # of the step that is running, or ran last
        self.batchable = False  # whether that step could have been one of a batch

    def run(self, claim: Claim) -> tuple[Outcome, Attempt | None]:
        outcome = Outcome(claim.run, claim.number, claim.token, SUCCESS, started=time.time())
        self.task, self.batchable = None, False
        try:
            attempt = Attempt(self.connection, self.holder, claim, read_call(claim.call))
        except (ValueError, TypeError):
            outcome.state, outcome.value = FAILURE, plain_error(EncodeError("This step's stored call is damaged."))
            return outcome, None
        contextvars.copy_context().run(self._attempt, attempt, outcome)
        outcome.ended = time.time()
        return outcome, attempt

    def current_task(self) -> Task[Any, Any] | None:
        return task_of_step.get() or self.task

    def _attempt(self, attempt: Attempt, outcome: Outcome) -> None:
        request = self.running = self._enter(attempt)
        try:
            used: list[int] = []
            task = self._prepare(request, attempt, outcome, used)
            if task is None:
                return
            self._carry_out(task, request, attempt, outcome)
            if outcome.state in (SUCCESS, WAITING):
                outcome.used = used
        except self.passes:
            raise
        except BaseException as error:
            self._fail(attempt, outcome, error)
        finally:
            if self.after_call:
                self.after_call()
            self.running = None

    def _enter(self, attempt: Attempt) -> Request:
        """Make the current context the step's."""
        attempt.load_task = self.loader.load_sent
        request = Request(attempt.claim.task, attempt=attempt)
        request.app = self.app
        current.request.set(request)
        classes.scope.set({})
        shared.sentinels.set({})
        return request

    def _prepare(self, request: Request, attempt: Attempt, outcome: Outcome, used: list[int]) -> Task[Any, Any] | None:
        """Load its task and its arguments. None if it has expired, or has to wait."""
        claim, call = attempt.claim, attempt.call
        if call.expires is not None and call.expires < outcome.started:
            outcome.state = REVOKED
            outcome.value = plain_error(TaskRevokedError(f"{claim.task} expired before it could start."))
            return None
        if self.setup:
            self.setup.before_loading()
        task = self.task = self.loader.load(claim.task, call)
        request.app, request.task = task._internals.app or self.app, task.name
        if claim.flags & RAN_AGAIN and not task.acks_late:  # the sender knew it only by its name
            raise WorkerLostError(f"The worker that ran {task.name} was lost, and it has acks_late=False.")
        if task.needs and self.setup and growing.wait_for_needs(task, attempt, outcome):
            return None
        request.args, request.kwargs = arguments_of(task, attempt, used)
        only_computes = self.setup is not None and self.setup.before_calling(task, request, outcome)
        if not (only_computes or self._sees_files):  # listening slows the whole process, and cannot be undone
            listen(self.connection.store.location)
            self._sees_files = True
        return task

    def _carry_out(self, task: Task[Any, Any], request: Request, attempt: Attempt, outcome: Outcome) -> None:
        """`worker/sharing/runner.py` has its twin for coroutines that share a loop."""
        cached = None
        if is_cached(task):
            from nbtasks.step import caching  # it is slow to import, and most executors never need it

            cached = caching.look_up(task, request, attempt)
        if cached and cached.recall(outcome):
            return
        observed = has_hooks(task) or any(signals.RECEIVERS)
        if observed:
            announce_start(task, request)
        error: BaseException | None = None
        files = cached.watch if cached else Watch()
        try:
            self.watches.append(files)
            try:
                value = self._call(task, request, attempt)
            finally:
                self.watches.remove(files)
            if os.getpid() != self.pid:
                end_forked_child(None)
            self._succeed(task, attempt, outcome, value)
        except self.passes:
            raise
        except BaseException as raised:
            if os.getpid() != self.pid:
                end_forked_child(raised)
            value = error = self._end_early(task, attempt, outcome, raised)
        if observed:
            announce_end(task, request, outcome.state, value, error)
        if cached:
            cached.finish(outcome)
        elif files.is_used:
            note_usage(attempt, files.usage())
        del value, error  # an error's traceback holds this frame, and with it all of the task's variables

    def _call(self, task: Task[Any, Any], request: Request, attempt: Attempt) -> Any:
        call = attempt.call
        hard = task.time_limit if call.time_limit is None else call.time_limit
        soft = task.soft_time_limit if call.soft_time_limit is None else call.soft_time_limit
        self.batchable = not hard and task.acks_late
        if hard and self.watch:
            self.watch(attempt.claim, hard)

        def once(*args: Any, **kwargs: Any) -> Any:
            if type(task).__call__ is Task.__call__:
                value = task.run(*args, **kwargs)
            else:
                request.entered = False
                value = task(*args, **kwargs)
            if isinstance(value, types.CoroutineType):
                value = self.coroutines.run(value)
            if isinstance(value, Retry):  # from retry(throw=False)
                raise value
            return value

        if not (soft or call.over):
            return once(*request.args, **request.kwargs)

        def whole() -> Any:
            return call_over(once, call.over, request.args[0]) if call.over else once(*request.args, **request.kwargs)

        return soft_limit(soft, task.name, whole) if soft else whole()

    def _succeed(self, task: Task[Any, Any], attempt: Attempt, outcome: Outcome, value: Any) -> None:
        claim = attempt.claim
        if claim.flags & TRANSIENT and not claim.uses:
            outcome.value = b""
        else:
            try:
                outcome.value = self.connection.save_value(claim, value, attempt.call.json)
            except (EncodeError, LimitExceededError) as error:
                raise type(error)(f"The result of {task.name} cannot be stored: {error}") from None
        if attempt.additions:
            outcome.growths = growing.additions(attempt)

    def _end_early(
        self, task: Task[Any, Any], attempt: Attempt, outcome: Outcome, error: BaseException
    ) -> BaseException:
        """End in a retry, a replacement or a failure. Returns the exception that hooks are told of."""
        try:
            error = automatic_retry(task, error) or error
            if isinstance(error, Replace):
                outcome.growths = [*growing.additions(attempt), growing.replacement(attempt, error.canvas)]
                outcome.state = WAITING
                return error
            if isinstance(error, Retry):
                outcome.resend = growing.resend(task, attempt, error.changes) if error.changes else None
                outcome.state, outcome.delay = DELAYED, error.when
                outcome.value = self._saved(attempt, error.reason, is_final=False)
                attempt.notes.append((ATTEMPT, outcome.value))
                return error
        except Exception as refusal:
            error = refusal.with_traceback(error.__traceback__)  # shown at the line that asked for it
            error.__suppress_context__ = True
        self._fail(attempt, outcome, error)
        return error

    def _fail(self, attempt: Attempt, outcome: Outcome, error: BaseException) -> None:
        outcome.state, outcome.growths, outcome.value = FAILURE, (), self._saved(attempt, error, is_final=True)

    def _saved(self, attempt: Attempt, error: BaseException, is_final: bool) -> bytes:
        try:
            return failures.save_error(attempt, error, is_final)
        except self.passes:
            raise
        except BaseException:  # the exception's own methods may raise anything
            return failures.bare_error(attempt, error)


def has_hooks(task: Task[Any, Any]) -> bool:
    kind = type(task)
    if kind is not Task and any(getattr(kind, name) is not getattr(Task, name) for name in HOOKS):
        return True
    return not vars(task).keys().isdisjoint(HOOKS)


def _hook(hook: Callable[..., None], *args: Any) -> None:
    try:
        hook(*args)
    except Exception:
        logger.exception("The hook %s failed. The step's outcome stands.", getattr(hook, "__name__", hook))


def announce_start(task: Task[Any, Any], request: Request) -> None:
    signals.task_prerun.send(task, task_id=request.id, task=task, args=request.args, kwargs=request.kwargs)
    _hook(task.before_start, request.id, request.args, request.kwargs)


def announce_end(task: Task[Any, Any], request: Request, state: int, value: Any, error: BaseException | None) -> None:
    about = request.id, request.args, request.kwargs
    named = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
    info = None if error is None else ExceptionInfo(error)
    if state == SUCCESS:
        _hook(task.on_success, value, *about)
        signals.task_success.send(task, result=value)
    elif state == FAILURE:
        _hook(task.on_failure, error, *about, info)
        signals.task_failure.send(task, exception=error, traceback=info and info.tb, einfo=info, **named)
    elif isinstance(error, Retry):
        _hook(task.on_retry, error.reason, *about, ExceptionInfo(error.reason))
        signals.task_retry.send(task, request=request, reason=error, einfo=info)
    status = {SUCCESS: "SUCCESS", FAILURE: "FAILURE", DELAYED: "RETRY"}.get(state, "IGNORED")
    if state in (SUCCESS, FAILURE):
        _hook(task.after_return, status, value, *about, info)
    signals.task_postrun.send(task, task=task, retval=value, state=status, **named)
