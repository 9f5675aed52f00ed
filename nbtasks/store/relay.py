"""A store that another process on this machine answers for. An executor on a Dask worker has one."""

import functools
import io
import mmap
import os
import pickle
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Client, Connection
from typing import Any, Final, NamedTuple, cast

from nbtasks.exceptions import StoreUnavailableError
from nbtasks.store.contract import Store
from nbtasks.store.records import Backlog, Relay

LONGEST_SLEEP: Final = 0.2  # seconds


class Request(NamedTuple):
    """A call of one of the store's methods."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def reply_to(request: Request, answer: Callable[[Request], Any]) -> Reply:
    try:
        return Reply(answer(request))
    except Exception as error:
        return Reply(error=error.with_traceback(None))


def _as_buffer(data: Any) -> tuple[Any, ...]:
    return bytes, (bytes(data),)


def dumps(message: Any) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=5)
    pickler.dispatch_table = {memoryview: _as_buffer, mmap.mmap: _as_buffer}  # blobs are often one of these
    pickler.dump(message)
    return file.getvalue()


class RelayStore:
    """It passes on every method of the contract that it does not have itself. The other process may refuse some."""

    private = True

    def __init__(self, relay: Relay) -> None:
        self.location = relay.folder
        self.max_value_size = relay.max_value_size
        self.keep_success = relay.keep_success
        self._relay = relay
        self._idle: dict[int, list[Connection]] = {}  # by process, since a forked child must not use its parent's
        for method in Store.__abstractmethods__ - vars(RelayStore).keys():
            setattr(self, method, functools.partial(self._call, method))

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        request = dumps(Request(method, args, kwargs))
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            connection = self._take(idle)
            connection.send_bytes(request)
            reply: Reply = connection.recv()
        except (OSError, EOFError) as error:
            raise StoreUnavailableError(f"The process that relays the store does not answer: {error!r}.") from None
        idle.append(connection)  # not after an interruption, such as a soft time limit, which leaves a reply unread
        return reply.result()

    def _take(self, idle: list[Connection]) -> Connection:
        try:
            return idle.pop()
        except IndexError:
            return Client(self._relay.address, authkey=self._relay.key)

    def blob(self, digest: str) -> Any:
        """The other process keeps blobs as files, for all of its executors."""
        while True:
            path = self._call("blob", digest)
            try:
                with open(path, "rb") as file:
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            except FileNotFoundError:  # it had to make room for another, and fetches this one again
                continue

    def blobs(self, digests: Sequence[str]) -> dict[str, Any]:
        try:
            return {digest: self.blob(digest) for digest in digests[:1]}
        except KeyError:
            return {}

    # A wake-up is for one thread of the process that has the store, so none gets here.

    def listen(self, runs: Sequence[str]) -> None:
        pass

    def sleep(self, timeout: float) -> None:
        time.sleep(min(timeout, LONGEST_SLEEP))

    def waker(self) -> Callable[[], None]:
        return lambda: None

    def backlogs(self, lanes: Sequence[str]) -> list[Backlog]:
        """The other system has found room for a step's needs before the step gets here."""
        return []

    # Housekeeping is left to the processes that have the store itself.

    def drain(self) -> bool:
        return False

    def tidy(self, owner_is_gone: Callable[[str], bool]) -> bool:
        return False

    def lapsed_holds(self) -> list[str]:
        return []

    def close(self) -> None:
        for connection in self._idle.pop(os.getpid(), []):
            connection.close()


def open_relay(relay: Relay) -> Store:
    return cast(Store, RelayStore(relay))
