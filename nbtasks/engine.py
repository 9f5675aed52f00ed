"""The working part of an app: it opens the connection that the settings name, and sends and resumes through it."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from nbtasks.canvas import Canvas
from nbtasks.core import current
from nbtasks.core.forks import fork_safe_lock, no_fork
from nbtasks.local.workers import LocalWorkers
from nbtasks.results import AsyncResult, reference_of
from nbtasks.results.connection import Connection
from nbtasks.results.pools import BrokerWorkers
from nbtasks.runs import exiting
from nbtasks.runs.sender import Sender
from nbtasks.store.opening import Address, address_of, open_store, patient_store, patiently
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


class Engine:
    """`before_send` imports the tasks' modules, if any are still to be."""

    def __init__(self, app: TaskApp, before_send: Callable[[], None]) -> None:
        self.app = app
        self.working_folder = os.getcwd()
        self.is_the_notebooks = False  # its app was made by `%load_ext nbtasks`
        self.on_connect: dict[str, Callable[[Connection], None]] = {}  # by reserved queue: starts what serves it
        self._before_send = before_send
        self._lock = fork_safe_lock()
        self._connection: Connection | None = None
        self._connected_to: tuple[Address, str | None] | None = None  # with the secret, where that matters
        self._checked_revision = -1  # of the settings that the connection was checked against
        self._eager_connection: Connection | None = None

    # Connections

    @property
    def address(self) -> Address:
        return address_of(self.app.main, self.app.conf, self.working_folder)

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
            connection = self._connect()
            self._checked_revision = settings.revision
            for serve in list(self.on_connect.values()):
                serve(connection)
            return connection

    def _connect(self) -> Connection:
        settings, address = self.app.conf, self.address
        wanted = address, settings.secret if address.broker else None
        if self._connection and self._connection.pid == os.getpid() and self._connected_to == wanted:
            return self._connection
        self.close()
        patience = settings.broker_connection_timeout
        store = patient_store(patiently(open_store, patience)(address), patience)
        if address.broker:
            self._connection = Connection(store, settings, BrokerWorkers())
        else:
            self._connection = Connection(store, settings, LocalWorkers(address, settings))
            exiting.watch(self._connection)
        self._connected_to = wanted
        return self._connection

    @property
    def eager_connection(self) -> Connection:
        from nbtasks.step import eager  # most senders never need the code that runs steps

        with no_fork(), self._lock:
            if self._eager_connection is None:
                self._eager_connection = eager.connect(self.app)
        # With a shared broker and no secret, workers get JSON, so an eager run has to as well.
        self._eager_connection.codec.json_only = not (self.app.conf.secret or self.address.folder)
        return self._eager_connection

    @property
    def sending_connection(self) -> Connection:
        """The one that `delay()` goes through."""
        return self.eager_connection if self.app.conf.task_always_eager else self.connection

    def connections(self) -> Iterator[Connection]:
        """Where a run of this app may be."""
        if self._eager_connection and not self.app.conf.task_always_eager:
            yield self._eager_connection
        yield self.sending_connection

    def finish(self) -> None:
        """Wait for the runs that its local workers have."""
        if self._connection:
            exiting.finish(self._connection)

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                exiting.forget(connection)
                connection.close()

    # Sending

    def sender(self) -> Sender:
        self._before_send()
        return Sender(self.app, self.sending_connection)

    def send(self, canvas: Canvas[R]) -> AsyncResult[R]:
        self._before_send()
        if self.app.conf.task_always_eager:
            return self._send_eagerly(canvas, None)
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
        if propagates and not handle.successful():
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
        """A handle's connection may have been closed since, and another opened to the same store."""
        from nbtasks.runs import resuming  # it is slow to import, and a first result should not wait for that

        needs_workers = not (connection.pool.is_eager or connection.pool.is_local)
        if needs_workers and self.connection.store.location == connection.store.location:
            connection = self.connection
        resuming.resume(self.app.tasks, connection, run, stale, allow_failures, use_current_code)
        return connection

    def running_task(self) -> str | None:
        request = running_request()
        return request.task if request else None

    def clear_cache(self, task: str) -> None:
        from nbtasks.step.caching import cache_space

        for connection in self.connections():
            connection.store.delete_entries(cache_space(task, current.this_notebook()))
