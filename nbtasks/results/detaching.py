"""Marking a run to outlive its sender, and telling which runs are to.

The mark is in the run's context, and a step passes it on to what it sends. What a step sent before it knew of the
mark is found by its ancestry.
"""

import dataclasses

from nbtasks.core import ids
from nbtasks.core.run_context import RunContext, read_context
from nbtasks.exceptions import ConfigurationError
from nbtasks.results import revoking
from nbtasks.results.connection import Connection
from nbtasks.store.contract import Store
from nbtasks.store.records import Run


def check_detachable(context: RunContext) -> None:
    if context.diversion and context.diversion[0] in context.reserved:
        raise ConfigurationError(
            "This run cannot be detached: it has steps on a Dask cluster, and only this process hands them over and "
            "collects their results. Keep this process running, or resume() the run from a later one."
        )
    if context.reserved:
        raise ConfigurationError(
            f"This run cannot be detached: it has steps that run elsewhere ({', '.join(context.reserved)}), and "
            "only this process hands them over and collects their results. Send them in a run of their own."
        )


def detach(connection: Connection, run: str) -> None:
    store, info = connection.store, connection.reader(run).info()
    context = read_context(info.context)
    check_detachable(context)
    mark(store, info)
    detach_awaited(connection, context)
    if info.owner and info.owner == connection.pool.owner:
        connection.pool.outlive_owner(run, store)


def detach_awaited(connection: Connection, context: RunContext) -> None:
    """The runs that a detached one waits for would otherwise stop with their sender, and fail it."""
    for run in filter(None, map(connection.store.run, context.awaited)):
        if run.open and run.owner and not is_detached(run):
            detach(connection, run.id)


def is_detached(run: Run) -> bool:
    """With a broker every run outlives its sender, so none counts as detached."""
    return bool(run.owner) and read_context(run.context).detached


def mark(store: Store, run: Run) -> None:
    latest: Run | None = run
    while latest:
        marked = dataclasses.replace(read_context(latest.context), detached=True)
        if store.swap_context(run.id, latest.context, marked.dumps()):
            return
        latest = store.run(run.id)  # it was resumed meanwhile


def cancel_detached(connection: Connection) -> None:
    """Leave its workers no reason to stay."""
    while True:
        detached = Detached(connection.store)
        runs = [run for run in connection.store.runs(-1, owner=connection.pool.owner) if run in detached]
        if not runs:
            return
        connection.pool.keep_running()
        for run in runs:
            revoking.revoke(connection, run.id, run.head, terminate=True)


class Detached:
    """`run in detached` says whether it, or a run that it descends from, has the mark. It remembers its answers."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._answers: dict[str, bool] = {}

    def __contains__(self, run: Run) -> bool:
        if read_context(run.context).detached:  # whatever the answer was before
            return True
        line: dict[str, Run] = {}  # the run and its ancestors, as far as they had to be read
        ancestor: Run | None = run
        answer = False
        while ancestor and not answer and ancestor.id not in line:
            if ancestor.id in self._answers:
                answer = self._answers[ancestor.id]
                break
            line[ancestor.id] = ancestor
            context = read_context(ancestor.context)
            answer = context.detached
            ancestor = None if answer else self._run_of(context.parent)
        self._answers.update(dict.fromkeys(line, answer))
        return answer

    def _run_of(self, step_id: str | None) -> Run | None:
        if step_id is None:
            return None
        place = self._store.locate(step_id) or ids.split(step_id)
        return self._store.run(place[0] if place else step_id)
