"""Calling a task as Celery does: its class's `__call__` around `autoretry_for`, and that around its function.

A plain `__call__`, such as one that enters Flask's app context, would be over before an `async def` task's coroutine
had begun. So inside it `self.run` waits for the coroutine, and gives its value.
"""

import functools
import inspect
import types
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Final, TypeAlias

from nbtasks.tasks.internals import RunInStep, is_async
from nbtasks.tasks.request import Request, running_request
from nbtasks.tasks.retries import retry_automatically
from nbtasks.tasks.task import Task

Wait: TypeAlias = Callable[[Coroutine[Any, Any, Any]], Any]

# A `__call__` that uses one of these names expects a coroutine from `self.run`, and runs it itself.
_OF_COROUTINES: Final = frozenset(
    {"asyncio", "anyio", "trio", "uvloop", "async_to_sync", "AsyncToSync", "ensure_sync", "run_until_complete"}
    | {"run_coroutine_threadsafe", "iscoroutine", "iscoroutinefunction", "isawaitable"}
)
_is_in_body: Final = ContextVar("nbtasks_is_in_body", default=False)


def call_once(
    task: Task[Any, Any], request: Request, args: tuple[Any, ...], kwargs: Mapping[str, Any], wait: Wait | None
) -> Any:
    """With no `wait`, it may return a coroutine for the caller to await."""
    if type(task).__call__ is Task.__call__:
        return _run_body(task, task.run, args, kwargs, wait)
    if (task.autoretry_for or is_async(task)) and not isinstance(task.run, RunInStep):
        vars(task)["run"] = RunInStep(task.run, functools.partial(_run_inside_call, task))
    assert request.attempt
    request.attempt.wait = wait if waits_inside_call(task) else None
    request.entered = False
    value = task(*args, **kwargs)
    return wait(value) if wait and isinstance(value, types.CoroutineType) else value


def _run_inside_call(
    task: Task[Any, Any], run: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    request = running_request()
    if not (request and request.attempt and request.definition is task) or _is_in_body.get():
        return run(*args, **kwargs)  # it is called as a function
    token = _is_in_body.set(True)
    try:
        return _run_body(task, run, args, kwargs, request.attempt.wait)
    finally:
        _is_in_body.reset(token)


def _run_body(
    task: Task[Any, Any], run: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], wait: Wait | None
) -> Any:
    try:
        value = run(*args, **kwargs)
        if not isinstance(value, types.CoroutineType):
            return value
        if wait:
            return wait(value)
    except BaseException as error:
        retry_automatically(task, error)
        raise
    return _retrying(task, value) if task.autoretry_for else value


async def _retrying(task: Task[Any, Any], coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await coroutine
    except Exception as error:
        retry_automatically(task, error)
        raise


def waits_inside_call(task: Task[Any, Any]) -> bool:
    """Whether it is an async task under a `__call__` that knows nothing of coroutines."""
    kind = type(task)
    if kind.__call__ is Task.__call__ or not is_async(task):
        return False
    return not any(
        code.co_flags & inspect.CO_COROUTINE or not _OF_COROUTINES.isdisjoint((*code.co_names, *code.co_freevars))
        for code in _code_of_call(kind)
    )


def _code_of_call(kind: type) -> Iterator[types.CodeType]:
    """That of each `__call__` of the class, and of the methods and functions that they name."""
    functions = [vars(base).get("__call__") for base in kind.__mro__]
    for function in functions:
        if not isinstance(function, types.FunctionType) or (function.__module__ or "").startswith("nbtasks."):
            continue
        codes = [function.__code__]
        for code in codes:
            yield code
            codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        names = {name for code in codes for name in code.co_names}
        named = [getattr(function, "__wrapped__", None), *map(function.__globals__.get, names)]
        named += [getattr(kind, name, None) for name in names - {"run", "__call__"}]
        named = [getattr(it, "__func__", it) for it in named if isinstance(it, types.FunctionType | types.MethodType)]
        functions += [it for it in named if it not in functions]
