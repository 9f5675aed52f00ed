"""Adapting a library if and when a task imports it, so that an executor imports none for nothing."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final

_adapters: Final[dict[str, Callable[[Any], None]]] = {}


def when_imported(name: str, adapt: Callable[[Any], None]) -> None:
    """Call `adapt` with the module once it is loaded, or now if it is already."""
    if not _adapters:
        sys.meta_path.insert(0, _AdaptingFinder())
    _adapters[name] = adapt
    if name in sys.modules:
        adapt(sys.modules[name])


class _AdaptingFinder:
    """Lets those modules load as ever, and then adapts them."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _adapters:
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, found), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):  # each module has its own
            load = spec.loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                load(module)
                _adapters[name](module)

            vars(spec.loader)["exec_module"] = load_and_adapt
        return spec  # type: ignore[no-any-return]
