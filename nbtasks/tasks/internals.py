"""All that the engine keeps on a task. It is one attribute, so a user's base class is free to use any other name."""

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final

from nbtasks.codec.annotations import signature_of
from nbtasks.codec.pickling import is_importable
from nbtasks.tasks.options import Inputs, is_option

if TYPE_CHECKING:
    from nbtasks.tasks.protocols import TaskApp
    from nbtasks.tasks.task import Task

_UNKNOWN: Final[Any] = object()


@dataclass(eq=False, slots=True)
class TaskInternals:
    # These travel with the task.
    function: Callable[..., Any] | None = None  # None for a class-based task
    bind: bool = False
    cache: bool | None = None  # as given to the decorator
    cache_seconds: float | None = None  # the greatest age of a hit
    cache_ignore: tuple[str, ...] = ()
    inputs: Inputs | None = None
    hooks: dict[str, Any] | None = None  # given to the decorator; they are not bound to the task yet
    models: dict[str, Any] | None = None  # see `tasks.models`

    app: "TaskApp | None" = None  # None for a shared task, which belongs to the current app
    travelled: bool = False  # loaded from a pickle
    shared_from: "Task[Any, Any] | None" = None  # the shared task that this is one app's copy of

    follows_app: bool = False  # it was given no `base=`, so its class is its app's `Task`
    from_class: tuple[str, ...] = ()  # the attributes that it has only because of that class
    idle_request: Any = None  # its `request` outside any call
    has_told_of_override: bool = False

    # Noted by the registry.
    serial: int = 0
    family: str | None = None  # the name that it would have if it were the only product of its statement
    is_of_a_module: bool = False  # made while a module was being imported

    # Worked out when first needed.
    parameters: inspect.Signature | None = _UNKNOWN
    home: str | None = _UNKNOWN
    argument_errors: dict[tuple[int, tuple[str, ...]], str | None] = field(default_factory=dict)
    version: Any = None  # these two belong to `shipping`
    packed: Any = None

    def definition(self) -> tuple[Any, ...]:
        """The fields that travel, and that each app's copy of a shared task has."""
        return (
            self.function,
            self.bind,
            self.cache,
            self.cache_seconds,
            self.cache_ignore,
            self.inputs,
            self.hooks,
            self.models,
        )

    def __reduce__(self) -> Any:
        return arrived, self.definition()


def arrived(*fields: Any) -> TaskInternals:
    internals = TaskInternals(*fields)
    internals.travelled = True
    return internals


def internals_of(task: "Task[Any, Any]") -> TaskInternals:
    return task._internals


class RunInStep:
    """Stands in for a task's `run`, so that a step has a part in what an overridden `__call__` gets from it."""

    def __init__(self, own: Callable[..., Any], around: Callable[..., Any]) -> None:
        self.own = own
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.own, args, kwargs)


def body_of(task: "Task[Any, Any]") -> Callable[..., Any]:
    """The function, or else the `run` method, that the user wrote."""
    body = task._internals.function or task.run
    return body.own if isinstance(body, RunInStep) else body


def parameters_of(task: "Task[Any, Any]") -> inspect.Signature | None:
    """What a call has to fit, if Python can tell."""
    internals = task._internals
    if internals.parameters is _UNKNOWN:
        function = body_of(task)
        try:
            internals.parameters = signature_of(types.MethodType(function, task) if internals.bind else function)
        except ValueError:
            internals.parameters = None
    return internals.parameters


def positional_names(task: "Task[Any, Any]") -> list[str]:
    signature = parameters_of(task)
    if signature is None:
        return []
    return [name for name, parameter in signature.parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]


def argument_error(task: "Task[Any, Any]", count: int, names: tuple[str, ...] = ()) -> str | None:
    """Why a call with this many positional arguments and these keywords cannot work, if it cannot."""
    known = task._internals.argument_errors
    if (count, names) not in known:
        parameters = parameters_of(task)
        known[count, names] = None
        if parameters and task.typing and not overrides_call(task):
            try:
                parameters.bind(*range(count), **dict.fromkeys(names))
            except TypeError as error:
                known[count, names] = str(error)
    return known[count, names]


def is_async(task: "Task[Any, Any]") -> bool:
    """Also where a plain decorator hands on the coroutine."""
    function = body_of(task)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function))


def overrides_call(task: "Task[Any, Any]") -> bool:
    return type(task).__call__.__module__ not in ("nbtasks.tasks.task", "nbtasks.tasks.shared")


def home_of(task: "Task[Any, Any]") -> str | None:
    """Where another process imports it from, as "module:name"; None for one that travels by value."""
    internals = task._internals
    if internals.home is _UNKNOWN:
        defined = internals.function or type(task)
        module = getattr(defined, "__module__", None)
        name = getattr(defined, "__qualname__", None)
        internals.home = None
        if module and name and not internals.travelled and is_importable(internals.shared_from or task, module, name):
            internals.home = f"{module}:{name}"
    return internals.home


def is_cached(task: "Task[Any, Any]") -> bool:
    given = task._internals.cache
    return task.cache is True if given is None else given


def attributes_of(task: "Task[Any, Any]") -> dict[str, Any]:
    """Its options, and whatever its own class has put on it."""
    attributes = {name: it for name, it in vars(task).items() if name not in ("_internals", "__wrapped__", "__doc__")}
    if isinstance(attributes.get("run"), RunInStep):
        del attributes["run"]
    return attributes


def own_attributes(task: "Task[Any, Any]") -> dict[str, Any]:
    """Those that are not options."""
    return {name: value for name, value in attributes_of(task).items() if not is_option(name, value)}
