"""joblib's backend "nbtasks": each call of a `Parallel` is one run, and each of its batches a step."""

import concurrent.futures
import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase, ThreadingBackend

from nbtasks.app import App, current_app
from nbtasks.canvas import Signature
from nbtasks.core import current
from nbtasks.core.quantities import Duration
from nbtasks.engine import engine_of
from nbtasks.exceptions import TaskRevokedError
from nbtasks.futures.functions import name_of, task_for
from nbtasks.futures.submitting import Submitter, given_options
from nbtasks.integrations.joblib_calls import Delayed, as_one_step
from nbtasks.local.workers import LocalWorkers
from nbtasks.snapshot.taking import ThreadSettings, callers_settings

LARGEST_BATCH: Final = 1000  # calls


class Batch(NamedTuple):
    calls: list[Delayed]
    callback: Callable[["Outcome"], None]


class Outcome(NamedTuple):
    """What joblib's callback is given, and passes on to `retrieve_result_callback`."""

    future: concurrent.futures.Future[Any]
    size: int


class NbtasksBackend(ParallelBackendBase):  # type: ignore[misc]
    """What `parallel_config` holds. Several `Parallel`s may be at work under it, so each gets a backend of its own."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self,
        nesting_level: int | None = None,
        *,
        app: App | None = None,
        queue: str | None = None,
        priority: int | None = None,
        time_limit: Duration | None = None,
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self.app = app or current_app()
        self.options = given_options(queue=queue, priority=priority, time_limit=time_limit)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs is 0, so nothing could run. Use -1 for all workers.")
        if n_jobs is None or n_jobs == -1:
            return max(self.count_executors(), 2)  # with 1, joblib would send nothing
        if n_jobs < 0:
            return max(self.count_executors() + 1 + n_jobs, 1)
        return n_jobs

    def count_executors(self) -> int:
        connection = engine_of(self.app).sending_connection
        diversion = connection.pool.diversion()
        if diversion and diversion.takes(self.options.get("queue", self.app.conf.task_default_queue)):
            from nbtasks.integrations.dask.workers import count_threads

            return count_threads(self.app)
        if isinstance(connection.pool, LocalWorkers):
            return connection.pool.concurrency
        return sum(int(worker.details.get("concurrency", 0)) for worker in connection.store.workers())

    def configure(self, n_jobs: int = 1, parallel: Any = None, **ignored: Any) -> int:
        if current.in_executor or engine_of(self.app).running_task():  # waiting there could deadlock the workers
            raise FallbackToBackend(ThreadingBackend(nesting_level=self.nesting_level))
        raise FallbackToBackend(NbtasksRunBackend(nesting_level=self.nesting_level, app=self.app, **self.options))


class NbtasksRunBackend(AutoBatchingMixin, NbtasksBackend):  # type: ignore[misc]
    """The backend of one `Parallel`."""

    _call: "ParallelCall | None" = None

    def configure(self, n_jobs: int = 1, parallel: Any = None, **ignored: Any) -> int:
        self.parallel = parallel
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        n_jobs = self.effective_n_jobs(self.parallel.n_jobs)
        # Otherwise the workers are the limit, and a queue that is never empty keeps them busy.
        is_limit = self.parallel.n_jobs != -1 and n_jobs != self.count_executors()
        self._call = ParallelCall(self, n_jobs if is_limit else None)

    def submit(self, func: Any, callback: Callable[[Outcome], None]) -> None:
        if self._call:
            self._call.add(Batch(func.items, callback))

    def retrieve_result_callback(self, out: Outcome) -> list[Any]:
        if out.future.cancelled():
            raise TaskRevokedError("The run of this Parallel call, or one of its steps, was cancelled.")
        value = out.future.result()
        return [value] if out.size == 1 else value

    def compute_batch_size(self) -> int:
        self._effective_batch_size: int = min(super().compute_batch_size(), LARGEST_BATCH)
        return self._effective_batch_size

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._call:
            self._call.submitter.close()
            self._call.submitter.kill_all()

    def stop_call(self) -> None:
        if self._call:
            self._call.submitter.close()
        self._call = None
        self.reset_batch_stats()


class ParallelCall:
    """Sends one call's batches. joblib hands over most of them in the thread of a callback, and not in the caller's."""

    def __init__(self, backend: NbtasksBackend, most_at_once: int | None) -> None:
        self.submitter = Submitter(backend.app, "joblib")
        self._options = backend.options
        self._nested, _ = backend.get_nested_backend()
        self._caller = threading.current_thread()
        self._context = contextvars.copy_context()
        self._context.run(callers_settings.set, ThreadSettings())
        self._lock = threading.Lock()
        self._held: deque[Batch] = deque()
        self._most_at_once = most_at_once
        self._unfinished = 0

    def add(self, batch: Batch) -> None:
        with self._lock:
            if self._unfinished == self._most_at_once:
                self._held.append(batch)
                return
            self._unfinished += 1
        self._send(batch)

    def _send(self, batch: Batch) -> None:
        """An error is the batch's outcome, since in a callback's thread nobody would see it raised."""
        future: concurrent.futures.Future[Any]
        try:
            future = self._context.copy().run(self._submit, batch.calls)
        except Exception as error:
            future = concurrent.futures.Future()
            future.set_exception(error)
        future.add_done_callback(functools.partial(self._finish, batch))

    def _submit(self, calls: list[Delayed]) -> concurrent.futures.Future[Any]:
        if not (self._caller.is_alive() or threading.main_thread().is_alive()):
            raise TaskRevokedError("The program has ended, so nobody will read the rest of this Parallel's results.")
        app, name = self.submitter.app, name_of(calls[0][0])
        step = as_one_step(calls, self._nested)
        signature = Signature(task_for(app, step.function, "joblib", name), step.args, step.kwargs, self._options)
        [future] = self.submitter.submit(name, [signature])
        return future

    def _finish(self, batch: Batch, future: concurrent.futures.Future[Any]) -> None:
        goes_on = not future.cancelled() and future.exception() is None
        with self._lock:
            following = self._held.popleft() if self._held and goes_on else None
            if goes_on and following is None:
                self._unfinished -= 1
        if following:
            self._send(following)
        batch.callback(Outcome(future, len(batch.calls)))
