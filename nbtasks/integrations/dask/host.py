"""One sender's supervisor and executors on a Dask worker.

A step changes its process (modules, settings, standard output) and may have to be killed, so it cannot run in a thread
of a worker that has other steps and other people's tasks. It runs in an executor like any other, and the Dask task only
waits for it. The executors' store is a relay to this process, which answers what concerns claims and blobs itself, and
asks the sender for the rest.
"""

import contextlib
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Final

import distributed

from nbtasks.integrations.dask.blobs import BlobFiles
from nbtasks.integrations.dask.claims import Claims, StepInHand
from nbtasks.integrations.dask.link import Link, NoAnswerError
from nbtasks.integrations.dask.messages import Order, Sender, Terminate
from nbtasks.local.environment import SenderEnvironment
from nbtasks.local.processes import WorkerConfig
from nbtasks.store.opening import DEFAULT_PREFIX, Address
from nbtasks.store.records import Claim, Lease, Relay
from nbtasks.store.relay import Request, dumps, reply_to
from nbtasks.worker.supervising.supervisor import Supervisor

# All in seconds.
WATCH_EVERY: Final = 0.5
ASK_EVERY: Final = 60.0  # while there are no steps, whether the sender is still there
LONGEST_SILENCE: Final = 60.0  # of a sender that is asked that


def is_closing(worker: distributed.Worker) -> bool:
    return worker.status in (distributed.Status.closing, distributed.Status.closed, distributed.Status.failed)


