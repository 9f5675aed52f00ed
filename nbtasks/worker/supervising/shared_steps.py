"""The supervisor's part in steps that share an executor.

The executor stops them itself. It is killed only if it cannot, since C code holds its loop or its interpreter.
"""

import contextlib
import signal
import time
from collections.abc import Callable, Collection, Sequence
from typing import Final

from nbtasks.codec.plain_errors import plain_error
from nbtasks.core.plan import FAILURE
from nbtasks.exceptions import StoreUnavailableError, TimeLimitExceeded
from nbtasks.store.contract import Store
from nbtasks.store.records import Claim, Outcome
from nbtasks.worker.supervising import losses
from nbtasks.worker.supervising.child import Child, ticket_of

SILENT_FOR: Final = 3.0  # seconds, after which an executor is taken to be unable to stop a step
KILLED: Final = -getattr(signal, "SIGKILL", 9)


def enforce_deadline(child: Child) -> None:
    sharing = child.journal.sharing()
    if sharing and sharing.is_overdue:
        with child.suspended():  # or it may be in the middle of writing that
            sharing = child.journal.sharing()
            if sharing and sharing.is_overdue:
                child.kill()


def terminate(child: Child, store: Store, run: str, numbers: Collection[int]) -> None:
    """Its sender asks again until the steps have ended."""
    child.tell("terminate", run, numbers)
    _kill_if_silent(child, store, lambda claim: claim.run == run and claim.number in numbers)


def hand_back(child: Child, store: Store, runs: Collection[str]) -> None:
    """Stop these runs' steps, to be resumed later. Its caller asks again and again."""
    child.tell("hand back", runs)
    with contextlib.suppress(StoreUnavailableError):
        _kill_if_silent(child, store, lambda claim: claim.run in runs)


def _kill_if_silent(child: Child, store: Store, is_to_stop: Callable[[Claim], bool]) -> None:
    sharing = child.journal.sharing()
    if sharing is None or time.monotonic() - sharing.pulse < SILENT_FOR:
        return
    marks = [_mark(claim) for claim in child.claims(store) if is_to_stop(claim)]
    if marks and sharing.on_loop in (None, *marks):
        child.kill()


def after_death(child: Child, claims: Sequence[Claim], awaits_resume: bool) -> list[Outcome]:
    """The outcomes of all that it held. The likeliest culprit's comes first."""
    sharing = child.journal.sharing()
    assert sharing
    how = child.how_it_ended()
    if child.verdict:  # the worker is stopping
        return [losses.handed_back(claim, how, awaits_resume) for claim in claims]
    suspects = [claim for claim in claims if len(claims) == 1 or _mark(claim) == sharing.on_loop]
    others = [claim for claim in claims if claim not in suspects]
    if not suspects:
        has_culprit = sharing.is_overdue or child.process.returncode != KILLED
        return [losses.in_doubt(claim, how, runs_alone=has_culprit or losses.is_often_lost(claim)) for claim in claims]
    [suspect] = suspects
    deadline = sharing.deadline
    if sharing.is_overdue and deadline and deadline.mark == _mark(suspect) and deadline.time_limit:
        error = TimeLimitExceeded(f"The step passed its time_limit of {deadline.time_limit:g} s.")
        first = Outcome(*ticket_of(suspect), FAILURE, plain_error(error))
    elif others:
        first = losses.in_doubt(suspect, how, runs_alone=True)
    else:
        first = losses.blamed(suspect, how)
    return [first, *(losses.in_doubt(claim, how, runs_alone=False) for claim in others)]


def _mark(claim: Claim) -> int:
    return ticket_of(claim).mark
