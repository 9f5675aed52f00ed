"""Adapting a library if and when a task imports it, so that an executor imports none for nothing."""

import contextlib
import importlib.machinery
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final

_adapters: Final[dict[str, list[Callable[[Any], None]]]] = {}

# Given the loader of each import that the main thread begins, and not of those that it leads to.
around_outermost: Callable[[Any], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def when_imported(name: str, adapt: Callable[[Any], None]) -> None:
    """Call `adapt` with the module once it is loaded, or now if it is already."""
    if not _adapters:
        sys.meta_path.insert(0, _AdaptingFinder())
    _adapters.setdefault(name, []).append(adapt)
    if name in sys.modules:
        adapt(sys.modules[name])


class _AdaptingFinder:
    """Lets those modules load as ever, and then adapts them."""

    def __init__(self) -> None:
        self._is_importing = False

    def _is_outermost(self) -> bool:
        return not self._is_importing and threading.current_thread() is threading.main_thread()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _adapters and not self._is_outermost():
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):  # each module has its own
            loader = spec.loader
            vars(loader)["exec_module"] = lambda module: self._load(name, loader, module)
        return spec

    def _load(self, name: str, loader: Any, module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        with contextlib.ExitStack() as stack:
            if self._is_outermost():
                self._is_importing = True
                stack.callback(setattr, self, "_is_importing", False)
                stack.enter_context(around_outermost(loader))
            loader.exec_module(module)
            for adapt in _adapters.get(name, ()):
                adapt(module)
