"""Rate limits and caps that the store applies by a task's name, whatever the step's sender knew.

Workers declare their tasks' own limits. One that was ordered by remote control stands above those.
"""

from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

from nbtasks.store.contract import Store


class Limit(NamedTuple):
    """A kind of limit: the two spaces of entries that remember it, and what puts it into force."""

    declared: str
    ordered: str
    apply: Callable[[Store, str, float | None], None]


def _set_interval(store: Store, task: str, interval: float | None) -> None:
    store.set_interval(task, interval)


def _set_cap(store: Store, task: str, cap: float | None) -> None:
    store.set_cap(task, int(cap) if cap else None)


INTERVAL: Final = Limit("declared rate limits", "ordered rate limits", _set_interval)
CAP: Final = Limit("declared caps", "ordered caps", _set_cap)


def declare(store: Store, values: Mapping[str, float], limit: Limit = INTERVAL) -> None:
    """Zero stands for a task that has no such limit."""
    before = store.entries(limit.declared)
    for task, value in values.items():
        if value or task in before:
            _set(store, limit, limit.declared, task, value or None)


def order(store: Store, task: str, value: float | None, limit: Limit = INTERVAL) -> None:
    _set(store, limit, limit.ordered, task, value)


def _set(store: Store, limit: Limit, space: str, task: str, value: float | None) -> None:
    if value is None:
        store.delete_entries(space, task)
    elif store.entry(space, task) != repr(value).encode():  # so a worker can start again while the store is full
        store.put_entry(space, task, repr(value).encode())
    standing = store.entry(limit.ordered, task) or store.entry(limit.declared, task)
    limit.apply(store, task, float(standing) if standing else None)
