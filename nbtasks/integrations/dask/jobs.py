"""What a sender knows of the steps that are out on a Dask cluster, and the updates that follow from their news."""

import collections
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Final

from nbtasks.codec.plain_errors import plain_error
from nbtasks.core.plan import AT_MOST_ONCE, QUEUED, RAN_AGAIN
from nbtasks.exceptions import WorkerLostError
from nbtasks.integrations.dask.cluster import Cluster
from nbtasks.integrations.dask.messages import Start, Terminate
from nbtasks.remote.protocol import Ended, Failed, Pending, Reported, Running, Stopped, Update
from nbtasks.store.records import ATTEMPT, Claim, Outcome
from nbtasks.worker.supervising import losses

MOST_REMEMBERED: Final = 10_000
LATEST_START: Final = 0.4  # seconds after a cancellation, in which news of a quick step's start may still come


@dataclass(eq=False)
class JobState:
    id: str
    claim: Claim
    needs: Mapping[str, float]
    interval: float  # of its rate limit, or 0
    future: Any = None
    start: Start | None = None
    started_at: float = 0
    cancelled_at: float = 0
    computed_at: float = 0  # when Dask was first seen to have finished its task
    lost_worker: str = ""  # of an earlier start, after which Dask started it again unasked
    is_shown_running: bool = False
    reason: str = ""  # why it waits


class Jobs:
    """Any thread may use it, and no method waits. A job is in it until its last update is in `updates`."""

    def __init__(self) -> None:
        self.updates: SimpleQueue[Update] = SimpleQueue()
        self._ends: collections.deque[float] = collections.deque(maxlen=MOST_REMEMBERED)  # when the latest ended
        self._jobs: dict[str, JobState] = {}
        self._terminated: collections.deque[Terminate] = collections.deque(maxlen=MOST_REMEMBERED)
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._jobs)

    def all(self) -> list[JobState]:
        with self._lock:
            return list(self._jobs.values())

    def ended_within(self, seconds: float) -> int:
        """How many have. Earlier ones are forgotten."""
        with self._lock:
            while self._ends and self._ends[0] < time.monotonic() - seconds:
                self._ends.popleft()
            return len(self._ends)

    def get(self, job_id: str) -> JobState | None:
        return self._jobs.get(job_id)

    def add(self, job: JobState) -> None:
        with self._lock:
            self._jobs[job.id] = job

    def keep_future(self, job: JobState, future: Any) -> None:
        with self._lock:
            job.future = future
            if job.id not in self._jobs:  # it has ended already
                future.release()

    def _end(self, job: JobState, update: Update) -> None:
        """Dask forgets a task when its future is released, and so never computes it again."""
        with self._lock:
            if self._jobs.pop(job.id, None):
                if job.start and isinstance(update, Ended) and not update.outcome.started:
                    # It was killed or lost. The store would count its wait in Dask as time that it ran.
                    update.outcome.started = time.time() - (time.monotonic() - job.started_at)
                self.updates.put(update)
                if job.future:
                    job.future.release()

    # What workers say

    def may_start(self, start: Start, is_wanted: bool) -> bool:
        with self._lock:
            job = self._jobs.get(start.job_id)
            if job is None:
                return False
            if job.start or job.cancelled_at or not is_wanted:
                self.take_back(job)
                return False
            self.started(start)
            self._show_running(job)
            return True

    def started(self, start: Start) -> None:
        with self._lock:
            job = self._jobs.get(start.job_id)
            if job is None or job.start == start:
                return
            if job.start:
                job.lost_worker = job.start.worker
            job.start, job.started_at = start, time.monotonic()

    def show_started(self) -> None:
        """Now and then. Most quick steps have ended by then, and are spared that write to the store."""
        with self._lock:
            for job in self._jobs.values():
                if job.start:
                    self._show_running(job)

    def _show_running(self, job: JobState) -> None:
        if not job.is_shown_running:
            job.is_shown_running = True
            self.updates.put(Running(job.id))

    def reported(self, job_id: str, notes: Sequence[tuple[int, bytes]]) -> None:
        with self._lock:
            job = self._jobs.get(job_id)
            if job:
                self._show_running(job)  # first, or that would replace its progress
                self.updates.put(Reported(job_id, notes))

    def ended(self, start: Start, outcome: Outcome) -> None:
        with self._lock:
            self.started(start)
            job = self._jobs.get(start.job_id)
            if job is None:
                return
            if job.lost_worker:
                error = WorkerLostError(f"The process that ran {job.claim.task} {_was_lost(job.lost_worker)}.")
                outcome.flags |= RAN_AGAIN
                outcome.notes = [(ATTEMPT, plain_error(error)), *outcome.notes]
            self._ends.append(time.monotonic())
            self._end(job, Ended(job.id, outcome))

    def termination(self, job_id: str) -> Terminate | None:
        """A step may start just as it is cancelled. Like any running one, it finishes unless it is terminated."""
        with self._lock:
            return next((order for order in self._terminated if order.job_id == job_id), None)

    # What the sender decides

    def cancel(self, job_id: str, order: Terminate | None = None) -> Start | None:
        """Take the job from Dask, unless it is known to be running. Then say where."""
        with self._lock:
            job = self._jobs.get(job_id)
            if job is None:
                return None
            if job.start:
                return job.start
            if order:
                self._terminated.append(order)
            job.cancelled_at = job.cancelled_at or time.monotonic()
            if job.future:
                job.future.release()
                job.future = None
            return None

    def end_cancelled(self) -> None:
        """Those that have not turned out to be running."""
        with self._lock:
            for job in self.all():
                if job.cancelled_at and not job.start and time.monotonic() - job.cancelled_at > LATEST_START:
                    self._end(job, Stopped(job.id))

    def fail(self, job: JobState, error: Exception) -> None:
        self._end(job, Failed(job.id, error))

    def take_back(self, job: JobState) -> None:
        """From Dask, which has lost it. A step that had started follows `acks_late`, and another is queued again."""
        claim = job.claim
        with self._lock:
            outcome = Outcome(claim.run, claim.number, claim.token, QUEUED)
            if job.start:
                outcome = losses.blamed(claim, _was_lost(job.start.worker))
            self._end(job, Ended(job.id, outcome))

    def review(self, cluster: Cluster) -> None:
        """Take back the jobs of workers that are gone, and say why others wait."""
        reasons: dict[Any, str] = {}
        with self._lock:
            for job in self.all():
                if job.start:
                    if job.start.worker not in cluster.workers and job.started_at < cluster.asked_at:
                        self.take_back(job)
                    continue
                key = tuple(job.needs.items())
                if key not in reasons:
                    reasons[key] = cluster.why_unserved(job.needs)
                if reasons[key] != job.reason:
                    job.reason = reasons[key]
                    self.updates.put(Pending(job.id, job.reason))

    def abandon(self) -> None:
        """End them all. The steps wait for `resume()`, except those that must not start twice."""
        with self._lock:
            for job in self.all():
                claim = job.claim
                outcome = Outcome(claim.run, claim.number, claim.token, QUEUED)
                if job.start and claim.flags & AT_MOST_ONCE:
                    outcome = losses.blamed(claim, "was cut off with its Dask cluster")
                self._terminated.append(Terminate(job.id))
                self._end(job, Ended(job.id, outcome))


def _was_lost(worker: str) -> str:
    return f"was lost with the Dask worker {worker}"
