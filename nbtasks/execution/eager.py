"""Running a canvas in the calling process: the same plan, store, encoding and runner as on workers."""

import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from nbtasks.canvas import Canvas
from nbtasks.client import Client, Parcel
from nbtasks.exceptions import CanvasError
from nbtasks.execution.runner import Runner
from nbtasks.forks import fork_safe_lock
from nbtasks.ids import new_id
from nbtasks.plan import QUEUED
from nbtasks.request import Attempt
from nbtasks.store.records import RESERVED, Appetite, Outcome
from nbtasks.store.sqlite import SQLiteStore

if TYPE_CHECKING:
    from nbtasks.app import App

FOREVER: Final = 1e9


def _remove(folder: str, maker: int) -> None:
    if os.getpid() == maker:  # a forked child leaves it to its parent
        shutil.rmtree(folder, ignore_errors=True)


class EagerClient(Client):
    """Its store is a temporary one, whose clock jumps ahead instead of waiting for a countdown or a retry."""

    is_eager = True

    def __init__(self, app: "App") -> None:
        folder = tempfile.mkdtemp(prefix="nbtasks-eager-")
        weakref.finalize(self, _remove, folder, os.getpid())
        self._skipped = 0.0
        self._lock = fork_safe_lock()
        super().__init__(app, SQLiteStore(Path(folder), lambda: time.time() + self._skipped))

    def prepare(
        self, canvas: Canvas[Any], run_id: str | None = None, app: "App | None" = None, **context: Any
    ) -> Parcel:
        # With a shared broker and no secret, workers get JSON, so an eager run has to as well.
        conf = self.app.conf
        self.codec.json_only = not (conf.secret or self.app.address.folder)
        run, plan = super().prepare(canvas, run_id, app, **context)
        for step in plan.steps:
            if step.queue.startswith(RESERVED):
                raise CanvasError(f"Task {step.task!r} runs elsewhere, so it cannot be part of an eager run.")
            step.interval = 0
        return Parcel(run._replace(owner=self.owner_for(run.id)), plan)

    def owner_for(self, run: str) -> str:
        """Each run has a lane of its own, so that a thread runs only the steps that it sent."""
        return f"{run}."

    def is_interrupted(self, run: Any) -> bool:
        return False

    def set_going(self, run: str) -> None:
        store, holder = self.store, f"eager/{new_id()}"
        runner, appetite = Runner(self, holder, passes=(KeyboardInterrupt,)), Appetite([self.owner_for(run)], {})
        store.heartbeat("eager", "{}", [holder], FOREVER)
        outcomes: list[Outcome] = []
        try:
            while (claims := store.trip(holder, outcomes, appetite)) or self.reader(run).info().open:
                outcomes = [_with_notes(*runner.run(claim)) for claim in claims]
                if not claims and not store.drain():
                    self._skip_ahead(run)
        except BaseException:
            store.cancel(run)
            for lease in store.leases(holder=holder):
                store.trip(holder, [Outcome(c.run, c.number, c.token, QUEUED) for c in lease.claims])
            raise
        finally:
            runner.coroutines.close()
            store.retire(holder)

    def _skip_ahead(self, run: str) -> None:
        with self._lock:
            due = [self.reader(other).record(number).due for other, number in self.store.scheduled(1)]
            self._skipped += max(due[0] - time.time() - self._skipped, 0) if due else 0.01


def _with_notes(outcome: Outcome, attempt: Attempt | None) -> Outcome:
    outcome.notes = attempt.take_notes() if attempt else ()
    return outcome
