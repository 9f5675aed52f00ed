"""Rate limits that the store applies by a task's name, whatever the step's sender knew.

Workers declare their tasks' own limits. One that was ordered by remote control stands above those.
"""

from collections.abc import Mapping
from typing import Final

from nbtasks.store.contract import Store

DECLARED: Final = "declared rate limits"
ORDERED: Final = "ordered rate limits"


def declare(store: Store, intervals: Mapping[str, float]) -> None:
    before = store.entries(DECLARED)
    for task, interval in intervals.items():
        if interval or task in before:
            _set(store, DECLARED, task, interval or None)


def order(store: Store, task: str, interval: float | None) -> None:
    _set(store, ORDERED, task, interval)


def _set(store: Store, space: str, task: str, interval: float | None) -> None:
    if interval is None:
        store.delete_entries(space, task)
    else:
        store.put_entry(space, task, repr(interval).encode())
    standing = store.entry(ORDERED, task) or store.entry(DECLARED, task)
    store.set_interval(task, float(standing) if standing else None)
