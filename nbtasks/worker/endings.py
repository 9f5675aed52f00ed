"""Signals and hooks for steps whose own process was killed or lost.

A supervisor has no user's code, so it hands each such ending to an executor: the one that takes the dead one's place.
"""

from typing import NamedTuple

from nbtasks.core.plan import FAILURE, REVOKED
from nbtasks.store.records import Claim, Outcome


class Ending(NamedTuple):
    claim: Claim
    error: bytes  # as it is stored; empty for a step that was terminated
    signum: int | None = None  # for that: the signal that it was sent


def endings_among(claims: list[Claim], outcomes: list[Outcome], signum: int | None = None) -> list[Ending]:
    """`claims` are those whose outcomes were not written by their own executor."""
    by_step = {(outcome.run, outcome.number): outcome for outcome in outcomes}
    endings = []
    for claim in claims:
        outcome = by_step[claim.run, claim.number]
        if outcome.state == FAILURE:
            endings.append(Ending(claim, outcome.value))
        elif outcome.state == REVOKED:
            endings.append(Ending(claim, b"", signum))
    return endings
