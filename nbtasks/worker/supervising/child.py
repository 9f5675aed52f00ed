"""One executor, as its supervisor sees it."""

import contextlib
import hmac
import math
import queue
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from nbtasks.core.cpus import usable_cores
from nbtasks.core.needs import VISIBLE_GPUS
from nbtasks.local import processes
from nbtasks.store.contract import Store
from nbtasks.store.records import Claim
from nbtasks.worker import output
from nbtasks.worker.endings import Ending
from nbtasks.worker.journal import JournalReader, Ticket
from nbtasks.worker.launching import ExecutorProcess
from nbtasks.worker.startup import Startup

LAST_WORDS: Final = 1 << 16
THREAD_CAPS: Final = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
)


def thread_caps(concurrency: int, environment: dict[str, str]) -> dict[str, str]:
    """Each executor's share of the cores. Libraries fall back on OMP_NUM_THREADS, so a user's caps them all."""
    share = environment.get("OMP_NUM_THREADS", "").partition(",")[0]  # it may list a number for each level of nesting
    share = share or str(max(usable_cores() // concurrency, 1))
    return {name: share for name in THREAD_CAPS if name not in environment}


def hash_seed(config: processes.WorkerConfig) -> str:
    """The same for a whole fleet. A secret hides it from whoever would pick keys that collide."""
    if config.owner or not config.secret:
        return "0"
    return str(int.from_bytes(hmac.digest(config.secret.encode(), b"hash seed", "sha256")[:4]))


def ticket_of(claim: Claim) -> Ticket:
    return Ticket(claim.run, claim.number, claim.token)


class Dedication(NamedTuple):
    """What an executor is started with, for steps whose needs call for it."""

    gpus: tuple[str, ...]
    threads: int | None

    def variables(self) -> dict[str, str]:
        variables = dict.fromkeys(THREAD_CAPS, str(self.threads)) if self.threads else {}
        if self.gpus:
            variables[VISIBLE_GPUS] = ",".join(self.gpus)
        return variables


class Child:
    """What it says, and its end, arrive in `inbox` as (child, message)."""

    def __init__(
        self,
        config: processes.WorkerConfig,
        serial: int,
        environment: dict[str, str],
        inbox: "queue.SimpleQueue[Any]",
        spare: ExecutorProcess | None = None,
        dedication: Dedication | None = None,
        endings: Sequence[Ending] = (),
    ) -> None:
        self.dedication = dedication
        self.holder = f"{config.name}/{serial}"
        self.ready = False
        self.trouble = ""  # what it said of a failure that was no step's
        self.leaving = False  # asked to stop after its step
        self.is_shared = False  # it has run several steps at once, and its journal may hold a deadline
        self.rescue_at = math.inf  # when its batch has taken too long
        self.limit: tuple[float, float, Any] | None = None  # its step's deadline, time limit and ticket
        self.verdict: tuple[int, Exception] | None = None  # why it was killed: its step's state and error
        self.signalled: tuple[Ending, float] | None = None  # a step that was sent a signal, and when to kill it
        self.has_farewell = False  # it has receivers of `worker_process_shutdown`
        self._pinned = dedication.variables() if dedication else {}
        caps = thread_caps(config.concurrency, environment) | self._pinned
        self._thread_counts = {caps.get(name) or environment[name] for name in THREAD_CAPS}  # all that a step may see
        began = time.time()
        self._launched = spare or ExecutorProcess({**environment, **caps}, hash_seed(config))
        self.process = self._launched.process
        self.journal = JournalReader(self._launched.journal)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox.put(
            Startup(config, self.holder, self._launched.handles, caps, sys.path, began, bool(dedication), [*endings])
        )
        self._heard_out = threading.Event()
        for job in (self._write, self._read, self._wait):
            threading.Thread(target=job, args=(inbox,), daemon=True).start()

    def tell(self, *message: Any) -> None:
        self._outbox.put(message)

    def teach(self, token: str, sent: Any) -> None:
        """Give it a sender's environment, which must not undo its dedication."""
        self._thread_counts.update(sent.environment[name] for name in THREAD_CAPS if name in sent.environment)
        self.tell("environment", token, sent._replace(environment=sent.environment | self._pinned))

    def has_threads(self, count: int | None) -> bool:
        """Whether its thread caps are sure to be these. None asks for no particular ones."""
        return count is None or self._thread_counts == {str(count)}

    def _write(self, inbox: Any) -> None:
        """In a thread, since an executor inside C code reads nothing."""
        assert self.process.stdin
        with contextlib.suppress(OSError), self.process.stdin:
            for message in iter(self._outbox.get, None):
                processes.tell(self.process.stdin, message)

    def _read(self, inbox: Any) -> None:
        assert self.process.stdout
        with self.process.stdout:
            if processes.greeted(self.process):
                for message in processes.messages(self.process.stdout):
                    inbox.put((self, message))
        self._heard_out.set()

    def _wait(self, inbox: Any) -> None:
        self.process.wait()
        self._launched.group.kill()
        self._outbox.put(None)
        self._heard_out.wait(0.2)  # a child that it forked, and that left its group, may hold the pipe open
        inbox.put((self, ("ended",)))

    def claims(self, store: Store) -> list[Claim]:
        """The steps that it holds, as the store has them."""
        return [claim for lease in store.leases(holder=self.holder) for claim in lease.claims]

    def unread_output(self) -> str:
        """The end of what it printed and did not live to save."""
        return output.unread(self._launched.output, self.journal.output_position(), LAST_WORDS)

    def clean_up(self) -> None:
        self._launched.close()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Hold it still, so that what its journal says stays true."""
        import psutil

        process, deadline = None, time.monotonic() + 1
        with contextlib.suppress(psutil.Error):
            if self.is_alive:
                process = psutil.Process(self.process.pid)
                process.suspend()
                while process.status() == psutil.STATUS_RUNNING and time.monotonic() < deadline:
                    time.sleep(0.0005)
        try:
            yield
        finally:
            with contextlib.suppress(psutil.Error):
                if process:
                    process.resume()

    def kill(self) -> None:
        """With all its descendants, also those that have left its process group."""
        import psutil

        if not self.is_alive:
            return
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        self.process.kill()

    @property
    def is_alive(self) -> bool:
        return self.process.returncode is None

    @property
    def is_idle(self) -> bool:
        return self.ready and not self.journal.sharing() and self.journal.read().running is None

    def was_signalled_for(self, ticket: Ticket | None) -> bool:
        return self.signalled is not None and ticket_of(self.signalled[0].claim) == ticket

    def how_it_ended(self) -> str:
        return f"failed ({self.trouble})" if self.trouble else processes.how_it_ended(self.process.returncode)
