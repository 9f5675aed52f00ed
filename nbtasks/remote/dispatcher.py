"""The threads that serve a reserved queue, in the place of a worker.

The main one owns the held steps. Each of the others blocks on one thing (the queue, the store's mail, the system's
updates, its answers to questions) and posts what it gets to the main one's inbox.
"""

import contextlib
import functools
import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Final

from nbtasks.exceptions import StoreUnavailableError
from nbtasks.remote import reconcile
from nbtasks.remote.held import HeldSteps
from nbtasks.remote.periodic import Periodic
from nbtasks.remote.protocol import AccessError, OutageError, RemoteSystem, SystemLostError, Update
from nbtasks.remote.step import RemoteStep
from nbtasks.remote.submissions import StepKey
from nbtasks.results.connection import Connection
from nbtasks.store.records import BACKLOG_LETTER, RESERVED, Claim, ClaimRequest, lane

BATCH_SIZE: Final = 100
# All in seconds.
POLL_INTERVAL: Final = 0.25  # between checks for revocations, and the longest that a thread takes to see a close
RECOVERY_INTERVAL: Final = 2.0
RETRY_DELAY: Final = 1.0
DIAGNOSE_AFTER: Final = 3.0  # of silence from a job; the delay doubles while jobs stay silent
LONGEST_DELAY: Final = 60.0
WARNING_INTERVAL: Final = 60.0
CLOSE_TIMEOUT: Final = 5.0
LONG_LEASE: Final = 3600.0


