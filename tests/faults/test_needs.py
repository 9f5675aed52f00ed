"""Workers' capacities under the harness's faults, beside its random canvases."""

import contextlib
import random
import signal
import threading
import time

import pytest

from nbtasks.exceptions import StoreUnavailableError, WorkerLostError
from tests.faults import audit
from tests.faults.ground import WORKERS, Ground, send
from tests.faults.harness import _inject
from tests.faults.needy_tasks import CAPACITY, needy, needy_beside_others
from tests.support import Gate, eventually

NEEDS = {"gpu": 1}, {"gpu": 1, "db": 1}, {"gpu": 2}, {"db": 1}, {"db": 1}, {"db": 2}, {"db": 3}
WAITING = 15


def keep_sending(app, rng, sent, stop):
    while not stop.wait(0.01):
        with contextlib.suppress(StoreUnavailableError):
            if sum(not handle.ready() for handle in sent[-WAITING:]) < WAITING:
                task, needs = rng.choice([needy, needy_beside_others]), rng.choice(NEEDS)
                call = app.signature(task.name, [rng.choice([0, 0.02, 0.2])], needs, needs=needs)
                sent.append(call.delay())


def survive_with_needs(kind, folder, seed, faults):
    """Returns how many steps with needs succeeded."""
    (folder / "locks").mkdir()
    with contextlib.closing(Ground(kind, folder, seed, lease=1, megabytes=32)) as ground:
        capacity = ",".join(f"{name}={amount}" for name, amount in CAPACITY.items())
        ground.environment.update(NBTASKS_WORKER_CAPACITY=capacity, NBTASKS_IMPORTS=needy.__module__)
        ground.environment.pop("CUDA_VISIBLE_DEVICES", None)
        app, store, sent, stop = ground.fleet.app(), ground.fleet.store, [], threading.Event()
        store.workers()
        sending = threading.Thread(target=keep_sending, args=(app, random.Random(seed), sent, stop))
        sending.start()
        try:
            _inject(ground, random.Random(seed), faults, 1, 0.15, time.monotonic() + 15 * faults)
        finally:
            stop.set()
            sending.join()
        ground.kill(ground.sender)

        def is_calm():
            ground.staff(sending=False)
            with contextlib.suppress(StoreUnavailableError):
                listed = {worker.details["pid"]: worker.details["in_use"] for worker in store.workers()}
                return listed == {worker.pid: {} for worker in ground.workers} and not store.runs(1, owner="")

        eventually(is_calm, 120)
        results = [handle.get(60, propagate=False) for handle in sent]
        assert all(isinstance(result, int | WorkerLostError) for result in results)

        gate = Gate(folder / "gate")
        whole = [app.send_task("needy", [0, gate.path], CAPACITY, needs=CAPACITY) for _ in range(WORKERS)]
        gate.arrived(WORKERS)  # so each worker still has all that it had
        gate.open()
        assert len({handle.get(60) for handle in whole}) == WORKERS
        assert not list(folder.glob("exceeded-*"))

        eventually(lambda: not store.leases(expired=True))
        send(ground.workers, signal.SIGTERM)
        assert [worker.wait(60) for worker in ground.workers] == [0] * WORKERS
        assert not [log for log in ground.logs if "Traceback" in log.read_text(errors="replace")]
        assert not (left := ground.strays() + audit.left_after_expiry(ground)), left
    return sum(isinstance(result, int) for result in results)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_capacities_are_never_exceeded_and_never_leak(kind, tmp_path):
    assert survive_with_needs(kind, tmp_path, seed=1, faults=12) >= WAITING
