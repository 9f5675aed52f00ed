"""Making a task from a function or a class, and the types of the decorators that do it."""

import functools
import inspect
from collections.abc import Callable, Collection, Coroutine
from datetime import timedelta
from typing import Any, Concatenate, Final, Protocol, TypeAlias, overload

from nbtasks.canvas import overrides
from nbtasks.core.settings import checked, import_object
from nbtasks.exceptions import ConfigurationError, suggestion
from nbtasks.tasks.internals import attributes_of, body_of, overrides_call, parameters_of
from nbtasks.tasks.options import HOOKS, TASK_OPTIONS, TIME_OPTIONS, check_time_limits, is_option
from nbtasks.tasks.task import FROM_SETTINGS, FromSettings, P, R, Task

Base: TypeAlias = type[Task[Any, Any]] | str  # a class, or its import path

# Accepted and dropped: nbtasks always does what they turn on, or they are about Celery's own workings.
_WITHOUT_EFFECT: Final = frozenset(
    {"track_started", "store_errors_even_if_ignored", "compression", "trail", "shared", "send_events"}
    | {"resultrepr_maxsize", "acks_on_failure_or_timeout", "acks_on_failure", "acks_on_timeout", "retry_on_worker_lost"}
)
# Of those, the values with which Celery would run a task more often than nbtasks does.
_REFUSED_VALUES: Final = {
    "acks_on_failure_or_timeout": (False, "A step that fails is not delivered again. Use autoretry_for."),
    "acks_on_failure": (False, "A step that fails is not delivered again. Use autoretry_for."),
    "acks_on_timeout": (False, "Use a soft_time_limit, with autoretry_for=[SoftTimeLimitExceeded]."),
    "retry_on_worker_lost": (True, "With acks_late, a step whose worker is lost starts again."),
}
_NONE_FOLLOWS_SETTING: Final = [name for name in FROM_SETTINGS if name != "max_retries"]
# What Celery calls on a task's class and nbtasks does not, each with what to use instead.
_NEVER_CALLED: Final = {
    "Request": "on_failure and the task_failure signal are told of time limits",
    "Strategy": "use before_start",
    "on_bound": "use __init__",
    "on_replace": "override replace",
}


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
    given_base = options.pop("base", None)
    base = given_base or default_base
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
        check_base(base)
        task = base()
        functools.update_wrapper(task, source, ("__module__", "__name__", "__qualname__", "__doc__"), ())
        task.__dict__.setdefault("__name__", type(source).__name__)
        task._internals.function = source
        task._internals.bind = bind
        task._internals.follows_app = given_base is None
        task._internals.from_class = tuple(name for name in attributes_of(task) if not name.startswith("__"))
    else:
        raise ConfigurationError(
            f"A task is made from a function, with base= a subclass of Task, not from {source!r:.60}. "
            "Options go by keyword, as in @app.task(name='...')."
        )
    function = body_of(task)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{source.__qualname__} yields, and a task has to return. Return a list.")
    for name, value in options.items():
        _set_option(task, name, value)
    task._internals.from_class = tuple(name for name in task._internals.from_class if name not in options)
    _take_options_of_class(task, options)
    _check_cache_ignore(task)
    _check_threads(task)
    check_time_limits(vars(task)["__name__"], vars(task).get("soft_time_limit"), vars(task).get("time_limit"))
    if task.pydantic and task._internals.function is None:
        raise ConfigurationError("pydantic=True is for a task that is made from a function. Validate in run().")
    return task


def check_base(base: Any) -> None:
    """Of a class for tasks that are made from functions."""
    if not (isinstance(base, type) and issubclass(base, Task)):
        raise ConfigurationError(f"A task's base is a subclass of nbtasks.Task, not {base!r:.60}.")
    code = getattr(base.run, "__code__", None)
    if base.run is not Task.run and code and {"super", "run"}.isdisjoint(code.co_names):
        raise ConfigurationError(
            f"{base.__name__} has a run() of its own, which would take the place of each task's function. Remove it, "
            "or have it call super().run()."
        )
    _check_nothing_is_left_uncalled(base)


