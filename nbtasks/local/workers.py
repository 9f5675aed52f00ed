"""The workers that an app with no broker starts for itself. They end when its process and its detached runs have."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeVar

from nbtasks.core import forks, needs
from nbtasks.core.cpus import usable_cores
from nbtasks.core.diversion import Diversion
from nbtasks.core.settings import Settings
from nbtasks.exceptions import StoreError, WorkerLostError
from nbtasks.local import environment, kernel_shutdown, processes, spawning
from nbtasks.results import owners
from nbtasks.results.pools import WorkerPool
from nbtasks.store.contract import Store
from nbtasks.store.opening import Address

T = TypeVar("T")
MOST_FAILED_STARTS: Final = 3
LOOK_EVERY: Final = 0.05


def _uninterrupted(action: Callable[[], T]) -> T:
    """Hold back a KeyboardInterrupt, which would leave half a message in the pipe, or `Popen.poll`'s lock taken."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        return action()
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: handler(*details) if held else held.append(details))
    try:
        return action()
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def _tell(process: "subprocess.Popen[bytes]", message: Any) -> None:
    with forks.no_fork():  # a child would find the pipe's buffer locked, or write its contents a second time
        _uninterrupted(lambda: processes.tell(process.stdin, message))


class LocalWorkers(WorkerPool):
    is_local = True

    def __init__(self, address: Address, conf: Settings, task_class: Callable[[], type]) -> None:
        self._task_class = task_class
        self.address = address
        self.owner = owners.new_owner()
        self.conf = conf
        self.name = f"local-{self.owner}"
        self.process: subprocess.Popen[bytes] | None = None
        self._known: dict[str, environment.SenderEnvironment] = {}
        self._summary: tuple[Any, ...] = ()
        self._token = ""
        self._size: tuple[int, needs.DeclaredCapacity] | None = None
        self._limits = (conf.worker_lease, conf.worker_max_tasks_per_child)
        self._lock = forks.fork_safe_lock()
        self._pid = os.getpid()
        self._starts = self._failed_starts = 0
        self._next_look = 0.0
        self._detached: tuple[str, Store] | None = None  # the run that was detached last, and its store
        self._diversion: Diversion | None = None

    @property
    def concurrency(self) -> int:
        if self._diversion and self._diversion.queues is None:  # only earlier runs are left for them
            return self.conf.worker_concurrency or 1
        return self.conf.worker_concurrency or usable_cores()

    @property
    def capacity(self) -> needs.DeclaredCapacity:
        return needs.declared_here(self.conf.worker_capacity)

    def admit_needs(self, wanted: Mapping[str, str]) -> None:
        if not wanted:  # finding the capacity takes time
            return
        from nbtasks.core.capacity import check_local

        check_local(wanted, self.capacity)

    def diversion(self) -> Diversion | None:
        return self._diversion

    def divert(self, diversion: Diversion | None) -> None:
        with self._lock:
            self._diversion = diversion
            self.resize()

    def environment_of(self, token: str) -> environment.SenderEnvironment:
        return self._known[token]

    def working_folder(self) -> str:
        return os.getcwd()

    def environment_token(self, folder: str | None = None) -> str:
        """Names the sender's environment as it is now, and makes sure that the workers have it."""
        folder = folder or os.getcwd()
        summary = environment.summary(self.conf, folder, self._task_class())
        with self._lock:
            if summary != self._summary:
                self.resize()  # first, since an executor waits for the environment of the step that it has claimed
                found = environment.capture(self.conf, folder, self._task_class())
                token = next((token for token, known in self._known.items() if known == found), None)
                if token is None:
                    token = os.urandom(6).hex()
                    self._tell("environment", token, found)
                    self._known[token] = found
                self._summary, self._token = summary, token
            try:
                self.keep_running()
            except StoreError:  # it is from before this send, and may have been cured since
                self.keep_running()
            return self._token

    def resize(self) -> None:
        """Follow the settings `worker_concurrency`, `worker_capacity`, `worker_lease` and the limit on tasks."""
        with self._lock:
            size = self.concurrency, self.capacity
            if size != self._size:
                self._tell("resize", *size)
                self._size = size
            limits = self.conf.worker_lease, self.conf.worker_max_tasks_per_child
            if self._limits != limits:
                self._tell("limits", *limits)
                self._limits = limits

    def start(self, run: str) -> None:
        if self.process is None:  # they were stopped, as idle, after the run was prepared
            self.keep_running()

    def _tell(self, *message: Any) -> None:
        if self.process:
            _tell(self.process, message)

    def is_running(self) -> bool:
        process = self.process
        return process is not None and _uninterrupted(process.poll) is None

    def keep_running(self) -> None:
        """Start them, or start them again if something has killed them.

        Raises the `StoreError` that stopped them, if one did. The next call starts them again.
        """
        if self._pid != os.getpid():  # to a forked child they look dead, and they are not its own
            return
        with self._lock:
            if self._known and (not self.process or time.monotonic() >= self._next_look):
                _uninterrupted(self._start_unless_running)

    def _start_unless_running(self) -> None:
        self._next_look = time.monotonic() + LOOK_EVERY
        if self.process:
            if self.process.poll() is None:
                return
            self._clear_away(self.process)
        config = processes.WorkerConfig(self.name, self.address, self.concurrency, [], self.owner)
        config.lease, config.max_tasks_per_child = self.conf.worker_lease, self.conf.worker_max_tasks_per_child
        config.capacity = self.capacity
        config.is_restart, self._starts = self._starts > 0, self._starts + 1
        with forks.no_fork():  # a child would keep the far ends of the new pipes open
            self.process = spawning.start("nbtasks.worker.local_main")
        _tell(self.process, (config, self._known))
        if self._detached:
            self.outlive_owner(*self._detached)

    def outlive_owner(self, run: str, store: Store) -> None:
        """This process may end before the supervisor has started up, so it does not leave this to the supervisor."""
        self._detached, process = (run, store), self.process
        if process and self._pid == os.getpid():
            owners.note_supervisor(self.owner, process.pid, run, store)
            kernel_shutdown.spare(process.pid)

    def _clear_away(self, dead: "subprocess.Popen[bytes]") -> None:
        """Raises if it ended for a reason that starting another at once would not cure."""
        assert dead.stdout
        with forks.no_fork():
            said = dead.stdout.read()
        self.stop()
        _, has_failed, message = said.partition(processes.STORE_ERROR)
        if has_failed:
            raise StoreError(message.decode(errors="replace"))
        self._failed_starts = 0 if processes.GREETING in said else self._failed_starts + 1
        if self._failed_starts >= MOST_FAILED_STARTS:
            self._failed_starts = 0
            raise WorkerLostError(
                f"The local workers cannot start: their process {processes.how_it_ended(dead.returncode)}, and "
                "its standard error may say why. The next send or get() tries again."
            )

    def close(self, store: Store) -> None:
        if self._detached:
            with contextlib.suppress(StoreError, WorkerLostError):  # the run then shows as interrupted
                self._revive_for_detached_runs(store)
        if self.process:
            self.stop()
            owners.note_closed(self.owner, store)

    def _revive_for_detached_runs(self, store: Store) -> None:
        if not self.is_running() and store.runs(1, owner=self.owner):
            self._next_look = 0.0
            self.keep_running()

    def stop(self) -> None:
        """Returns once they have ended, or have only detached runs left."""
        with self._lock:
            process, self.process = self.process, None
        if process is None:
            return
        assert process.stdin
        assert process.stdout
        _tell(process, ("stop",))  # a forked child may be holding the pipe open
        with contextlib.suppress(OSError):
            process.stdin.close()
        with process.stdout:
            stays = any(line.endswith(processes.STAYING) for line in process.stdout)
        if stays:
            with contextlib.suppress(RuntimeError):  # no thread starts once Python is ending, and none is needed then
                threading.Thread(target=process.wait, daemon=True).start()  # or it would be left as a zombie
        else:
            process.wait()
