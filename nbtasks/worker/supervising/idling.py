"""`nbtasks worker --exit-when-idle`: stopping a worker once nothing is left for it to do."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Final, NamedTuple

from nbtasks.core import needs
from nbtasks.core.calls import read_call
from nbtasks.core.plan import DELAYED, HAS_NEEDS, NO_CODE, QUEUED, STARTED, THROTTLED, WAITING
from nbtasks.exceptions import StoreError, UnknownResultError
from nbtasks.store.contract import Store
from nbtasks.store.records import Run, Shape, split_lane
from nbtasks.worker.supervising.supervisor import Supervisor

logger = logging.getLogger("nbtasks.worker")
LOOK_EVERY: Final = 0.25  # seconds
LOOKING_SHARE: Final = 0.05  # of the time, at most, however many runs there are
STEPS_AT_ONCE: Final = 5000


class Offer(NamedTuple):
    """Which steps a worker can run."""

    queues: Collection[str]
    capacity: Mapping[str, float]

    def covers(self, step: Shape) -> bool:
        if step.queue not in self.queues:
            return False
        return not (step.flags & HAS_NEEDS and needs.lacking(read_call(step.call).needs or {}, self.capacity))


def stop_when_idle(supervisor: Supervisor, seconds: float, stop: Callable[[], None]) -> None:
    """Have `stop` called once it has run no step for so long, and none is on its way to its queues."""
    threading.Thread(target=_watch, args=(supervisor, seconds, stop), daemon=True).start()


def _watch(supervisor: Supervisor, seconds: float, stop: Callable[[], None]) -> None:
    last_batches: list[object] = []
    busy_at, pause = time.monotonic(), LOOK_EVERY
    while True:
        time.sleep(pause)
        if supervisor.stopping:
            return
        began, pause = time.monotonic(), LOOK_EVERY
        before, last_batches = last_batches, _last_batches(supervisor)
        try:
            if last_batches != before or _holds_steps(supervisor):
                busy_at = began
            elif began - busy_at >= seconds:
                if not _expects_steps(supervisor.store, Offer(supervisor.config.queues, supervisor.granter().capacity)):
                    logger.info("Idle for %g s, and no step is on its way.", seconds)
                    stop()
                    return
                pause = max(LOOK_EVERY, (time.monotonic() - began) / LOOKING_SHARE)
        except StoreError:  # with the store away, nothing is known of what waits in it
            busy_at = time.monotonic()


def _last_batches(supervisor: Supervisor) -> list[object]:
    """These change with every step, also with one that came and went between two looks."""
    answer: queue.SimpleQueue[list[object]] = queue.SimpleQueue()

    def read_journals() -> None:
        answer.put([(child.journal.batches_begun(), child.journal.read()) for child in supervisor.children])

    supervisor.soon(read_journals)
    return answer.get()


def _holds_steps(supervisor: Supervisor) -> bool:
    holders = supervisor.holders()
    return any(lease.claims and lease.holder in holders for lease in supervisor.store.leases())


def _has_queued_steps(store: Store, ours: Offer) -> bool:
    backlogs = store.backlogs(list(ours.queues))
    if not backlogs:
        return not store.queues().keys().isdisjoint(ours.queues)
    wanted = [needs.from_text(split_lane(backlog.lane)[1]) for backlog in backlogs]
    return any(not needs.lacking(amounts, ours.capacity) for amounts in wanted)


def _expects_steps(store: Store, ours: Offer) -> bool:
    if _has_queued_steps(store, ours):
        return True
    offers = [Offer(it.details.get("queues", ()), it.details.get("capacity", {})) for it in store.workers()]
    for run in store.runs(-1, owner=""):
        with contextlib.suppress(UnknownResultError):
            if _will_need(store, run, ours, offers):
                return True
    return False


def _will_need(store: Store, run: Run, ours: Offer, offers: Sequence[Offer]) -> bool:
    """Whether it has a step for this worker that waits only for a time, or for steps that some worker will run."""
    has_waiting_step = is_moving = False
    for first in range(0, run.size, STEPS_AT_ONCE):
        for step in store.shapes(run.id, first, first + STEPS_AT_ONCE).values():
            is_ours, is_ready = ours.covers(step), step.state in (DELAYED, THROTTLED, QUEUED)
            if is_ours and step.state == WAITING and not step.flags & NO_CODE:
                has_waiting_step = True
            if step.state == STARTED or (is_ready and any(offer.covers(step) for offer in offers)):
                is_moving = True
            if (is_ours and is_ready) or (has_waiting_step and is_moving):
                return True
    # A run that changed while it was being read may have been seen between two of its steps.
    latest = store.run(run.id)
    return has_waiting_step and latest is not None and latest.events != run.events
