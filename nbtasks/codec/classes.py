"""Classes that travel by value. cloudpickle takes them apart; which class a load then gives is decided here.

- Outside a step, a load never changes a class that exists: a returned instance is of the notebook's own class.
- Each step loads its classes afresh, in its own `scope`, so it sees no other step's changes to them.
- A resumed step gets the fixed class in the place of a stored one: see `nbtasks.codec.definitions`.
- A class that a resource's value may be made of is `pinned`: it stays the same object, with fresh attributes.
"""

import contextvars
import enum
import os
import weakref
from collections.abc import Callable
from typing import Any, Final

from nbtasks.codec import definitions
from nbtasks.codec.annotations import annotations_of

MAIN: Final = definitions.CLASS_KEY

# The classes loaded for the running step, by key. Outside a step there is none.
scope: contextvars.ContextVar[dict[str, type] | None] = contextvars.ContextVar("nbtasks_scope", default=None)
pinned: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()  # by token
_identities: weakref.WeakKeyDictionary[type, tuple[str, str]] = weakref.WeakKeyDictionary()  # key and token
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()


def token_of(cls: type) -> str:
    """Stands for this very class object, also in the processes that it travels to."""
    if cls not in _identities:
        token = os.urandom(12).hex()
        _identities[cls], _classes[token] = (token, token), cls
    return _identities[cls][1]


def _key_of(cls: type) -> str:
    """A cell's class goes by its name, as with pickle, so it is found again after a restart or an edit."""
    token_of(cls)
    is_current = cls.__module__ == "__main__" and definitions.in_main(cls.__qualname__) is cls
    return f"{MAIN}{cls.__qualname__}" if is_current else _identities[cls][0]


def reduce_class(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    make, arguments, (attributes, slots), _, _, fill = reduced
    arguments, members = [*arguments[:-2], None, arguments[-1]], {}  # without cloudpickle's own tracking
    attributes.pop("__annotations_cache__", None)
    if annotated := annotations_of(cls):  # from Python 3.14 cloudpickle leaves them out
        attributes["__annotations__"] = annotated
    if isinstance(cls, enum.EnumMeta):  # cloudpickle leaves out aliases, and what `__init__` gave the members
        named: dict[str, Any] = dict(cls.__members__)
        arguments[3] = {name: member.value for name, member in named.items()}
        attributes = {name: value for name, value in attributes.items() if name not in named}
        members = {name: own_attributes(member) for name, member in named.items()}
    elif "__slots__" in vars(cls) and not issubclass(cls, tuple):  # or its instances would gain a __dict__
        arguments[3] = {**arguments[3], "__slots__": vars(cls)["__slots__"]}
    found = _key_of(cls), token_of(cls), make, tuple(arguments)
    return _find_class, found, (fill, (attributes, slots), members), None, None, _fill_class


def own_attributes(member: enum.Enum) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if not (name[0] == name[-1] == "_")}


def _find_class(key: str, token: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    own = scope.get()
    known = _classes if own is None else own
    if key.startswith(MAIN):
        found = definitions.in_main(key[len(MAIN) :]) if own is None else definitions.fixed(key)
        if isinstance(found, type):
            return found
    if (cls := known.get(key)) is None:
        cls = known[key] = (None if own is None else pinned.get(token)) or make(*arguments)
        _identities[cls] = key, token
        _unfilled.add(cls)
    return cls


def _fill_class(cls: Any, state: tuple[Callable[[type, Any], None], Any, dict[str, dict[str, Any]]]) -> None:
    if cls in _unfilled:
        _unfilled.discard(cls)
        fill, attributes, members = state
        fill(cls, attributes)
        for name, own in members.items():
            vars(cls[name]).update(own)
