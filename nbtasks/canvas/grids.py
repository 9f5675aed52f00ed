"""The combinations that `task.grid()` tries."""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nbtasks.canvas.base import Canvas, bounded
from nbtasks.canvas.signatures import item_list
from nbtasks.core.reprs import brief
from nbtasks.exceptions import CanvasError
from nbtasks.results import AsyncResult


def combinations(axes: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The last axis varies fastest."""
    lists = [_values_of(name, axis) for name, axis in axes.items()]
    bounded(range(min(math.prod(map(len, lists)), sys.maxsize)))  # refuses too many before any is made
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*lists))


def _values_of(name: str, axis: Any) -> list[Any]:
    if isinstance(axis, Canvas | AsyncResult):
        raise CanvasError(f"grid() needs the values of {name} now, and these are still to be computed. get() them.")
    # These can be iterated over, but their letters, keys, column names or rows are hardly what was meant.
    is_one_value = isinstance(axis, str | bytes | bytearray | Mapping) or len(getattr(axis, "shape", [0])) != 1
    if is_one_value or not isinstance(axis, Iterable):
        raise CanvasError(
            f"grid() takes a list of values to try for each parameter, and {name}={brief(axis)} is one value. "
            f"To give it to every step, write {name}=[...] with it as the only item."
        )
    return item_list(axis, "grid")
