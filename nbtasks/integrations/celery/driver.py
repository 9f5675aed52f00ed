"""The threads that serve a fleet's reserved queue, in the place of a worker.

One owns the desk. The others each block on one thing (the store's lane, its mail, the backend, the workers' answers)
and pass it what they get.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Final

from nbtasks.core.plan import QUEUED
from nbtasks.exceptions import StoreUnavailableError
from nbtasks.integrations.celery import oversight
from nbtasks.integrations.celery.backend import Backend
from nbtasks.integrations.celery.broker import Broker
from nbtasks.integrations.celery.desk import Desk
from nbtasks.integrations.celery.errors import FleetUnavailableError
from nbtasks.results.connection import Connection
from nbtasks.store.records import RESERVED, Claim, ClaimRequest, Outcome, lane

logger = logging.getLogger("nbtasks.celery")
BATCH: Final = 100
GLANCE: Final = 0.25  # seconds between looks for revocations, and the longest that a thread takes to see a close
POLL: Final = 1.0  # between readings of the backend, for changes that were not heard
SWEEP: Final = 2.0
SILENCE: Final = 3.0  # before the workers are asked about a step; the pause doubles while steps stay silent
LONGEST_PAUSE: Final = 60.0
CLOSE_PATIENCE: Final = 5.0


class Rhythm:
    """Keeps a regular job to a tenth of the time, however many steps it has to look at."""

    def __init__(self, period: float, job: Callable[[], None]) -> None:
        self._period, self._job, self._due = period, job, 0.0

    def __call__(self) -> None:
        if (began := time.monotonic()) >= self._due:
            try:
                self._job()
            finally:
                self._due = time.monotonic() + max(self._period, min(10 * (time.monotonic() - began), 10))


class Driver:
    def __init__(self, connection: Connection, reserved: str, broker: Broker, backend: Backend, max_out: int) -> None:
        self.store = connection.store
        self.desk = Desk(connection, reserved, broker, backend)
        self._family = f"{reserved.removeprefix(RESERVED)}-"
        self.name = self._family + os.urandom(4).hex()
        self._lane, self._lease, self._max_out = (
            lane(connection.pool.owner, reserved),
            connection.settings.worker_lease,
            max_out,
        )
        self._pid = os.getpid()
        about = {"host": socket.gethostname(), "pid": self._pid, "began": time.time(), "owner": connection.pool.owner}
        self._info = json.dumps({**about, "queues": [reserved], "concurrency": 0, "stopping": False, "driver": True})
        # A holder that asks for more is given again what it still holds, so each batch has a holder of its own.
        self._serials = itertools.count(1)
        self._idle_holder = ""
        self._holders: set[str] = set()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._hungry, self._closed = threading.Event(), threading.Event()
        self._pause, self._ask_at = SILENCE, 0.0
        self._troubles: dict[str, float] = {}  # when each may be logged again
        self._beat()
        regular = (
            Rhythm(GLANCE, lambda: oversight.pass_on_revocations(self.desk)),
            Rhythm(GLANCE, self._retire_holders),
            Rhythm(SWEEP, lambda: oversight.sweep(self.desk, self._family)),
        )
        self._chores: tuple[Callable[[], None], ...] = (*regular, self.desk.send, self.desk.save)
        self._threads = [
            threading.Thread(target=self._repeat, args=[job], name=f"nbtasks fleet{job.__name__}", daemon=True)
            for job in (self._work, self._claim, self._listen, self._attend, self._inquire)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Hand back what is held. It goes on running on the fleet, and the ledger lets the next driver find it."""
        if self._closed.is_set() or self._pid != os.getpid():
            return
        self._closed.set()
        self._hungry.set()
        self._inbox.put(lambda: None)
        with contextlib.suppress(StoreUnavailableError):
            self.store.post(self.name, "{}")
            for thread in self._threads[:-1]:  # the last may be waiting for answers, and touches no store
                thread.join(CLOSE_PATIENCE)
            for lease in self.store.leases():
                if lease.holder.startswith(f"{self.name}/"):
                    self.store.finish_and_claim(
                        lease.holder, [Outcome(c.run, c.number, c.token, QUEUED) for c in lease.claims]
                    )
                    self.store.retire(lease.holder)
            self.store.retire(self.name)
        self.desk.broker.close()

    def _repeat(self, job: Callable[[], None]) -> None:
        while not self._closed.is_set():
            if not self._try(job):
                self._closed.wait(POLL)

    def _try(self, job: Callable[[], None]) -> bool:
        try:
            job()
        except (StoreUnavailableError, FleetUnavailableError) as error:
            if self.desk.errands and self._troubles.get(str(error), 0) <= time.monotonic():
                self._troubles[str(error)] = time.monotonic() + LONGEST_PAUSE
                logger.warning("%s Waiting for it.", error)
            return False
        except Exception:
            if not self._closed.is_set():
                logger.exception("The Celery fleet's driver failed, and will try again.")
            return False
        return True

    def _soon(self, action: Callable[..., None], *args: Any) -> None:
        self._inbox.put(functools.partial(action, *args))

    # The desk's thread

    def _work(self) -> None:
        desk = self.desk
        if len(desk.errands) < self._max_out and not desk.unsent:
            self._hungry.set()
        with contextlib.suppress(queue.Empty):
            self._try(self._inbox.get(timeout=GLANCE if desk.errands else SWEEP))
            for _ in range(self._inbox.qsize()):
                self._try(self._inbox.get())
        for chore in self._chores:
            self._try(chore)

    def _take(self, holder: str, claims: list[Claim]) -> None:
        self.desk.take(holder, claims)
        self._holders.add(holder)

    def _retire_holders(self) -> None:
        for holder in self._holders - {errand.holder for errand in self.desk.errands.values()}:
            self._holders.discard(holder)
            self.store.retire(holder)

    def _terminate(self, run: str, numbers: list[int]) -> None:
        held = [self.desk.errands.get((run, number)) for number in numbers]
        oversight.revoke(self.desk, [errand for errand in held if errand and not errand.outcome], terminate=True)

    # The others

    def _beat(self) -> None:
        self.store.heartbeat(self.name, self._info, [*filter(None, [self._idle_holder]), *self._holders], self._lease)

    def _claim(self) -> None:
        self._hungry.wait()
        if self._closed.is_set():
            return
        if not self._idle_holder:
            self._idle_holder = f"{self.name}/{next(self._serials)}"
            self.store.heartbeat(self.name, self._info, [self._idle_holder], self._lease)
        appetite = ClaimRequest([self._lane], {}, min(BATCH, self._max_out - len(self.desk.errands)))
        if claims := self.store.finish_and_claim(self._idle_holder, (), appetite, 2 * GLANCE):
            taken = threading.Event()
            self._soon(self._take, self._idle_holder, claims)
            self._soon(self._hungry.clear)
            self._soon(taken.set)
            while not (taken.wait(GLANCE) or self._closed.is_set()):
                pass
            self._idle_holder = ""

    def _attend(self) -> None:
        self._beat()
        for letter in self.store.collect(self.name, self._lease / 5):
            order = json.loads(letter)
            if order.get("command") == "terminate":
                self._soon(self._terminate, order["run"], order["steps"])

    def _listen(self) -> None:
        backend, desk = self.desk.backend, self.desk

        def poll() -> None:
            found = backend.read(list(desk.by_id))
            heard = listener.changes(0)  # these came before that reading or after it, so they alone are in order
            for name, _ in heard:
                found.pop(name, None)
            if heard or found:
                self._soon(desk.hear, [*heard, *found.items()])

        with backend.listening(desk.ledger.ending) as listener:
            now_and_then = Rhythm(POLL, poll)
            while not self._closed.is_set():
                if heard := listener.changes(GLANCE):
                    self._soon(desk.hear, heard)
                now_and_then()

    def _inquire(self) -> None:
        desk = self.desk
        if self._closed.wait(GLANCE):
            return
        errands = list(desk.errands.values())
        revoked = [errand.celery_id for errand in errands if errand.revoked and not errand.outcome]
        if revoked:
            self._soon(oversight.release_revoked, desk, revoked, oversight.running(desk.broker, desk.survey, revoked))
        silent = {errand.celery_id: errand.queue for errand in errands if errand.is_silent(SILENCE)}
        if not silent:
            self._pause, self._ask_at = SILENCE, 0
        elif time.monotonic() >= self._ask_at:
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
            self._ask_at = time.monotonic() + self._pause
            self._soon(oversight.act_on, desk, list(silent), oversight.investigate(desk.broker, silent))
