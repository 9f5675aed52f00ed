"""Random canvases under seeded faults. The seed fixes the canvases and the order of the faults, not their timing."""

import contextlib
import random
import signal
import time
from collections import Counter

from nbtasks.exceptions import StoreUnavailableError
from tests.faults import audit, capped
from tests.faults.faults import FAULTS
from tests.faults.ground import EXECUTORS, WORKERS, Ground, send
from tests.support import eventually

MOST_SLOWDOWN = 32


def survive(kind, folder, seed, *, faults, steps, lease, pause, seconds, megabytes=32, may_starve=False):
    """Inject at least `faults`, with every kind among them, over at least `steps`. Returns the faults and figures."""
    with contextlib.closing(Ground(kind, folder, seed, lease, megabytes)) as ground:
        ground.fleet.store.workers()
        injected = _inject(ground, random.Random(seed), faults, steps, pause, time.monotonic() + seconds)
        _calm_down(ground)
        figures = audit.check_runs(ground, may_starve)
        assert not (left := ground.fleet.store.leases() + ground.fleet.store.workers()), left
        assert not (left := ground.strays() + list(ground.temporary.iterdir())), left
        assert not (left := audit.left_after_expiry(ground)), left
    return injected, figures


def _steps_done(ground):
    return sum(len({number for number, _ in attempts}) for attempts in audit.traces(ground).values())


def _inject(ground, rng, faults, steps, pause, deadline):
    weights = FAULTS[ground.kind]
    injected, going_on = Counter(), {}  # each unfinished fault, with when it goes on
    wanted = rng.sample(list(weights), len(weights))  # each comes once before chance decides
    next_at, count_at, enough = 0, 0, False
    done, slowdown = 0, 1
    while going_on or not enough:
        now = time.monotonic()
        assert now < deadline, f"Time ran out after {injected} and {_steps_done(ground)} steps."
        ground.staff()
        for fault in [fault for fault, due in going_on.items() if due <= now]:
            lasts = next(fault, None)
            if lasts is None:
                del going_on[fault]
            else:
                going_on[fault] = now + lasts
        if not enough and now >= next_at and any((ground.folder / "traces").iterdir()):
            kind = wanted.pop(0) if wanted else rng.choices(list(weights), list(weights.values()))[0]
            fault = kind(ground, rng)
            lasts = next(fault, None)
            if lasts is not None:
                injected[kind.__name__.replace("_", " ")] += 1
                going_on[fault], next_at = now + lasts, time.monotonic() + rng.uniform(0, 2 * pause * slowdown)
            elif kind.__name__.replace("_", " ") not in injected:
                wanted.append(kind)
        if not wanted and injected.total() >= faults and now >= count_at:
            done_before, done = done, _steps_done(ground)
            enough, count_at = done >= steps, now + 1 + steps / 10_000
            # On a busy machine, processes can be killed faster than they start. Then faults have to come more slowly.
            slowdown = min(2 * slowdown, MOST_SLOWDOWN) if done == done_before else max(slowdown // 2, 1)
        time.sleep(0.01)
    return injected


def _calm_down(ground):
    """With no more faults, every run has to end and every dead executor's lease to go. Then the workers stop."""
    store = ground.fleet.store
    ground.kill(ground.sender)
    ground.sender.wait()

    def is_calm():
        ground.staff(sending=False)
        with contextlib.suppress(StoreUnavailableError):
            listed, leases = store.workers(), store.leases()
            staffed = len(listed) == WORKERS and [lease.expired for lease in leases] == [False] * WORKERS * EXECUTORS
            live = all(any(f'"pid": {worker.pid},' in it.info for it in listed) for worker in ground.workers)
            return staffed and live and not store.runs(1, owner="")

    try:
        eventually(is_calm, 90)
    except AssertionError as error:
        error.add_note(f"Stuck: {store.runs(5, owner='')}, {store.queues()}, {store.leases()}")
        raise
    capped.check_room(ground)
    send(ground.workers, signal.SIGTERM)
    assert [worker.wait(60) for worker in ground.workers] == [0] * WORKERS
