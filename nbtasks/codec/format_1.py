"""Loading the pickles of format 1, which name nbtasks' modules as they were laid out then."""

import importlib
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, Final

MODULES: Final = {
    **{f"nbtasks.{name}": f"nbtasks.core.{name}" for name in ("current", "routing", "settings", "tables")},
    **{f"nbtasks.{name}": f"nbtasks.tasks.{name}" for name in ("logs", "registry", "request", "resources", "task")},
    "nbtasks.control": "nbtasks.control.control",
    "nbtasks.execution.runner": "nbtasks.step.runner",
    "nbtasks.integrations.dbapi": "nbtasks.transactions.dbapi",
    "nbtasks.integrations.transactions": "nbtasks.transactions.sends",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return _import
        if (module, name) == ("nbtasks.codec.pickling", "_attribute"):
            module, name = "nbtasks.codec.shared", "attribute"
        return super().find_class(MODULES.get(module, module), name)


class _PartsUnpickler(_Unpickler):
    def __init__(self, data: bytes, buffers: Iterable[Any], load_part: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._load_part = load_part

    def persistent_load(self, part: Any) -> Any:
        return self._load_part(part)


def _import(name: str) -> Any:
    """A function that uses `nbtasks` lists each of its submodules whose name happens to be in the function's code."""
    try:
        return importlib.import_module(MODULES.get(name, name))
    except ModuleNotFoundError:
        if name.startswith("nbtasks."):
            return None
        raise


def loads(data: bytes) -> Any:
    """As `pickle.loads`, for a pickle of any format."""
    if b"nbtasks." in data:
        return _Unpickler(io.BytesIO(data)).load()
    return pickle.loads(data)


def loads_in_parts(data: bytes, buffers: Iterable[Any], load_part: Callable[[Any], Any]) -> Any:
    """`load_part` gives the object for a persistent id."""
    return _PartsUnpickler(data, buffers, load_part).load()


def take_task_fields(state: dict[str, Any]) -> tuple[Any, bool]:
    """A task kept its function and `bind` among its attributes. Takes them out of its state, and returns them."""
    del state["travelled"]
    return state.pop("function", None), state.pop("bind", False)
