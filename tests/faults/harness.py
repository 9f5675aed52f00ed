"""Random canvases under seeded faults. The seed fixes the canvases and the order of the faults, not their timing."""

import contextlib
import random
import signal
import time
from collections import Counter
from typing import NamedTuple

from nbtasks.exceptions import StoreUnavailableError
from tests.faults import audit, usage
from tests.faults.faults import FAULTS
from tests.faults.ground import EXECUTORS, WORKERS, Ground, family, send
from tests.faults.limited_tasks import CAPACITY, CAPS
from tests.faults.recipes import canvas_of, pick
from tests.support import Gate, eventually

TICK = 0.03
SAMPLE_EVERY = 250  # steps
BURST_SHARE = 0.3  # of the faults come hard on the one before, while that is still being recovered from
PATIENCE = 0.3  # seconds
STUCK_AFTER = 120  # seconds


class Survival(NamedTuple):
    faults: Counter
    figures: Counter
    largest: dict


def survive(kind, folder, seed, *, faults, steps, lease, megabytes=32, may_starve=False):
    """Inject at least `faults`, with every kind among them, spread over at least `steps`."""
    with contextlib.closing(Ground(kind, folder, seed, lease, megabytes)) as ground:
        store, watch = ground.fleet.store, usage.Watch()
        store.workers()
        injected = _inject(ground, random.Random(f"{kind}{seed}"), faults, steps, watch)
        _calm_down(ground)
        figures = audit.check_runs(ground, may_starve)
        _check_room(ground)
        send(ground.workers, signal.SIGTERM)
        assert [worker.wait(60) for worker in ground.workers] == [0] * WORKERS
        assert not (left := store.leases() + store.workers()), left
        assert not (left := ground.processes() + list(ground.temporary.iterdir())), left
        assert not (left := audit.left_after_expiry(ground)), left
        if ground.redis:
            audit.check_encryption(ground)
    return Survival(injected, figures, watch.check())


def _inject(ground, rng, faults, steps, watch):
    """Faults are paced by steps and not by time, so they meet work in progress however fast the machine is."""
    weights, tail = FAULTS[ground.kind], ground.tail
    injected, going_on = Counter(), {}  # each unfinished fault, with when it goes on
    wanted = list(weights)  # each comes once before chance decides
    chosen, due_at_step, sample_at, give_up_at = None, 1, 0, 0
    last_step = last_fault = time.monotonic()
    while True:
        now, steps_before = time.monotonic(), tail.steps
        tail.catch_up()
        if tail.steps > steps_before:
            last_step = now
        assert now < last_step + STUCK_AFTER, f"No more steps begin, after {injected} and {tail.steps} steps."
        assert now < last_fault + 2 * STUCK_AFTER, f"No more faults come: {wanted} are wanted, and {going_on} go on."
        ground.staff()
        if tail.steps >= sample_at:
            watch.sample(ground.processes())
            sample_at = tail.steps + SAMPLE_EVERY
        for fault in [fault for fault, due in going_on.items() if due <= now]:
            lasts = next(fault, None)
            if lasts is None:
                del going_on[fault]
            else:
                going_on[fault] = now + lasts
        if not wanted and injected.total() >= faults and tail.steps >= steps:
            if not going_on:
                return injected
        elif tail.steps >= due_at_step:
            if now >= give_up_at:  # until then it waits for something to hit, or those that always can would crowd in
                chosen, give_up_at = rng.choice(wanted) if wanted else pick(rng, weights), now + PATIENCE
            name, fault = chosen.__name__.replace("_", " "), chosen(ground, rng)
            lasts = next(fault, None)
            if lasts is not None:
                injected[name] += 1
                going_on[fault], give_up_at, last_fault = now + lasts, 0, now
                wanted = [other for other in wanted if other is not chosen]
                if rng.random() >= BURST_SHARE:
                    due_at_step = injected.total() * steps / faults
        time.sleep(TICK)


def _calm_down(ground):
    """With no more faults, every run has to end, every dead executor's lease to go, and all room to come back."""
    store = ground.fleet.store
    ground.kill(ground.sender)
    ground.sender.wait()

    def is_calm():
        time.sleep(0.2)
        ground.staff(sending=False)
        with contextlib.suppress(StoreUnavailableError):
            in_use = {worker.details["pid"]: worker.details["in_use"] for worker in store.workers()}
            leases = store.leases()
            is_staffed = len(leases) >= WORKERS * EXECUTORS and not any(lease.expired for lease in leases)
            if is_staffed and in_use == {worker.pid: {} for worker in ground.workers} and not store.runs(1, owner=""):
                # Those of detached runs end by themselves.
                return set(ground.processes()) <= {it for worker in ground.workers for it in family(worker)}

    try:
        eventually(is_calm, 90)
    except AssertionError as error:
        error.add_note(f"Stuck: {store.runs(5, owner='')}, {store.queues()}, {store.leases()}, {store.workers()}")
        error.add_note(f"Processes: {[process.cmdline()[:5] for process in ground.processes()]}")
        raise


def _check_room(ground):
    """As many steps as each cap and each worker's capacity allow can still run at the same moment."""
    ground.fleet.app()
    at_once = CAPS | {"db_on_loop": WORKERS * CAPACITY["db"], "all_dbs": WORKERS, "everything": 1}
    for task, count in at_once.items():
        gate = Gate(ground.folder / f"gate-{task}")
        calls = [{"kind": "call", "label": f"g{number}", "task": task, "gate": gate.path} for number in range(count)]
        run = canvas_of({"kind": "group", "parts": calls}).delay()
        gate.arrived(count)
        gate.open()
        run.get(60)
