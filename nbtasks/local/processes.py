"""Talking to nbtasks' own processes over their standard input and output."""

import contextlib
import pickle
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from nbtasks.core.needs import DeclaredCapacity
from nbtasks.store.opening import Address

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
GREETING = b"\0nbtasks\n"
STAYING = b"\0nbtasks stays\n"  # a local supervisor's answer to "stop", if it has detached runs
STORE_ERROR = b"\0nbtasks store error: "  # a local supervisor's last output: this, and then the message


@dataclass
class WorkerConfig:
    """The first message to a supervisor or an executor. It holds the secret, so it is never an argument."""

    name: str
    address: Address
    concurrency: int
    queues: list[str]
    owner: str = ""  # for local workers, which serve all the queues of their owner's runs
    secret: str | None = field(default=None, repr=False)
    app: str | None = None  # "module:name" of the app whose tasks it runs
    lease: float = 10.0
    max_tasks_per_child: int | None = None
    log_level: int | None = None  # None logs no steps
    is_restart: bool = False  # a supervisor of this name has died before it
    capacity: DeclaredCapacity = field(default_factory=lambda: DeclaredCapacity({}, None))

    @property
    def lanes(self) -> list[str]:
        return [self.owner] if self.owner else self.queues


def greeted(process: "subprocess.Popen[bytes]") -> bool:
    """Read up to its greeting, past whatever a `sitecustomize` prints. False if it ends before that."""
    return any(line.endswith(GREETING) for line in process.stdout or ())


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")


def tell(pipe: IO[bytes] | None, message: Any) -> None:
    """A listener that has died is noticed by whoever waits for its process."""
    with contextlib.suppress(OSError, ValueError):
        assert pipe
        pipe.write(pickle.dumps(message))
        pipe.flush()


def messages(pipe: IO[bytes] | None) -> Iterator[Any]:
    assert pipe
    with contextlib.suppress(EOFError, pickle.UnpicklingError, OSError, ValueError):
        while True:
            yield pickle.load(pipe)
