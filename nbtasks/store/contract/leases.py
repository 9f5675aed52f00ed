"""Workers, their executors' leases, and the steps that are claimed under them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nbtasks.store.records import Claim, ClaimRequest, Lease, MoreClaims, Outcome, SharingRequest, Worker


class Leases(ABC):
    """What supervisors and executors ask of a store."""

    @abstractmethod
    def finish_and_claim(
        self, holder: str, outcomes: Sequence[Outcome], request: ClaimRequest | None = None, wait: float = 0
    ) -> list[Claim]:
        """Save outcomes, do a piece of the deferred work, and claim steps, in one atomic change.

        An outcome counts only if its step is STARTED under the same token; any other changes nothing. If
        one belongs to a PAUSED run, nothing is saved and `StoreUnavailableError` is raised. In a CANCELLED
        run an ended step releases nothing, and a step that would go on ends as REVOKED.

        With a request, the caller has nothing else in hand: steps still held in its name (a reply was
        lost) are returned again. A holder with no lease claims nothing. With nothing to claim, it blocks
        until there is, for at most `wait` seconds, and may return empty sooner.

        In a lane the best priority goes first. Within it runs take turns, a claim each, and a run's own steps go
        by when they were queued. A *round* passes from the oldest run to the one that was newest when it began, so
        runs that keep arriving starve nobody. A run that had a round to itself is passed over for those that came
        since. A run of one step, unless that is a retry, does not move the round on: such runs stay in the order
        in which they were sent, also when they are handed back. A task's THROTTLED steps take turns likewise.

        A rate limit never makes a step wait longer than one interval from now, even if the clock has gone back.

        A step with a cap is claimed only while fewer CAPPED steps of its task than that are STARTED, in all runs and
        lanes. Otherwise it becomes THROTTLED, and is queued again when one of those stops being STARTED.

        For rate limits and caps, and for `set_interval` and `set_cap`, a step's task is `task + scope`.
        """

    @abstractmethod
    def finish_and_claim_more(self, holder: str, outcomes: Sequence[Outcome], request: SharingRequest) -> MoreClaims:
        """As `finish_and_claim`, for a holder that goes on holding its other steps. It never blocks.

        Where it is the turn of a step that the request leaves out, the wanted steps behind that one are claimed all
        the same, and the turn stays. The reply describes that step as `waiting`, so that the holder can ask for its
        task next time. A repeated call returns those of the first one's claims that are still held.
        """

    @abstractmethod
    def report(self, run: str, number: int, token: int, notes: Sequence[tuple[int, bytes]]) -> None:
        """Log notes of a running step. Ignored unless it is STARTED under that token."""

    @abstractmethod
    def heartbeat(self, worker: str, info: str, holders: Sequence[str], lease: float) -> None:
        """List a worker, and make or renew its executors' leases, for `lease` seconds."""

    @abstractmethod
    def leases(self, *, holder: str | None = None, expired: bool = False) -> list[Lease]:
        """Leases with the steps that they hold: all, one holder's, or only the expired ones."""

    @abstractmethod
    def retire(self, name: str) -> None:
        """Take a worker off the list, or end a holder's lease unless it still holds steps."""

    @abstractmethod
    def workers(self) -> list[Worker]:
        """The workers whose heartbeat has not run out."""
