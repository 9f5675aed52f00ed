"""What a user holds: an existing Celery fleet, attached to an app."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self, Unpack

from nbtasks.app import App
from nbtasks.core import current, quantities
from nbtasks.core.settings import checked
from nbtasks.core.tables import Table
from nbtasks.exceptions import ConfigurationError, EncodeError
from nbtasks.integrations.celery.backend import Backend
from nbtasks.integrations.celery.broker import Broker
from nbtasks.integrations.celery.errors import FleetError
from nbtasks.integrations.celery.system import CelerySystem
from nbtasks.integrations.celery.tasks import FleetTask, FleetTaskOptions
from nbtasks.integrations.celery.watching import FleetResult
from nbtasks.integrations.celery.workers import CeleryWorker, Inventory
from nbtasks.remote.attachment import Attachment
from nbtasks.results.connection import Connection


class CeleryFleet(current.Shown):
    """Lets existing Celery workers run steps of an app's canvases, with nothing installed on their side.

    From when it is made until `close()`, this process sends those steps and collects their results. Making another for
    the same broker, as running its cell again does, takes over from it.

    Args:
        app: The nbtasks app.
        broker: The workers' `broker_url`: amqp://, amqps://, redis:// or rediss://.
        backend: Their `result_backend`: redis://, rediss:// or unix://.
        transport_options: Their `broker_transport_options`.
        backend_prefix: The `global_keyprefix` of their `result_backend_transport_options`.
        control_timeout: Seconds to wait for the workers' answers. The first send waits about this long.
        max_out: How many steps may be out at once. The rest wait in the app's store.

    Example:
        >>> from nbtasks.integrations.celery import CeleryFleet
        >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
        ...     theirs = fleet.task("add")
        ...     (theirs.s(1, 2) | square.s()).delay().get()
        9
    """

    def __init__(
        self,
        app: App,
        *,
        broker: str,
        backend: str,
        transport_options: Mapping[str, Any] | None = None,
        backend_prefix: str = "",
        control_timeout: quantities.Duration = 1.0,
        max_out: int = 10_000,
    ) -> None:
        if not isinstance(app, App):
            raise ConfigurationError(f"CeleryFleet takes an nbtasks App first, not a {type(app).__name__}.")
        timeout = checked("control_timeout", control_timeout, quantities.positive_seconds, "Option")
        backend_prefix = checked("backend_prefix", backend_prefix, quantities.text, "Option")
        max_out = checked("max_out", max_out, quantities.positive, "Option")
        self._app = app
        self._broker = Broker(broker, transport_options or {}, timeout)
        self._backend = Backend(backend, backend_prefix)
        self._attachment = Attachment(app, f"celery-{self._broker.identity}", self._open_system, max_out)

    def _open_system(self, connection: Connection) -> CelerySystem:
        return CelerySystem(self._broker, self._backend, connection.store.location)

    def task(self, name: str, **options: Unpack[FleetTaskOptions]) -> FleetTask:
        """Give the fleet's task of this name, to use as any other.

        Args:
            name: Its name on the fleet, such as "images.resize".
            **options: `queue` ("celery" if unset), or `exchange` and `routing_key`; `priority`, from 0 (first) to 9,
                and if unset level with Celery's own tasks; `expires`, `time_limit` and `soft_time_limit`, which go to
                the worker; `rate_limit` and `ignore_result`, which apply on this side; and `wait=False`, for a task
                that stores no result.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     resize = fleet.task("images.resize", queue="images")
            ...     resize.delay("a.png").get()
            {'path': 'a.png', 'bytes': 4000}
        """
        task = self._make_task(name, options)
        tasks = self._app.tasks
        if name not in tasks or isinstance(tasks[name], FleetTask):  # a name alone means the app's own task first
            tasks.register(task)
        return task

    def _make_task(self, name: str, options: Mapping[str, Any]) -> FleetTask:
        task = FleetTask(name, self._attachment.queue, options)
        task._internals.app = self._app
        return task

    def AsyncResult(self, id: str) -> FleetResult:
        """Give a handle on a task that someone else sent.

        Args:
            id: Its Celery id.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).get(timeout=60)
            3
        """
        watcher = self._make_task("celery.result", {})
        watcher.watches = True
        return FleetResult(id, self._broker, self._backend, watcher)

    def workers(self) -> list[CeleryWorker]:
        """List the workers that answer now, each with its `name`, `queues` and `tasks`.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     [worker.queues for worker in fleet.workers()]
            [['celery', 'images']]
        """
        with self._broker.control() as control:
            return Inventory.take(control).workers

    def table(self) -> Table:
        """Make the table of workers, queues and tasks that a notebook shows for the fleet.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.table().columns
            ['worker', 'queues', 'tasks']
        """
        title = f"Celery fleet at {self._broker.safe_url}"
        columns = ["worker", "queues", "tasks"]
        try:
            with self._broker.control() as control:
                workers = Inventory.take(control).workers
                queues = {queue for worker in workers for queue in worker.queues}
                depths = {queue: control.depth(queue) for queue in queues}
        except FleetError as error:
            return Table(f"{title}. {error}", columns, [])
        if not workers:
            title += ": no worker answered"
        return Table(title, columns, [_row(worker, depths) for worker in workers])

    def close(self) -> None:
        """Stop sending and collecting. What is out goes on, for another `CeleryFleet` to pick up.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> fleet = CeleryFleet(app, broker=BROKER, backend=BACKEND)  # doctest: +SKIP
            >>> fleet.close()  # doctest: +SKIP
        """
        self._attachment.close()
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise EncodeError("a CeleryFleet holds its URLs, so it stays here; use a task made by fleet.task() outside")

    def __repr__(self) -> str:
        return f"<CeleryFleet {self._broker.safe_url}, results in {self._backend.safe_url}>"


def _row(worker: CeleryWorker, depths: Mapping[str, int]) -> list[str]:
    queues = [f"{queue} ({depths[queue]:,} waiting)" for queue in worker.queues]
    tasks = [task if stores_result else f"{task} (no result)" for task, stores_result in worker.tasks.items()]
    return [worker.name, ", ".join(queues), ", ".join(tasks)]
