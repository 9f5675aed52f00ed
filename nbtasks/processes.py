"""Talking to nbtasks' own processes over their standard input and output."""

import contextlib
import math
import os
import pickle
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from nbtasks.connection import Address

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
GREETING = b"\0nbtasks\n"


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


def usable_cores() -> int:
    """Cores that this process may use, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    groups = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            quota, period = map(int, " ".join((groups / name).read_text() for name in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
