"""What a module's globals hold, down through its containers and the user's own objects, and what has changed there."""

import collections
import datetime
import functools
import hashlib
import operator
import os
import pathlib
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any, Final, NamedTuple

from nbtasks.codec.fingerprint import CannotFingerprint, Fingerprinter
from nbtasks.codec.pickling import is_dispatcher
from nbtasks.codec.sources import is_users
from nbtasks.snapshot.closures import CLOSURE, Closure
from nbtasks.snapshot.record import Path
from nbtasks.snapshot.registries import REGISTRY

MOST_ITEMS: Final = 2000  # a larger container is compared by its digest
MOST_NESTED_ITEMS: Final = 20_000  # as is one with more than this in all, if they are all plain
DEEPEST: Final = 12
LARGE: Final = 1 << 20  # bytes; see `State.is_current`

MISSING: Final[Any] = object()
_ATOMS: Final = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta, type(pathlib.Path())}
)
# By name, since importing them would delay every executor's start.
_NUMBERS: Final = frozenset({("decimal", "Decimal"), ("fractions", "Fraction")})
_NAMESPACES: Final = frozenset({("types", "SimpleNamespace"), ("argparse", "Namespace")})
_DICTS: Final = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_PLAIN_CONTAINERS: Final = (dict, list, tuple, set, frozenset)
_DATA_PROTOCOLS: Final = ("__array__", "__arrow_c_stream__", "get_params", "state_dict")
DEFAULTS: Final = ("__defaults__", "__kwdefaults__")
_CLASS_CACHES: Final = frozenset({"_abc_impl", "_value2member_map_", "_member_map_", "_member_names_"})


class Node(NamedTuple):
    value: Any
    children: dict[Any, "Node"] | None = None
    digest: bytes | None = None  # of data that is not gone through, such as an array
    is_plain: bool = False  # numbers, strings, dates and the like, and containers of them


