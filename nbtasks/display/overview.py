"""Snapshots of an app's runs, workers and queues."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

from nbtasks.app import App
from nbtasks.core.run_context import read_context
from nbtasks.display import words
from nbtasks.display.tracker import states_of
from nbtasks.engine import engine_of
from nbtasks.local.workers import LocalWorkers
from nbtasks.results import AsyncResult, listing, reference_of
from nbtasks.results.connection import Connection
from nbtasks.runs import ticks
from nbtasks.store.records import Lease, Run, Worker, is_reserved, served_queues

RECENT_RUNS: Final = 8
MOST_RUNNING: Final = 30
MOST_LOOKED_AT: Final = 500  # unfinished runs


@dataclass(frozen=True)
class RunRow:
    place: int
    id: str
    name: str
    state: str
    percent_ended: int  # the store counts a group's join as a step, so this is a share and not a count
    sent: float
    seconds: float | None  # None until it has ended
    notebook: str
    size: int = 0
    executors: int = 0  # that are busy with it
    is_tick: bool = False
    marks: str = ""  # whether it is kept or detached


@dataclass(frozen=True)
class WorkerRow:
    id: str
    name: str
    state: str
    busy: int
    executors: object  # as the worker says
    queues: str
    runs: frozenset[str]  # that it has steps of
    steps_out: int | None  # of a dispatcher, which has no executors


@dataclass(frozen=True)
class Overview:
    """What the dashboard shows."""

    title: str
    where: str
    taken: float
    workers: Sequence[WorkerRow]
    without_workers: str  # what to say if there are none
    queues: Sequence[tuple[str, int, str]]  # name, steps that are ready, and who serves it
    runs: Sequence[RunRow]
    more_running: int
    elsewhere: str = ""  # about runs that are not in this store


def _row(connection: Connection, place: int, run: Run, state: str, size: int = 0, executors: int = 0) -> RunRow:
    return RunRow(
        place=place,
        id=run.id,
        name=ticks.name_of(run, connection.codec),
        state=state,
        percent_ended=100 * (run.total - run.open) // max(run.total, 1),
        sent=run.created,
        seconds=None if run.open else run.updated - run.created,
        notebook=os.path.basename(read_context(run.context).notebook or ""),
        size=size,
        executors=executors,
        is_tick=bool(read_context(run.context).scheduled_at),
        marks=listing.marks_of(run),
    )


def read_runs(handles: Sequence[AsyncResult[Any]]) -> list[RunRow]:
    """Without those that were forgotten since the list was made."""
    if not handles:
        return []
    connection = reference_of(handles[0]).place.connection
    ids = [reference_of(handle).place.run for handle in handles]
    runs = {place: run for place, run in enumerate(connection.store.runs_by_id(ids)) if run}
    sizes, states = connection.store.footprints(ids), states_of(connection, list(runs.values()))
    return [
        _row(connection, place, run, state, sizes.get(run.id, 0))
        for (place, run), state in zip(runs.items(), states, strict=True)
    ]


def read_overview(app: App) -> Overview:
    engine = engine_of(app)
    connection = engine.connection
    store, owner = connection.store, connection.pool.owner
    workers = [worker for worker in store.workers() if worker.details.get("owner", "") == owner]
    leases = [lease for lease in store.leases() if lease.claims]
    ready, served = store.queues(owner), served_queues(workers)
    names = sorted({*ready, *served, *app.router.queues})
    runs, more_running = _runs_to_list(connection, leases)
    without_workers = "None. Start one with: nbtasks worker"
    if isinstance(connection.pool, LocalWorkers):
        without_workers = f"The first send starts {words.counted(connection.pool.concurrency, 'local executor')}."
    return Overview(
        title=app.main or "nbtasks",
        where=repr(engine.address) if app.conf.broker_url else "private store",
        taken=time.time(),
        workers=[_worker_row(worker, leases, owner) for worker in workers],
        without_workers=without_workers,
        queues=[(name, ready.get(name, 0), _servers(name, served, owner)) for name in names],
        runs=runs,
        more_running=more_running,
        elsewhere=about_local_runs(app) or engine.about_moved_runs(),
    )


def about_local_runs(app: App) -> str:
    """Those that local workers still have, though the app now sends elsewhere."""
    engine = engine_of(app)
    left = [connection for connection in engine.local_connections() if connection is not engine.connection]
    count = sum(len(connection.store.runs(MOST_LOOKED_AT, owner=connection.pool.owner)) for connection in left)
    return f"Local workers go on with {words.counted(count, 'run')}." if count else ""


def _runs_to_list(connection: Connection, leases: Sequence[Lease]) -> tuple[list[RunRow], int]:
    """Unfinished runs stay however many have come since, and those that keep executors busy come first."""
    store = connection.store
    busy = Counter(run for lease in leases if not lease.expired for run in {claim.run for claim in lease.claims})
    held = {claim.run for lease in leases for claim in lease.claims}
    unfinished = {run.id: run for run in store.runs(MOST_LOOKED_AT, owner=connection.pool.owner)}
    missing = [run for run in held if run not in unfinished]
    if missing:
        unfinished.update({run.id: run for run in store.runs_by_id(missing) if run})
    runs = sorted(unfinished.values(), key=lambda run: (run.id not in held, run.created))[:MOST_RUNNING]
    more_running = len(unfinished) - len(runs)
    runs += [run for run in store.runs(RECENT_RUNS) if run.id not in unfinished]
    rows: list[RunRow] = []
    for run, state in zip(runs, states_of(connection, runs), strict=True):
        if state == "running" and run.id in held and not busy[run.id]:
            state = "stalled"
        rows.append(_row(connection, len(rows), run, state, executors=busy[run.id]))
    return rows, more_running


def _worker_row(worker: Worker, leases: Sequence[Lease], owner: str) -> WorkerRow:
    details = worker.details
    own = [lease for lease in leases if lease.holder.rpartition("/")[0] == worker.id]
    name, queues = words.worker_title(worker.id), ", ".join(map(str, details.get("queues", ())))
    if owner and not details.get("driver"):
        name, queues = "local", "all"
    elif "pid" in details:
        name += f" (pid {details['pid']})"
    state = "stopping" if details.get("stopping") else "up"
    runs = frozenset(claim.run for lease in own for claim in lease.claims)
    steps_out = sum(len(lease.claims) for lease in own) if details.get("driver") else None
    return WorkerRow(worker.id, name, state, len(own), details.get("concurrency", "?"), queues, runs, steps_out)


def _servers(queue: str, served: set[str], owner: str) -> str:
    if is_reserved(queue):
        return "an integration"
    if owner:
        return "local workers"
    return "workers" if queue in served else "nobody"
