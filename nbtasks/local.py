"""The workers that an app with no broker starts for itself. They end when its process does."""

import contextlib
import os
import subprocess
import threading
from typing import Any

from nbtasks import processes, surroundings
from nbtasks.connection import Address
from nbtasks.settings import Settings


class LocalWorkers:
    def __init__(self, address: Address, owner: str, conf: Settings) -> None:
        self.address = address
        self.owner = owner
        self.conf = conf
        self.name = f"local-{owner}"
        self.process: subprocess.Popen[bytes] | None = None
        self._known: dict[str, surroundings.Surroundings] = {}
        self._glance: tuple[Any, ...] = ()
        self._token = ""
        self._concurrency = 0
        self._lock = threading.RLock()

    @property
    def concurrency(self) -> int:
        return self.conf.worker_concurrency or processes.usable_cores()

    def surroundings_token(self) -> str:
        """Names the sender's surroundings as they are now, and makes sure that the workers have them."""
        glance = surroundings.glance(self.conf)
        with self._lock:
            if glance != self._glance:
                found = surroundings.capture(self.conf)
                token = next((token for token, known in self._known.items() if known == found), None)
                if token is None:
                    self._known[token := os.urandom(6).hex()] = found
                    self._tell("surroundings", token, found)
                self._glance, self._token = glance, token
                self.resize()
            self.keep_running()
            return self._token

    def resize(self) -> None:
        """Follow the setting `worker_concurrency`."""
        if self._concurrency != self.concurrency:
            self._concurrency = self.concurrency
            self._tell("resize", self._concurrency)

    def _tell(self, *message: Any) -> None:
        if self.process:
            processes.tell(self.process.stdin, message)

    def keep_running(self) -> None:
        """Start them, or start them again if something has killed them."""
        with self._lock:
            if not self._known or (self.process and self.process.poll() is None):
                return
            self.stop()
            self.process = processes.start("nbtasks.worker.local")
            config = processes.WorkerConfig(self.name, self.address, self.concurrency, [], self.owner)
            config.lease, config.max_tasks_per_child = self.conf.worker_lease, self.conf.worker_max_tasks_per_child
            processes.tell(self.process.stdin, (config, self._known))

    def stop(self) -> None:
        with self._lock:
            process, self.process = self.process, None
        if process:
            processes.tell(process.stdin, ("stop",))  # a forked child may be holding the pipe open
            with contextlib.suppress(OSError), process:
                pass
