"""A failed step's local variables: keeping them within bounds, and loading them only when a debugger looks."""

import functools
from collections import UserDict
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, Final, TypeAlias

from nbtasks.codec.values import SHARED_SIZE, Packer, Preview
from nbtasks.core import credentials
from nbtasks.core.reprs import brief

MOST_VARIABLES: Final = 500
KEPT_LOCALS: Final = (
    "kept locals"  # the space of entries that count, for each run, the bytes of its failures' variables
)
LEFT_OUT: Final = "‹left out: it holds part of the environment, or the secret›"

# By name: the variable's place among its error's parts, if it was kept, and a short text that shows it.
StoredVariables: TypeAlias = dict[str, tuple[int | None, str]]


class VariableWriter:
    """Adds pickles to `parts` while they fit in `room` bytes. `size` is how many they took."""

    def __init__(self, packer: Packer, parts: list[bytes], room: int) -> None:
        self.packer = packer
        self.parts = parts
        self.room = room
        self.size = 0
        self._count = 0

    def of_frame(self, frame: FrameType) -> StoredVariables:
        variables = list(frame.f_locals.items())[: MOST_VARIABLES - self._count]
        self._count += len(variables)
        return {str(name): self._keep(value) for name, value in variables}

    def _keep(self, value: Any) -> tuple[int | None, str]:
        trial = Packer(self.packer.codec)  # so that nothing is stored of a variable that is left out
        try:
            data, _ = trial.pickled(value, self.room - self.size)
        except (Exception, SystemExit):  # it does not fit, or does not pickle
            return None, brief(value)
        if credentials.are_in(data):
            return None, LEFT_OUT
        self.size += len(data) + sum(map(len, trial.contents.values()))
        self.packer.contents.update(trial.contents)
        self.parts.append(self.packer.inline_or_kept(data, value, SHARED_SIZE))
        return len(self.parts) - 1, brief(value)


class _Unloaded(functools.partial[Any]):
    pass


class LazyVariables(UserDict[str, Any]):
    """A frame's locals, each loaded when it is first read. An exception that nobody debugs then holds none."""

    @classmethod
    def of(cls, stored: StoredVariables, load: Callable[[int | None, Any], Any]) -> "LazyVariables":
        return cls({name: _Unloaded(load, part, Preview(text)) for name, (part, text) in stored.items()})

    def __getitem__(self, name: str) -> Any:
        if type(self.data[name]) is _Unloaded:
            self.data[name] = self.data[name]()
        return self.data[name]

    def __or__(self, other: Mapping[str, Any]) -> Any:  # type: ignore[override]
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> Any:  # type: ignore[override]
        return {**other, **self}

    def __repr__(self) -> str:
        return repr(dict(self))
