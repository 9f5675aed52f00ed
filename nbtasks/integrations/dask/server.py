"""The sender's end of the links to Dask workers: it answers their requests, and gives them orders."""

import contextlib
import logging
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import distributed

from nbtasks.integrations.dask.access import StoreAccess
from nbtasks.integrations.dask.messages import MOST_WAITING, Answer, Close, Order, Question
from nbtasks.store.contract import Store
from nbtasks.store.relay import Request, dumps, reply_to

logger = logging.getLogger("nbtasks.dask")


class Server:
    """A request for one of `methods` goes there, and any other to the store, as far as `access` allows."""

    def __init__(
        self, client: distributed.Client, name: str, store: Store, methods: Mapping[str, Callable[..., Any]]
    ) -> None:
        self.methods: dict[str, Callable[..., Any]] = {**methods, "ping": lambda: None}
        self.is_broken = False
        self._client: Any = client
        self._name = name
        self._access = StoreAccess(store)
        self._inbox: Any = distributed.Queue(name, client, MOST_WAITING)
        self._hosts: dict[str, Any] = {}  # the Dask queue of each that has been heard from
        self._pieces: dict[str, list[bytes]] = {}  # of the message that each is sending
        self._client.subscribe_topic(name, self._take_event)
        threading.Thread(target=self._read, name="nbtasks dask", daemon=True).start()

    def order(self, host: str, order: Order) -> None:
        self._send(host, order)

    def close(self) -> None:
        with self._while_connected():
            for host, queue in list(self._hosts.items()):
                self._send(host, Close())
                queue.close()
            self._client.unsubscribe_topic(self._name)
            self._inbox.put(None)  # ends `_read`

    @contextlib.contextmanager
    def _while_connected(self) -> Iterator[None]:
        """Dask raises many kinds of error when it loses the scheduler. A worker would wait for ever for the reply."""
        try:
            yield
        except Exception:
            self.is_broken = True
            logger.debug("A message did not get through the Dask scheduler.", exc_info=True)

    def _send(self, host: str, message: Answer | Order) -> None:
        with self._while_connected():
            if self._client.status == "running":
                self._hosts[host].put(dumps(message))

    def _take_event(self, event: tuple[float, list[bytes]]) -> None:
        """In the client's event loop, so these methods must not wait."""
        _, notices = event
        for data in notices:
            self._call(pickle.loads(data))

    def _read(self) -> None:
        with self._while_connected():
            for entry in self._entries():
                if entry is None:
                    break
                self._take_piece(*entry)
            self._inbox.close()

    def _entries(self) -> Iterator[Any]:
        while True:
            yield self._inbox.get()
            yield from self._inbox.get(batch=True)  # many workers must not cost a round trip each

    def _take_piece(self, host: str, piece: bytes, is_last: bool) -> None:
        if host not in self._hosts:
            self._hosts[host] = distributed.Queue(host, self._client)
        self._pieces.setdefault(host, []).append(piece)
        if not is_last:
            return
        for question in pickle.loads(b"".join(self._pieces.pop(host))):
            # A thread each, since some wait. There are never more than the cluster has running steps.
            threading.Thread(target=self._answer, args=(host, question), name="nbtasks dask", daemon=True).start()

    def _answer(self, host: str, question: Question) -> None:
        self._send(host, Answer(question.number, reply_to(question.request, self._call)))

    def _call(self, request: Request) -> Any:
        if request.method in self.methods:
            return self.methods[request.method](*request.args, **request.kwargs)
        return self._access.call(request)
