"""Laying a patch over a module."""

import contextlib
import pickle
import types
from collections.abc import MutableMapping, MutableSequence
from typing import Any

from nbtasks.snapshot.record import Patch, Path
from nbtasks.snapshot.state import MISSING


def apply_patch(module: types.ModuleType, patch: Patch) -> None:
    value = MISSING if patch.pickled is None else pickle.loads(patch.pickled)
    try:
        set_at(module, patch.path, value, patch.in_place)
    except (LookupError, AttributeError, TypeError):
        if patch.set_by == "cell":  # otherwise this process's import has made something else there, which is its own
            raise


def set_at(module: types.ModuleType, path: Path, value: Any, in_place: bool = False) -> None:
    holder: Any = module
    for key in path[:-1]:
        holder = _places(holder)[key]
    key = path[-1]
    places = _places(holder)
    current = places.get(key) if hasattr(places, "get") else places[key]
    if in_place and type(current) is type(value) and _refill(current, value):
        return
    if value is MISSING:
        with contextlib.suppress(KeyError, AttributeError):
            type.__delattr__(holder, key) if isinstance(holder, type) else places.pop(key)
    elif isinstance(holder, type):
        type.__setattr__(holder, key, value)
    else:
        places[key] = value


def _places(holder: Any) -> Any:
    return holder if isinstance(holder, dict | list | tuple) else vars(holder)


def _refill(current: Any, value: Any) -> bool:
    if isinstance(current, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(current, list):
        current[:] = value
    elif not isinstance(current, type | types.FunctionType | MutableMapping | MutableSequence) and _is_model(current):
        vars(current).clear()
        vars(current).update(vars(value))
    else:
        return False
    return True


def _is_model(value: Any) -> bool:
    return hasattr(type(value), "get_params") or hasattr(type(value), "state_dict")
