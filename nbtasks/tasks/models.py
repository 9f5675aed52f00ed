"""`pydantic=True`: a task's arguments become the models that they are annotated with, and its result plain data."""

import inspect
import types
import typing
from collections.abc import Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from nbtasks.codec.annotations import annotations_of, signature_of
from nbtasks.exceptions import ConfigurationError
from nbtasks.tasks.internals import body_of

if TYPE_CHECKING:
    from nbtasks.tasks.task import Task


def models_of(task: "Task[Any, Any]") -> dict[str, Any]:
    """By parameter, and "return": its model, and whether it may be None instead."""
    internals = task._internals
    if internals.models is None:
        function = inspect.unwrap(body_of(task))
        found = {name: _model_in(hint, function) for name, hint in annotations_of(function).items()}
        internals.models = {name: entry for name, entry in found.items() if entry}
    return internals.models


def _model_in(annotation: Any, function: Any) -> tuple[Any, bool] | None:
    try:
        from pydantic import BaseModel
    except ImportError:
        raise ConfigurationError("pydantic=True needs Pydantic 2: pip install pydantic") from None

    try:  # one at a time, since another parameter's may name what is imported only for type checkers
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        hint = typing.get_type_hints(holder, getattr(function, "__globals__", {}))["hint"]
    except NameError:
        return None
    choices = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    model, *others = [choice for choice in choices if choice is not types.NoneType] or [None]
    if others or not isinstance(model, type) or isinstance(model, types.GenericAlias):
        return None
    return (model, len(choices) > 1) if issubclass(model, BaseModel) else None


def fingerprint_parts(task: "Task[Any, Any]") -> Any:
    return models_of(task), task.pydantic_strict, task.pydantic_context, task.pydantic_dump_kwargs


def _positional_names(task: "Task[Any, Any]") -> list[str]:
    parameters = signature_of(inspect.unwrap(body_of(task))).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
    return names[1:] if task._internals.bind else names


def _validated(task: "Task[Any, Any]", name: str, value: Any) -> Any:
    model, is_optional = models_of(task).get(name, (None, False))
    if model is None or (value is None and is_optional):
        return value
    context = {**(task.pydantic_context or {}), "celery_app": task.app, "celery_task_name": task.name}
    return model.model_validate(value, strict=task.pydantic_strict, context=context)


def _dumped(task: "Task[Any, Any]", name: str, value: Any) -> Any:
    model, _ = models_of(task).get(name, (None, False))
    if model is None or not isinstance(value, model):
        return value
    return value.model_dump(**{"mode": "json", **(task.pydantic_dump_kwargs or {})})


def call(task: "Task[Any, Any]", args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    names = _positional_names(task)
    given = [_validated(task, name, value) for name, value in zip(names, args, strict=False)] + [*args[len(names) :]]
    if task._internals.bind:
        given.insert(0, task)
    value = body_of(task)(*given, **{name: _validated(task, name, value) for name, value in kwargs.items()})
    return _dumped_later(task, value) if inspect.iscoroutine(value) else _dumped(task, "return", value)


async def _dumped_later(task: "Task[Any, Any]", coroutine: Coroutine[Any, Any, Any]) -> Any:
    return _dumped(task, "return", await coroutine)


def as_json(
    task: "Task[Any, Any]", first: int, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments with models as plain data. `first` is the position of the first one."""
    names = _positional_names(task)[first:]
    plain = [_faithful_dump(task, name, value) for name, value in zip(names, args, strict=False)]
    return (*plain, *args[len(names) :]), {name: _faithful_dump(task, name, value) for name, value in kwargs.items()}


def _faithful_dump(task: "Task[Any, Any]", name: str, value: Any) -> Any:
    """A model that would not arrive as it is, such as one with a `SecretStr`, is left for the encoder to refuse."""
    try:
        dumped = _dumped(task, name, value)
        return dumped if dumped is value or _validated(task, name, dumped) == value else value
    except ValueError:
        return value
