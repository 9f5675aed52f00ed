"""Making a task from a function or a class, and the types of the decorators that do it."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any, Concatenate, Final, Protocol, TypeAlias, overload

from nbtasks.core.settings import checked, import_object
from nbtasks.exceptions import ConfigurationError, suggestion
from nbtasks.tasks.internals import overrides_call, parameters_of
from nbtasks.tasks.options import TASK_OPTIONS, TIME_OPTIONS, is_option
from nbtasks.tasks.task import P, R, Task

Base: TypeAlias = type[Task[Any, Any]] | str  # a class, or its import path

_CELERY_ONLY: Final = frozenset(
    {"track_started", "reject_on_worker_lost", "acks_on_failure_or_timeout", "store_errors_even_if_ignored"}
    | {"throws", "compression", "trail", "shared", "lazy"}
)


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class BindingDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> Task[P, R]: ...


def make_task(source: Any, options: dict[str, Any], default_base: type[Task[Any, Any]] = Task) -> Task[Any, Any]:
    """From a function, a subclass of Task, or an instance of one."""
    base = options.pop("base", None) or default_base
    if isinstance(base, str):
        base = import_object(base)
    bind = bool(options.pop("bind", False))
    task: Task[Any, Any]
    if isinstance(source, Task) or (isinstance(source, type) and issubclass(source, Task)):
        task = source if isinstance(source, Task) else source()
        if task._internals.function is None and (vars(type(task)).get("abstract") or type(task).run is Task.run):
            raise ConfigurationError(f"{type(task).__name__} is abstract. Use it as base=, or subclass it with run().")
        task.__name__ = getattr(task, "__name__", type(task).__name__)  # type: ignore[attr-defined]
    elif callable(source) and isinstance(base, type) and issubclass(base, Task):
        task = base()
        functools.update_wrapper(task, source, ("__module__", "__name__", "__qualname__", "__doc__"), ())
        task.__dict__.setdefault("__name__", type(source).__name__)
        task._internals.function = source
        task._internals.bind = bind
    else:
        raise ConfigurationError(
            f"A task is made from a function, with base= a subclass of Task, not from {source!r:.60}. "
            "Options go by keyword, as in @app.task(name='...')."
        )
    function = task._internals.function or task.run
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{source.__qualname__} yields, and a task has to return. Return a list.")
    for name in TIME_OPTIONS:
        inherited = getattr(type(task), name)
        if isinstance(inherited, str | timedelta):
            options.setdefault(name, inherited)
    if task.concurrency is not None:  # from its class, and so not yet checked
        options.setdefault("concurrency", task.concurrency)
    for name in "needs", "max_tasks_per_child":
        if getattr(task, name) is not None:  # likewise
            options.setdefault(name, getattr(task, name))
    for name, value in options.items():
        _set_option(task, name, value)
    _check_cache_ignore(task)
    _check_threads(task)
    return task


def _check_cache_ignore(task: Task[Any, Any]) -> None:
    if not task._internals.cache_ignore or overrides_call(task):
        return
    signature = parameters_of(task)
    if signature is None or any(it.kind is it.VAR_KEYWORD for it in signature.parameters.values()):
        return
    for name in task._internals.cache_ignore:
        if name not in signature.parameters:
            hint = suggestion(name, signature.parameters)
            raise ConfigurationError(f"cache_ignore names {name!r}, which is not among {signature}.{hint}")


def _check_threads(task: Task[Any, Any]) -> None:
    if task.threads is not True:
        return
    if not task.concurrency:
        raise ConfigurationError("threads=True needs to be told how many: add concurrency=, as in concurrency=50.")
    if inspect.iscoroutinefunction(task._internals.function or task.run):
        raise ConfigurationError("An async def task shares an event loop, and needs no threads. Drop threads=True.")


def _set_option(task: Task[Any, Any], name: str, value: Any) -> None:
    if name not in TASK_OPTIONS:
        if name not in _CELERY_ONLY and (hasattr(Task, name) or not hasattr(task, name)):
            hint = suggestion(name, [*TASK_OPTIONS, "bind", "base"]) or " Declare one of your own on a base class."
            raise ConfigurationError(f"There is no task option {name!r}.{hint}")
    elif name == "threads" and not is_option(name, task.threads):
        pass  # the base class has its own use for that attribute
    elif value is not None:
        value = checked(name, value, TASK_OPTIONS[name], "Task option")
    if name == "inputs":
        task._internals.inputs = value
    elif name == "cache_ignore":
        task._internals.cache_ignore = value or ()
    elif name == "cache":
        task._internals.cache = bool(value)
        task._internals.cache_seconds = value if isinstance(value, float) else None
        if is_option(name, task.cache):  # or else the base class has its own use for that attribute
            task.cache = bool(value)
    elif value is not None or name != "name":
        setattr(task, name, value)
