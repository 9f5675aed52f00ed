"""Knowing a cell's functions and classes by name inside pickles, so that a resume can swap them for fixed ones.

One that was the notebook's current definition when it was pickled carries a key: "__main__.Model" for a class,
"__main__:Model.fit" for a function. Lambdas, locals and superseded definitions have none, and keep their code.
"""

import contextlib
import contextvars
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, Final

CLASS_KEY: Final = "__main__."
FUNCTION_KEY: Final = "__main__:"
_WRAPPED: Final = ".__wrapped__"
_MOST_WRAPPERS: Final = 10
_KEY_IN_PICKLE: Final = re.compile(rb"__main__[.:](?<=\x8c.{10})", re.DOTALL)  # after a short string's tag and length

# Gives the fixed definition of a top-level name, or None. Set while a resumed step loads its arguments.
_fixes: contextvars.ContextVar[Callable[[str], Any] | None] = contextvars.ContextVar("nbtasks_fixes", default=None)
# Where set, collects the functions that are loaded, by key.
loaded_functions: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("nbtasks_loaded", default=None)
_keys: weakref.WeakKeyDictionary[FunctionType, str] = weakref.WeakKeyDictionary()  # of functions that were loaded
_unfilled: weakref.WeakSet[FunctionType] = weakref.WeakSet()


def in_main(path: str) -> Any:
    return _follow(sys.modules["__main__"], path.split("."))


def _follow(found: Any, names: list[str]) -> Any:
    for name in names:
        found = getattr(found, name, None)
    return found


def name_of(key: str) -> str:
    """The top-level name that it is defined under."""
    return key[len(CLASS_KEY) :].partition(".")[0]


def names_in(pickled: bytes) -> set[str]:
    """The top-level names of the definitions in a pickle, without loading it."""
    names = set()
    for match in _KEY_IN_PICKLE.finditer(pickled):
        start = match.start()
        key = pickled[start : start + pickled[start - 1]]
        names.add(name_of(key.decode(errors="replace")))
    return names


def defined_now(name: str) -> Any:
    """The cell's function or class of that name. None if there is none, or the name now stands for something else."""
    found = in_main(name)
    if isinstance(found, FunctionType):
        return found if _current_path(found) == name else None
    if callable(found) and getattr(found, "__module__", None) == "__main__":
        return found if getattr(found, "__qualname__", None) == name else None
    return None


def part_of(definition: Any, key: str) -> Any:
    """What the key stands for within a top-level definition, or None."""
    if definition is None:
        return None
    if key.startswith(CLASS_KEY):
        found = _follow(definition, key.split(".")[2:])
        return found if isinstance(found, type) else None
    found = _follow(definition, key.split(".")[1:])
    if found is None and key.endswith(_WRAPPED):  # the fix took a decorator away
        return part_of(definition, key.removesuffix(_WRAPPED))
    return _unbound(found) if callable(found) else None


def _unbound(found: Any) -> Any:
    return found.__func__ if isinstance(found, MethodType) else found


@contextlib.contextmanager
def fixing(fixes: Callable[[str], Any] | None) -> Iterator[None]:
    """Inside, a load gives what `fixes` has for a name in the place of the pickle's own definition."""
    token = _fixes.set(fixes)
    try:
        yield
    finally:
        _fixes.reset(token)


def fixed(key: str) -> Any:
    """What is to be loaded in the place of this definition, or None."""
    fixes = _fixes.get()
    if fixes is None:
        return None
    with fixing(None):  # the fix is a pickle too, with the same key
        return part_of(fixes(name_of(key)), key)


def _current_path(function: FunctionType) -> str | None:
    """Where the notebook has it now, also behind or in front of a decorator."""
    for qualname in _qualnames(function):
        path, found = qualname, _unbound(in_main(qualname))
        for _ in range(_MOST_WRAPPERS):
            if found is function:
                return path
            if not callable(found):
                break
            path, found = path + _WRAPPED, getattr(found, "__wrapped__", None)
    return None


def _qualnames(function: FunctionType) -> Iterator[str]:
    """Its own or, for a wrapper that hides the name, those of the functions that it closes over."""
    if "<" not in function.__qualname__:
        if function.__module__ == "__main__" and function.__name__ != "_":  # many unrelated functions are called that
            yield function.__qualname__
        return
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            inner = cell.cell_contents
            if type(inner) is FunctionType and inner.__module__ == "__main__" and "<" not in inner.__qualname__:
                yield inner.__qualname__


def reduce_function(function: FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle's recipe, with the function's key if it has one."""
    key = _keys.get(function)
    if key is None:
        path = _current_path(function)
        if path is None:
            return reduced
        key = FUNCTION_KEY + path
    make, arguments, (attributes, slots), _, _, fill = reduced
    return _find_function, (key, make, arguments), ((attributes, fill), slots), None, None, _fill_function


def _find_function(key: str, make: Callable[..., FunctionType], arguments: tuple[Any, ...]) -> Any:
    replacement = fixed(key)
    if replacement is not None:
        return replacement
    function = make(*arguments)
    _keys[function] = key
    _unfilled.add(function)
    collected = loaded_functions.get()
    if collected is not None:
        collected[key] = function
    return function


def _fill_function(function: Any, state: tuple[Any, dict[str, Any]]) -> None:
    if type(function) is FunctionType and function in _unfilled:
        _unfilled.discard(function)
        (attributes, fill), slots = state
        fill(function, (attributes, slots))
