"""Registers joblib's backend "nbtasks", whichever of the two is imported first, and imports nothing for that."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Final

REGISTRY: Final = "joblib.parallel"


_make_backend: Callable[..., object]  # given by the package's `__init__`, since the backend is above every layer


def install(make_backend: Callable[..., object]) -> None:
    global _make_backend
    _make_backend = make_backend
    if REGISTRY in sys.modules:
        _register(sys.modules[REGISTRY])
    else:
        sys.meta_path.insert(0, _Finder())


def _register(registry: ModuleType) -> None:
    registry.register_parallel_backend("nbtasks", _make_backend)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(module)


class _Finder:
    """Finds joblib's registry as the finders after it would, and adds to it once it is loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != REGISTRY:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(spec.loader.name, spec.loader.path)
            return spec
        return None
