"""A second remote system, as small as one can be: steps run in a pool of threads."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor

from nbtasks.core.routing import Route
from nbtasks.remote.protocol import Failed, Job, RemoteSystem, Running, Stopped, Succeeded
from nbtasks.tasks.remote import RemoteTask


class PoolTask(RemoteTask):
    typing = False
    serializer = "json"
    acks_late = True

    def __init__(self, name, reserved_queue):
        self.name = name
        self.reserved_queue = reserved_queue

    def _route(self, options):
        return Route(self.reserved_queue, "", "", 5, "its thread pool")

    def _remote_fields(self):
        return {"pool": True}


class ThreadPool(RemoteSystem):
    """Each function is given a `progress` function first. It outlives its dispatchers, as a cluster would."""

    def __init__(self, functions, threads):
        self.functions = functions
        self.executor = ThreadPoolExecutor(threads)
        self.futures = {}
        self.updates = queue.SimpleQueue()
        self.cancellations = []  # of each: whether it was to terminate
        self.fault = None  # raised by every call while it is set

    def _reach(self):
        if self.fault:
            raise self.fault

    def prepare(self, attempt, arguments):
        return Job(task=attempt.claim.task, body=json.dumps(arguments()).encode())

    def submit(self, jobs, confirm):
        self._reach()
        for job_id, job in jobs.items():
            if job.task in self.functions:
                self.futures[job_id] = self.executor.submit(self._run, job_id, job)
                confirm(job_id, None)
            else:
                confirm(job_id, LookupError(f"The pool has no {job.task}."))

    def _run(self, job_id, job):
        def progress(current, total):
            self.updates.put(Running(job_id, "WORKING", current, total, info={"current": current}))

        args, kwargs = json.loads(job.body)
        try:
            update = Succeeded(job_id, self.functions[job.task](progress, *args, **kwargs))
        except Exception as error:
            update = Failed(job_id, error)
        self.updates.put(update)
        return update

    def poll(self, job_ids, timeout):
        self._reach()
        try:
            return [self.updates.get(timeout=timeout)]
        except queue.Empty:
            return self.look_up(job_ids)  # an earlier dispatcher may have taken a job's last update

    def look_up(self, job_ids):
        futures = [self.futures[job_id] for job_id in job_ids if job_id in self.futures]
        return [future.result() for future in futures if future.done() and not future.cancelled()]

    def cancel(self, job_ids, terminate):
        self._reach()
        for job_id in job_ids:
            if job_id in self.futures and self.futures[job_id].cancel():
                self.updates.put(Stopped(job_id))
            self.cancellations.append(terminate)
