"""What an executor keeps for shared steps from one session to the next."""

import asyncio
import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Final

from cachetools import LRUCache

from nbtasks.codec import classes, shared
from nbtasks.core.calls import read_call
from nbtasks.core.forks import fork_safe_lock
from nbtasks.step.runner import Runner
from nbtasks.store.records import Claim
from nbtasks.tasks.files.watching import StepWatches, own_watches
from nbtasks.tasks.internals import is_async
from nbtasks.worker.sharing.step import SharedStep
from nbtasks.worker.step_setup import StepSetup

MOST_THREADS: Final = 1000
MOST_TASKS: Final = 32  # that it asks for at once
MOST_FILES: Final = 1 << 16
SWITCH_INTERVAL: Final = 0.001  # seconds; a thread in a transaction gives up the interpreter at each statement


class _ContextPool(ThreadPoolExecutor):
    """For `run_in_executor`, so that what is printed or opened there is known to be that step's."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        return super().submit(contextvars.copy_context().run, function, *args, **kwargs)


class SharedProcess:
    """Knows which tasks share, and has the threads for them."""

    def __init__(self, runner: Runner, setup: StepSetup) -> None:
        self.step_threads = ThreadPoolExecutor(MOST_THREADS, "nbtasks-step")
        self.store_thread = ThreadPoolExecutor(1, "nbtasks-store", lambda: own_watches.set(StepWatches()))
        self.has_threaded_tasks = False
        self.abandoned: list[SharedStep] = []  # kept, since collecting a coroutine would run its code
        self.step_limits: dict[str, int] = {}  # of tasks with their own `max_tasks_per_child`
        self._runner = runner
        self._setup = setup
        self._verdicts: LRUCache[tuple[str | bool | None, ...], bool] = LRUCache(256)
        self._tasks: LRUCache[str, None] = LRUCache(MOST_TASKS)
        self._is_prepared = False

    @property
    def tasks(self) -> list[str]:
        """The names of those that it has seen to share."""
        return list(self._tasks)

    def can_begin_with(self, claim: Claim) -> bool:
        """Make the process as this step's sender was. False for a step that runs alone, or that will fail there."""
        try:
            contextvars.copy_context().run(self._setup.begin_sharing)
        except Exception:
            return False
        return self.shares(claim)

    def shares(self, claim: Claim) -> bool:
        """The task that is loaded here decides: its sender may have known it only by name, or as it once was."""
        try:
            call = read_call(claim.call)
            key = claim.task, call.code, call.home, call.snapshot, call.each
            if key not in self._verdicts:
                self._verdicts[key] = contextvars.copy_context().run(self._load_and_see, claim)
        except BaseException:  # an import may raise anything
            return False
        if self._verdicts[key]:
            self._tasks[claim.task] = None
        return self._verdicts[key]

    def _load_and_see(self, claim: Claim) -> bool:
        classes.scope.set({})
        shared.sentinels.set({})
        task = self._runner.loader.load(claim.task, read_call(claim.call))
        self.has_threaded_tasks |= task.threads is True
        if task.max_tasks_per_child:
            self.step_limits[claim.task] = task.max_tasks_per_child
        return bool(task.concurrency) and (task.threads is True or is_async(task))

    @contextlib.contextmanager
    def sharing(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        if not self._is_prepared:
            self._is_prepared = True
            self._lock_blobs()
            _allow_many_sockets()
            loop.set_default_executor(_ContextPool(MOST_THREADS, "asyncio"))
        before = sys.getswitchinterval()
        sys.setswitchinterval(min(before, SWITCH_INTERVAL))
        try:
            yield
        finally:
            sys.setswitchinterval(before)

    def _lock_blobs(self) -> None:
        """The executor's cache of them is made for one thread."""
        codec, lock = self._runner.connection.codec, fork_safe_lock()
        fetch = codec.fetch

        def fetch_in_turn(digest: str) -> Any:
            with lock:
                return fetch(digest)

        codec.fetch = fetch_in_turn


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 open files, or 256 on macOS, is less than one for each step."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, MOST_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
