"""A Dask worker's way to a sender."""

import contextlib
import itertools
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Final

import distributed

from nbtasks.exceptions import StoreUnavailableError
from nbtasks.integrations.dask.messages import MOST_WAITING, PIECE_SIZE, Answer, Close, Order, Question
from nbtasks.store.relay import Reply, Request, dumps

LOOK_EVERY: Final = 0.1
GATHER_FOR: Final = 0.06  # seconds; an event costs Dask about half as much as a task
LARGEST_NOTICE: Final = 2 << 10  # bytes; the scheduler keeps a topic's last thousand events


class NoAnswerError(StoreUnavailableError):
    """The wait for the sender was given up."""


class Link:
    """Make it inside a Dask task. `obey` is called with each of the sender's orders."""

    def __init__(self, worker: distributed.Worker, sender: str, name: str, obey: Callable[[Order], None]) -> None:
        self._worker = worker
        self._sender = sender
        self._name = name
        self._obey = obey
        client = distributed.get_client()
        self._theirs: Any = distributed.Queue(sender, client, MOST_WAITING)
        self._ours: Any = distributed.Queue(name, client)
        self._numbers = itertools.count()
        self._asked: dict[int, Future[Reply]] = {}
        self._outbox: SimpleQueue[Question | None] = SimpleQueue()
        self._notices: list[bytes] = []
        self._lock = threading.Lock()
        self._is_closed = False
        for work in (self._write, self._read):
            threading.Thread(target=self._until_broken, args=(work,), name="nbtasks link", daemon=True).start()

    def ask(self, request: Request, gives_up: Callable[[], bool] = lambda: False) -> Any:
        """Wait for the answer however long the sender is busy, unless `gives_up()` says otherwise."""
        number = next(self._numbers)
        answer = self._asked[number] = Future()
        self._outbox.put(Question(number, request))
        try:
            while not (self._is_closed or gives_up()):
                try:
                    reply = answer.result(LOOK_EVERY)
                except TimeoutError:
                    continue
                return reply.result()
        finally:
            del self._asked[number]
        raise NoAnswerError("The process that sent the step does not answer.")

    def tell(self, request: Request, at_once: bool) -> bool:
        """Send it without waiting, if it is small enough. Unless `at_once`, others may join it for a moment."""
        data = dumps(request)
        if len(data) > LARGEST_NOTICE:
            return False
        with self._lock:
            self._notices.append(data)
            is_first = len(self._notices) == 1
        if at_once:
            self._send_notices()
        elif is_first:
            loop = self._worker.loop
            loop.add_callback(loop.call_later, GATHER_FOR, self._send_notices)
        return True

    def _send_notices(self) -> None:
        with self._lock:
            notices, self._notices = self._notices, []
        if notices:
            self._worker.log_event(self._sender, notices)

    def close(self) -> None:
        self._is_closed = True
        self._outbox.put(None)

    def _until_broken(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(Exception):  # the scheduler is gone, or the worker is closing: Dask logs both
            work()
        self._obey(Close())

    def _write(self) -> None:
        """Questions that come up during one trip share the next."""
        while True:
            questions = [self._outbox.get()]
            questions += [self._outbox.get() for _ in range(self._outbox.qsize())]
            if None in questions:
                break
            data = dumps(questions)
            for start in range(0, len(data), PIECE_SIZE):
                is_last = start + PIECE_SIZE >= len(data)
                self._theirs.put([self._name, data[start : start + PIECE_SIZE], is_last])
            del questions, data  # they may be large, and the next may be long in coming
        self._ours.put(None)  # ends `_read`
        self._theirs.close()
        self._ours.close()

    def _read(self) -> None:
        for data in iter(self._ours.get, None):
            message = pickle.loads(data)
            if not isinstance(message, Answer):
                self._obey(message)
                continue
            answer = self._asked.get(message.number)
            if answer:
                answer.set_result(message.reply)
