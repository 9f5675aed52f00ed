"""The steps that a Dask worker has in hand. Its supervisor and executors see them as a store's queue and leases."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from nbtasks.core.plan import QUEUED
from nbtasks.store.records import Claim, ClaimRequest, Lease, Outcome


@dataclass(eq=False)
class StepInHand:
    job_id: str
    claim: Claim
    has_rate_limit: bool
    holder: str | None = None  # the executor that has claimed it
    outcome: Future[Outcome] = field(default_factory=Future)


class Claims:
    def __init__(self) -> None:
        self._steps: dict[tuple[str, int, int], StepInHand] = {}
        self._retired: set[str] = set()
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: StepInHand) -> None:
        claim = step.claim
        with self._changed:
            self._steps[claim.run, claim.number, claim.token] = step
            self._changed.notify_all()

    def find(self, run: str, number: int, token: int) -> StepInHand | None:
        return self._steps.get((run, number, token))

    def of_job(self, job_id: str) -> StepInHand | None:
        with self._changed:
            return next((step for step in self._steps.values() if step.job_id == job_id), None)

    def withdraw(self, step: StepInHand) -> bool:
        """Hand it back, unless an executor has claimed it."""
        with self._changed:
            if step.holder:
                return False
            self.hand_back(step)
        return True

    def hand_back(self, step: StepInHand) -> None:
        """To the sender. No executor may have started it."""
        claim = step.claim
        with self._changed:
            if self._steps.pop((claim.run, claim.number, claim.token), None):
                step.outcome.set_result(Outcome(claim.run, claim.number, claim.token, QUEUED))

    # As in the store's contract

    def finish_and_claim(
        self, holder: str, outcomes: Sequence[Outcome], request: ClaimRequest | None = None, wait: float = 0
    ) -> list[Claim]:
        """One step at a time, since each has a thread of Dask's and is owed an executor."""
        with self._changed:
            for outcome in outcomes:
                self._finish(outcome)
            if request is None:
                return []
            step = self._changed.wait_for(self._unclaimed, wait)
            if step is None or holder in self._retired:  # it died while it waited
                return []
            step.holder = holder
            return [step.claim]

    def _unclaimed(self) -> StepInHand | None:
        return next((step for step in self._steps.values() if step.holder is None), None)

    def _finish(self, outcome: Outcome) -> None:
        step = self.find(outcome.run, outcome.number, outcome.token)
        if step is None:
            return
        if outcome.state == QUEUED and not outcome.flags:  # it was not started, and another executor here will do
            step.holder = None
            self._changed.notify_all()
        else:
            del self._steps[outcome.run, outcome.number, outcome.token]
            step.outcome.set_result(outcome)

    def lease(self, holder: str) -> Lease:
        with self._changed:
            return Lease(holder, False, [step.claim for step in self._steps.values() if step.holder == holder])

    def retire(self, holder: str) -> None:
        """What it still holds was given to it after its death."""
        with self._changed:
            self._retired.add(holder)
            for step in self._steps.values():
                if step.holder == holder:
                    step.holder = None
            self._changed.notify_all()
