"""What stands in a step's stored arguments for the value of another step."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from nbtasks.codec import json_values
from nbtasks.core.context_variables import call_with

T = TypeVar("T")

_values: ContextVar[Sequence[Any] | None] = ContextVar("nbtasks_input_values", default=None)


class Placeholder:
    """`index` is a place in the step's `Call.inputs`, and `label` names that input in views."""

    __slots__ = ("index", "label")

    def __init__(self, index: int, label: str) -> None:
        self.index = index
        self.label = label

    def __reduce__(self) -> Any:
        return _load, (self.index, self.label)

    def __repr__(self) -> str:
        return f"<{self.label}>"


def _load(index: int, label: str) -> Any:
    values = _values.get()
    if values is None:
        return Placeholder(index, label)
    return values[index]


def load_filled(values: Sequence[Any], load: Callable[[], T]) -> T:
    """The placeholders that it decodes become these values, so the arguments need not be searched."""
    return call_with(_values, values, load)


json_values.register("nbtasks.input", Placeholder, lambda it: [it.index, it.label], lambda fields: _load(*fields))
