"""What becomes of the steps that an executor held when it was lost."""

from collections.abc import Callable, Sequence
from typing import Final

from nbtasks.codec.plain_errors import plain_error
from nbtasks.core.plan import ALONE, AT_MOST_ONCE, CAPPED, FAILURE, QUEUED, RAN_AGAIN
from nbtasks.exceptions import WorkerLostError
from nbtasks.store.contract import Store
from nbtasks.store.records import ATTEMPT, Claim, ClaimRequest, Lease, Outcome
from nbtasks.worker.endings import Ending, endings_among

MOST_LOSSES: Final = 3


def blamed(claim: Claim, what_happened: str) -> Outcome:
    """The outcome of the step that was running."""
    said = f"The process that ran {claim.task} {what_happened}"
    if claim.flags & AT_MOST_ONCE:
        error = WorkerLostError(f"{said}. It has acks_late=False, so it is not started again.")
    elif claim.losses + 1 >= MOST_LOSSES:
        error = WorkerLostError(f"{said}. That has happened {MOST_LOSSES} times, so it is not started again.")
    else:
        notes = [(ATTEMPT, plain_error(WorkerLostError(f"{said}.")))]
        return Outcome(claim.run, claim.number, claim.token, QUEUED, flags=RAN_AGAIN | ALONE, lost=True, notes=notes)
    return Outcome(claim.run, claim.number, claim.token, FAILURE, plain_error(error))


def in_doubt(claim: Claim, what_happened: str, runs_alone: bool) -> Outcome:
    """The outcome of a step that was running beside others. It can be blamed only once it runs alone."""
    if claim.flags & AT_MOST_ONCE:
        return blamed(claim, what_happened)
    return Outcome(claim.run, claim.number, claim.token, QUEUED, flags=RAN_AGAIN | ALONE if runs_alone else RAN_AGAIN)


def handed_back(claim: Claim, what_happened: str, awaits_resume: bool) -> Outcome:
    """The outcome of a step that its own worker killed, in order to stop."""
    if claim.flags & AT_MOST_ONCE:
        return blamed(claim, what_happened)
    return Outcome(claim.run, claim.number, claim.token, QUEUED, flags=0 if awaits_resume else RAN_AGAIN)


def is_often_lost(claim: Claim) -> bool:
    """A kill from outside is no reason to run a thousand steps one by one, unless it keeps coming."""
    return bool(claim.flags & RAN_AGAIN) and claim.token - claim.retries >= MOST_LOSSES


def after_expiry(lease: Lease) -> list[Outcome]:
    """With no journal to say which step of a batch was running, none is blamed, and each runs alone next time."""
    what_happened = f"({lease.holder}) stopped sending heartbeats"
    if len(lease.claims) == 1:
        return [blamed(lease.claims[0], what_happened)]
    return [
        in_doubt(claim, what_happened, runs_alone=not claim.flags & CAPPED or is_often_lost(claim))
        for claim in lease.claims
    ]


def take_back(store: Store, lease: Lease) -> list[Ending]:
    outcomes = after_expiry(lease)
    if outcomes:
        store.finish_and_claim(lease.holder, outcomes)
    store.retire(lease.holder)
    return endings_among(lease.claims, outcomes)


def fail_queued(store: Store, holder: str, lanes: Sequence[str], error_for: Callable[[str], Exception]) -> None:
    """End the steps that no executor will come for, with what they release. `error_for` is given a task's name."""
    outcomes: list[Outcome] = []
    while claims := store.finish_and_claim(holder, outcomes, ClaimRequest(lanes, {}, 256)):
        outcomes = [
            Outcome(claim.run, claim.number, claim.token, FAILURE, plain_error(error_for(claim.task)))
            for claim in claims
        ]
