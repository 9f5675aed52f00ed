"""Laying a patch over a module."""

import contextlib
import pickle
import types
from collections.abc import MutableMapping, MutableSequence
from typing import Any

from nbtasks.codec.pickling import is_dispatcher
from nbtasks.snapshot.closures import CLOSURE, Closure
from nbtasks.snapshot.record import SMALL, Patch, Path
from nbtasks.snapshot.registries import REGISTRY, register_only
from nbtasks.snapshot.state import DEFAULTS, MISSING


def apply_patch(module: types.ModuleType, patch: Patch) -> None:
    value = MISSING if patch.pickled is None else pickle.loads(patch.pickled)
    try:
        set_at(module, patch.path, value, patch.in_place)
    except (LookupError, AttributeError, TypeError):
        if patch.set_by == "cell":  # otherwise this process's import has made something else there, which is its own
            raise


def value_at(module: types.ModuleType, path: Path) -> Any:
    value: Any = module
    for key in path:
        if _names_defaults(value, key):
            value = getattr(value, key)
        elif type(value) is types.FunctionType and key == CLOSURE:
            value = Closure(value)
        else:
            value = _places(value)[key]
    return value


def set_at(module: types.ModuleType, path: Path, value: Any, in_place: bool = False) -> None:
    holder, key = value_at(module, path[:-1]), path[-1]
    if _names_defaults(holder, key):
        setattr(holder, key, None if value is MISSING else value)
        return
    if key == REGISTRY and type(holder) is types.FunctionType and is_dispatcher(holder):
        register_only(holder, {} if value is vars(holder)[REGISTRY] else value)  # its own stands for "as imported"
        return
    if type(holder) is tuple and len(path) > 2 and path[-2] == "__defaults__":
        set_at(module, path[:-1], (*holder[:key], value, *holder[key + 1 :]))
        return
    places = _places(holder)
    current = places.get(key) if hasattr(places, "get") else places[key]
    if current is value:
        return
    if in_place and type(current) is type(value) and _refill(current, value):
        return
    if value is MISSING:
        with contextlib.suppress(KeyError, AttributeError):
            type.__delattr__(holder, key) if isinstance(holder, type) else places.pop(key)
    elif isinstance(holder, type):
        type.__setattr__(holder, key, value)
    else:
        places[key] = value


def _names_defaults(holder: Any, key: Any) -> bool:
    return type(holder) is types.FunctionType and key in DEFAULTS


def _places(holder: Any) -> Any:
    return holder if isinstance(holder, dict | list | tuple | Closure) else vars(holder)


def _refill(current: Any, value: Any) -> bool:
    if isinstance(current, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(current, list):
        current[:] = value
    elif _is_small_array(current) and (current.shape, current.dtype) == (value.shape, value.dtype):
        current[...] = value
    elif not isinstance(current, type | types.FunctionType | MutableMapping | MutableSequence) and _is_model(current):
        vars(current).clear()
        vars(current).update(vars(value))
    else:
        return False
    return True


def _is_small_array(value: Any) -> bool:
    """One that every snapshot has a patch for, so that the import's own numbers are never wanted back."""
    if (type(value).__module__, type(value).__name__) != ("numpy", "ndarray"):
        return False
    return bool(value.flags.writeable and not value.dtype.hasobject and value.nbytes <= SMALL // 2)


def _is_model(value: Any) -> bool:
    return hasattr(type(value), "get_params") or hasattr(type(value), "state_dict")
