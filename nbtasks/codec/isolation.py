"""Functions that only compute: given plain arguments, they can neither see nor change anything of their process.

Only such steps are so short that looking over the process's settings between two of them would cost much.
"""

import builtins
import dis
import sys
import types
from collections.abc import Collection
from typing import Any, Final

from nbtasks.codec import bytecode
from nbtasks.codec.json_values import ATOMS
from nbtasks.codec.pickling import variables_of
from nbtasks.codec.sources import is_users

MOST_ITEMS: Final = 100
_EFFECTS: Final = frozenset(
    {"IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR"}
)
_BUILTINS: Final = frozenset(
    {"abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "float", "int", "isinstance", "len", "list"}
    | {"map", "max", "min", "pow", "range", "reversed", "round", "set", "sorted", "str", "sum", "tuple", "zip"}
    | {"Exception", "ValueError", "TypeError", "KeyError", "RuntimeError"}
)


def is_plain(value: Any) -> bool:
    """And small, so that this is quick."""
    if type(value) in ATOMS:
        return True
    return type(value) in (tuple, list) and len(value) <= MOST_ITEMS and ATOMS.issuperset(map(type, value))


def are_plain(values: Collection[Any]) -> bool:
    return ATOMS.issuperset(map(type, values)) or all(map(is_plain, values))


def only_computes(function: Any) -> bool:
    found = [function]
    for each in found:
        if type(each) is not types.FunctionType or not is_users(each.__globals__.get("__name__")):
            return False
        used = _values_used(each)
        if used is None:
            return False
        found += [value for value in used if not is_plain(value) and not any(value is other for other in found)]
    return True


def _values_used(function: types.FunctionType) -> list[Any] | None:
    """None if its code has an effect of its own, or uses a library."""
    used = [value for _, value in variables_of(function, {})]
    for code in bytecode.nested(function.__code__):
        steps = list(dis.get_instructions(code))
        for step, after in zip(steps, [*steps[1:], steps[0]], strict=True):
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if step.opname in _EFFECTS or (is_attribute and step.argval.startswith(("__", "gi_", "cr_", "tb_"))):
                return None
            if step.opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
                continue
            if step.argval not in function.__globals__ and step.argval in _BUILTINS:
                continue
            value = function.__globals__.get(step.argval, builtins)
            if type(value) is types.ModuleType and after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if value is sys.modules.get("math"):
                    continue
                value = vars(value).get(after.argval, builtins) if is_users(value.__name__) else builtins
            used.append(value)
    return used
