"""Keeping a dispatcher running on whichever store an app uses."""

from collections.abc import Callable
from typing import Any

from nbtasks.core import current
from nbtasks.engine import EngineApp, engine_of
from nbtasks.remote.dispatcher import Dispatcher
from nbtasks.remote.protocol import RemoteSystem
from nbtasks.results.connection import Connection
from nbtasks.store.records import RESERVED


class Attachment:
    """From when it is made, this process serves `queue`. Another of the same name takes over from it.

    `open_system` is called for each connection that the app opens, and the system is closed with that connection.
    It returns None for one that it does not serve.
    """

    def __init__(
        self, app: EngineApp, name: str, open_system: Callable[[Connection], RemoteSystem[Any] | None], max_steps: int
    ) -> None:
        self.queue = RESERVED + name
        self._engine = engine_of(app)
        self.open_system = open_system
        self._max_steps = max_steps
        self._dispatchers: list[Dispatcher] = []  # one for each connection, as earlier ones still have runs
        if not current.in_executor:  # an executor that imports the module which makes it only needs the tasks
            connection = self._engine.connection
            self._engine.on_connect[self.queue] = self._serve
            self._serve(connection)

    def _serve(self, connection: Connection) -> None:
        if any(each.connection is connection for each in self._dispatchers):  # also one that has lost its system
            return
        serving = connection.dispatchers.get(self.queue)
        if serving:
            serving.close()
        system = self.open_system(connection)
        if system is None:
            return
        dispatcher = Dispatcher(connection, self.queue, system, self._max_steps)
        self._dispatchers = [*(each for each in self._dispatchers if not each.connection.closed), dispatcher]
        connection.dispatchers[self.queue] = dispatcher

    def close(self) -> None:
        if self._engine.on_connect.get(self.queue) == self._serve:
            del self._engine.on_connect[self.queue]
        for dispatcher in self._dispatchers:
            dispatcher.close()
