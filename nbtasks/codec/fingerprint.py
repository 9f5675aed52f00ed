"""Digests that are equal for equal code and data, which pickles are not. Comments and line numbers do not count."""

import copyreg
import dis
import enum
import functools
import hashlib
import importlib
import importlib.util
import pickle
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, Final

from nbtasks.codec.annotations import annotations_of
from nbtasks.codec.classes import own_attributes
from nbtasks.codec.pickling import CACHED_FUNCTION, PYTHON, is_dispatcher, variables_of
from nbtasks.codec.sources import is_users

_ATOMS: Final = (type(None), bool, float, complex, type(Ellipsis))
_CLASS_NOISE: Final = frozenset(
    {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
    | {"__dataclass_fields__", "__dataclass_params__", "__annotations__", "__static_attributes__", "__orig_bases__"}
    | {"__annotate__", "__annotate_func__", "__annotations_cache__"}
    | {"_value2member_map_", "_member_map_", "_hashable_values_", "_unhashable_values_", "_unhashable_values_map_"}
)


class CannotFingerprint(Exception):
    """The value cannot be told from a changed one."""


def _names(code: types.CodeType, operations: tuple[str, ...]) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return list(dict.fromkeys([*names, *(name for one in inner for name in _names(one, operations))]))


def is_code(value: Any) -> bool:
    kinds = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, CACHED_FUNCTION)
    return isinstance(value, kinds) or hasattr(type(value), "_fingerprint_parts_")


