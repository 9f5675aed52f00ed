"""From a claimed step to its outcome."""

import contextlib
import contextvars
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, Protocol

from nbtasks import signals
from nbtasks.canvas.signatures import call_over
from nbtasks.codec import classes, shared
from nbtasks.codec.notes import Progress
from nbtasks.codec.plain_errors import plain_error
from nbtasks.core import current
from nbtasks.core.calls import calls_a_task, read_call
from nbtasks.core.plan import DELAYED, DOOMED, FAILURE, IGNORED, RAN_AGAIN, REVOKED, SUCCESS, TRANSIENT, WAITING
from nbtasks.exceptions import (
    EncodeError,
    Ignore,
    LimitExceededError,
    Reject,
    Replace,
    Retry,
    TaskRevokedError,
    WorkerLostError,
)
from nbtasks.results.connection import Connection
from nbtasks.step import failures, growing, hooks
from nbtasks.step.calling import Coroutines, end_forked_child, soft_limit
from nbtasks.step.inputs import arguments_of
from nbtasks.step.loading import TaskLoader
from nbtasks.step.wrapping import Wait, call_once
from nbtasks.store.records import ATTEMPT, Claim, Outcome
from nbtasks.tasks.files.usage import note_usage
from nbtasks.tasks.files.watching import Watch, listen, watches
from nbtasks.tasks.internals import is_cached
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.request import Attempt, Request
from nbtasks.tasks.task import Task

if TYPE_CHECKING:
    from nbtasks.step.caching import CachedCall

REQUEUE_DELAY: Final = 0.1  # so that a step which is rejected again and again leaves room for others

