"""Tasks that check their worker's capacity with file locks, which last exactly as long as their process's step."""

import asyncio
import contextlib
import fcntl
import os
import sys
import time
from pathlib import Path

from nbtasks import shared_task
from tests.support import Gate

CAPACITY = {"gpu": 2, "db": 3}
SUPERVISOR = os.getppid()
CAP = None if "worker" in sys.argv else 20  # or a supervisor would store it for good, which the audit takes for a leak


def _lock(stack, name, how=fcntl.LOCK_EX | fcntl.LOCK_NB):
    try:
        fcntl.flock(stack.enter_context(open(f"locks/{SUPERVISOR}-{name}", "a")), how)  # noqa: SIM115
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def holding(gpu=0, db=0):
    with contextlib.ExitStack() as held:
        with contextlib.ExitStack() as searching:
            _lock(searching, "search", fcntl.LOCK_EX)
            devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu else []
            has_gpus = sum(_lock(held, f"gpu-{device}") for device in devices) == len(devices) == gpu
            missing = db
            for unit in range(CAPACITY["db"]):
                missing -= bool(missing) and _lock(held, f"db-{unit}")
        if missing or not has_gpus:
            Path(f"exceeded-{os.getpid()}").touch()
        yield


@shared_task(name="needy")
def needy(seconds, gate=None, **needs):
    with holding(**needs):
        time.sleep(seconds)
        if gate:
            Gate(gate).wait()
    return SUPERVISOR


@shared_task(name="needy_beside_others", concurrency=CAP)
async def needy_beside_others(seconds, **needs):
    with holding(**needs):
        await asyncio.sleep(seconds)
    return SUPERVISOR
