"""From a claimed step to its outcome, beside other steps. `step/runner.py` has all that is the same for any step."""

import asyncio
import concurrent.futures
import contextvars
import functools
import threading
import types
from collections.abc import Coroutine
from concurrent.futures import Executor
from typing import Any

from nbtasks.core import current
from nbtasks.core.calls import calls_a_task
from nbtasks.core.plan import FAILURE, SUCCESS, WAITING
from nbtasks.exceptions import SoftTimeLimitExceeded
from nbtasks.step import hooks
from nbtasks.step.calling import Coroutines
from nbtasks.step.runner import Runner, look_in_cache, note_inputs, task_of_step
from nbtasks.step.wrapping import Wait, call_once, waits_inside_call
from nbtasks.store.records import Outcome
from nbtasks.tasks.files.watching import StepWatches, Watch, own_watches
from nbtasks.tasks.internals import is_cached
from nbtasks.tasks.request import Attempt, Request
from nbtasks.tasks.task import Task
from nbtasks.worker.output import own_output
from nbtasks.worker.sharing.slices import Slices
from nbtasks.worker.sharing.step import SharedStep, StepStopped, current_step
from nbtasks.worker.sharing.watchdog import LOOK_EVERY, Watchdog, soft_limit_message
from nbtasks.worker.step_setup import SetupBesideOthers, StepSetup


class _OwnLoops(Coroutines):
    """For a blocking function that returns a coroutine after all."""

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run(coroutine)


class _WatchesOfCurrentStep:
    def append(self, watch: Watch) -> None:
        own_watches.get().append(watch)

    def remove(self, watch: Watch) -> None:
        own_watches.get().remove(watch)


class SharedRunner(Runner):
    """Loads each step on the loop. A blocking one goes on in a thread, with its hooks."""

    def __init__(self, base: Runner, setup: StepSetup, slices: Slices, watchdog: Watchdog, threads: Executor) -> None:
        super().__init__(base.app, base.connection, base.holder, passes=(StepStopped,))
        self.loader, self.after_call = base.loader, base.after_call
        self.setup = self._beside_others = SetupBesideOthers(setup)
        self.coroutines = _OwnLoops()
        self.watches = _WatchesOfCurrentStep()
        self._slices = slices
        self._watchdog = watchdog
        self._threads = threads
        self._loop = base.coroutines.loop()

    async def attempt(self, step: SharedStep) -> None:
        """In the step's own context."""
        attempt, outcome, watches = step.attempt, step.outcome, StepWatches()
        own_output.set(step.output)
        own_watches.set(watches)
        request = step.request = self._enter(attempt)
        try:
            used: list[int] = []
            task = self._prepare(request, attempt, outcome, used)
            if task is None:
                return
            task_of_step.set(task)
            if task.threads is True or waits_inside_call(task):
                step.thread = 0  # none yet; from here on, the loop must not seed the generators for it again
                work = self._threads.submit(
                    contextvars.copy_context().run, self._carry_out_in_thread, task, request, attempt, outcome
                )
                await asyncio.wrap_future(work)
            else:
                await self._carry_out_on_loop(task, request, attempt, outcome)
            if outcome.state in (SUCCESS, WAITING):
                outcome.used = used
        except StepStopped:
            pass
        except GeneratorExit:  # it was abandoned, and is now garbage
            raise
        except BaseException as error:
            self._fail(attempt, outcome, error)
        finally:
            if self.after_call and not step.has_ended:
                self.after_call()
            watches.close()

    def _carry_out_in_thread(self, task: Task[Any, Any], request: Request, attempt: Attempt, outcome: Outcome) -> None:
        self._beside_others.before_loading()
        self._carry_out(task, request, attempt, outcome)

    def announce_verdict(self, step: SharedStep) -> None:
        """Tell hooks and signals of a step that was stopped."""
        request, verdict = step.request, step.verdict
        if not (request and request.definition and verdict):
            return
        if not calls_a_task(request.definition.name, step.attempt.call):
            return
        context = contextvars.copy_context()
        context.run(current.request.set, request)
        if verdict.state == FAILURE:
            context.run(hooks.announce_kill, request.definition, request, verdict.error)
        else:
            context.run(hooks.announce_revoked, request.definition, request, None)

    def _waiter(self, task: Task[Any, Any]) -> Wait:
        """Only the plain `__call__` around an async task is in a thread. Its coroutine shares the loop."""
        return self.coroutines.run if task.threads is True else functools.partial(_wait_on, self._loop)

    def _call(self, task: Task[Any, Any], request: Request, attempt: Attempt, observed: bool) -> Any:
        """In a thread, where an interruption can arrive at any line until `end_call` is through."""
        step = current_step.get()
        assert step
        try:
            try:
                self._begin_call(step, task, threading.get_ident())
                return super()._call(task, request, attempt, observed)
            finally:
                step.end_call()
        except SoftTimeLimitExceeded as error:
            if not error.args:  # a thread is sent only the class
                error.args = (soft_limit_message(step, _limit(attempt.call.soft_time_limit, task.soft_time_limit)),)
            raise
        finally:
            step.end_call()
            if step.verdict:
                raise StepStopped

    def _begin_call(self, step: SharedStep, task: Task[Any, Any], thread: int | None) -> None:
        call = step.attempt.call
        soft, hard = _limit(call.soft_time_limit, task.soft_time_limit), _limit(call.time_limit, task.time_limit)
        step.begin_call(self._slices.blocked_so_far(), soft, hard, thread)
        if soft or hard:
            self._watchdog.watch(step)

    async def _carry_out_on_loop(
        self, task: Task[Any, Any], request: Request, attempt: Attempt, outcome: Outcome
    ) -> None:
        """The twin of `Runner._carry_out`, which is no coroutine so that a plain step does not pay for one."""
        cached = look_in_cache(task, request, attempt) if is_cached(task) else None
        if cached and cached.recall(outcome):
            return
        observed = hooks.announce_start(task, request, attempt)
        error: BaseException | None = None
        files = cached.watch if cached else Watch()
        try:
            self.watches.append(files)
            try:
                value = await self._call_on_loop(task, request, attempt, observed)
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

    async def _call_on_loop(self, task: Task[Any, Any], request: Request, attempt: Attempt, observed: bool) -> Any:
        step, over = current_step.get(), attempt.call.over
        assert step
        self._slices.begin_anew(step)
        try:
            self._begin_call(step, task, None)
            if observed:
                hooks.before_start(task, request)
            if over == "map":
                return [await _once(task, request, item) for item in request.args[0]]
            if over:
                return [await _once(task, request, *item) for item in request.args[0]]
            return await _once(task, request, *request.args, **request.kwargs)
        finally:
            step.end_call()
            if step.verdict:
                raise StepStopped


def _limit(of_call: float | None, of_task: float | None) -> float:
    """Zero for none."""
    return (of_task if of_call is None else of_call) or 0


async def _once(task: Task[Any, Any], request: Request, /, *args: Any, **kwargs: Any) -> Any:
    value = call_once(task, request, args, kwargs, None)
    if isinstance(value, types.CoroutineType):
        value = await value
    if request.attempt and request.attempt.retry:  # a map goes no further
        raise request.attempt.retry
    return value


def _wait_on(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any]) -> Any:
    """In a step's thread, which wakes now and then since only so can it be interrupted."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        while not concurrent.futures.wait([future], LOOK_EVERY).done:
            pass
        return future.result()
    finally:
        future.cancel()
