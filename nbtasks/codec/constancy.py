"""Functions that can change nothing of what they carry. Most tasks are such, and need not be pickled for every
send nor loaded afresh for every step."""

import dis
import types
import weakref
from typing import Any, Final

from nbtasks.codec import bytecode
from nbtasks.codec.json_values import ATOMS
from nbtasks.codec.pickling import Pickler, variables_of

_CHANGES: Final = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "DELETE_DEREF"})
_BACK_DOORS: Final = frozenset(
    {"globals", "vars", "exec", "eval", "setattr", "delattr", "__dict__", "__globals__", "f_globals"}
)
_BY_NAME: Final = (types.ModuleType, types.BuiltinFunctionType, types.FunctionType, type)
_MISSING: Final = object()

_names_by_code: weakref.WeakKeyDictionary[types.CodeType, tuple[str, ...] | None] = weakref.WeakKeyDictionary()


def _names_read(code: types.CodeType) -> tuple[str, ...] | None:
    """The globals that it may read, or None if it may change one, a closed-over variable or an attribute."""
    try:
        return _names_by_code[code]
    except KeyError:
        return _names_by_code.setdefault(code, _scan(code))


def _scan(code: types.CodeType) -> tuple[str, ...] | None:
    names: list[str] = []
    if not _BACK_DOORS.isdisjoint(code.co_names) or bytecode.may_name_globals_in_strings(code):
        return None
    for step in dis.get_instructions(code):
        if step.opname in _CHANGES or (step.opname.startswith("STORE_DEREF") and step.argval in code.co_freevars):
            return None
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (more := _names_read(inner)) is None:
                return None
            names += more
    return tuple(dict.fromkeys(names))


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    if isinstance(value, types.BuiltinFunctionType):  # not a method of some list, say
        return isinstance(value.__self__, types.ModuleType | None)
    return type(value) in ATOMS or type(value) is bytes or isinstance(value, _BY_NAME)


def is_constant(pickler: Pickler) -> bool:
    """Whether the functions that were just pickled carry only immutable values, and rebind none."""
    return (
        not pickler.has_state
        and all(not vars(function) and _names_read(function.__code__) is not None for function in pickler.functions)
        and all(_is_constant(value) for _, _, value in pickler.variables)
    )


def carried(functions: list[types.FunctionType]) -> list[Any]:
    """All that constant functions carry. While these stay the same objects, their pickle stays right."""
    found: list[Any] = []
    for function in functions:
        found += function.__code__, len(vars(function))
        found += [function.__globals__.get(name, _MISSING) for name in _names_read(function.__code__) or ()]
        if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
            found += [value for _, value in variables_of(function, {})]
    return found