def _check_nothing_is_left_uncalled(kind: type) -> None:
    for name, instead in _NEVER_CALLED.items():
        value = getattr(kind, name, None)
        is_celerys = isinstance(value, str) or (hasattr(value, "on_timeout") if name == "Request" else callable(value))
        if is_celerys:
            raise ConfigurationError(f"{kind.__name__}.{name} is Celery's, and nbtasks would never use it: {instead}.")


def change_class(task: Task[Any, Any], base: type[Task[Any, Any]]) -> None:
    """Make it what it would be if its app had had this `Task` from the start."""
    if type(task) is base:
        return
    internals = task._internals
    made = attributes_of(base())
    kept = {name: value for name, value in attributes_of(task).items() if name not in internals.from_class}
    for name in (*internals.from_class, "run"):
        vars(task).pop(name, None)
    task.__class__ = base
    vars(task).update(made | kept)
    internals.from_class = tuple(made.keys() - kept.keys())
    internals.argument_errors.clear()
    internals.packed = internals.version = None
    _take_options_of_class(task, kept)


def _take_options_of_class(task: Task[Any, Any], given: Collection[str]) -> None:
    """Those that a class sets have not been read or checked yet."""
    kind, before = type(task), set(vars(task))
    if kind is not Task:
        _check_nothing_is_left_uncalled(kind)
        for name in _NONE_FOLLOWS_SETTING:
            if getattr(kind, name) is None:
                setattr(kind, name, vars(Task)[name])
        for name in TIME_OPTIONS:
            if name not in given and isinstance(getattr(kind, name), str | timedelta):
                _set_option(task, name, getattr(kind, name))
        for name in "concurrency", "needs", "max_tasks_per_child":
            if name not in given and getattr(task, name) is not None:
                _set_option(task, name, getattr(task, name))
        if kind.apply_async is not Task.apply_async:
            overrides.are_in_use = True
    for name, (value, instead) in _REFUSED_VALUES.items():
        if getattr(task, name, None) is value:
            raise ConfigurationError(f"A task cannot have {name}={value}. {instead}")
    if task.reject_on_worker_lost is False:  # in Celery it takes both for a step to outlive its process
        task.acks_late = False
    task._internals.from_class += tuple(vars(task).keys() - before)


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
    if inspect.iscoroutinefunction(body_of(task)):
        raise ConfigurationError("An async def task shares an event loop, and needs no threads. Drop threads=True.")


def _follow_setting(task: Task[Any, Any], name: str) -> None:
    """For an option that is given as None."""
    follower = vars(Task).get(name)
    if isinstance(follower, FromSettings) and getattr(type(task), name) not in (None, follower):
        kind = type(task)  # it has a value, which only a class below it can hide
        task.__class__ = type(kind.__name__, (kind,), {name: follower, "__module__": kind.__module__})


def _set_option(task: Task[Any, Any], name: str, value: Any) -> None:
    if name not in TASK_OPTIONS:
        if name == "lazy":  # here that is a method
            return
        if name not in _WITHOUT_EFFECT and (hasattr(Task, name) or not hasattr(task, name)):
            hint = suggestion(name, [*TASK_OPTIONS, "bind", "base"]) or " Declare one of your own on a base class."
            raise ConfigurationError(f"There is no task option {name!r}.{hint}")
    elif name == "threads" and not is_option(name, task.threads):
        pass  # the base class has its own use for that attribute
    elif value is not None:
        value = checked(name, value, TASK_OPTIONS[name], "Task option")
    if value is None and (name in _NONE_FOLLOWS_SETTING or name in ("name", *HOOKS)):
        _follow_setting(task, name)
    elif name in HOOKS:
        task._internals.hooks = {**(task._internals.hooks or {}), name: value}
    elif name == "inputs":
        task._internals.inputs = value
    elif name == "cache_ignore":
        task._internals.cache_ignore = value or ()
    elif name == "cache":
        task._internals.cache = bool(value)
        task._internals.cache_seconds = value if isinstance(value, float) else None
        if is_option(name, task.cache):  # or else the base class has its own use for that attribute
            task.cache = bool(value)
    else:
        setattr(task, name, value)
