"""Running a canvas in the calling process: the same plan, store, encoding and runner as on workers."""

import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path
from typing import Final

from nbtasks.core.forks import fork_safe_lock
from nbtasks.core.ids import new_id
from nbtasks.core.plan import HAS_NEEDS, QUEUED, Plan
from nbtasks.exceptions import CanvasError
from nbtasks.results.connection import Connection
from nbtasks.results.pools import WorkerPool
from nbtasks.step.runner import Runner
from nbtasks.store.contract import Store
from nbtasks.store.records import ClaimRequest, Outcome, Run, is_reserved
from nbtasks.store.sqlite import SQLiteStore
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.request import Attempt

FOREVER: Final = 1e9


def _remove(folder: str, maker: int) -> None:
    if os.getpid() == maker:  # a forked child leaves it to its parent
        shutil.rmtree(folder, ignore_errors=True)


def connect(app: TaskApp) -> Connection:
    return EagerWorkers(app).connection


class EagerWorkers(WorkerPool):
    """Its store is a temporary one, whose clock jumps ahead instead of waiting for a countdown or a retry."""

    is_eager = True

    def __init__(self, app: TaskApp) -> None:
        folder = tempfile.mkdtemp(prefix="nbtasks-eager-")
        weakref.finalize(self, _remove, folder, os.getpid())
        self._app = app
        self._skipped = 0.0
        self._lock = fork_safe_lock()
        self.store = SQLiteStore(Path(folder), lambda: time.time() + self._skipped)
        self.connection = Connection(self.store, app.conf, self)

    def admit(self, plan: Plan) -> None:
        for step in plan.steps:
            if is_reserved(step.queue):
                raise CanvasError(f"Task {step.task!r} runs elsewhere, so it cannot be part of an eager run.")
            step.interval = step.cap = 0
            step.needs, step.flags = "", step.flags & ~HAS_NEEDS

    def owner_for(self, run: str) -> str:
        """Each run has a lane of its own, so that a thread runs only the steps that it sent."""
        return f"{run}."

    def is_abandoned(self, run: Run, store: Store) -> bool:
        return False

    def start(self, run: str) -> None:
        store, holder = self.store, f"eager/{new_id()}"
        runner = Runner(self._app, self.connection, holder, passes=(KeyboardInterrupt,))
        lanes = [self.owner_for(run)]
        wanted = ClaimRequest(lanes, {})
        store.heartbeat("eager", "{}", [holder], FOREVER)
        outcomes: list[Outcome] = []
        try:
            while (claims := store.finish_and_claim(holder, outcomes, wanted)) or self.connection.reader(
                run
            ).info().open:
                outcomes = [_with_notes(*runner.run(claim)) for claim in claims]
                if not claims and not store.drain() and not self._add_lanes_for_needs(run, lanes):
                    self._skip_ahead(run)
        except BaseException:
            store.cancel(run)
            for lease in store.leases(holder=holder):
                store.finish_and_claim(holder, [Outcome(c.run, c.number, c.token, QUEUED) for c in lease.claims])
            raise
        finally:
            runner.coroutines.close()
            store.retire(holder)

    def _add_lanes_for_needs(self, run: str, lanes: list[str]) -> bool:
        """Steps that were added or resumed have kept their needs, which mean nothing here. Says whether any wait."""
        backlogs = self.store.backlogs([self.owner_for(run)])
        lanes += [backlog.lane for backlog in backlogs if backlog.lane not in lanes]
        return bool(backlogs)

    def _skip_ahead(self, run: str) -> None:
        with self._lock:
            due = [self.connection.reader(other).record(number).due for other, number in self.store.scheduled(1)]
            self._skipped += max(due[0] - time.time() - self._skipped, 0) if due else 0.01


def _with_notes(outcome: Outcome, attempt: Attempt | None) -> Outcome:
    outcome.notes = attempt.take_notes() if attempt else ()
    return outcome
