"""Gives a step's cell names and modules to the processes that it starts by spawn or forkserver, or through joblib.

Such a child would import the script that `__main__` came from, and a notebook has none. So the names go to it by value,
in the data that prepares it.
"""

import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from nbtasks.codec.pickling import Pickler
from nbtasks.snapshot.record import SentModule
from nbtasks.worker.modules import ModuleSwitcher

Names = dict[str, Any]
Modules = dict[str, SentModule]


def send_main(spawn: Any, names_of_main: Callable[[], tuple[Names, Names]], modules: Callable[[], Modules]) -> None:
    """`spawn` is `multiprocessing.spawn`, or joblib's module of that name.

    `names_of_main` gives the cell functions' globals, and any more names. `modules` gives the user's modules.
    """
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(*args: Any, **options: Any) -> dict[str, Any]:
        data: dict[str, Any] = original(*args, **options)
        namespace, more = names_of_main()
        if namespace or more or modules():
            # The child unpickles all of the data before it applies any, so this sets its path and folder first.
            place = {"sys_path": data["sys_path"], "dir": data["dir"]}
            names = _pickle_names(namespace, more)
            data["nbtasks"] = [_Call(spawn.prepare, place), _Call(_fill_main, names, modules())]
        return data

    spawn.get_preparation_data = get_preparation_data


class _Call:
    """A call that is made when this is unpickled."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def _main_namespace() -> Names:
    return vars(sys.modules["__main__"])


def _fill_main(pickled: bytes, modules: Modules) -> None:
    """In the child, which may start children of its own."""
    ModuleSwitcher(own=(), on_switch=lambda: None).want(modules)
    _main_namespace().update(pickle.loads(pickled))
    send_main(importlib.import_module("multiprocessing.spawn"), lambda: (_main_namespace(), {}), lambda: modules)


class _MainPickler(Pickler):
    """The globals of functions from `namespace` become the child's `__main__` itself, so that what a pool's
    initializer sets is seen by all. The globals in `left_out` do not go with them."""

    def __init__(self, file: Any, namespace: Names, left_out: Collection[str]) -> None:
        super().__init__(file)
        self.globals_ref[id(namespace)] = _Call(_main_namespace)
        self._namespace = namespace
        self._left_out = left_out

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        is_from_main = isinstance(value, types.FunctionType) and value.__globals__ is self._namespace
        if is_from_main and reduced is not NotImplemented:
            _, slots = reduced[2]
            for name in self._left_out:
                slots["__globals__"].pop(name, None)
        return reduced


def _pickle_names(namespace: Names, more: Names) -> bytes:
    """Without those that do not pickle, such as a lock or the pool itself. The child may well not need them."""
    names = {name: value for name, value in (namespace | more).items() if not name.startswith("__")}
    try:
        return _dumps(names, namespace, left_out=())
    except Exception:
        refused = [name for name, value in names.items() if not _pickles_alone(value, namespace)]
    kept = {name: value for name, value in names.items() if name not in refused}
    return _dumps(kept, namespace, left_out=refused)


def _pickles_alone(value: Any, namespace: Names) -> bool:
    try:
        _dumps(value, namespace, left_out=namespace.keys())
    except Exception:
        return False
    return True


def _dumps(value: Any, namespace: Names, left_out: Collection[str]) -> bytes:
    file = io.BytesIO()
    _MainPickler(file, namespace, left_out).dump(value)
    return file.getvalue()
