"""Catching up with what others have done in the store: revocations, resumes, and dispatchers that died."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbtasks.core.plan import DOOMED, FAILURE, QUEUED, STAGED, STARTED
from nbtasks.exceptions import UnknownResultError
from nbtasks.remote.held import HeldSteps
from nbtasks.remote.submissions import StepKey
from nbtasks.store.contract import Store
from nbtasks.store.records import CANCELLED, Claim, Lease, Outcome


class _StoredStep(NamedTuple):
    key: StepKey
    state: int | None  # None if its run is gone
    revoked: bool


def _read_steps(store: Store, keys: Iterable[StepKey]) -> Iterator[_StoredStep]:
    by_run: dict[str, list[int]] = {}
    for key in keys:
        by_run.setdefault(key.run, []).append(key.number)
    for run_id, numbers in by_run.items():
        run = store.run(run_id)
        run_is_cancelled = run is not None and run.status == CANCELLED
        try:
            values = store.values(run_id, numbers)
        except UnknownResultError:
            for number in numbers:
                yield _StoredStep(StepKey(run_id, number), None, run_is_cancelled)
            continue
        for number, value in zip(numbers, values, strict=True):
            yield _StoredStep(StepKey(run_id, number), value.state, run_is_cancelled or bool(value.flags & DOOMED))


def is_wanted(store: Store, claim: Claim) -> bool:
    """Whether a held step is still to run, for a system that can ask just before it starts."""
    [stored] = _read_steps(store, [StepKey(claim.run, claim.number)])
    return stored.state == STARTED and not stored.revoked


def pass_on_revocations(held: HeldSteps) -> None:
    revoked = []
    for stored in _read_steps(held.connection.store, list(held.steps)):
        step = held.steps[stored.key]
        if step.outcome:
            continue
        if stored.state != STARTED:  # taken from us by a resume, or when our lease ran out
            held.let_go(step)
        elif stored.revoked and not step.cancelled:
            revoked.append(step)
    held.cancel(revoked, terminate=False)


def cancel_orphans(held: HeldSteps) -> None:
    """Cancel the jobs of steps that were revoked, or taken out of their run, while nobody held them."""
    orphans = {key: submission for key, submission in held.submissions.all().items() if key not in held.steps}
    unwanted = [stored.key for stored in _read_steps(held.connection.store, orphans) if _is_unwanted(stored.state)]
    if unwanted:
        held.system.cancel([orphans[key].job_id for key in unwanted], terminate=False)
    for key in unwanted:
        held.submissions.delete(key)


def _is_unwanted(state: int | None) -> bool:
    """A step that failed keeps its job, for a resume to find. The states after FAILURE are those that never ran."""
    return state is not None and (state == STAGED or state > FAILURE)


def hand_back(store: Store, leases: Iterable[Lease], holder_prefix: str) -> None:
    """Queue the steps of these holders again. Their jobs go on running."""
    for lease in leases:
        if lease.holder.startswith(holder_prefix):
            outcomes = [Outcome(claim.run, claim.number, claim.token, QUEUED) for claim in lease.claims]
            store.finish_and_claim(lease.holder, outcomes)
            store.retire(lease.holder)
