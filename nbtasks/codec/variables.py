"""A failed step's variables: keeping them within bounds, and loading them only when a debugger looks."""

import dis
import functools
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any, Final, TypeAlias

from nbtasks.codec.fingerprint import is_code
from nbtasks.codec.values import SHARED_SIZE, Packer, Preview
from nbtasks.core import credentials
from nbtasks.core.reprs import brief

MOST_VARIABLES: Final = 500
# The space of entries that count, for each run, the bytes of its failures' variables.
KEPT_LOCALS: Final = "kept locals"
LEFT_OUT: Final = "‹left out: it holds part of the environment, or the secret›"

# By name: the variable's place among its error's parts, if it was kept, and a short text that shows it.
StoredVariables: TypeAlias = dict[str, tuple[int | None, str]]


class VariableWriter:
    """Adds pickles to `parts` while they fit in `room` bytes. `size` is how many they took.

    An object that several frames hold is stored once.
    """

    def __init__(self, packer: Packer, parts: list[bytes], room: int) -> None:
        self.packer = packer
        self.parts = parts
        self.room = room
        self.size = 0
        self._count = 0
        self._seen: dict[int, tuple[Any, tuple[int | None, str]]] = {}  # holds the object, so its id stays its own

    def leave_room_for(self, size: int) -> None:
        """From here on, keep no more than this."""
        self.room = min(self.room, self.size + size)

    def write(self, variables: Mapping[str, Any]) -> StoredVariables:
        stored = {}
        for name, value in list(variables.items())[: MOST_VARIABLES - self._count]:
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._keep(value)
            stored[str(name)] = self._seen[id(value)][1]
        self._count += len(stored)
        return stored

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


def global_data(frame: FrameType) -> dict[str, Any]:
    """The globals that are not code: all that came with a cell's function, or those of a module that it uses."""
    found = dict(frame.f_globals)
    module = sys.modules.get(str(found.get("__name__")))
    if isinstance(module, ModuleType) and vars(module) is frame.f_globals:
        found = {name: found[name] for name in _globals_used(frame.f_code) if name in found}
    return {name: value for name, value in found.items() if not (name.startswith("__") or is_code(value))}


def _globals_used(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant)


class _Unloaded(functools.partial[Any]):
    pass


# What a rebuilt frame holds for each parameter. Python copies it into the frame's locals whenever they are read.
AS_STORED: Final = object()


class LazyVariables(UserDict[str, Any]):
    """A frame's variables, each loaded when it is first read. An exception that nobody debugs then holds none.

    A name that it lacks is looked up in `outer`. That is for the stored globals, since a debugger's expression reads
    the frame's globals as a plain dict, and would not load them.
    """

    outer: Mapping[str, Any] = {}

    @classmethod
    def of(cls, stored: StoredVariables, load: Callable[[int | None, Any], Any]) -> "LazyVariables":
        return cls({name: _Unloaded(load, part, Preview(text)) for name, (part, text) in stored.items()})

    def __getitem__(self, name: str) -> Any:
        if name not in self.data:
            return self.outer[name]
        if type(self.data[name]) is _Unloaded:
            self.data[name] = self.data[name]()
        return self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not AS_STORED:
            self.data[name] = value

    def __or__(self, other: Mapping[str, Any]) -> Any:  # type: ignore[override]
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> Any:  # type: ignore[override]
        return {**other, **self}

    def __repr__(self) -> str:
        return repr(dict(self))


class FrameGlobals(dict[str, Any]):
    """A module's globals as they are now, except for those that the failure kept."""

    def __init__(self, now: Mapping[str, Any], stored: LazyVariables) -> None:
        super().__init__({name: value for name, value in now.items() if name not in stored})
        self._stored = stored

    def __missing__(self, name: str) -> Any:
        return self._stored[name]
