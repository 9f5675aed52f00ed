"""Digests that are equal for equal code and data, which pickles are not. Comments and line numbers do not count."""

import copyreg
import enum
import functools
import hashlib
import pickle
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, Final

from nbtasks.codec.annotations import annotations_of
from nbtasks.codec.bytecode import globals_named_in_strings, names_in
from nbtasks.codec.classes import own_attributes
from nbtasks.codec.pickling import CACHED_FUNCTION, is_dispatcher, variables_of
from nbtasks.codec.shared import home_of_singleton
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


def is_code(value: Any) -> bool:
    kinds = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, CACHED_FUNCTION)
    if isinstance(value, kinds) or hasattr(type(value), "_fingerprint_parts_"):
        return True
    return hasattr(type(value), "_reduce_states") and hasattr(value, "py_func")  # compiled by Numba


class Fingerprinter:
    """Follows users' functions to the helpers and globals that they reach, and stops at libraries.

    With `variables`, data that functions read is left out of their digest and collected there by name.
    Without `code`, users' functions and classes count by their names alone, and are collected in `skipped`.
    """

    def __init__(self, variables: dict[str, list[Any]] | None = None, code: bool = True) -> None:
        self.variables = variables
        self.code = code
        self.skipped: list[Any] = []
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
        known = self._done.get(id(value))
        if known:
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
            return self._code(value)
        if kind is typing.ForwardRef:
            return [value.__forward_arg__]
        if kind is types.ModuleType:
            return self._module(value)
        if kind is types.FunctionType or isinstance(value, type):
            return self._definition(value)
        if kind in (CACHED_FUNCTION, staticmethod, classmethod):
            return [value.__wrapped__]
        if kind is functools.cached_property:
            return [value.func]
        if kind is property:
            return value.fget, value.fset
        if kind.__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter"):
            return []
        return self._object(value)

    def _object(self, value: Any) -> Any:
        """Anything else counts by what it would be unpickled from."""
        kind = type(value)
        content = home_of_singleton(value) or _stable_content(value)
        if content is not None:
            return content
        if kind.__name__ == "ndarray" and not value.flags.c_contiguous:
            return self._parts(value.copy(order="C"))
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            module = getattr(value, "__module__", None) or kind.__module__
            return reduced, self._library(module)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _code(self, code: types.CodeType) -> Any:
        return (
            *(code.co_code, code.co_consts, code.co_names, code.co_varnames, code.co_freevars),
            *(code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable),
        )

    def _definition(self, value: Any) -> Any:
        """A function or a class: a user's by its code, and a library's by its name."""
        is_function = type(value) is types.FunctionType
        module = value.__globals__.get("__name__") if is_function else value.__module__
        if is_users(module):
            if not self.code:
                self.skipped.append(value)
                return [value.__qualname__]
            return self._function(value) if is_function else self._class(value)
        held = []  # a library's decorator may hold a user's function
        if is_function and hasattr(value, "__wrapped__"):
            held = [dict(value.registry) if is_dispatcher(value) else value.__wrapped__]
        elif is_function and "<locals>" in value.__qualname__:
            held = [inner for _, inner in variables_of(value, {})]
        return module, value.__qualname__, self._library(module), held

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        yield code
        names = names_in(code, "LOAD_GLOBAL", "LOAD_NAME")
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        used.update(globals_named_in_strings(function))
        for name, value in variables_of(function, used):
            yield from self._data(name, value) if name in (*used, *code.co_freevars) else (name, value)
        for name, value in vars(function).items():
            yield from self._data(f"{function.__name__}.{name}", value)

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

    def _library(self, module: str | None) -> Any:
        """Told of each library that it stops at."""


def _stable_content(value: Any) -> list[Any] | None:
    """The content of a value whose pickle also holds what differs between equal ones."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if library == "pandas" and kind.__name__ == "DataFrame":  # how its columns lie in memory, which reading changes
        return [kind, value.attrs, value.columns, value.index, [column.array for _, column in value.items()]]
    if library == "torch" and kind.__name__ == "TypedStorage":  # its address
        return [str(value.dtype), value._untyped_storage]
    if library == "torch" and kind.__name__ == "UntypedStorage":
        torch = sys.modules["torch"]
        content = torch.empty(0, dtype=torch.uint8).set_(value.cpu())
        return [str(value.device), content.numpy()]
    if library == "numba" and hasattr(kind, "_reduce_states"):  # a random id, and what it has compiled so far
        states = value._reduce_states()
        if states.get("frozen") is False:  # a `@vectorize` function that compiles for each new type
            states.pop("siglist", None)
        return [kind, {name: state for name, state in states.items() if name != "uuid"}]
    return None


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
