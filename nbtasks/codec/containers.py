"""Long lists, tuples and dicts of immutable items, which many steps can share without unpickling each time.

A shallow copy of one is as good as a fresh load, since nothing in it can be changed, and is several times quicker.
"""

import copy
import datetime
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any, Final

from nbtasks.codec.json_values import ATOMS

FEWEST_ITEMS: Final = 10_000
# A set is not among them: its copy may iterate in another order, so a result would depend on which step came first.
_KINDS: Final = frozenset({list, tuple, dict})
_IMMUTABLE: Final = ATOMS | {bytes, complex, datetime.date, datetime.timedelta}
_DEEPEST: Final = 4


def is_long_and_flat(value: Any) -> bool:
    if type(value) not in _KINDS or len(value) < FEWEST_ITEMS:
        return False
    return _are_immutable(value) and (type(value) is not dict or _are_immutable(value.values()))


def _are_immutable(items: Collection[Any]) -> bool:
    """Atoms, or tuples of them."""
    for _ in range(_DEEPEST):
        others = set(map(type, items)) - _IMMUTABLE
        if others != {tuple}:
            return not others
        items = list(chain.from_iterable(item for item in items if type(item) is tuple))
    return False


class LoadedContainers:
    """An executor's originals, by digest. No step gets one, only its copy.

    When they are too large all go, and those in use are loaded again, so a hit needs no bookkeeping.
    """

    MOST_ITEMS: Final = 5_000_000  # one that is longer is kept alone
    MOST_NOTED: Final = 1000

    def __init__(self) -> None:
        self._originals: dict[str, Any] = {}
        self._loads: dict[str, int] = {}

    def get(self, digest: str, load: Callable[[], Any]) -> Any:
        original = self._originals.get(digest)
        if original is not None:
            return copy.copy(original)
        value = load()
        # Most values are loaded once, and are not worth a look at each of their items.
        if self._count_load(digest) != 2 or not is_long_and_flat(value):
            return value
        if sum(map(len, [value, *self._originals.values()])) > self.MOST_ITEMS:
            self.clear()
        self._originals[digest] = value
        return copy.copy(value)

    def _count_load(self, digest: str) -> int:
        if len(self._loads) >= self.MOST_NOTED:
            self._loads = {}
        count = self._loads[digest] = self._loads.get(digest, 0) + 1
        return count

    def clear(self) -> None:
        self._originals, self._loads = {}, {}
