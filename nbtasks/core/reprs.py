"""Short plain-text forms of values and calls."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from nbtasks.core.credentials import masked


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 2
        self.maxlist = self.maxtuple = self.maxset = 4
        self.maxstring = self.maxother = 40

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(masked(x), level)  # before it is cut, or its ends would show

    def repr_function(self, x: Any, level: int) -> str:
        return str(x.__name__)

    def repr_instance(self, x: Any, level: int) -> str:
        kind: Any = type(x)
        if kind.__repr__ is object.__repr__:  # it would show only an address
            return f"‹{type(x).__name__}›"
        if x is os.environ:
            return "‹os.environ›"
        shape = getattr(x, "shape", None) if hasattr(type(x), "shape") else None
        if isinstance(shape, tuple) and shape:
            return f"‹{type(x).__name__} {'×'.join(map(str, shape))}›"
        if isinstance(x, bytes | bytearray) and len(x) > self.maxother:
            return f"‹{len(x):,} bytes›"
        text = " ".join(masked(repr(x)).split())
        half = (self.maxother - len(self.fillvalue)) // 2
        return text if len(text) <= self.maxother else f"{text[:half]}{self.fillvalue}{text[-half - 1 :]}"


_brief = _Brief()


def brief(value: Any) -> str:
    try:
        return masked(_brief.repr(value))
    except Exception:
        return f"‹{type(value).__name__}›"


def format_call(name: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
    return f"{name}({', '.join([*map(brief, args), *(f'{key}={brief(value)}' for key, value in kwargs.items())])})"


def short_name(task: str) -> str:
    """A task's name without its module."""
    return task.rpartition(".")[2] or task


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "bytes" or size >= 10 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GB"
