"""The thread that fires a notebook's schedule. It follows its app from store to store, and ends with `app.close()`."""

import contextvars
import threading
from collections.abc import Callable

from nbtasks.engine import Engine
from nbtasks.results.connection import Connection
from nbtasks.store.opening import Address

_threads: dict[Address, "SchedulerThread"] = {}  # one for each store: a cell that is run again makes its App anew


class SchedulerThread:
    """`tick` is given a way to connect, and returns the seconds until it is to be called again."""

    def __init__(
        self,
        engine: Engine,
        tick: Callable[[Callable[[], Connection]], float],
        leave: Callable[["SchedulerThread"], None],
    ) -> None:
        self._engine = engine
        self._tick = tick
        self._leave = leave
        self._wake = threading.Event()
        self._times_closed = engine.times_closed
        self._revision = engine.app.conf.revision
        self._connection = engine.sending_connection
        self._address = engine.address

    def start(self) -> None:
        _threads[self._address] = self
        context = contextvars.copy_context()  # keeps what it logs with this cell
        threading.Thread(target=context.run, args=(self._run,), name="nbtasks beat", daemon=True).start()

    def wake(self) -> None:
        self._wake.set()

    def is_wanted(self) -> bool:
        return _threads.get(self._address) is self and self._engine.times_closed == self._times_closed

    def _run(self) -> None:
        while self.is_wanted():
            self._wake.clear()
            self._wake.wait(self._tick(self._connect))
        self._give_up_store(self._address)
        self._leave(self)

    def _connect(self) -> Connection:
        """Only after a change of settings, since asking the engine would undo an `app.close()` that has just come."""
        revision = self._engine.app.conf.revision
        if revision != self._revision:
            self._connection, address = self._engine.sending_connection, self._engine.address
            self._revision = revision
            if address != self._address:
                _threads[address] = self
                before, self._address = self._address, address
                self._give_up_store(before)
        return self._connection

    def _give_up_store(self, address: Address) -> None:
        if _threads.get(address) is self:
            del _threads[address]