class State:
    """A module as it is now. It refers to the module's values, and copies none.

    Large data that an `earlier` state has read through in the running cell is not read again.
    """

    def __init__(self, module: types.ModuleType, earlier: "State | None" = None) -> None:
        self.module = module
        self.functions: list[types.FunctionType] = []  # those that are defined in its file
        self.referred: set[str] = set()  # the modules that its values are from
        self._views: list[Iterable[Any]] = []
        self._small_data: list[Node] = []
        self._large_data: list[Node] = []
        self._seen: dict[int, Node] = {}
        self._already_read: dict[int, Node] = {}
        if earlier and earlier._cell == running_cell():
            self._already_read = {id(node.value): node for node in earlier._large_data}
        self.root = Node(module, self._namespace(vars(module), 0))
        self._already_read.clear()
        self._items = self._current_items()
        self._cell: int = running_cell()

    def _current_items(self) -> list[Any]:
        items = [function.__code__ for function in self.functions]
        for view in self._views:
            items += view
        return items

    def is_current(self) -> bool:
        """Cheap enough for every send. For that, large data is read through only at the first send of each cell."""
        try:
            items = self._current_items()
        except RuntimeError:  # another thread is changing it
            return False
        if len(items) != len(self._items) or not all(map(operator.is_, items, self._items)):
            return False
        data = self._small_data
        if self._large_data and self._cell != running_cell():
            data = data + self._large_data
        if data and any(_digest(node.value) != node.digest for node in data):
            return False
        if data is not self._small_data:
            self._cell = running_cell()
        return True

    def _namespace(self, names: Mapping[str, Any], depth: int) -> dict[Any, Node]:
        self._views.append(names.values())
        return {name: self._node(value, depth) for name, value in list(names.items()) if not _is_pythons(name, value)}

    def _node(self, value: Any, depth: int) -> Node:
        if _is_atom(value):
            return Node(value, is_plain=True)
        if id(value) not in self._seen:
            self._seen[id(value)] = Node(value)  # for a value that holds itself
            if depth < DEEPEST:
                self._seen[id(value)] = self._look_into(value, depth + 1)
        return self._seen[id(value)]

    def _look_into(self, value: Any, depth: int) -> Node:
        """It goes by `type(value)`: asking a lazy proxy for anything would wake it."""
        kind = type(value)
        if kind is dict and "__builtins__" in value:  # a module's globals
            return Node(value)
        if kind in _DICTS or kind in _PLAIN_CONTAINERS:
            if id(value) in self._already_read or len(value) > MOST_ITEMS or _is_large_table(value):
                return self._data(value)
            return self._container(value, depth)
        if issubclass(kind, types.ModuleType):
            self.referred.add(str(object.__getattribute__(value, "__dict__").get("__name__")))
        elif issubclass(kind, type):
            self.referred.add(value.__module__)
            if value.__module__ == self.module.__name__:
                return Node(value, self._namespace(vars(value), depth))
        elif kind is types.FunctionType:
            return self._function(value, depth)
        elif kind in (staticmethod, classmethod, types.MethodType):
            self._node(value.__func__, depth)
        elif kind in (functools.partial, functools.cached_property):
            self._node(value.func, depth)
        elif kind is functools.singledispatchmethod:
            return Node(value, {"dispatcher": self._node(value.dispatcher, depth)})
        elif kind is property:
            self._node((value.fget, value.fset), depth)
        else:
            return self._instance(value, depth)
        return Node(value)

    def _function(self, function: types.FunctionType, depth: int) -> Node:
        self.referred.add(function.__module__)
        if not is_users(function.__globals__.get("__name__")):  # a library's decorator may hold one of the user's
            wrapped = self._node(vars(function).get("__wrapped__"), depth)
            held = {} if wrapped.children is None else {"__wrapped__": wrapped}
            if is_dispatcher(function) and is_users(function.__module__):
                held[REGISTRY] = self._registry(vars(function)[REGISTRY], depth)
            return Node(function, held or None)
        children = self._namespace(vars(function), depth)
        if function.__globals__ is vars(self.module):
            self.functions.append(function)
            children |= _plain_defaults(function)
        if function.__closure__:
            children[CLOSURE] = Node(function, self._namespace(Closure(function), depth))
        return Node(function, children)

    def _registry(self, registry: Mapping[type, Any], depth: int) -> Node:
        self._views.append(registry.values())
        return Node(registry, {cls: self._node(function, depth) for cls, function in list(registry.items())})

    def _container(self, value: Any, depth: int) -> Node:
        kind = type(value)
        if kind in _DICTS:
            self._views += value.keys(), value.values()
            children = {key: self._node(item, depth) for key, item in list(value.items())}
            has_plain_keys = all(self._node(key, depth).is_plain for key in children)
        else:
            if kind not in (tuple, frozenset):
                self._views.append(value)
            children = {index: self._node(item, depth) for index, item in enumerate(list(value))}
            has_plain_keys = True
        is_plain = kind in _PLAIN_CONTAINERS and has_plain_keys and all(node.is_plain for node in children.values())
        return Node(value, children, is_plain=is_plain)

    def _instance(self, value: Any, depth: int) -> Node:
        kind = type(value)
        self.referred.add(kind.__module__)
        attributes = attributes_of(value)
        if attributes is not None and "__wrapped__" in attributes:  # a task, a resource or a cached function
            self._node(attributes["__wrapped__"], depth)
            options = self._namespace(attributes, depth)
            options.pop("name", None)  # a task is given one some time after its import
            return Node(value, options)
        is_record = (kind.__module__, kind.__name__) in _NAMESPACES or is_users(kind.__module__)
        is_container = issubclass(kind, MutableMapping | MutableSequence) and value is not os.environ
        if is_container or any(hasattr(kind, name) for name in _DATA_PROTOCOLS) or (is_record and attributes is None):
            return self._data(value)
        if is_record and attributes is not None:
            return Node(value, self._namespace(attributes, depth))
        return Node(value)  # an engine, a lock, a logger: the module's own

    def _data(self, value: Any) -> Node:
        node = self._already_read.get(id(value)) or Node(value, digest=_digest(value))
        if node.digest:
            (self._large_data if _is_large(value) else self._small_data).append(node)
        return node


def _plain_defaults(function: types.FunctionType) -> dict[str, Node]:
    """As in `def price(rate=config.RATE)`, which keeps the value that it had at the import."""
    found = {}
    for name in DEFAULTS:
        defaults = getattr(function, name) or ()
        items = dict(defaults) if isinstance(defaults, dict) else dict(enumerate(defaults))
        children = {key: Node(item, is_plain=_is_atom(item)) for key, item in items.items()}
        if children:
            found[name] = Node(defaults, children)
    return found


