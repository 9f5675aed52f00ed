"""The harness's tasks with `concurrency=`, and the checks that their caps are never exceeded and never leak."""

import asyncio
import contextlib
import itertools
import os
import time
from collections import defaultdict

from nbtasks import group, shared_task
from nbtasks.core import plan
from tests.support import Gate

CAPS = {"on_loop": 5, "in_thread": 3, "alone": 2}


@contextlib.contextmanager
def traced(task):
    def note(change):
        claim = task.request.attempt.claim
        with open(f"capped/{os.getpid()}-{time.time() // 10}", "a") as file:
            file.write(f"{claim.run} {claim.number} {time.time()} {change}\n")

    note(1)
    yield
    note(-1)


@shared_task(name="on_loop", bind=True, concurrency=CAPS["on_loop"])
async def on_loop(self, number, gate=None):
    with traced(self):
        await (asyncio.to_thread(Gate(gate).wait) if gate else asyncio.sleep(0.03))
    return number


@shared_task(name="in_thread", bind=True, concurrency=CAPS["in_thread"], threads=True)
def in_thread(self, number, gate=None):
    with traced(self):
        Gate(gate).wait() if gate else time.sleep(0.02)
    return number


@shared_task(name="alone", bind=True, concurrency=CAPS["alone"])
def alone(self, number, gate=None):
    with traced(self):
        Gate(gate).wait() if gate else time.sleep(0.01)
    return number


def send_some(app, rng):
    name = rng.choice(list(CAPS))
    group(app.signature(name, [number]) for number in range(3 * CAPS[name])).delay()


def check_room(ground):
    """After the faults, as many steps as each cap allows can still run at the same moment."""
    app = ground.fleet.app()
    for name, cap in CAPS.items():
        gate = Gate(ground.folder / f"gate-{name}")
        run = group(app.signature(name, [number, gate.path]) for number in range(cap)).delay()
        gate.arrived(cap)
        gate.open()
        run.get(60)


def check_runs(ground, app, listed):
    """Takes its runs out of `listed`, and counts the steps that were checked.

    A step that was taken from a lost worker may have gone on there, so only those that ran once are counted.
    """
    connection, traces, changes = app._engine.connection, defaultdict(list), defaultdict(list)
    for file in (ground.folder / "capped").iterdir():
        for run, number, moment, change in map(str.split, file.read_text().splitlines()):
            traces[run, int(number)].append((float(moment), int(change)))
    for run in list(listed.values()):
        shapes = connection.store.shapes(run.id, 0, run.size)
        numbers = [number for number, shape in shapes.items() if shape.task in CAPS]
        if numbers:
            del listed[run.id]
        for record in connection.store.records(run.id, numbers):
            trace = traces[run.id, record.number]
            if record.state != plan.SUCCESS:
                assert connection.reader(run.id).summary(record).startswith("WorkerLostError") and record.losses == 2
            elif len(trace) == 2:
                changes[record.task] += trace
    for name, trace in changes.items():
        assert max(itertools.accumulate(change for _, change in sorted(trace))) <= CAPS[name], name
    return sum(map(len, changes.values())) // 2
