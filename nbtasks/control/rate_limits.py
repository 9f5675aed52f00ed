"""Rate limits and caps that the store applies by a task's name, whatever the step's sender knew.

Workers declare their tasks' own limits. One that was ordered by remote control stands above those.
"""

from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

from nbtasks.control.purging import ALL_RUNS
from nbtasks.core.run_context import read_context
from nbtasks.results.connection import Connection
from nbtasks.runs.scopes import SCOPE_MARK, is_of_a_cell, own_scope
from nbtasks.store.contract import Store
from nbtasks.tasks.registry import Registry
from nbtasks.tasks.task import Task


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


def order(
    connection: Connection, registry: Registry, task: Task[Any, Any] | str, value: float | None, limit: Limit = INTERVAL
) -> None:
    """A notebook's order for a cell's task leaves other notebooks alone. One from outside reaches them all."""
    store, scope = connection.store, own_scope(connection)
    name, known = (task, registry.resolve(task)) if isinstance(task, str) else (task.name, task)
    if known and not is_of_a_cell(known):
        gates = {name}
    elif known and scope:
        gates = {name + scope}
    elif scope:  # a fleet's task, or one whose cell has yet to be run
        gates = {name, name + scope}
    else:
        gates = {name, *(name + other for other in _scopes_at_work(store))}
        gates.update(gate for gate in store.entries(limit.ordered) if gate.rpartition(SCOPE_MARK)[0] == name)
    for gate in gates:
        _set(store, limit, limit.ordered, gate, value)


def _scopes_at_work(store: Store) -> set[str]:
    """Those of the unfinished runs."""
    owners = {"", *(worker.details.get("owner", "") for worker in store.workers())}
    return {read_context(run.context).scope for owner in owners for run in store.runs(ALL_RUNS, owner=owner)}


def _set(store: Store, limit: Limit, space: str, task: str, value: float | None) -> None:
    if value is None:
        store.delete_entries(space, task)
    elif store.entry(space, task) != repr(value).encode():  # so a worker can start again while the store is full
        store.put_entry(space, task, repr(value).encode())
    standing = store.entry(limit.ordered, task) or store.entry(limit.declared, task)
    limit.apply(store, task, float(standing) if standing else None)