class Host:
    """Make it inside a Dask task. It closes with the worker, when the sender says so, or once the sender is gone."""

    def __init__(self, worker: distributed.Worker, sender: Sender) -> None:
        self.name = f"dask-{socket.gethostname()}-{os.urandom(4).hex()}"
        self.worker = worker
        self.closed = threading.Event()
        self.claims = Claims()
        self.durations: dict[str, float] = {}  # of each task's last step here
        self._lock = threading.Lock()
        self._environments: set[str] = set()
        self._executors = 1
        self._has_stopped = False
        self._folder = tempfile.mkdtemp(prefix="nbtasks-", dir=worker.local_directory)
        self._blobs = BlobFiles(self._folder, lambda *place: self.link.ask(Request("piece", place, {})))
        key = os.urandom(32)
        self._listener = Listener(backlog=128, authkey=key)
        relay = Relay(self._listener.address, key, self._folder, sender.max_value_size, sender.keep_success)
        address = Address(sender.app, None, None, DEFAULT_PREFIX, None, relay=relay)
        config = WorkerConfig(self.name, address, self._executors, [], sender.owner)
        config.max_tasks_per_child = sender.max_tasks_per_child
        self._supervisor = Supervisor(config)
        self.link = Link(worker, sender.name, self.name, self._obey)
        for work in (self._accept, self._supervise, self._watch):
            threading.Thread(target=work, name="nbtasks host", daemon=True).start()

    # Steps

    def knows(self, token: str) -> bool:
        return token in self._environments

    def learn(self, token: str, sent: SenderEnvironment) -> None:
        """The settings and receivers are the sender's. The folder, the path and the variables are this worker's."""
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        environment = sent._replace(folder=os.getcwd(), path=path, environment=dict(os.environ))
        self._supervisor.soon(self._supervisor.learn, token, environment)
        self._environments.add(token)

    def start(self, step: StepInHand) -> None:
        """Executors are started as they are needed, so there are never more than the worker has threads."""
        with self._lock:
            self.claims.add(step)
            if len(self.claims) > self._executors:
                self._executors = len(self.claims)
                self._supervisor.soon(self._supervisor.resize, self._executors)

    def terminate(self, step: StepInHand, signum: int | None) -> None:
        """Repeat it until the step has ended: one that is claimed and not yet started is not killed by the first."""
        if not self.claims.withdraw(step):
            self._supervisor.soon(self._supervisor.terminate, step.claim.run, {step.claim.number}, signum)

    def _obey(self, order: Order) -> None:
        if not isinstance(order, Terminate):
            self.closed.set()
            return
        step = self.claims.of_job(order.job_id)
        if step:
            self.terminate(step, order.signum)

    # Its life

    def _supervise(self) -> None:
        try:
            self._supervisor.run()
        finally:
            self.closed.set()
            self.link.close()
            self._stop_listening()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self) -> None:
        ask_at = time.monotonic() + ASK_EVERY
        while not self.closed.wait(WATCH_EVERY) and not is_closing(self.worker):
            if time.monotonic() >= ask_at and not self.claims:
                if not self._sender_is_there():
                    break
                ask_at = time.monotonic() + ASK_EVERY
        self.closed.set()
        self._supervisor.soon(self._supervisor.stop, True)

    def _sender_is_there(self) -> bool:
        deadline = time.monotonic() + LONGEST_SILENCE

        def gives_up() -> bool:
            return time.monotonic() > deadline or self.closed.is_set() or is_closing(self.worker)

        try:
            self.link.ask(Request("ping", (), {}), gives_up)
        except NoAnswerError:
            return bool(self.claims)
        return True

    # The executors' store

    def _accept(self) -> None:
        while True:
            try:
                connection = self._listener.accept()
            except (OSError, EOFError, AuthenticationError):  # one was killed as it connected, or this is the end
                if self._has_stopped:
                    return
                continue
            threading.Thread(target=self._serve, args=(connection,), name="nbtasks relay", daemon=True).start()

    def _stop_listening(self) -> None:
        """Closing a socket does not wake the thread that waits on it. A connection does."""
        self._has_stopped = True
        self._supervisor.store.close()
        with contextlib.suppress(OSError):
            Client(self._listener.address).close()
        self._listener.close()

    def _serve(self, connection: Connection) -> None:
        with connection, contextlib.suppress(OSError, EOFError):
            while True:
                connection.send_bytes(dumps(reply_to(connection.recv(), self._answer)))

    def _is_ours(self, name: str) -> bool:
        return name.partition("/")[0] == self.name

    def _answer(self, request: Request) -> Any:
        match request:
            case Request("finish_and_claim", (holder, *_)) if self._is_ours(holder):
                claims = self.claims.finish_and_claim(*request.args, **request.kwargs)
                return [claim for claim in claims if self._passes_rate_limit(claim)]
            case Request("heartbeat", (name, *_)) if self._is_ours(name):
                return None  # the sender's dispatcher holds the steps, and Dask watches the worker
            case Request("retire", (name,)) if self._is_ours(name):
                return self.claims.retire(name)
            case Request("leases", (), {"holder": holder}) if self._is_ours(holder):
                return [self.claims.lease(holder)]
            case Request("leases", (), {"expired": True}):
                return list[Lease]()
            case Request("collect", (box, timeout)) if self._is_ours(box):
                return self._collect_nothing(timeout)
            case Request("report", (run, number, token, notes)):
                return self._report(self.claims.find(run, number, token), notes)
            case Request("blob", (digest,)):
                return self._blobs.path(digest)
            case Request("put_blobs", (_, _, blobs)):
                self._keep(blobs)
        return self.link.ask(request)

    def _passes_rate_limit(self, claim: Claim) -> bool:
        """Asked only once an executor is ready, since starting one takes time."""
        step = self.claims.find(claim.run, claim.number, claim.token)
        if step and step.has_rate_limit and not self.link.ask(Request("wait_for_turn", (step.job_id,), {})):
            self.claims.hand_back(step)
            return False
        return True

    def _collect_nothing(self, timeout: float) -> list[str]:
        """Orders come through the link, and not as mail."""
        if self.closed.wait(timeout):
            raise NoAnswerError("The worker is closing.")
        return []

    def _report(self, step: StepInHand | None, notes: list[tuple[int, bytes]]) -> None:
        if step:
            self.link.ask(Request("reported", (step.job_id, notes), {}))

    def _keep(self, blobs: dict[str, bytes | None]) -> None:
        for digest, data in blobs.items():
            if data:
                self._blobs.add(digest, data)
