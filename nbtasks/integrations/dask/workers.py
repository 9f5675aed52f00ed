"""What a user holds: a Dask cluster's workers, attached to an app."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Final, NoReturn, Self

import distributed

from nbtasks.core import current
from nbtasks.core.diversion import DASK, DASK_QUEUE, Diversion
from nbtasks.core.routing import queue_name
from nbtasks.core.settings import checked
from nbtasks.engine import engine_of
from nbtasks.exceptions import ConfigurationError, EncodeError
from nbtasks.integrations.dask.cluster import Cluster
from nbtasks.integrations.dask.system import DaskSystem
from nbtasks.local.workers import LocalWorkers
from nbtasks.remote.attachment import Attachment
from nbtasks.results.connection import Connection

if TYPE_CHECKING:
    from nbtasks.app import App

MOST_OUT: Final = 10_000

_attached: dict["App", "DaskWorkers"] = {}


class DaskWorkers:
    """Lets the workers of a Dask cluster run an app's steps, from now until `close()`.

    The plan and the store stay in this process. An app has one cluster at a time, and making another takes over. With
    the same client, as when its cell runs again, running steps go on.

    Args:
        app: The nbtasks app. It must have no broker.
        client: A `distributed.Client`. Its workers need this Python version, nbtasks and the tasks' libraries.
        queues: The queues whose steps go to the cluster, while the rest stay local. All of them if unset.

    Example:
        >>> from distributed import Client
        >>> from nbtasks.integrations.dask import DaskWorkers
        >>> with Client(n_workers=1, dashboard_address=None) as client, DaskWorkers(app, client):
        ...     square.delay(3).get()
        9
    """

    def __init__(self, app: "App", client: distributed.Client, queues: Iterable[str] | None = None) -> None:
        _check(app, client)
        self._app = app
        self._client: Any = client
        self._queues = _queue_names(queues)
        self._is_diverting = True
        self._pools: list[LocalWorkers] = []  # these two: one for each store that the app has used since
        self._systems: list[DaskSystem] = []
        earlier = _attached.get(app)
        if earlier and earlier._client is client and earlier._is_connected():
            self._take_over(earlier)
        else:
            if earlier:
                earlier.close()
            self._attachment = Attachment(app, DASK, self._open_system, MOST_OUT)
        _attached[app] = self

    def _take_over(self, earlier: "DaskWorkers") -> None:
        self._attachment, self._pools, self._systems = earlier._attachment, earlier._pools, earlier._systems
        self._attachment.open_system = self._open_system
        self._divert()

    def _is_connected(self) -> bool:
        return any(system.is_connected for system in self._systems)

    def _open_system(self, connection: Connection) -> DaskSystem | None:
        """Also called when the app's settings come to name another store. A broker's runs are for its own workers."""
        pool = connection.pool
        if not isinstance(pool, LocalWorkers):
            return None
        if pool not in self._pools:
            self._pools.append(pool)
        self._divert()  # also with no cluster left: steps that are meant for one must not quietly run here
        if self._client.status != "running":
            return None
        self._systems.append(DaskSystem(self._client, self._app.main or "nbtasks", connection, pool))
        return self._systems[-1]

    def _divert(self) -> None:
        diversion = Diversion(DASK_QUEUE, self._queues) if self._is_diverting else None
        for pool in self._pools:
            pool.divert(diversion)

    def _stop_diverting(self) -> None:
        self._is_diverting = False
        self._divert()

    def close(self) -> None:
        """Let later sends run locally again. The client and the cluster stay up.

        Steps that are running there are killed, and their runs are interrupted until the app has a cluster again.

        Example:
            >>> from distributed import Client
            >>> from nbtasks.integrations.dask import DaskWorkers
            >>> with Client(n_workers=0, dashboard_address=None) as client:
            ...     DaskWorkers(app, client).close()
        """
        if _attached.get(self._app) is not self:
            return
        del _attached[self._app]
        self._stop_diverting()
        self._attachment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise EncodeError("a DaskWorkers stays in the process that made it")

    def __repr__(self) -> str:
        if _attached.get(self._app) is not self:
            return "Dask workers: closed."
        if not self._is_connected():
            return "Dask workers: not connected."
        cluster = Cluster.of(self._client)
        size = "no workers yet"
        if cluster.workers:
            size = f"{_counted(len(cluster.workers), 'worker')} with {_counted(cluster.threads, 'thread')}"
        steps = "Every step runs there."
        if not self._is_diverting:
            steps = "Only earlier runs go on there."
        elif self._queues is not None:
            steps = f"The steps of {', '.join(map(repr, self._queues))} run there, and the rest locally."
        return f"The Dask cluster at {self._client.scheduler.address} has {size}. {steps}"


def disconnect(app: "App") -> str:
    """Let later sends run locally, while unfinished runs go on. Says so, unless it had no cluster."""
    workers = _attached.get(app)
    if workers is None or not workers._is_diverting:
        return ""
    workers._stop_diverting()
    if any(system.has_unfinished_runs() for system in workers._systems):
        return "Runs that were sent to the Dask cluster go on there, for as long as its client is open."
    workers.close()
    return "The Dask cluster and its client stay up."


def count_threads(app: "App") -> int:
    """How many steps its cluster can run at once now."""
    workers = _attached.get(app)
    if workers is None or not workers._is_connected():
        return 0
    return Cluster.of(workers._client).threads


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _queue_names(queues: Iterable[str] | None) -> list[str] | None:
    if queues is None:
        return None
    if isinstance(queues, str) or not isinstance(queues, Iterable):
        queues = [queues]
    names = [checked("queues", queue, queue_name, "Option") for queue in queues]
    if not names:
        raise ConfigurationError("Option 'queues' names no queue. Leave it out to run every step on the cluster.")
    return names


def _check(app: object, client: Any) -> None:
    from nbtasks.app import App

    if not isinstance(app, App):
        raise ConfigurationError(f"DaskWorkers takes an nbtasks App first, not a {type(app).__name__}.")
    if not isinstance(client, distributed.Client):
        raise ConfigurationError(
            f"DaskWorkers takes a distributed.Client, not a {type(client).__name__}. "
            "Client(cluster) makes one from a cluster or its address."
        )
    if client.asynchronous or client.status != "running":
        raise ConfigurationError("The Dask client is closed or asynchronous. Make another with Client(cluster).")
    if not current.in_executor and not engine_of(app).connection.pool.is_local:
        raise ConfigurationError(
            "This app uses a broker, whose own workers run its steps. For a Dask cluster, set app.conf.broker_url "
            "to None, as `%nbtasks disconnect` does: the store then stays in this process."
        )
