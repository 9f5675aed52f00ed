"""A thread that announces ready steps for callers that must never wait for RabbitMQ."""

import atexit
import logging
import os
import threading
from collections.abc import Callable
from typing import Final

from nbtasks.core.forks import fork_safe_lock

logger = logging.getLogger("nbtasks.worker")
CLOSE_TIMEOUT: Final = 1.0


class Announcer:
    """Calls `announce` after every `wake()`. Wake-ups that come during a call are merged into one more."""

    def __init__(self, announce: Callable[[], None]) -> None:
        self._announce = announce
        self._lock = fork_safe_lock()
        self._wake_up = threading.Event()
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()
        self._is_due = False
        self._is_closed = False

    def wake(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            if self._thread is None or self._pid != os.getpid():
                self._start()
            self._is_due = True
            self._wake_up.set()

    def close(self) -> None:
        """Waits briefly for a last announcement, so that steps handed back by a stopping worker start at once."""
        atexit.unregister(self.close)
        with self._lock:
            self._is_closed = True
            if self._thread is None or self._pid != os.getpid():
                return
            self._wake_up.set()
        self._thread.join(CLOSE_TIMEOUT)

    def _start(self) -> None:
        self._wake_up = threading.Event()  # in a forked child, the old one may be locked
        thread = threading.Thread(target=self._work, name="nbtasks-announcer", daemon=True)
        thread.start()
        self._thread, self._pid = thread, os.getpid()
        atexit.register(self.close)

    def _work(self) -> None:
        is_last = False
        while not is_last:
            self._wake_up.wait()
            with self._lock:
                self._wake_up.clear()
                is_due, self._is_due = self._is_due, False
                is_last = self._is_closed
            try:
                if is_due:
                    self._announce()
            except Exception:
                if not self._is_closed:  # or its connections were closed under it
                    logger.exception("Announcing steps to RabbitMQ failed, and will be tried again.")
