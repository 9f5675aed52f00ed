"""Emptying queues, of one notebook's steps or of everyone's."""

from typing import Final, NamedTuple

from nbtasks.core.calls import read_call
from nbtasks.core.plan import DELAYED, QUEUED, THROTTLED
from nbtasks.core.run_context import read_context
from nbtasks.results.connection import Connection
from nbtasks.runs import notebooks
from nbtasks.store.contract import Store
from nbtasks.store.pieces import PIECE
from nbtasks.store.records import Run

ALL_RUNS: Final = 1 << 31


class Purged(NamedTuple):
    steps: int
    spared_runs: int = 0  # unfinished ones, which others sent


def purge(connection: Connection, queue: str | None, everyone: bool) -> Purged:
    """Local workers have only this process's runs, so there `everyone` makes no difference."""
    store, owner = connection.store, connection.pool.owner
    if everyone or owner:
        count = store.purge(owner, queue)
        if owner and queue:  # its steps that go to a Dask cluster wait in another
            diverted = [run for run in store.runs(ALL_RUNS, owner=owner) if read_context(run.context).diversion]
            count += sum(_purge_run(store, run, queue) for run in diverted)
        return Purged(count)
    unfinished = store.runs(ALL_RUNS, owner=owner)
    own = [run for run in unfinished if notebooks.is_from_this(read_context(run.context))]
    while own and store.drain():  # it may have steps to queue
        pass
    return Purged(sum(_purge_run(store, run, queue) for run in own), len(unfinished) - len(own))


def _purge_run(store: Store, run: Run, queue: str | None) -> int:
    """Piece by piece, so that a step has little time to start between being seen and being revoked."""
    count = 0
    for first in range(0, run.size, PIECE):
        waiting = [
            number
            for number, step in store.shapes(run.id, first, first + PIECE).items()
            if step.state in (DELAYED, THROTTLED, QUEUED)
            and queue in (None, step.queue, read_call(step.call).routed_to)
        ]
        if waiting:
            store.revoke(run.id, waiting)
        count += len(waiting)
    return count
