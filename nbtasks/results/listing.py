"""Finding runs by name, state and schedule entry, however many others the store has."""

import fnmatch
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

from nbtasks.core import current, quantities
from nbtasks.core.settings import checked
from nbtasks.exceptions import UnknownResultError, suggestion
from nbtasks.results.connection import Connection
from nbtasks.results.detaching import is_detached
from nbtasks.store.contract import Store
from nbtasks.store.records import Run

PAGE: Final = 500
NAMING: Final = " Names come from apply_async(name=...), and a schedule's are like 'report @ 2031-01-31 07:30:00'."
STATES: Final = ("running", "interrupted", "in doubt", "done", "failed", "cancelled")
HANDLES_STATES: Final = {"success": "done", "failure": "failed", "revoked": "cancelled", "in_doubt": "in doubt"}


def _state(value: Any) -> str:
    word = str(value).lower()
    word = HANDLES_STATES.get(word, word)
    if word not in STATES:
        raise ValueError(f"one of {', '.join(STATES)}")
    return word


@dataclass(frozen=True)
class RunFilter:
    """None lets any pass."""

    name: str | None = None  # as the runs table shows it, or a pattern with * and ?
    state: str | None = None
    is_tick: Callable[[Run], bool] | None = None  # of the schedule entry that is wanted

    def passing(self, connection: Connection, runs: Sequence[Run]) -> Sequence[Run]:
        if self.is_tick:
            runs = list(filter(self.is_tick, runs))
        if self.name:
            pattern = self.name.replace("[", "[[]")  # a name may well have brackets
            runs = [run for run in runs if fnmatch.fnmatchcase(run.name, pattern)]
        if self.state:
            is_open = self.state in ("running", "interrupted", "in doubt")
            runs = [run for run in runs if bool(run.open) == is_open]
            states = current.display().states(connection, runs)
            runs = [run for run, state in zip(runs, states, strict=True) if state == self.state]
        return runs


def run_filter(name: str | None, state: str | None, is_tick: Callable[[Run], bool] | None) -> RunFilter:
    """From a user's arguments."""
    if name is not None:
        name = checked("name", name, quantities.text, "Argument")
    if state is not None:
        state = checked("state", state, _state, "Argument")
    return RunFilter(name, state, is_tick)


def marks_of(run: Run) -> str:
    """What tables of runs say beside its state, such as "kept, detached"."""
    marks = {"kept": run.kept, "detached": is_detached(run)}
    return ", ".join(mark for mark, applies in marks.items() if applies)


def pages(store: Store) -> Iterator[list[Run]]:
    """All of its runs, newest first."""
    cursor: float | None = math.inf
    while cursor is not None:
        runs, cursor = store.older_runs(cursor, PAGE)
        yield runs


def _matching(connection: Connection, wanted: RunFilter) -> Iterator[Run]:
    for page in pages(connection.store):
        yield from wanted.passing(connection, page)


def find_runs(connection: Connection, wanted: RunFilter, limit: int) -> list[Run]:
    if wanted == RunFilter():
        return connection.store.runs(limit)
    return list(itertools.islice(_matching(connection, wanted), limit if limit >= 0 else None))


def named_run(connection: Connection, name: str, wanted: RunFilter) -> Run:
    """The newest that was sent with this name and passes the filter. Raises `UnknownResultError`."""
    newest = connection.store.named_run(name)
    if newest is None:
        names = {run.name for run in connection.store.runs(PAGE) if run.kept} - {name}
        hint = suggestion(name, names) or NAMING
        raise UnknownResultError(f"The store has no run named {name!r}.{hint}")
    if wanted.passing(connection, [newest]):
        return newest
    for run in _matching(connection, wanted):
        if run.name == name:
            return run
    raise UnknownResultError(f"No run named {name!r} passes this list's filter. app.runs()[{name!r}] is the newest.")
