"""What stands in a step's stored arguments for the value of another step."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from nbtasks.codec import json_values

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


@contextlib.contextmanager
def filled_with(values: Sequence[Any]) -> Iterator[None]:
    """Placeholders that are decoded meanwhile become these values, so the arguments need not be searched."""
    token = _values.set(values)
    try:
        yield
    finally:
        _values.reset(token)


json_values.register("nbtasks.input", Placeholder, lambda it: [it.index, it.label], lambda fields: _load(*fields))