# Set only where steps share a process.
task_of_step: Final[contextvars.ContextVar[Task[Any, Any] | None]] = contextvars.ContextVar(
    "nbtasks_task", default=None
)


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
            attempt.arguments, attempt.retry = ((), {}), None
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
            if signals.task_revoked.receivers:
                self._announce_from_outside(request, None, None, expired=True)
            return None
        if self.setup:
            self.setup.before_loading()
        task = self.task = self.loader.load(claim.task, call)
        request.app, request.task, request.definition = task._internals.app or self.app, task.name, task
        if claim.flags & RAN_AGAIN and not task.acks_late:  # the sender knew it only by its name
            lost = WorkerLostError(f"The worker that ran {task.name} was lost, and it has acks_late=False.")
            self._announce_from_outside(request, lost, None)
            raise lost
        if task.needs and self.setup and growing.wait_for_needs(task, attempt, outcome):
            return None
        args, kwargs = request.args, request.kwargs = arguments_of(task, attempt, used)
        attempt.arguments = args, kwargs.copy()
        only_computes = self.setup is not None and self.setup.before_calling(task, request, outcome)
        if not (only_computes or self._sees_files):  # listening slows the whole process, and cannot be undone
            listen(self.connection.store.location)
            self._sees_files = True
        return task

    def announce(self, claim: Claim, error: BaseException | None, signum: int | None) -> None:
        """Tell hooks and signals of a step that another process ran: it failed with `error`, or was terminated."""

        def in_its_context() -> None:
            request = self._enter(Attempt(self.connection, self.holder, claim, read_call(claim.call)))
            self._announce_from_outside(request, error, signum)

        if error or signals.task_revoked.receivers:
            contextvars.copy_context().run(in_its_context)

    def _announce_from_outside(
        self, request: Request, error: BaseException | None, signum: int | None, expired: bool = False
    ) -> None:
        """For a step whose task is not called here."""
        attempt = request.attempt
        assert attempt
        if not calls_a_task(attempt.claim.task, attempt.call):
            return
        try:
            if self.setup:
                self.setup.before_loading()
            task = request.definition or self.loader.load(attempt.claim.task, attempt.call)
        except Exception:  # with no task, there is no sender for the signal
            return
        request.app, request.task, request.definition = task._internals.app or self.app, task.name, task
        if error and not (signals.task_failure.receivers or hooks.has_hooks(task)):
            return
        with contextlib.suppress(Exception):  # a receiver is still told which step it was
            request.args, request.kwargs = arguments_of(task, attempt, [])
        if error:
            hooks.announce_kill(task, request, error)
        else:
            hooks.announce_revoked(task, request, signum, expired)

    def _carry_out(self, task: Task[Any, Any], request: Request, attempt: Attempt, outcome: Outcome) -> None:
        """`worker/sharing/runner.py` has its twin for coroutines that share a loop."""
        cached = look_in_cache(task, request, attempt) if is_cached(task) else None
        if cached and cached.recall(outcome):
            return
        observed = hooks.announce_start(task, request, attempt)
        error: BaseException | None = None
        files = cached.watch if cached else Watch()
        try:
            self.watches.append(files)
            try:
                value = self._call(task, request, attempt, observed)
            finally:
                self.watches.remove(files)
            self._succeed(task, attempt, outcome, value)
        except self.passes:
            raise
        except BaseException as raised:
            value = error = self._end_early(task, attempt, outcome, raised)
        if observed:
            self._announce_end(task, request, outcome, value, error)
        if cached or files.is_used:
            note_inputs(cached, files, attempt, outcome, error)
        del value, error  # an error's traceback holds this frame, and with it all of the task's variables

    def _call(self, task: Task[Any, Any], request: Request, attempt: Attempt, observed: bool) -> Any:
        call = attempt.call
        hard = task.time_limit if call.time_limit is None else call.time_limit
        soft = task.soft_time_limit if call.soft_time_limit is None else call.soft_time_limit
        self.batchable = not hard and task.acks_late
        if hard and self.watch:
            self.watch(attempt.claim, hard)
        wait = self._waiter(task)
        if not (soft or call.over or observed):
            return call_once(task, request, request.args, request.kwargs, wait)

        def once(*args: Any, **kwargs: Any) -> Any:
            value = call_once(task, request, args, kwargs, wait)
            if attempt.retry:  # a map goes no further
                raise attempt.retry
            return value

        def whole() -> Any:
            if observed:
                hooks.before_start(task, request)
            return call_over(once, call.over, request.args[0]) if call.over else once(*request.args, **request.kwargs)

        return soft_limit(soft, task.name, whole) if soft else whole()

    def _waiter(self, task: Task[Any, Any]) -> Wait:
        return self.coroutines.run

    def _announce_end(
        self, task: Task[Any, Any], request: Request, outcome: Outcome, value: Any, error: BaseException | None
    ) -> None:
        attempt = request.attempt
        assert attempt
        hooks.announce_end(task, request, outcome, value, error)
        if attempt.retry and outcome.state != DELAYED:  # a hook has asked for it
            outcome.growths, outcome.flags = (), outcome.flags & ~IGNORED
            self._end_early(task, attempt, outcome, attempt.retry)
        attempt.retry = None

    def _succeed(self, task: Task[Any, Any], attempt: Attempt, outcome: Outcome, value: Any) -> None:
        if os.getpid() != self.pid:
            end_forked_child(None)
        if attempt.retry:  # from retry(throw=False), or one that the task has caught
            raise attempt.retry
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
        """End in anything but a plain result. Returns the exception that hooks are told of."""
        if os.getpid() != self.pid:
            end_forked_child(error)
        error, attempt.retry = attempt.retry or error, None
        try:
            if isinstance(error, Replace):
                outcome.growths = [*growing.additions(attempt), growing.replacement(attempt, error.canvas)]
                outcome.state = WAITING
                return error
            if isinstance(error, Retry):
                outcome.resend = growing.resend(task, attempt, error)
                self._delay(attempt, outcome, error.when, error.reason)
                return error
            if isinstance(error, Reject) and error.requeue and task.acks_late:
                outcome.resend = growing.requeue(attempt)
                self._delay(attempt, outcome, REQUEUE_DELAY, error)
                return error
            if isinstance(error, Ignore):
                _ignore(task, attempt, outcome)
                return error
            if not isinstance(error, Exception) and _is_revoked(attempt):  # by a signal, such as SIGINT
                outcome.state = REVOKED
                return error
        except Exception as refusal:
            error = refusal.with_traceback(error.__traceback__)  # shown at the line that asked for it
            error.__suppress_context__ = True
        attempt.is_expected = isinstance(error, tuple(task.throws))
        self._fail(attempt, outcome, error)
        return error

    def _delay(self, attempt: Attempt, outcome: Outcome, seconds: float, reason: BaseException) -> None:
        outcome.state, outcome.delay = DELAYED, seconds
        outcome.value = self._saved(attempt, reason, is_final=False)
        attempt.notes.append((ATTEMPT, outcome.value))

    def _fail(self, attempt: Attempt, outcome: Outcome, error: BaseException) -> None:
        outcome.state, outcome.growths, outcome.value = FAILURE, (), self._saved(attempt, error, is_final=True)

    def _saved(self, attempt: Attempt, error: BaseException, is_final: bool) -> bytes:
        try:
            return failures.save_error(attempt, error, is_final)
        except self.passes:
            raise
        except BaseException:  # the exception's own methods may raise anything
            return failures.bare_error(attempt, error)


def look_in_cache(task: Task[Any, Any], request: Request, attempt: Attempt) -> "CachedCall | None":
    from nbtasks.step import caching  # it is slow to import, and most executors never need it

    return caching.look_up(task, request, attempt)


def note_inputs(
    cached: "CachedCall | None", files: Watch, attempt: Attempt, outcome: Outcome, error: BaseException | None
) -> None:
    """Keep what the step has read, for the cache or else for `resume()`."""
    if cached:
        cached.finish(outcome, is_ignored=isinstance(error, Ignore))
    else:
        note_usage(attempt, files.usage())


def _ignore(task: Task[Any, Any], attempt: Attempt, outcome: Outcome) -> None:
    """A lone step that has set its own state to SUCCESS has that value, since nothing follows that has to stop."""
    own = attempt.own_state
    if own and own.state == "SUCCESS" and attempt.connection.reader(attempt.claim.run).info().total == 1:
        outcome.state, outcome.value = SUCCESS, own.meta
        return
    attempt.progress = own or Progress()  # a handle shows the last, which must not be an earlier attempt's
    outcome.state, outcome.flags = REVOKED, outcome.flags | IGNORED
    outcome.value = plain_error(Ignore(f"{task.name} raised Ignore, so it has no result."))


def _is_revoked(attempt: Attempt) -> bool:
    return bool(attempt.connection.reader(attempt.claim.run).record(attempt.claim.number).flags & DOOMED)
