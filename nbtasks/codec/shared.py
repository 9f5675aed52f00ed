"""Objects that must not arrive as a mere copy: a process's own, sentinels, and arrays that are a file."""

import functools
import importlib
import operator
import os
import sys
import types
from contextvars import ContextVar
from typing import Any, Final

from nbtasks.codec.sources import is_users
from nbtasks.core import current

# Each process has its own. A copy would store the environment, draw the same numbers in every step, or log to nowhere.
_SINGLETONS: Final = {
    "_Environ": ("os", "environ"),
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Core": ("loguru", "logger._core"),
}
# A kernel puts methods of its own in the place of these.
_PROMPTS: Final = {"Kernel.getpass": ("getpass", "getpass"), "Kernel.raw_input": ("builtins", "input")}

# Those that the running step has loaded, by name. Outside a step there are none.
sentinels: ContextVar[dict[str, Any] | None] = ContextVar("nbtasks_sentinels", default=None)


def attribute(module: str, name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module))


def home_of_singleton(value: Any) -> tuple[str, str] | None:
    """Its module and its name, if it is one."""
    home = _SINGLETONS.get(type(value).__name__)
    if home and home[0] in sys.modules and attribute(*home) is value:
        return home
    if type(value) is types.MethodType and str(value.__module__).startswith("ipykernel."):
        return _PROMPTS.get(value.__qualname__)
    if value is sys.stdout or value is sys.stderr:
        return "sys", "stdout" if value is sys.stdout else "stderr"
    return None


# Sentinels


def is_sentinel(value: Any) -> bool:
    """An object with nothing to it but its identity."""
    kind = type(value)
    if kind is object:
        return True
    has_no_state = kind.__bases__ == (object,) and getattr(value, "__dict__", None) == {}
    if not has_no_state or "__slots__" in vars(kind) or not is_users(kind.__module__):
        return False
    return set(vars(kind)).isdisjoint(("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__"))


def reduce_sentinel(value: Any) -> Any:
    """A module's goes by its name. A cell's is one object within a step, and the notebook's own when it comes back."""
    if home := _module_holding(value):
        return attribute, home
    for name, held in (sentinels.get() or {}).items():
        if held is value:
            return _sentinel, (name, type(value))
    for name, held in vars(sys.modules["__main__"]).items():
        if held is value and name.strip("_0123456789"):  # not IPython's history
            return _sentinel, (name, type(value))
    if type(value) is object and not current.in_executor:  # such as one in a closure
        return _sentinel, (str(id(value)), object)
    return NotImplemented


def _module_holding(value: Any) -> tuple[str, str] | None:
    for module, name in _sentinels_of_modules(len(sys.modules)) if type(value) is object else ():
        if getattr(sys.modules.get(module), name, None) is value:
            return module, name
    if type(value) is not object and type(value).__module__ != "__main__":
        held = vars(sys.modules.get(type(value).__module__, sys))
        return next(((type(value).__module__, name) for name, other in held.items() if other is value), None)
    return None


@functools.lru_cache(maxsize=1)
def _sentinels_of_modules(count: int) -> list[tuple[str, str]]:
    """Libraries come first, since a user's module may only have imported one of theirs."""
    modules = [(name, module) for name, module in list(sys.modules.items()) if type(module) is type(sys)]
    modules.sort(key=lambda pair: is_users(pair[0]))
    return [
        (module_name, name)
        for module_name, module in modules
        if module_name != "__main__" and module.__spec__ is not None
        for name, value in list(vars(module).items())
        if type(value) is object
    ]


def _sentinel(name: str, kind: type) -> Any:
    loaded = sentinels.get()
    if loaded is not None:
        return loaded.setdefault(name, object.__new__(kind))
    found = vars(sys.modules["__main__"]).get(name)
    return found if type(found) is kind and is_sentinel(found) else object.__new__(kind)


# Arrays that are a file


def writable_map_behind(array: Any) -> Any:
    """The `numpy.memmap` that a write to this NumPy array goes to, or None."""
    mapped = array
    while type(mapped.base).__name__ in ("memmap", "ndarray"):
        mapped = mapped.base
    if type(mapped).__name__ != "memmap" or mapped.mode not in ("r+", "w+", "readwrite", "write"):
        return None
    return mapped


def reduce_writable_map(array: Any, is_same_machine: bool) -> Any:
    """For a NumPy array: one that writes to a file is opened again, or else arrives read-only, so no write is lost."""
    mapped = writable_map_behind(array)
    if mapped is None:
        return NotImplemented
    if not (is_same_machine and array.size and mapped.filename and os.path.exists(mapped.filename)):
        return _read_only, (array.copy(),)
    start = array.__array_interface__["data"][0] - mapped.__array_interface__["data"][0]
    layout = array.shape, array.dtype, start, array.strides
    return _open_map, (os.fspath(mapped.filename), mapped.offset, mapped.nbytes, type(array), *layout)


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _open_map(file: str, offset: int, size: int, kind: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    numpy = importlib.import_module("numpy")
    whole = numpy.memmap(file, "u1", "r+", offset, size)
    array = numpy.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is numpy.memmap:
        array.__array_finalize__(whole)  # gives it the file's name, and the map to flush
    return array
