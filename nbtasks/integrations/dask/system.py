"""A Dask cluster as a remote system: each step becomes a Dask task."""

import itertools
import logging
import operator
import os
import pickle
import pkgutil
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from queue import Empty
from typing import Any, Final

import distributed
from dask.task_spec import Task

from nbtasks.core.plan import ALONE
from nbtasks.core.run_context import read_context
from nbtasks.exceptions import ConfigurationError, WorkerLostError
from nbtasks.integrations.dask.cluster import Cluster
from nbtasks.integrations.dask.jobs import Jobs, JobState
from nbtasks.integrations.dask.messages import Assignment, Sender, Start, Terminate, versions
from nbtasks.integrations.dask.pacing import Pacer, interval_of
from nbtasks.integrations.dask.server import Server
from nbtasks.local.environment import SenderEnvironment
from nbtasks.local.workers import LocalWorkers
from nbtasks.remote import reconcile
from nbtasks.remote.periodic import Periodic
from nbtasks.remote.protocol import Arguments, Confirm, Job, RemoteSystem, SystemLostError, Update
from nbtasks.results.connection import Connection
from nbtasks.store.records import Claim
from nbtasks.tasks.request import Attempt

ENTRY: Final = "nbtasks.integrations.dask.entry:run_step"
LEAST_BACKLOG: Final = 4  # steps
# All in seconds.
BACKLOG_TIME: Final = 1.0  # Dask is given as many steps ahead as it has finished in this time
LOOK_EVERY: Final = 0.25  # at the jobs
LATEST_OUTCOME: Final = 60.0  # after the end of its Dask task
SURVEY_EVERY: Final = 1.0  # the cluster's workers


@dataclass(frozen=True, kw_only=True)
class DaskJob(Job):
    claim: Claim
    needs: Mapping[str, float]
    interval: float


