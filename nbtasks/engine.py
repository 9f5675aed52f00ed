"""The working part of an app: it opens the connection that the settings name, and sends and resumes through it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from nbtasks.canvas import Canvas
from nbtasks.core import credentials, current
from nbtasks.core.forks import fork_safe_lock, no_fork
from nbtasks.core.migrated_settings import MigratedSettings, urls_from_environment
from nbtasks.core.plan import IGNORED
from nbtasks.exceptions import ConfigurationError
from nbtasks.local.workers import LocalWorkers
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.connection import Connection
from nbtasks.results.pools import BrokerWorkers
from nbtasks.runs import exiting
from nbtasks.runs.sender import Sender
from nbtasks.store.opening import (
    Address,
    address_at,
    address_of,
    check_reachable,
    home_of,
    open_store,
    patient_store,
    patiently,
    tell_of_runs_left_behind,
)
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.request import running_request

R = TypeVar("R")

executor_connection: Connection | None = None  # set in an executor, whose steps send to its own store
test_engine: "Engine | None" = None  # set by the pytest fixture, whose store takes every app's sends


class EngineApp(TaskApp, Protocol):
    """An `App`, as the parts that build on its engine see it."""

    @property
    def _engine(self) -> "Engine": ...


def engine_of(app: EngineApp) -> "Engine":
    return app._engine


class Destination(NamedTuple):
    """All of the settings that a connection is made from. If one changes, sends need another connection."""

    address: Address
    secret: str | None  # None for local workers, which need none


class Engine:
    """`before_send` imports the tasks' modules, if any are still to be.

    A connection that sends no longer go through stays open until `close`, so its workers go on with their runs.
    """

    def __init__(self, app: TaskApp, before_send: Callable[[], None]) -> None:
        self.app = app
        self.working_folder = os.getcwd()
        self.is_the_notebooks = False  # its app was made by `%load_ext nbtasks`
        self.on_connect: dict[str, Callable[[Connection], None]] = {}  # by reserved queue: starts what serves it
        self.check_destination: Callable[[], None] | None = None  # before each send to workers, until it passes
        self._before_send = before_send
        self._lock = fork_safe_lock()
        self.times_closed = 0
        self._open: dict[Destination, Connection] = {}
        self._connection: Connection | None = None  # the one of those that sends go through
        self._checked_revision = -1  # of the settings that the connection was checked against
        self._eager_connection: Connection | None = None

    # Connections

    @property
    def address(self) -> Address:
        return address_of(self.app.main, self.app.conf, self.working_folder)

    @property
    def destination(self) -> Destination:
        return self._destination_at(self.address)

    def _destination_at(self, address: Address) -> Destination:
        return Destination(address, self.app.conf.secret if address.broker else None)

    @property
    def connection(self) -> Connection:
        """Opened when first needed, and again if the settings come to name another store."""
        if test_engine and test_engine is not self:
            return test_engine.connection
        settings, known = self.app.conf, self._connection
        if known and self._checked_revision == settings.revision and known.pid == os.getpid():
            return known
        if executor_connection and settings.broker_url in (None, executor_connection.settings.broker_url):
            return executor_connection
        with no_fork(), self._lock:
            revision = settings.revision  # read first: another thread may change a setting while this one connects
            connection = self._connection_to(self.destination)
            self._connection, self._checked_revision = connection, revision
            return self._served(connection)

    def _served(self, connection: Connection) -> Connection:
        for serve in list(self.on_connect.values()):
            serve(connection)
        return connection

    def connect(self, broker: str) -> Connection:
        """Send through a broker from now on. If that cannot be reached, this raises and nothing has changed."""
        settings = self.app.conf
        broker = broker.strip()
        if not broker:
            raise ConfigurationError("The broker's URL is empty.")
        credentials.remember("broker_url", broker)
        if isinstance(settings, MigratedSettings) and urls_from_environment().get("broker_url", broker) != broker:
            raise ConfigurationError("This app's broker comes from the environment. Unset CELERY_BROKER_URL first.")
        address = address_at(self.app.main, settings, self.working_folder, broker, settings.result_backend)
        patience = settings.broker_connection_timeout
        with contextlib.closing(patiently(open_store, patience)(address)) as store:
            patiently(check_reachable, patience)(store, ())
        with no_fork(), self._lock:
            self._connection_to(self._destination_at(address))
        settings.broker_url = broker
        return self.connection

    def _connection_to(self, destination: Destination) -> Connection:
        if any(connection.pid != os.getpid() for connection in self._open.values()):
            self._close_all()  # they are those of the process that this one was forked from
        address = destination.address
        for known, connection in self._open.items():
            if known == destination or (not address.broker and _is_same_store(known.address, address)):
                return connection
        connection = self._new_connection(address)
        # Only the secret or the queues differ. Two dispatchers on one store would take each other's steps.
        for known in [known for known in self._open if _is_same_store(known.address, address)]:
            self._open.pop(known).close()
        self._open[destination] = connection
        return connection

    def _new_connection(self, address: Address) -> Connection:
        settings = self.app.conf

        def patience() -> float:
            seconds: float = settings.broker_connection_timeout
            return seconds

        tell_of_runs_left_behind(address, settings)
        store = patient_store(patiently(open_store, patience)(address), patience)
        if address.broker:
            return Connection(store, settings, BrokerWorkers(), address)
        connection = Connection(store, settings, LocalWorkers(address, settings, lambda: self.app.Task), address)
        exiting.watch(connection)
        return connection

    def _reopened(self, address: Address) -> Connection:
        """A connection to a store that sends may no longer go to."""
        if _is_same_store(address, self.address):
            return self.connection
        with no_fork(), self._lock:
            return self._served(self._connection_to(self._destination_at(address)))

    def follow_settings(self) -> None:
        """Have local workers take changed settings now. Otherwise they take them with the next send."""
        for connection in self.local_connections():
            if isinstance(connection.pool, LocalWorkers):
                connection.pool.resize()

    @property
    def eager_connection(self) -> Connection:
        from nbtasks.step import eager  # most senders never need the code that runs steps

        with no_fork(), self._lock:
            if self._eager_connection is None:
                self._eager_connection = eager.connect(self.app)
        # With a shared broker and no secret, workers get JSON, so an eager run has to as well.
        self._eager_connection.codec.json_only = not (self.app.conf.secret or self._has_embedded_store())
        return self._eager_connection

    def _has_embedded_store(self) -> bool:
        try:
            return bool(self.address.folder)
        except ConfigurationError:  # a project's tests may name memory://, which an eager run never opens
            return False

    @property
    def sending_connection(self) -> Connection:
        """The one that `delay()` goes through."""
        return self.eager_connection if self.app.conf.task_always_eager else self.connection

    def connections(self) -> Iterator[Connection]:
        """Where a run of this app may be."""
        if self._eager_connection and not self.app.conf.task_always_eager:
            yield self._eager_connection
        sending = self.sending_connection
        yield sending
        yield from (connection for connection in self.local_connections() if connection is not sending)

    def local_connections(self) -> list[Connection]:
        """Those that have local workers, whether or not sends still go through them."""
        return [each for each in list(self._open.values()) if each.pool.is_local and each.pid == os.getpid()]

    @property
    def home(self) -> str:
        """The folder of this user's embedded stores."""
        return home_of(self.app.conf, self.working_folder)

    def where_else(self, id: str) -> str:
        """Which other store of this user's has an id, and how to open it. Empty if none has."""
        if self.app.conf.broker_url and not current.is_interactive():
            return ""
        from nbtasks.runs import other_stores

        return other_stores.hint_for_id(self.home, id)

    def about_moved_runs(self) -> str:
        """For a private store with no runs: where they are, if the working folder had another name before."""
        if self.app.conf.broker_url or self.connection.store.runs(1):
            return ""
        from nbtasks.runs import other_stores

        return other_stores.hint_for_folder(self.home, self.app.main, self.working_folder)

    def finish(self) -> None:
        """Wait for the runs that its local workers have."""
        for connection in self.local_connections():
            exiting.finish(connection)

    def close(self) -> None:
        with self._lock:
            self.times_closed += 1
            self._close_all()

    def _close_all(self) -> None:
        connections, self._open, self._connection = self._open, {}, None
        with contextlib.ExitStack() as stack:  # one that fails to close leaves no other open
            for connection in connections.values():
                exiting.forget(connection)
                stack.callback(connection.close)

    # Sending

    def sender(self) -> Sender:
        self._before_send()
        if self.check_destination and not self.app.conf.task_always_eager:
            self._check_destination()
        return Sender(self.app, self.sending_connection)

    def _check_destination(self) -> None:
        if self.check_destination and not test_engine:
            self.check_destination()
            self.check_destination = None

    def send(self, canvas: Canvas[R]) -> AsyncResult[R]:
        self._before_send()
        if self.app.conf.task_always_eager:
            return self._send_eagerly(canvas, canvas.options.get("throw"))
        if self.check_destination:
            self._check_destination()
        with no_fork():
            return Sender(self.app, self.connection).send(canvas)

    def apply(self, canvas: Canvas[R], throw: bool | None) -> AsyncResult[R]:
        self._before_send()
        handle = self._send_eagerly(canvas, throw)
        reference_of(handle).applied = True
        return handle

    def _send_eagerly(self, canvas: Canvas[R], throw: bool | None) -> AsyncResult[R]:
        handle = Sender(self.app, self.eager_connection).send(canvas)
        propagates = self.app.conf.task_eager_propagates if throw is None else throw
        if propagates and not handle.successful() and not _was_ignored(handle):
            handle.get(disable_sync_subtasks=False)
        return handle

    def send_on_commit(self, canvas: Canvas[R], using: Any) -> AsyncResult[R]:
        from nbtasks.transactions.finding import open_transaction
        from nbtasks.transactions.sends import Send

        hold = open_transaction(using)
        if hold is None:
            return self.send(canvas)
        send = Send(self.sender(), canvas)
        hold(send)
        return send.handle

    # Runs

    def resume(
        self, connection: Connection, run: str, stale: bool | None, allow_failures: bool, use_current_code: bool
    ) -> Connection:
        """A run goes on in its own store, wherever sends go now. Its handle's connection may have been closed."""
        from nbtasks.runs import resuming  # it is slow to import, and a first result should not wait for that

        if connection.address and (connection.closed or connection.pid != os.getpid()):
            connection = self._reopened(connection.address)
        resuming.resume(self.app.tasks, connection, run, stale, allow_failures, use_current_code)
        return connection

    def running_task(self) -> str | None:
        request = running_request()
        return request.task if request else None

    def clear_cache(self, task: str) -> None:
        from nbtasks.step.caching import cache_space

        for connection in self.connections():
            connection.store.delete_entries(cache_space(task, current.this_notebook()))


def _was_ignored(handle: AsyncResult[Any]) -> bool:
    reference = reference_of(handle)
    return bool(reference.reader.origin(reference.record).flags & IGNORED)


def _is_same_store(one: Address, other: Address) -> bool:
    """With the same kind of workers. An embedded store has no use for a prefix."""
    if not (one.broker or other.broker):
        return one.folder == other.folder
    return one._replace(bindings=()) == other._replace(bindings=())
