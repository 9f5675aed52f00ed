"""A notebook's own entries: kept apart from other notebooks' in a store, and taken along to another store.

A store has a record of each notebook that has a schedule there, under the name of the space that holds its states.
The record is what a run notes of its sender, so a notebook is known again after a rename, as it is for a resume.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable

from nbtasks.core import current
from nbtasks.core.ids import new_id
from nbtasks.core.run_context import RunContext, read_context
from nbtasks.engine import EngineApp, engine_of
from nbtasks.exceptions import StoreError
from nbtasks.results import owners
from nbtasks.results.connection import Connection
from nbtasks.results.pools import BrokerWorkers
from nbtasks.runs import notebooks
from nbtasks.schedule.states import EntryState, StateStore, shared_space
from nbtasks.store.contract import Store
from nbtasks.store.opening import address_at, open_store


class NotebookStates(StateStore):
    """`last_states` are the entries as this process last saw them, in whichever store. It keeps them up to date.

    With a broker, each change is also copied to the notebook's private store, if it has one. So a pause holds, and no
    tick fires twice, whichever of the two a later kernel begins with.
    """

    def __init__(self, app: EngineApp, connection: Connection, last_states: dict[str, EntryState]) -> None:
        super().__init__(app, connection, _own_space(app, connection))
        self._last_states = last_states
        self._private = None if connection.pool.is_local else _private_states(app)
        self._brought: set[str] = set()

    def read(self, names: Iterable[str] = ()) -> dict[str, EntryState]:
        names = list(names)
        for name in names:
            self._bring(name)
        states = super().read(names)
        self._last_states.update(states)
        return states

    def change(self, name: str, change: Callable[[EntryState], EntryState]) -> EntryState:
        self._bring(name)
        state = super().change(name, change)
        self._last_states[name] = state
        if self._private:
            with contextlib.suppress(StoreError):  # a schedule on a broker does not depend on this machine's disk
                self._private.change(name, lambda copy: merged(copy, state))
        return state

    def _bring(self, name: str) -> None:
        """Take in what is known of an entry elsewhere, before its first use here."""
        if name in self._brought:
            return
        if not self.connection.pool.is_local:
            self.take_from_format_1(shared_space(self.app), name)
        elsewhere = self._last_states.get(name, EntryState())
        if self._private:
            with contextlib.suppress(StoreError):
                elsewhere = merged(elsewhere, self._private.read([name]).get(name, EntryState()))
        super().change(name, lambda state: merged(state, elsewhere))
        self._brought.add(name)


def merged(state: EntryState, other: EntryState) -> EntryState:
    """With the later of their pauses or resumes, and the later of their places in the schedule."""
    if (other.steered, other.paused) > (state.steered, state.paused):
        state = state._replace(paused=other.paused, steered=other.steered)
    if other.last > state.last:
        state = state._replace(meaning=other.meaning, last=other.last, removed=other.removed, skipped=other.skipped)
        if other.newest != state.newest:
            state = state._replace(newest=other.newest, error="", moved=True)
    return state


def _private_states(app: EngineApp) -> StateStore | None:
    engine = engine_of(app)
    address = address_at(app.main, app.conf, engine.working_folder, None, None)
    if address.folder and os.path.isdir(address.folder):
        with contextlib.suppress(StoreError):
            connection = Connection(open_store(address), app.conf, BrokerWorkers(), address)
            return StateStore(app, connection, _own_space(app, connection))
    return None


def _own_space(app: EngineApp, connection: Connection) -> str:
    store, directory = connection.store, f"notebooks of {shared_space(app)}"
    path = current.this_notebook()
    here = RunContext(notebook=path, notebook_marks=notebooks.marks(), folder=engine_of(app).working_folder)
    is_on_a_broker = bool(connection.address and connection.address.broker)
    if path and not is_on_a_broker:  # a private store is one user's, whatever the machine is called today
        marks = {name: mark for name, mark in here.notebook_marks.items() if name != "host"}
        here = dataclasses.replace(here, notebook_marks=marks)
    while True:
        records = store.entries(directory)
        known = _read_records(records)
        space = _find(known, here, store)
        if space:
            marks = {**known[space].notebook_marks, **here.notebook_marks}
            record = dataclasses.replace(here, notebook_marks=marks)
        else:
            # In a private store, format 1 named a notebook's space by its path. On a broker, all shared one.
            space, record = shared_space(app) + (path or ""), here
            if space in known or is_on_a_broker:
                space = shared_space(app) + new_id()
        if store.swap_entry(directory, space, records.get(space), record.dumps().encode()):
            return space


def _read_records(records: dict[str, bytes]) -> dict[str, RunContext]:
    """A damaged one counts as none."""
    known = {}
    for space, record in sorted(records.items()):
        with contextlib.suppress(AttributeError, ValueError):
            context = read_context(record.decode())
            if "process" in context.notebook_marks:
                known[space] = context
    return known


def _find(known: dict[str, RunContext], here: RunContext, store: Store) -> str | None:
    """A notebook whose front end tells no path takes over from one such that has ended in its folder."""
    for space, record in known.items():
        if notebooks.is_from_this(record):
            return space
    for space, record in known.items():
        marks = record.notebook_marks
        is_same_place = record.folder == here.folder and marks.get("host") == here.notebook_marks.get("host")
        if is_same_place and not (record.notebook or here.notebook) and owners.is_gone(marks["process"], store):
            return space
    return None