class Dispatcher:
    """It starts when it is made, and holds at most `max_steps` at once."""

    def __init__(self, connection: Connection, queue: str, system: RemoteSystem[Any], max_steps: int) -> None:
        self.connection = connection
        self._store = connection.store
        self._system = system
        self._held = HeldSteps(connection, queue, system)
        self._max_steps = max_steps
        self._queue = queue
        self._lane = lane(connection.pool.owner, queue)
        self._lease = connection.settings.worker_lease
        if connection.pool.is_local and not system.jobs_outlive_dispatcher:
            # A cell that holds the GIL stops the heartbeat, and must not cost the running jobs. The death of this
            # process shows in its runs' owner.
            self._lease = LONG_LEASE
        self._pid = os.getpid()
        self._name_prefix = f"{queue.removeprefix(RESERVED)}-"  # shared by all dispatchers of this queue
        self._name = self._name_prefix + os.urandom(4).hex()
        self._info = _worker_info(connection.pool.owner, queue)

        # A holder that asks for more is given again what it still holds, so each batch has a holder of its own.
        self._holder_numbers = itertools.count(1)
        self._next_holder = ""
        self._claimed: dict[str, list[Claim]] = {}  # by holder, until the main thread has them
        self._holders: set[str] = set()

        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._has_room = threading.Event()
        self._closed = threading.Event()
        self._closing = threading.Lock()
        self._diagnose_delay = DIAGNOSE_AFTER
        self._diagnose_at = 0.0
        self._warn_again_at: dict[str, float] = {}  # by message
        self._periodic = [
            Periodic(POLL_INTERVAL, self._pass_on_revocations),
            Periodic(POLL_INTERVAL, self._retire_holders),
            Periodic(RECOVERY_INTERVAL, self._recover),
        ]

        self._heartbeat()
        self._store_threads = [self._start(self._work), self._start(self._claim), self._start(self._read_mail)]
        self._poll_thread = self._start(self._poll)
        self._start(self._monitor)  # never joined: it may be waiting for answers, and touches no store

    def close(self) -> None:
        """Hand back the held steps. If their jobs go on running, the next dispatcher picks them up."""
        if self._pid != os.getpid():
            return
        with self._closing:
            if not self._closed.is_set():
                self._shut_down()
            if self.connection.dispatchers.get(self._queue) is self:
                self.connection.dispatchers.pop(self._queue, None)

    def _shut_down(self) -> None:
        self._closed.set()
        self._has_room.set()
        self._inbox.put(lambda: None)
        with contextlib.suppress(StoreUnavailableError):
            self._store.post(self._name, "{}")  # wakes the thread that reads mail
            for thread in self._store_threads:
                thread.join(CLOSE_TIMEOUT)
            if not self._system.jobs_outlive_dispatcher:
                self._save_last_updates()
            reconcile.hand_back(self._store, self._store.leases(), f"{self._name}/")
            self._store.retire(self._name)
        self._poll_thread.join(CLOSE_TIMEOUT)
        self._system.close()

    def _save_last_updates(self) -> None:
        """Nobody could look them up later."""
        self._poll_thread.join(CLOSE_TIMEOUT)
        self._post_updates(self._system.last_updates())
        for _ in range(self._inbox.qsize()):
            self._try(self._inbox.get())
        self._try(self._held.save_outcomes)

    def _start(self, function: Callable[[], None]) -> threading.Thread:
        def repeat() -> None:
            while not self._closed.is_set():
                if not self._try(function):
                    self._closed.wait(RETRY_DELAY)

        thread = threading.Thread(target=repeat, name=f"nbtasks dispatcher{function.__name__}", daemon=True)
        thread.start()
        return thread

    def _try(self, function: Callable[[], object]) -> bool:
        try:
            function()
        except (StoreUnavailableError, OutageError) as error:
            self._warn(f"{error} Waiting for it.")
        except AccessError as error:
            self._warn(str(error))
        except SystemLostError as error:
            self._warn(str(error))
            threading.Thread(target=self.close, daemon=True).start()  # closing waits for this thread
        except Exception:
            if not self._closed.is_set():
                self._system.logger.exception("The dispatcher %s failed, and will try again.", self._name)
        else:
            return True
        return False

    def _warn(self, message: str) -> None:
        now = time.monotonic()
        if self._held.steps and now >= self._warn_again_at.get(message, 0):
            self._warn_again_at[message] = now + WARNING_INTERVAL
            self._system.logger.warning("%s", message)

    # The main thread

    def _work(self) -> None:
        held = self._held
        if not held.unconfirmed and self._room() > 0:
            self._has_room.set()
        timeout = POLL_INTERVAL if held.steps else RECOVERY_INTERVAL
        with contextlib.suppress(Empty):
            self._try(self._inbox.get(timeout=timeout))
            for _ in range(self._inbox.qsize()):
                self._try(self._inbox.get())
        for periodic in self._periodic:
            self._try(periodic.run_if_due)
        self._try(held.submit)
        self._try(held.save_outcomes)

    def _room(self) -> int:
        return min(self._max_steps - len(self._held.steps), self._system.room())

    def _hold(self, batches: dict[str, list[Claim]], done: threading.Event) -> None:
        try:
            for holder, claims in batches.items():
                self._held.add(holder, claims)
                self._holders.add(holder)
        finally:
            self._has_room.clear()
            done.set()

    def _pass_on_revocations(self) -> None:
        reconcile.pass_on_revocations(self._held)

    def _retire_holders(self) -> None:
        for holder in self._holders - {step.holder for step in self._held.steps.values()}:
            self._holders.discard(holder)
            self._store.retire(holder)

    def _recover(self) -> None:
        reconcile.hand_back(self._store, self._store.leases(expired=True), self._name_prefix)
        reconcile.cancel_orphans(self._held)

    def _terminate(self, run: str, numbers: list[int], signum: int | None) -> None:
        steps = [self._held.steps.get(StepKey(run, number)) for number in numbers]
        self._held.cancel([step for step in steps if step and not step.outcome], terminate=True, signum=signum)

    # The other threads

    def _post(self, function: Callable[..., None], *args: Any) -> None:
        self._inbox.put(functools.partial(function, *args))

    def _post_updates(self, updates: list[Update]) -> None:
        if updates:
            self._post(self._held.apply, updates)

    def _heartbeat(self) -> None:
        holders = [self._next_holder, *self._claimed, *self._holders]  # the order in which a holder moves
        self._store.heartbeat(self._name, self._info, [holder for holder in holders if holder], self._lease)

    def _claim(self) -> None:
        self._has_room.wait()
        if self._closed.is_set():
            return
        room = min(max(self._room(), 1), BATCH_SIZE)
        # A claim has the steps of one task, and just one of them if it has limits. A submission should have more.
        room -= self._claim_batch(room, 0 if self._claimed else 2 * POLL_INTERVAL)
        if not self._claimed:
            return
        while room > 0 and (count := self._claim_batch(room, 0)):
            room -= count
        done = threading.Event()
        self._post(self._hold, self._claimed, done)
        while not done.wait(POLL_INTERVAL):
            if self._closed.is_set():
                return
        self._claimed = {}

    def _claim_batch(self, most: int, wait: float) -> int:
        if not self._next_holder:
            self._next_holder = f"{self._name}/{next(self._holder_numbers)}"
            self._store.heartbeat(self._name, self._info, [self._next_holder], self._lease)
        claims = self._store.finish_and_claim(self._next_holder, (), ClaimRequest([self._lane], {}, most), wait)
        if claims:
            self._claimed[self._next_holder] = claims
            self._next_holder = ""
        return len(claims)

    def _read_mail(self) -> None:
        self._heartbeat()
        for text in self._store.collect(self._name, self.connection.settings.worker_lease / 5):
            if text == BACKLOG_LETTER:  # every worker gets it, and it is about steps that wait for a supervisor
                continue
            message = json.loads(text)
            if message.get("command") == "terminate":
                self._post(self._terminate, message["run"], message["steps"], message.get("signal"))

    @contextlib.contextmanager
    def _failing_without_access(self, job_ids: list[str]) -> Iterator[None]:
        """Around a call without which these jobs' steps would never end."""
        try:
            yield
        except AccessError as error:
            self._post(self._give_up, job_ids, error)
            raise

    def _give_up(self, job_ids: list[str], error: AccessError) -> None:
        for job_id in job_ids:
            self._held.give_up(self._held.by_job_id.get(job_id, ()), error)

    def _poll(self) -> None:
        job_ids = list(self._held.by_job_id)
        with self._failing_without_access(job_ids):
            self._post_updates(self._system.poll(job_ids, POLL_INTERVAL))

    def _monitor(self) -> None:
        if self._closed.wait(POLL_INTERVAL):
            return
        steps = list(self._held.steps.values())  # a copy first, as the main thread changes them
        cancelled = [step.job_id for step in steps if step.cancelled and not step.outcome]
        if cancelled:
            with self._failing_without_access(cancelled):
                self._post_updates(self._system.check_cancelled(cancelled))
        self._diagnose([step for step in steps if step.job and step.is_silent(DIAGNOSE_AFTER)])

    def _diagnose(self, silent: list[RemoteStep]) -> None:
        if not silent:
            self._diagnose_delay = DIAGNOSE_AFTER
            self._diagnose_at = 0
        elif time.monotonic() >= self._diagnose_at:
            self._diagnose_delay = min(2 * self._diagnose_delay, LONGEST_DELAY)
            self._diagnose_at = time.monotonic() + self._diagnose_delay
            self._post_updates(self._system.diagnose({step.job_id: step.job for step in silent}))


def _worker_info(owner: str, queue: str) -> str:
    """How a dispatcher appears in the store's list of workers."""
    info = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "began": time.time(),
        "owner": owner,
        "queues": [queue],
        "concurrency": 0,
        "stopping": False,
        "driver": True,  # it takes no remote control
    }
    return json.dumps(info)
