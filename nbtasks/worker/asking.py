"""An executor's side of `needs=`: it asks its supervisor for room before it claims a step that has needs."""

import contextlib
import queue
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from nbtasks.exceptions import StoreError
from nbtasks.store.contract import Store
from nbtasks.store.records import Claim, ClaimRequest, MoreClaims, Outcome, SharingRequest
from nbtasks.worker.backlogs import read_backlogs

MOST_MISSES: Final = 3  # then it pauses, so as not to spin on a lane from which it can claim nothing
EMPTY_WAIT: Final = 0.02
IDLE_WAIT: Final = 1.0
LENT: Final = object()


class MoreRoom(NamedTuple):
    """The supervisor's answer to an executor that runs several steps at once."""

    steps: int
    others_wait: bool  # steps of another lane could start, if they had an executor


class RoomAsker:
    """Make it in the thread that claims. `granting` is the other side.

    While `is_due`, the executor's next steps come from `next_claims`.
    """

    def __init__(
        self,
        store: Store,
        holder: str,
        is_dedicated: bool,
        tell: Callable[..., None],
        when_idle: Callable[[], None],
    ) -> None:
        self._store = store
        self._holder = holder
        self._tell = tell
        self._when_idle = when_idle
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wake = store.waker()
        self._has_asked = is_dedicated  # such an executor is started for a step, and finds its first answer waiting
        self._is_dedicated = is_dedicated
        self._is_invited = False  # a step with needs could start, if it had an executor
        self._misses = 0  # grants in a row for which it found no step
        self.is_due = is_dedicated
        self.lane: str | None = None  # the one that it has room for

    def hear(self, command: str, *details: Any) -> None:
        """Called in the thread that listens to the supervisor."""
        if command == "room":
            self.is_due = self._is_invited = True
            with contextlib.suppress(StoreError):  # it looks again soon anyway
                self._wake()
        elif command == "no room":
            self._is_invited = False
        elif command == "answer":
            self._answers.put(*details)
        elif command == "lent":
            self._answers.put(LENT)
        elif command == "stop":
            self._answers.put(None)

    def next_claims(self, outcomes: Sequence[Outcome], request: ClaimRequest) -> list[Claim]:
        """Save the outcomes, and claim from the lane whose turn it is. That may be the one for steps with no needs."""
        store = self._store
        if not self._has_asked:
            self.is_due = self._is_invited = False  # before it reads, so that no later invitation is lost
            if outcomes:
                store.finish_and_claim(self._holder, outcomes)
            self._tell("asking", read_backlogs(store, request.lanes))
        self._has_asked = False
        self.lane = self._await_answer()
        if self.lane is None:
            self._misses = 0
            return [] if self._is_dedicated else store.finish_and_claim(self._holder, (), request)
        self.is_due = True  # it has to give the room back
        wait = EMPTY_WAIT if self._misses >= MOST_MISSES else 0
        claims = store.finish_and_claim(self._holder, (), request._replace(lanes=[self.lane]), wait)
        self._misses += 1
        if claims:
            self._misses = 0
            self._tell("claimed", 1, read_backlogs(store, request.lanes))
        return claims

    def more_claims(self, outcomes: Sequence[Outcome], request: SharingRequest, running: int) -> MoreClaims:
        """`finish_and_claim_more` for an executor that runs this many steps. Each one with needs has its own room."""
        store = self._store
        if self.lane is None:
            more = store.finish_and_claim_more(self._holder, outcomes, request)
            return more._replace(others_wait=True) if self._is_invited else more
        self._tell("asking for more", running, request.most, read_backlogs(store, request.lanes))
        room = self._answers.get() or MoreRoom(0, False)  # None when it is told to stop
        # After a stop the answers come one late, but then it wants no more steps.
        allowed = request._replace(lanes=[self.lane], most=min(room.steps, request.most))
        more = store.finish_and_claim_more(self._holder, outcomes, allowed)
        self._tell("claimed", running + len(more.claims), read_backlogs(store, request.lanes))
        return more._replace(others_wait=more.others_wait or room.others_wait)

    def _await_answer(self) -> Any:
        while True:
            try:
                answer = self._answers.get(timeout=IDLE_WAIT)
            except queue.Empty:
                self._when_idle()
                continue
            if answer is not LENT:
                return answer
            # Or the store would go on waking it for steps, and leaving timers to it.
            self._store.finish_and_claim(self._holder, (), ClaimRequest([], {}))
