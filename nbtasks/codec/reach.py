"""What pickled code and values lead to, beyond what is inside the pickle."""

import contextlib
import importlib.util
import types
from dataclasses import dataclass, field
from typing import Any

from nbtasks.codec import bytecode, sources
from nbtasks.codec.pickling import Pickler


@dataclass
class Reach:
    """The modules that some code and values refer to, and whether they may get to others that they do not name."""

    modules: set[str] = field(default_factory=set)
    imports_by_name: bool = False
    unpickles: bool = False

    @property
    def is_open(self) -> bool:
        return self.imports_by_name or self.unpickles

    def add(self, pickler: Pickler) -> None:
        for value in pickler.imported:
            self.modules.add(value.__name__ if type(value) is types.ModuleType else str(value.__module__))
        for function in pickler.functions:
            if sources.is_users(function.__globals__.get("__name__")):
                self.add_code(function.__code__, function.__globals__.get("__package__"))
                self.unpickles |= any(map(_is_unpickler, map(function.__globals__.get, function.__code__.co_names)))

    def add_code(self, code: types.CodeType, package: str | None) -> None:
        uses = bytecode.uses_of(code)
        for level, name in uses.imports:
            with contextlib.suppress(ImportError):  # a relative import outside a package
                self.modules.add(importlib.util.resolve_name("." * level + name, package))
        self.imports_by_name |= bytecode.may_import_by_name(uses.words)
        self.unpickles |= bytecode.may_unpickle(uses.words)

    def update(self, other: "Reach") -> None:
        self.modules |= other.modules
        self.imports_by_name |= other.imports_by_name
        self.unpickles |= other.unpickles

    def copy(self) -> "Reach":
        return Reach(set(self.modules), self.imports_by_name, self.unpickles)


def _is_unpickler(value: Any) -> bool:
    """Under whatever name it was imported."""
    if type(value) is types.ModuleType:
        return value.__name__ in ("pickle", "dill")
    is_function = isinstance(value, types.FunctionType | types.BuiltinFunctionType)
    return is_function and bytecode.may_unpickle(
        frozenset({value.__name__, str(value.__module__).partition(".")[0].lstrip("_")})
    )
