"""What a user holds: an existing Celery fleet, attached to an app."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

from nbtasks.app import App
from nbtasks.core import current, quantities
from nbtasks.core.settings import checked
from nbtasks.core.tables import Table
from nbtasks.engine import engine_of
from nbtasks.exceptions import ConfigurationError, EncodeError
from nbtasks.integrations.celery.backend import Backend
from nbtasks.integrations.celery.broker import Broker
from nbtasks.integrations.celery.driver import Driver
from nbtasks.integrations.celery.errors import FleetUnavailableError
from nbtasks.integrations.celery.survey import CeleryWorker, Survey
from nbtasks.integrations.celery.tasks import FleetTask
from nbtasks.integrations.celery.watching import FleetResult
from nbtasks.results.connection import Connection
from nbtasks.store.records import RESERVED


class CeleryFleet(current.Shown):
    """From when it is made, this process sends and collects the app's steps for that fleet.

    Making another for the same broker, as running its cell again does, takes over from it.
    """

    def __init__(
        self,
        app: App,
        *,
        broker: str,
        backend: str,
        transport_options: Mapping[str, Any] | None = None,
        backend_prefix: str = "",
        control_timeout: float = 1.0,
        max_out: int = 10_000,
    ) -> None:
        if not isinstance(app, App):
            raise ConfigurationError(f"CeleryFleet takes an nbtasks App first, not a {type(app).__name__}.")
        timeout = checked("control_timeout", control_timeout, quantities.positive_seconds, "Option")
        self.app = app
        self.broker = Broker(broker, transport_options or {}, timeout)
        self.backend = Backend(backend, checked("backend_prefix", backend_prefix, quantities.text, "Option"))
        self.reserved_queue = f"{RESERVED}celery-{self.broker.identity}"
        self._max_out = checked("max_out", max_out, quantities.positive, "Option")
        self._driver: Driver | None = None
        if not current.in_executor:  # an executor that imports the fleet's module only needs its tasks
            connection = engine_of(app).connection
            engine_of(app).on_connect[self.reserved_queue] = self._serve
            self._serve(connection)

    def _serve(self, connection: Connection) -> None:
        earlier = connection.dispatchers.get(self.reserved_queue)
        if earlier is None or earlier is not self._driver:
            if earlier:
                earlier.close()
            self._driver = Driver(connection, self.reserved_queue, self.broker, self.backend, self._max_out)
            connection.dispatchers[self.reserved_queue] = self._driver

    def task(self, name: str, **options: Any) -> FleetTask:
        """The fleet's task of this name, to use as any other."""
        task = FleetTask(name, self.reserved_queue, options)
        task._internals.app = self.app
        if name not in self.app.tasks or isinstance(
            self.app.tasks[name], FleetTask
        ):  # a name alone means the app's own task first
            self.app.tasks.register(task)
        return task

    def AsyncResult(self, id: str) -> FleetResult:
        """A handle on a task that someone else sent, by its Celery id."""
        return FleetResult(id, self)

    def workers(self) -> list[CeleryWorker]:
        """Those that answer now, each with its `name`, `queues` and `tasks`."""
        with self.broker.remote() as remote:
            return Survey.take(remote).workers

    def table(self) -> Table:
        title, columns = f"Celery fleet at {self.broker.shown}", ["worker", "queues", "tasks"]
        try:
            with self.broker.remote() as remote:
                workers = Survey.take(remote).workers
                depths = {queue: remote.depth(queue) for queue in {q for worker in workers for q in worker.queues}}
        except FleetUnavailableError as error:
            return Table(f"{title}. {error}", columns, [])
        rows = [
            [
                worker.name,
                ", ".join(f"{queue} ({depths[queue]:,} waiting)" for queue in worker.queues),
                ", ".join(task if stores else f"{task} (no result)" for task, stores in worker.tasks.items()),
            ]
            for worker in workers
        ]
        return Table(title if rows else f"{title}: no worker answered", columns, rows)

    def close(self) -> None:
        """Stop sending and collecting. What is out goes on, for another `CeleryFleet` to pick up."""
        if engine_of(self.app).on_connect.get(self.reserved_queue) == self._serve:
            del engine_of(self.app).on_connect[self.reserved_queue]
        if driver := self._driver:
            driver.close()
            drivers = driver.desk.connection.dispatchers
            if drivers.get(self.reserved_queue) is driver:
                del drivers[self.reserved_queue]
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise EncodeError("a CeleryFleet holds its URLs, so it stays here; use a task made by fleet.task() outside")

    def __repr__(self) -> str:
        return f"<CeleryFleet {self.broker.shown}, results in {self.backend.shown}>"
