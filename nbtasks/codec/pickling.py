"""cloudpickle, changed where a notebook needs it.

- Code keeps its file name and its source lines, and is refused by another Python version instead of crashing it.
- Classes are loaded as `nbtasks.codec.classes` says.
- Exceptions with their own `__init__` and cached functions load, as do the objects of `nbtasks.codec.shared`.
"""

import collections
import copyreg
import functools
import io
import marshal
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Final

import cloudpickle

from nbtasks.codec import annotations, bytecode, classes, definitions, shared, sources
from nbtasks.core.settings import import_object
from nbtasks.exceptions import DecodeError

PYTHON: Final = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
CACHED_FUNCTION: Final = type(functools.cache(len))
SMALL_CODE: Final = 1 << 14  # bytes; code with a large literal is not kept once it is out of use

_reduced_code: weakref.WeakKeyDictionary[types.CodeType, dict[str, tuple[Any, ...]]] = weakref.WeakKeyDictionary()


def _load_code(python: str, data: bytes, lines: tuple[str, ...]) -> types.CodeType:
    if python != PYTHON:
        raise DecodeError(
            f"This code was sent from {python} and cannot run on {PYTHON}. "
            "Use the same Python version on both sides, or put the task in a module that both import."
        )
    return _unmarshal_small(data, lines) if len(data) < SMALL_CODE else _unmarshal(data, lines)


def _unmarshal(data: bytes, lines: tuple[str, ...]) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    sources.install(code.co_filename, code.co_firstlineno, list(lines))
    return code


_unmarshal_small: Final = functools.lru_cache(maxsize=512)(_unmarshal)


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    by_file = _reduced_code.setdefault(code, {})  # equal code may be in two files
    if code.co_filename not in by_file:
        by_file[code.co_filename] = _load_code, (PYTHON, marshal.dumps(code), tuple(sources.lines_of(code)))
    return by_file[code.co_filename]


def _load_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """Its own `__init__` may want other arguments than the ones that it passed up."""
    error = cls.__new__(cls, *args)
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    try:
        builtin.__init__(error, *args)  # type: ignore[misc]
    except TypeError:
        error.args = args
    return error


def _reduce_exception(error: BaseException) -> Any:
    owner = next(base for base in type(error).__mro__ if vars(base).keys() & {"__reduce__", "__reduce_ex__"})
    if owner.__module__ != "builtins" or type(error) in copyreg.dispatch_table:
        return NotImplemented
    _, args, *state = tuple(error.__reduce__())
    return _load_exception, (type(error), args), *state


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def is_dispatcher(function: types.FunctionType) -> bool:
    """Whether it is from `functools.singledispatch`, whose cache does not pickle."""
    return function.__code__.co_qualname == "singledispatch.<locals>.wrapper"


def _register(dispatcher: Any, implementations: dict[type, Callable[..., Any]]) -> None:
    for cls, implementation in implementations.items():
        dispatcher.register(cls, implementation)


def variables_of(function: types.FunctionType, used_globals: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What a function carries with it: the globals that it uses, its closure and its defaults."""
    yield from used_globals.items()
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """After a dump, `variables` lists what its functions carry, as (function, name, value).

    `is_same_machine` says whether the reader can open this machine's files. With None, no array refers to one.
    """

    dispatch_table: ClassVar[Any] = collections.ChainMap(
        {types.CodeType: _reduce_code, typing.ForwardRef: annotations.reduce_forward_reference},
        *cloudpickle.Pickler.dispatch_table.maps,
    )

    def __init__(
        self, file: Any, buffer_callback: Callable[[Any], bool] | None = None, is_same_machine: bool | None = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._is_same_machine = is_same_machine
        self.variables: list[tuple[types.FunctionType, str, Any]] = []
        self.functions: list[types.FunctionType] = []
        self.imported: list[Any] = []  # the functions, classes and modules that went by name
        self.classes: list[type] = []
        self.has_state = False  # whether a class or a module went by value
        self.tasks: list[str] = []

    def _dynamic_function_reduce(self, function: types.FunctionType) -> Any:
        return super()._dynamic_function_reduce(annotations.with_annotations_evaluated(function))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            if is_dispatcher(value) and not is_importable(value):
                self.has_state = True
                return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register
            reduced = super().reducer_override(value)
            if reduced is NotImplemented:
                self.imported.append(value)
            else:
                self.functions.append(value)
                if sources.is_users(value.__globals__.get("__name__")):
                    reduced[2][1]["__globals__"].update(bytecode.globals_named_in_strings(value))
                self.variables += [(value, *pair) for pair in variables_of(value, reduced[2][1]["__globals__"])]
                return definitions.reduce_function(value, reduced)
            return reduced
        if issubclass(kind, type):
            reduced = super().reducer_override(value)
            if reduced is NotImplemented or len(reduced) == 2:
                self.imported.append(value)
                return reduced
            self.has_state = True
            self.classes.append(value)
            return classes.reduce_class(value, reduced)
        if kind is functools.cached_property:  # it holds a lock on Python 3.11
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is types.ModuleType:
            self.imported.append(value)
            self.has_state |= value.__name__ not in sys.modules or bool(cloudpickle.list_registry_pickle_by_value())
        if issubclass(kind, BaseException):
            return _reduce_exception(value)
        if kind is CACHED_FUNCTION and not is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if home := shared.home_of_singleton(value):
            return shared.attribute, home
        if kind.__name__ in ("ndarray", "memmap") and self._is_same_machine is not None:
            return shared.reduce_writable_map(value, self._is_same_machine)
        if hasattr(kind, "_internals"):  # a task
            self.tasks.append(value.name)
            reduced = value.__reduce_ex__(5)
            if reduced[0] is import_object:
                self.imported.append(value)
            return reduced
        if shared.is_sentinel(value):
            reduced = shared.reduce_sentinel(value)
            if reduced is not NotImplemented and reduced[0] is shared.attribute:
                self.imported.append(sys.modules[reduced[1][0]])
            return reduced
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # such as a resource
            self.imported.append(value)
        return NotImplemented


class PicklerWithout(Pickler):
    """Leaves some objects out. `parts` has the persistent id of each, by its `id`."""

    def __init__(self, parts: Mapping[int, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parts = parts

    def persistent_id(self, value: Any) -> Any:
        return self._parts.get(id(value))


def dump(value: Any) -> tuple[bytes, Pickler]:
    """Its pickle in one piece, and the pickler, which knows what it met."""
    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler


def is_importable(value: Any, module_name: str | None = None, qualname: str | None = None) -> bool:
    """Whether another process finds this object by its module and name."""
    module_name = module_name or value.__module__
    found: Any = sys.modules.get(module_name)
    if module_name == "__main__" or getattr(found, "__spec__", None) is None:
        return False
    if module_name in cloudpickle.list_registry_pickle_by_value():
        return False
    for name in (qualname or value.__qualname__).split("."):
        found = getattr(found, name, None)
    return found is value