class DaskSystem(RemoteSystem[DaskJob]):
    logger = logging.getLogger("nbtasks.dask")
    jobs_outlive_dispatcher = False  # they need its store
    reports_kills = True

    def __init__(self, client: distributed.Client, app_name: str, connection: Connection, pool: LocalWorkers) -> None:
        self._client: Any = client
        self._stream = self._client.scheduler_comm  # a client that connects again has another, and has lost its tasks
        self._store = store = connection.store
        self._pool = pool
        self._sender = Sender(
            name=f"nbtasks-{os.urandom(16).hex()}",
            app=app_name,
            owner=pool.owner,
            max_value_size=store.max_value_size,
            keep_success=store.keep_success,
            max_tasks_per_child=connection.settings.worker_max_tasks_per_child,
        )
        self._jobs = jobs = Jobs()
        self._countdown = itertools.count((1 << 64) - 1, -1)
        self._pacer = Pacer()
        self._cluster = Cluster.of(client)
        self._closed = threading.Event()
        self._look = Periodic(LOOK_EVERY, self._look_at_jobs)
        self._survey = Periodic(SURVEY_EVERY, self._take_survey)
        methods: dict[str, Any] = {
            "environment": self._environment,
            "may_start": self._may_start,
            "wait_for_turn": self._wait_for_turn,
            "started": jobs.started,
            "reported": jobs.reported,
            "termination": jobs.termination,
            "ended": jobs.ended,
        }
        self._server = Server(client, self._sender.name, store, methods)
        threading.Thread(target=self._watch_cluster, name="nbtasks dask", daemon=True).start()

    @property
    def is_connected(self) -> bool:
        return self._has_scheduler() and not (self._closed.is_set() or self._server.is_broken)

    def _has_scheduler(self) -> bool:
        return bool(self._client.status == "running" and self._client.scheduler_comm is self._stream)

    def has_unfinished_runs(self) -> bool:
        if not self.is_connected:
            return False
        return any(read_context(run.context).diversion for run in self._store.runs(-1, owner=self._pool.owner))

    # Submitting

    def room(self) -> int:
        """Enough to keep the cluster busy and to make an adaptive one grow.

        The rest wait in the store, where runs take turns and limits apply. Steps that wait for Dask's resources are
        not counted, or they would keep out those that could run.
        """
        backlog = self._cluster.threads + LEAST_BACKLOG + self._jobs.ended_within(BACKLOG_TIME)
        out = sum(1 for job in self._jobs.all() if job.start or not job.needs)
        free = self._cluster.threads + backlog - out
        if free < backlog // 2:  # a submission costs the scheduler much the same, however many tasks it has
            return 0
        return free

    def new_id(self) -> str:
        """Of the tasks in one submission, Dask starts that with the greatest key first."""
        return f"{next(self._countdown):016x}{os.urandom(8).hex()}"

    def prepare(self, attempt: Attempt, arguments: Arguments) -> DaskJob:
        claim, call = attempt.claim, attempt.call
        # Dask counts a thread and the needs for each step, so none shares its executor.
        claim = claim._replace(queue=call.routed_to or claim.queue, flags=claim.flags | ALONE)
        interval = interval_of(self._store, claim)
        return DaskJob(task=claim.task, body=b"", claim=claim, needs=call.needs or {}, interval=interval)

    def submit(self, jobs: Mapping[str, DaskJob], confirm: Confirm) -> None:
        alike: dict[Any, list[JobState]] = {}
        for job_id, job in jobs.items():
            key = job.claim.priority, tuple(job.needs.items())
            alike.setdefault(key, []).append(JobState(job_id, job.claim, job.needs, job.interval))
        for batch in alike.values():
            self._submit_alike(batch)
            for state in batch:
                confirm(state.id, None)

    def _submit_alike(self, batch: list[JobState]) -> None:
        tasks = {}
        for job in batch:
            self._jobs.add(job)
            key = f"{job.claim.task}-{job.id}"
            data = pickle.dumps(Assignment(self._sender, job.id, job.claim, bool(job.interval)))
            # By name, so that the scheduler needs no nbtasks, and a worker without it only fails the task.
            tasks[key] = Task(key, operator.call, Task(None, pkgutil.resolve_name, ENTRY), versions(), data)
        first = batch[0]
        try:
            futures = self._client.get(
                tasks,
                list(tasks),
                sync=False,
                resources=dict(first.needs),
                priority=-first.claim.priority,
                fifo_timeout=0,  # or for a minute, later submissions could pass this one
            )
        except Exception as error:
            if self.is_connected:
                for job in batch:
                    self._jobs.fail(job, error)
            return  # or else `poll` is about to find the scheduler gone
        for job, future in zip(batch, futures, strict=True):
            self._jobs.keep_future(job, future)

    def cancel(self, job_ids: Sequence[str], terminate: bool) -> None:
        for job_id in job_ids:
            if terminate:
                self._terminate(Terminate(job_id))
            else:
                self._jobs.cancel(job_id)

    def send_signal(self, job_ids: Sequence[str], signum: int) -> None:
        for job_id in job_ids:
            self._terminate(Terminate(job_id, signum))

    def _terminate(self, order: Terminate) -> None:
        start = self._jobs.cancel(order.job_id, order)
        if start:
            self._server.order(start.host, order)

    # What workers ask

    def _environment(self, token: str) -> SenderEnvironment:
        """Only the settings and the receivers leave this process."""
        return self._pool.environment_of(token)._replace(folder="", path=[], environment={})

    def _may_start(self, start: Start) -> bool:
        job = self._jobs.get(start.job_id)
        return self._jobs.may_start(start, job is not None and reconcile.is_wanted(self._store, job.claim))

    def _wait_for_turn(self, job_id: str) -> bool:
        job = self._jobs.get(job_id)
        if job is None or not self._pacer.wait_for_turn(job.claim.task, job.interval):
            return False
        return reconcile.is_wanted(self._store, job.claim)

    # Updates

    def poll(self, job_ids: Sequence[str], timeout: float) -> list[Update]:
        if not self.is_connected:
            raise SystemLostError(
                "The Dask client is closed, or has lost its scheduler. Runs that need it are interrupted: "
                "connect the app to a cluster again, and resume() them."
            )
        self._look.run_if_due()
        try:
            return [self._jobs.updates.get(timeout=timeout), *self._waiting_updates()]
        except Empty:
            return []

    def _waiting_updates(self) -> list[Update]:
        updates = self._jobs.updates
        return [updates.get() for _ in range(updates.qsize())]

    def _look_at_jobs(self) -> None:
        self._jobs.show_started()
        self._jobs.end_cancelled()
        for job in self._jobs.all():
            future = job.future  # another thread may cancel the job
            if future and future.done() and self.is_connected and not job.cancelled_at:
                self._follow_future(job, future)

    def _follow_future(self, job: JobState, future: Any) -> None:
        """Outcomes come from the workers themselves, so a future matters only where there will be none."""
        if future.status == "finished":
            job.computed_at = job.computed_at or time.monotonic()
            if time.monotonic() - job.computed_at > LATEST_OUTCOME:  # the worker was retired before it could send it
                self._jobs.take_back(job)
        elif future.status == "cancelled":  # as by `client.restart()`
            self._jobs.take_back(job)
        elif future.status == "error":
            error = future.exception()
            if isinstance(error, distributed.KilledWorker):
                self._jobs.take_back(job)
            else:
                self._jobs.fail(job, _explained(error, job.claim.task))

    def _watch_cluster(self) -> None:
        while not self._closed.wait(LOOK_EVERY) and self.is_connected:
            if self._jobs:
                self._survey.run_if_due()

    def _take_survey(self) -> None:
        try:
            self._cluster = Cluster.of(self._client)
        except Exception as error:  # `poll` says so if the scheduler is gone
            self.logger.debug("The Dask scheduler did not list its workers: %r", error)
            return
        self._jobs.review(self._cluster)

    # Closing

    def last_updates(self) -> list[Update]:
        self._jobs.abandon()
        return self._waiting_updates()

    def close(self) -> None:
        self._closed.set()
        if self._has_scheduler():
            self._server.close()


def _explained(error: BaseException, task: str) -> Exception:
    """Why a Dask task failed before its step could start."""
    if isinstance(error, ConfigurationError):
        return error
    said = f"A Dask worker could not start {task}: {type(error).__name__}: {error}."
    if isinstance(error, ImportError):
        return ConfigurationError(f"{said} Install nbtasks, with its dependencies, where the workers run.")
    return WorkerLostError(said)
