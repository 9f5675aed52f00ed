"""Stopping a running step: at its time limit, when it is terminated, or to hand it back.

The executor is suspended while its journal is read, so that the step that is killed is the one that was meant. Its
`verdict` tells `burial` why.
"""

import time
from collections.abc import Collection
from typing import Final

from nbtasks.core.plan import FAILURE, QUEUED, REVOKED
from nbtasks.exceptions import TaskRevokedError, TimeLimitExceeded
from nbtasks.store.contract import Store
from nbtasks.worker.endings import Ending
from nbtasks.worker.journal import Ticket
from nbtasks.worker.supervising import shared_steps
from nbtasks.worker.supervising.child import Child, ticket_of

SIGNAL_PATIENCE: Final = 5.0  # for a step that `revoke` has sent a signal


def enforce_deadlines(child: Child, now: float) -> None:
    if child.limit and child.limit[0] <= now:
        (_, seconds, ticket), child.limit = child.limit, None
        with child.suspended():
            if child.journal.read().running == ticket:
                child.verdict = FAILURE, TimeLimitExceeded(f"The step passed its time_limit of {seconds:g} s.")
                child.kill()
    if child.signalled and child.signalled[1] <= now:
        with child.suspended():
            if child.was_signalled_for(child.journal.read().running):
                child.kill()
    if child.is_shared:
        shared_steps.enforce_deadline(child)


def terminate(child: Child, store: Store, run: str, steps: Collection[int], signum: int | None) -> None:
    """If it runs one of these steps, kill it, or with `signum` send it that signal first."""
    if child.journal.sharing():
        shared_steps.terminate(child, store, run, steps)
        return
    with child.suspended():
        running = child.journal.read().running
        if not (running and running.run == run and running.number in steps):
            return
        if signum is None:
            child.verdict = REVOKED, TaskRevokedError("The step was terminated. resume() runs it again.")
            child.kill()
    if signum is not None and not child.signalled:
        _signal(child, store, running, signum)


def _signal(child: Child, store: Store, ticket: Ticket, signum: int) -> None:
    """The executor ends after that step, since a signal may have left it in any state."""
    claims = child.claims(store)
    with child.suspended():
        for claim in claims:
            if ticket_of(claim) == ticket == child.journal.read().running:
                child.signalled = Ending(claim, b"", signum), time.monotonic() + SIGNAL_PATIENCE
                child.tell("stop")
                child.process.send_signal(signum)


def hand_back(child: Child, store: Store, runs: Collection[str]) -> None:
    """Stop these runs' steps, to be resumed later."""
    if child.journal.sharing():  # other runs' steps may be beside them
        shared_steps.hand_back(child, store, runs)
        return
    running = child.journal.read().running
    if running and running.run in runs:
        with child.suspended():
            if child.journal.read().running == running:
                child.verdict = child.verdict or (QUEUED, TaskRevokedError())
                child.kill()
