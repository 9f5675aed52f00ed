"""Setting a context variable for one call, so that no interrupt can leave it set.

A `KeyboardInterrupt` can land between `set()` and a `try` after it, and on either side of a context manager's `yield`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
R = TypeVar("R")
Args = TypeVarTuple("Args")


def call_with(variable: ContextVar[T], value: T, function: Callable[[*Args], R], *args: *Args) -> R:
    before = variable.get()
    try:
        variable.set(value)
        return function(*args)
    finally:
        variable.set(before)