def _is_large_table(container: Any) -> bool:
    """Such as a list of many rows, each of them short."""
    level, count = [container], 0
    for _ in range(DEEPEST):
        inner: list[Any] = []
        for value in level:
            if type(value) in _DICTS or type(value) in _PLAIN_CONTAINERS:
                count += len(value)
                if count > MOST_NESTED_ITEMS:
                    return _digest_of_builtins(container) is not None
                inner += value.values() if type(value) in _DICTS else value
        level = inner
    return False


def attributes_of(value: Any) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes if type(attributes) is dict else None


def _is_pythons(name: Any, value: Any) -> bool:
    """Bookkeeping, such as `__spec__` and `__slotnames__`, as opposed to a special method."""
    is_special = type(name) is str and name.startswith("__") and name.endswith("__")
    return (is_special and type(value) is not types.FunctionType) or name in _CLASS_CACHES


class _BuiltinsPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError


def _is_atom(value: Any) -> bool:
    kind = type(value)
    return kind in _ATOMS or (kind.__module__, kind.__name__) in _NUMBERS


def _digest_of_builtins(container: Any) -> bytes | None:
    """Far quicker than a fingerprint, and good within one process. None if it holds any other kind of object."""
    whole = hashlib.sha256()
    try:
        _BuiltinsPickler(types.SimpleNamespace(write=whole.update)).dump(container)
    except (pickle.PicklingError, RuntimeError):
        return None
    return whole.digest()


def _digest(value: Any) -> bytes | None:
    if type(value) in _PLAIN_CONTAINERS and (digest := _digest_of_builtins(value)):
        return digest
    try:
        return Fingerprinter(code=False).digest(value)
    except (CannotFingerprint, RecursionError):
        return None


def _is_large(value: Any) -> bool:
    kind = type(value)
    if hasattr(kind, "get_params") or hasattr(kind, "state_dict"):  # a model, whose size nothing tells
        return True
    if kind in _DICTS or kind in _PLAIN_CONTAINERS:
        return True
    size = getattr(value, "nbytes", None) if hasattr(kind, "nbytes") else None
    return (size if isinstance(size, int) else sys.getsizeof(value)) > LARGE


def running_cell() -> int:
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "execution_count", 0)


def is_registry(node: Node) -> bool:
    return type(node.value) is types.MappingProxyType and node.children is not None


def differences(before: Node, now: Node, path: Path = ()) -> Iterator[tuple[Path, Node, Node]]:
    """The smallest parts that are not as they were, as (path, before, now). One that is not there holds `MISSING`."""
    if before.is_plain and now.is_plain:
        if not _are_equal(before, now):
            yield path, before, now
    elif before.value is not now.value or before.digest != now.digest:
        yield path, before, now
    elif before.children is not None and now.children is not None:
        if not _has_same_places(before, now):
            yield path, before, now
            return
        absent = Node(MISSING)
        for key in {**before.children, **now.children}:
            yield from differences(before.children.get(key, absent), now.children.get(key, absent), (*path, key))


def _are_equal(before: Node, now: Node) -> bool:
    """Exactly: 1 is not True, and a dict's order counts."""
    if type(before.value) is not type(now.value):
        return False
    if before.children is None or now.children is None:
        return before.value is now.value or repr(before.value) == repr(now.value)
    has_same_keys = list(map(repr, before.children)) == list(map(repr, now.children))
    return has_same_keys and all(map(_are_equal, before.children.values(), now.children.values()))


def _has_same_places(before: Node, now: Node) -> bool:
    """Whether a path can name each of a container's changed items, in another process too."""
    assert before.children is not None and now.children is not None
    kind = type(now.value)
    if kind in _DICTS and all(map(_is_atom, (*before.children, *now.children))):
        order_once_patched = [key for key in {**before.children, **now.children} if key in now.children]
        return order_once_patched == list(now.children)
    if kind not in (*_DICTS, *_PLAIN_CONTAINERS, types.MappingProxyType):
        return True
    pairs = zip(before.children.values(), now.children.values(), strict=False)
    has_same_items = list(before.children) == list(now.children) and all(old.value is new.value for old, new in pairs)
    if kind in (list, tuple):
        return has_same_items
    return has_same_items and not any(any(differences(before.children[key], now.children[key])) for key in now.children)