class Fingerprinter:
    """Follows users' functions to the helpers and globals that they reach, and stops at libraries.

    With `variables`, data that functions read is left out of their digest and collected there by name.
    With `world`, a digest also covers the libraries' versions. With that or `paths`, `texts` collects its strings.
    Without `code`, users' functions and classes count by their names alone, and are collected in `skipped`.
    """

    def __init__(
        self, variables: dict[str, list[Any]] | None = None, world: bool = False, code: bool = True, paths: bool = False
    ) -> None:
        self.variables = variables
        self.world = world
        self.code = code
        self.paths = paths or world
        self.skipped: list[Any] = []
        self.texts: set[str] = set()
        self.classes: list[type] = []  # the users' own that it has met
        self._depth = 0
        self._done: dict[int, tuple[Any, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        try:
            return self._digest(value)
        except CannotFingerprint:
            raise
        except Exception as error:
            raise CannotFingerprint from error

    def _digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind is int or kind in _ATOMS:
            return f"{kind.__name__} {hex(value) if kind is int else value!r};".encode()
        if known := self._done.get(id(value)):
            return known[1]
        self._done[id(value)] = value, b"cycle %d;" % self._depth  # how far up it is says which one is meant
        self._depth += 1
        whole = hashlib.sha256(kind.__name__.encode() if not isinstance(value, type) else b"class")
        if kind in (str, bytes, bytearray, pickle.PickleBuffer):
            data = value.encode(errors="surrogatepass") if kind is str else value
            whole.update(data.raw() if kind is pickle.PickleBuffer else data)
        elif kind in (set, frozenset):
            whole.update(b"".join(sorted(map(self._digest, value))))
        else:
            for part in self._parts(value):
                whole.update(self._digest(part))
        if self.paths and isinstance(value, str):
            self.texts.add(value)
        self._depth -= 1
        self._done[id(value)] = value, whole.digest()
        return whole.digest()

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return value
        if kind in (dict, types.MappingProxyType):
            return (part for item in value.items() for part in item)
        if hasattr(kind, "_fingerprint_parts_"):
            return value._fingerprint_parts_()
        if isinstance(value, PurePath):
            return [str(value)]
        if kind is types.CodeType:
            return (
                *(value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars),
                *(value.co_argcount, value.co_kwonlyargcount, value.co_exceptiontable),
            )
        if kind is typing.ForwardRef:
            return [value.__forward_arg__]
        if kind is types.ModuleType:
            return self._module(value)
        if kind is types.FunctionType or isinstance(value, type):
            module = value.__globals__.get("__name__") if kind is types.FunctionType else value.__module__
            if is_users(module) and not self.code:
                self.skipped.append(value)
                return [value.__qualname__]
            if is_users(module):
                return self._function(value) if kind is types.FunctionType else self._class(value)
            # A library's decorator may hold a user's function.
            held = [inner for _, inner in variables_of(value, {})] if "<locals>" in value.__qualname__ else []
            if kind is types.FunctionType and hasattr(value, "__wrapped__"):
                held = [dict(value.registry) if is_dispatcher(value) else value.__wrapped__]
            return module, value.__qualname__, self._library(module), held
        if kind in (CACHED_FUNCTION, staticmethod, classmethod):
            return [value.__wrapped__]
        if kind is functools.cached_property:
            return [value.func]
        if kind is property:
            return value.fget, value.fset
        if kind.__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter"):
            return []
        if kind.__name__ == "DataFrame" and kind.__module__.startswith("pandas"):
            # Its pickle shows how its columns happen to be laid out, which reading it can change.
            return kind, value.attrs, value.columns, value.index, [column.array for _, column in value.items()]
        if kind.__name__ == "ndarray" and value.dtype.kind == "U" and self.paths:
            self.texts.update(value.ravel().tolist())
        if kind.__name__ == "ndarray" and not value.flags.c_contiguous:
            return self._parts(value.copy(order="C"))
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            module = getattr(value, "__module__", None) or kind.__module__
            return reduced, self._library(module)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        yield code
        names = _names(code, ("LOAD_GLOBAL", "LOAD_NAME"))
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, value in variables_of(function, used):
            yield from self._data(name, value) if name in (*used, *code.co_freevars) else (name, value)
        for name, value in vars(function).items():
            yield from self._data(f"{function.__name__}.{name}", value)
        for name in _names(code, ("IMPORT_NAME",)) if self.world else ():
            yield self._imported(name, function)

    def _class(self, cls: type) -> Iterator[Any]:
        self.classes.append(cls)
        fields = vars(cls).get("__dataclass_fields__", {}).values()
        yield cls.__qualname__, cls.__bases__, [(field.name, field.metadata) for field in fields]
        yield repr(annotations_of(cls))
        for name, value in sorted(vars(cls).items()):
            if name in _CLASS_NOISE or (name == "__doc__" and fields):  # a dataclass's may show addresses
                continue
            if isinstance(cls, enum.EnumMeta) and name in cls.__members__:
                member: Any = cls.__members__[name]
                yield name, member.value, own_attributes(member)
            elif name[0] == "_" or is_code(value) or hasattr(type(value), "__get__"):
                yield name, value
            else:
                yield from self._data(f"{cls.__name__}.{name}", value)

    def _data(self, name: str, value: Any) -> Iterator[Any]:
        yield name
        if self.variables is None or is_code(value):
            yield value
        else:
            self.variables.setdefault(name, []).append(value)

    def _module(self, module: types.ModuleType) -> Iterator[Any]:
        yield module.__name__
        if not is_users(module.__name__):
            yield self._library(module.__name__), str(vars(module).get("__version__"))
            return
        for name, value in sorted(vars(module).items()):
            if not name.startswith("__"):
                yield from self._data(f"{module.__name__}.{name}", value)

    def _imported(self, name: str, function: types.FunctionType) -> Any:
        """A module that a function imports when it runs."""
        top = name.partition(".")[0]
        spec = importlib.util.find_spec(top) if top else None
        if spec is None:
            raise CannotFingerprint  # a relative import, or a module that may appear later
        if top in sys.stdlib_module_names or "-packages" in str(spec.origin or spec.submodule_search_locations):
            return self._library(top)
        module = importlib.import_module(name)
        for inner in _names(function.__code__, ("IMPORT_FROM",)):
            if (
                not hasattr(module, inner)
                and hasattr(module, "__path__")
                and importlib.util.find_spec(f"{name}.{inner}")
            ):
                importlib.import_module(f"{name}.{inner}")
        return sys.modules[top]

    def _library(self, module: str | None) -> Any:
        return _versions(str(module).partition(".")[0]) if self.world else None


@functools.cache
def _distributions() -> Any:
    from importlib import metadata

    return metadata.packages_distributions()


@functools.cache
def _versions(package: str) -> str:
    """The versions of a library and of everything that it requires."""
    if package in sys.stdlib_module_names or package == "nbtasks":
        return PYTHON
    import re
    from importlib import metadata

    found: dict[str, str] = {}
    names = list(_distributions().get(package, ()))
    while names:
        name = names.pop().lower()
        if name not in found:
            try:
                distribution = metadata.distribution(name)
            except metadata.PackageNotFoundError:
                continue
            found[name] = distribution.version
            names += [re.split(r"[^\w.-]", line)[0] for line in distribution.requires or () if "extra ==" not in line]
    return repr(sorted(found.items()))


def _is_plain_data(value: Any) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict):
        return all(map(_is_plain_data, value.items() if type(value) is dict else value))
    return type(value) in (int, str, bytes, *_ATOMS)


def code_version(code: Any) -> str:
    """A digest of importable code, its helpers' and their modules' plain data."""
    variables: dict[str, list[Any]] = {}
    try:
        digest = Fingerprinter(variables).digest(code)
        constants = [value for values in variables.values() for value in values if _is_plain_data(value)]
        return Fingerprinter().digest([digest, constants]).hex()[:16]
    except (CannotFingerprint, RecursionError):
        return ""
