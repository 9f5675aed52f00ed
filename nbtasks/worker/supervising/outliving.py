"""Once its owner has gone, a local supervisor finishes the detached runs, and interrupts the others."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection
from typing import Final

from nbtasks.core.plan import QUEUED
from nbtasks.core.run_context import read_context
from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.results import detaching, owners
from nbtasks.store.opening import patient_store
from nbtasks.store.records import Run, is_reserved
from nbtasks.worker import lifeline
from nbtasks.worker.supervising import stopping
from nbtasks.worker.supervising.supervisor import STOP_PATIENCE, Supervisor

LOOK_EVERY: Final = 0.25  # seconds
LOOKING_SHARE: Final = 0.01  # of the time, at most, however many runs there are


def finish_detached_runs(supervisor: Supervisor, on_staying: Callable[[], None]) -> None:
    """Returns once there are none, which is mostly at once. Call it in a thread beside the supervisor's own.

    `on_staying` is called if there are any, once the other runs have stopped.
    """
    try:
        runs = _OwnersRuns(supervisor)
        with contextlib.suppress(StoreUnavailableError):  # a full store can still be read, and the next look waits
            runs.look()
        if not runs.has_detached:
            return
        supervisor.soon(_let_go_of_standard_error, supervisor)
        supervisor.soon(on_staying)
        runs.store = patient_store(supervisor.store, math.inf)
        pause = LOOK_EVERY
        while True:
            time.sleep(pause)
            began = time.thread_time()
            if not runs.look():
                return
            pause = max(LOOK_EVERY, (time.thread_time() - began) / LOOKING_SHARE)
    except StoreError:  # nothing can be run from this store, so its runs are interrupted
        return


class _OwnersRuns:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.owner = supervisor.config.owner
        self.store = patient_store(supervisor.store, STOP_PATIENCE)
        self.has_detached = False  # that are unfinished, at the last look
        self._noted_with = ""  # the run that this process's note in the store goes with
        self._interrupted: set[str] = set()

    def look(self) -> bool:
        """Says whether any detached run is unfinished. If so, it interrupts the others."""
        runs, detached = self.store.runs(-1, owner=self.owner), detaching.Detached(self.store)
        going_on = {run.id: run for run in runs if run in detached}
        for stuck in self._needing_the_owner(list(going_on.values())):
            del going_on[stuck.id]
        self.has_detached = bool(going_on)
        if not going_on:
            return False
        for run in runs:
            if run.id not in going_on:
                self._interrupt(run)
            elif not read_context(run.context).detached:
                detaching.mark(self.store, run)  # its ancestors may expire before it ends
        if self._noted_with not in going_on:
            self._noted_with = next(iter(going_on))
            owners.note_supervisor(self.owner, os.getpid(), self._noted_with, self.store)
        if self._interrupted:  # each time, as one of their steps may have been waiting in an executor's batch
            self.supervisor.soon(_kill_steps, self.supervisor, frozenset(self._interrupted))
        return True

    def _needing_the_owner(self, runs: list[Run]) -> list[Run]:
        """Those that have come to a step that runs elsewhere, which only the owner could hand over."""
        if not runs or any(lease.claims and lease.holder in self.supervisor.holders() for lease in self.store.leases()):
            return []
        if not any(map(is_reserved, self.store.queues(self.owner))):
            return []
        return [run for run in runs if self._has_reserved_step(run)]

    def _has_reserved_step(self, run: Run) -> bool:
        steps = self.store.shapes(run.id, 0, run.size).values()
        return any(step.state == QUEUED and is_reserved(step.queue) for step in steps)

    def _interrupt(self, run: Run) -> None:
        """Take it out of these workers' reach. Anyone can resume it from then on."""
        self.store.hand_over(run.id, self.owner, owners.NOBODY)
        self._interrupted.add(run.id)


def _kill_steps(supervisor: Supervisor, runs: Collection[str]) -> None:
    """They are handed back, as when the workers stop."""
    for child in supervisor.children:
        stopping.hand_back(child, supervisor.store, runs)


def _let_go_of_standard_error(supervisor: Supervisor) -> None:
    lifeline.silence(2)
    for child in supervisor.children:
        child.tell("silence")
