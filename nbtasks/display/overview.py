"""Tables of an app's runs, workers and queues."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from nbtasks.app import App
from nbtasks.control.control import plain_name
from nbtasks.core.reprs import format_size
from nbtasks.core.tables import Table
from nbtasks.display import words
from nbtasks.display.markup import Html, heading, join, section, table, tag
from nbtasks.display.watch import states_of
from nbtasks.engine import engine_of
from nbtasks.local.workers import LocalWorkers
from nbtasks.results import AsyncResult, reference_of
from nbtasks.store.records import RESERVED, Run, served_queues

if TYPE_CHECKING:
    pass

RECENT_RUNS: Final = 8


class Listed(NamedTuple):
    place: int
    run: Run
    state: str
    size: int = 0

    @property
    def ended(self) -> str:
        """The store counts a group's join as a step, so this is a share and not a count."""
        return f"{100 * (self.run.total - self.run.open) // max(self.run.total, 1)}%"

    @property
    def time(self) -> str:
        return "" if self.run.open else words.duration(self.run.updated - self.run.created)

    @property
    def notebook(self) -> str:
        return os.path.basename(str(json.loads(self.run.context).get("notebook", "")))

    @property
    def status(self) -> str:
        return f"{self.state}, {self.ended}" if self.run.open else self.state

    @property
    def status_html(self) -> Html:
        return tag(f"span.ink.{self.state}", f"{words.SIGNS[self.state]} {self.status}")


def _listed(handles: Sequence[AsyncResult[Any]]) -> list[Listed]:
    """Without those that were forgotten since the list was made."""
    if not handles:
        return []
    connection, ids = reference_of(handles[0]).place.connection, [reference_of(handle).place.run for handle in handles]
    runs = {place: run for place, run in enumerate(connection.store.runs_by_id(ids)) if run}
    sizes, states = connection.store.footprints(ids), states_of(connection, list(runs.values()))
    return [
        Listed(place, run, state, sizes.get(run.id, 0))
        for (place, run), state in zip(runs.items(), states, strict=True)
    ]


def runs_html(runs: Sequence[AsyncResult[Any]]) -> Html:
    listed = _listed(runs)
    notebooks = len({one.notebook for one in listed}) > 1
    rows = [
        [
            *(one.place, one.run.name, one.status_html, words.age(one.run.created), one.time, format_size(one.size)),
            *[one.notebook] * notebooks,
            tag("code.quiet", one.run.id),
        ]
        for one in listed
    ]
    columns = ["", "Run", "State", "Sent", "Took", "Size", *["Notebook"] * notebooks, "Id"]
    hint = "newest first: app.runs()[0] shows, gives and resumes the first" if rows else ""
    return join(heading("Runs", hint), table(columns, rows, "None yet."))


def runs_text(runs: Sequence[AsyncResult[Any]], whole: bool) -> str:
    rows = [
        [one.place, one.run.name, one.state]
        + ([one.ended, words.age(one.run.created), one.time, format_size(one.size), one.run.id] if whole else [])
        for one in _listed(runs)
    ]
    columns = ["", "run", "state", "ended", "sent", "took", "size", "id"]
    return repr(Table("", columns[: len(rows[0])], rows)) if rows else "<no runs>"


class Overview:
    """What the dashboard shows, read once."""

    def __init__(self, app: App) -> None:
        self.app = app
        self.connection = connection = engine_of(app).connection
        store = connection.store
        workers = [worker for worker in store.workers() if worker.details.get("owner", "") == connection.pool.owner]
        self.workers = [self._worker(worker.id, worker.details) for worker in workers]
        ready, served = store.queues(connection.pool.owner), served_queues(workers)
        names = sorted({*ready, *served, *app.router.queues})
        self.queues = [[name, f"{ready.get(name, 0):,}", self._servers(name, served)] for name in names]
        runs = store.runs(RECENT_RUNS)
        self.runs = [Listed(place, runs[place], state) for place, state in enumerate(states_of(connection, runs))]

    def _worker(self, name: str, info: dict[str, Any]) -> list[Any]:
        local = self.connection.pool.owner and not info.get("driver")
        queues = "all" if local else ", ".join(map(str, info.get("queues", ())))
        state = "stopping" if info.get("stopping") else "up"
        return ["local" if local else plain_name(name), state, info.get("concurrency", ""), queues]

    def _servers(self, queue: str, served: set[str]) -> str:
        if queue.startswith(RESERVED):
            return "an integration"
        return "local workers" if self.connection.pool.owner else "workers" if queue in served else "nobody"

    @property
    def _no_workers(self) -> str:
        if isinstance(self.connection.pool, LocalWorkers):
            return f"The first send starts {words.counted(self.connection.pool.concurrency, 'local executor')}."
        return "None. Start one with: nbtasks worker"

    def html(self) -> Html:
        app = self.app
        runs = [[one.place, one.run.name, one.status_html, words.age(one.run.created), one.time] for one in self.runs]
        return join(
            heading(app.main or "nbtasks", repr(engine_of(app).address) if app.conf.broker_url else "private store"),
            tag(
                "div.columns",
                section("Workers", table(("Worker", "State", "Executors", "Queues"), self.workers, self._no_workers)),
                section("Queues", table(("Queue", "Ready", "Served by"), self.queues)),
            ),
            section("Runs", table(("", "Run", "State", "Sent", "Took"), runs, "None yet.")),
        )

    def text(self) -> str:
        runs = [[one.place, one.run.name, one.status, words.age(one.run.created)] for one in self.runs]
        workers = repr(Table("", ["worker", "state", "executors", "queues"], self.workers))
        return "\n\n".join(
            [
                workers if self.workers else f"Workers: {self._no_workers}",
                repr(Table("", ["queue", "ready", "served by"], self.queues)),
                repr(Table("", ["", "run", "state", "sent"], runs)) if runs else "No runs yet.",
            ]
        )
