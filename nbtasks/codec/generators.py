"""Random generators, whose copies all draw the same numbers."""

import sys
import types
from collections.abc import Iterator
from typing import Any, Final

from nbtasks.codec.pickling import Pickler
from nbtasks.codec.shared import home_of_singleton
from nbtasks.codec.sources import is_users
from nbtasks.exceptions import EncodeError

_KINDS: Final = {("random", "Random"), ("numpy", "Generator"), ("numpy", "RandomState"), ("torch", "Generator")}


def is_generator(value: Any) -> bool:
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        value = value.__self__
    kind = type(value)
    return (str(kind.__module__).partition(".")[0], kind.__name__) in _KINDS and not home_of_singleton(value)


def _held(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A variable, and its attributes if it is the user's own object.

    A list of generators is how each step is given its own, and a library's fitted model may keep one unused.
    """
    yield name, value
    kind = value if isinstance(value, type) else type(value)
    if kind is types.SimpleNamespace or (kind.__module__ in sys.modules and is_users(kind.__module__)):
        yield from ((f"{name}.{attribute}", item) for attribute, item in getattr(value, "__dict__", {}).items())


def refuse_generators(pickler: Pickler, task: str) -> None:
    for function, variable, value in pickler.variables:
        for name, held in _held(variable, value):
            if is_generator(held):
                raise EncodeError(
                    f"Task {task!r} reads the random generator {name!r} (in {function.__name__}), so every step "
                    "would start from the same state and draw the same numbers. Pass each step its own generator "
                    f"as an argument: {name}.spawn(n) makes n of them with NumPy, or pass a seed."
                )
