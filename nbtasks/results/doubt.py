"""Runs in doubt: sends on commit whose sender was lost before it could tell the store how the commit went."""

import logging
from typing import Final

from nbtasks.core.ids import new_id
from nbtasks.exceptions import NotSentError, UnknownResultError
from nbtasks.store.contract import Store
from nbtasks.store.records import HELD, Run

logger = logging.getLogger("nbtasks.worker")
REPORTS: Final = "reports of runs in doubt"  # by run: which worker has logged it
ADVICE: Final = (
    "It was waiting for a database's commit, and its sender has not said how that went. Nothing of it has run. "
    "If the data was committed, resume() sends it; if not, revoke() discards it."
)


def refuse_if_held(run: Run) -> None:
    """Stopping one step could start those that follow it."""
    if run.status == HELD:
        raise NotSentError(
            f"Run {run.id} waits for a commit or is in doubt, so its steps cannot be stopped one by one. "
            "Revoke the whole run, or wait until it has been sent."
        )


class Reporter:
    """Logs each run that is in doubt, unless another worker has."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._mark = new_id().encode()
        self._seen: set[str] = set()

    def report(self) -> None:
        lapsed = self._store.lapsed_holds()
        self._seen.intersection_update(lapsed)
        for run in lapsed:
            if run not in self._seen:
                self._report(run)
                self._seen.add(run)

    def _report(self, run_id: str) -> None:
        run = self._store.run(run_id)
        try:
            is_first = self._store.swap_entry(REPORTS, run_id, None, self._mark, run=run_id)
        except UnknownResultError:
            return
        if run and is_first:
            logger.warning(
                "Run %s (%r) is in doubt: its sender was lost around a database's commit. If the data was committed, "
                "send it with `nbtasks resume %s`; if not, discard it with `nbtasks control revoke %s`.",
                run.id,
                run.name,
                run.id,
                run.id,
            )
