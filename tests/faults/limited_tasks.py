"""The task of random canvases again, with `concurrency=` and `needs=`, and with the means to see either exceeded.

A capacity is checked with file locks, which last exactly as long as their process's step. A cap holds across workers,
so steps note when they begin and end, and the audit adds them up.
"""

import asyncio
import contextlib
import fcntl
import os
import time
from pathlib import Path

from nbtasks import shared_task
from tests.support import Gate
from tests.support.canvas_tasks import node

CAPACITY = {"gpu": 2, "db": 3}
CAPS = {"on_loop": 5, "in_thread": 3, "alone": 2, "db_on_loop": 20}
NEEDS = {
    "one_db": {"db": 1},
    "two_dbs": {"db": 2},
    "all_dbs": {"db": 3},
    "db_on_loop": {"db": 1},
    "one_gpu": {"gpu": 1},
    "gpu_and_db": {"gpu": 1, "db": 1},
    "all_gpus": {"gpu": 2},
    "everything": CAPACITY,
}
STEP_TIME = 0.01  # long enough for steps to overlap


def _lock(stack, name, how=fcntl.LOCK_EX | fcntl.LOCK_NB):
    try:
        fcntl.flock(stack.enter_context(open(f"locks/{name}", "a")), how)  # noqa: SIM115
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _holding(task, gpu=0, db=0):
    worker = task.request.attempt.holder.rpartition("/")[0]
    with contextlib.ExitStack() as held:
        with contextlib.ExitStack() as searching:
            _lock(searching, f"{worker}-search", fcntl.LOCK_EX)
            devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu else []
            has_gpus = sum(_lock(held, f"{worker}-gpu-{device}") for device in devices) == len(devices) == gpu
            missing = db
            for unit in range(CAPACITY["db"]):
                if missing and _lock(held, f"{worker}-db-{unit}"):
                    missing -= 1
        if missing or not has_gpus:
            Path(f"exceeded-{worker}-{task.name}").touch()
        yield


@contextlib.contextmanager
def _counted(task):
    def note(change):
        claim = task.request.attempt.claim
        with open(f"capped/{time.time() // 10}", "a") as file:
            file.write(f"{task.name} {claim.run} {claim.number} {claim.retries} {time.time()} {change}\n")

    note(1)
    yield
    note(-1)


@contextlib.contextmanager
def _checked(task):
    with contextlib.ExitStack() as checks:
        if task.name in NEEDS:
            checks.enter_context(_holding(task, **NEEDS[task.name]))
        if task.name in CAPS:
            checks.enter_context(_counted(task))
        yield


def _blocking(name, **options):
    def limited(self, *given, spec, log):
        with _checked(self):
            if "gate" in spec:
                Gate(spec["gate"]).wait()
            time.sleep(STEP_TIME)
        return node.__wrapped__(self, *given, spec=spec, log=log)

    return _register(name, limited, **options)


def _asynchronous(name):
    async def limited(self, *given, spec, log):
        with _checked(self):
            if "gate" in spec:
                await asyncio.to_thread(Gate(spec["gate"]).wait)
            await asyncio.sleep(STEP_TIME)
        return node.__wrapped__(self, *given, spec=spec, log=log)

    return _register(name, limited)


def _register(name, function, **options):
    function.__name__ = function.__qualname__ = name  # as it is found in this module
    return shared_task(name=name, bind=True, concurrency=CAPS.get(name), needs=NEEDS.get(name), **options)(function)


on_loop, db_on_loop = map(_asynchronous, ["on_loop", "db_on_loop"])
in_thread = _blocking("in_thread", threads=True)
alone, one_db, two_dbs, all_dbs = map(_blocking, ["alone", "one_db", "two_dbs", "all_dbs"])
one_gpu, gpu_and_db, all_gpus, everything = map(_blocking, ["one_gpu", "gpu_and_db", "all_gpus", "everything"])
