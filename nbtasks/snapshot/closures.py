"""A function's closure as a namespace, so that it is compared and patched as a module's globals are."""

import types
from collections.abc import Iterator, MutableMapping
from typing import Any, Final

CLOSURE: Final = "__closure__"  # its name in a path, after the function's


class Closure(MutableMapping[str, Any]):
    """A live view of the variables that have a value."""

    def __init__(self, function: types.FunctionType) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # the cell is empty
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
