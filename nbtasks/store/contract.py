"""What a store does. It knows steps, counters, lanes, leases and events, and no canvas words.

Every method is safe to call from any thread, and safe to repeat after `StoreUnavailableError`, when the
first call may or may not have taken effect. Each atomic change is of bounded size: work that grows with a
run is left as *deferred work*, which `drain` and every `finish_and_claim` work off a piece at a time.

A write that is larger than the whole store raises `LimitExceededError`, as waiting could not make room for it.

Malformed data that `finish_and_claim` meets is set aside with a line in the log `nbtasks.store`. A step that cannot be
read cancels its run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nbtasks.core.plan import Plan
from nbtasks.store.records import (
    Change,
    Claim,
    ClaimRequest,
    Event,
    Lease,
    NewRun,
    Outcome,
    Ready,
    Record,
    Run,
    Shape,
    Value,
    Worker,
)


class Store(ABC):
    private: bool  # only this user can write it, so its pickles need no signature
    max_value_size: int  # the default limit, in bytes
    keep_success: float  # the default for `result_expires`, in seconds
    location: str  # for people: holds no password

    # Sending

    @abstractmethod
    def submit(self, run: NewRun, plan: Plan) -> None:
        """Write a run and settle its steps that wait for nothing. It is seen whole or not at all.

        A run whose id is already there is left alone. A fixed id that another run has raises
        `DuplicateIdError`, and nothing is sent.
        """

    @abstractmethod
    def reserve(self, run: str, count: int) -> int:
        """Give out `count` more step numbers and return the first."""

    @abstractmethod
    def stage(self, run: str, plan: Plan) -> None:
        """Write steps under reserved numbers as STAGED. An outcome's `Growth` makes them part of the run."""

    @abstractmethod
    def put_blobs(self, run: str, step: int, blobs: Mapping[str, Any]) -> None:
        """Keep blobs until that step's value is dropped or, with NO_STEP, for as long as the run.

        A blob given as None is one that the store should have already: `KeyError` if it does not.

        Here and in a plan, a store that is not `private` also takes objects with only `__len__` and `__bytes__`.
        It calls `bytes()` on those that it does not have yet, a few at a time.
        """

    # Working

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
        """

    @abstractmethod
    def report(self, run: str, number: int, token: int, notes: Sequence[tuple[int, bytes]]) -> None:
        """Log notes of a running step. Ignored unless it is STARTED under that token."""

    @abstractmethod
    def drain(self) -> bool:
        """Do a piece of the deferred work, and say whether any is left."""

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

    # Reading. However much it is asked for, a read takes a few round trips to a server.

    @abstractmethod
    def run(self, run: str) -> Run | None: ...

    @abstractmethod
    def runs_by_id(self, ids: Sequence[str]) -> list[Run | None]:
        """In the order asked for, with None for one that is not there."""

    @abstractmethod
    def runs(self, limit: int, *, owner: str | None = None) -> list[Run]:
        """The newest runs, newest first. With `owner`, only its runs that have open steps."""

    @abstractmethod
    def footprint(self, run: str) -> int:
        """About how many bytes a run takes, its blobs included."""

    @abstractmethod
    def footprints(self, ids: Sequence[str]) -> dict[str, int]:
        """About how many bytes each of these runs takes, its blobs included. One that is not there is left out."""

    @abstractmethod
    def locate(self, fixed_id: str) -> tuple[str, int] | None:
        """The run and the number of the step that has this fixed id."""

    @abstractmethod
    def records(self, run: str, numbers: Sequence[int]) -> list[Record]:
        """In the order asked for. Raises `UnknownResultError` if one is not there."""

    @abstractmethod
    def records_at(self, places: Sequence[tuple[str, int]]) -> list[Record | None]:
        """Steps of any runs, by run and number, in the order asked for, with None for one that is not there."""

    @abstractmethod
    def values(self, run: str, numbers: Sequence[int]) -> list[Value]:
        """As `records`, but cheaper."""

    @abstractmethod
    def shapes(self, run: str, first: int, stop: int) -> dict[int, Shape]:
        """The steps written under numbers in `range(first, stop)`."""

    @abstractmethod
    def successors(self, run: str) -> Iterator[tuple[int, list[int]]]:
        """Every written step's number with its `next`, in order."""

    @abstractmethod
    def blob(self, digest: str) -> Any:
        """A blob as a bytes-like object whose changes nobody else sees, or `KeyError`."""

    @abstractmethod
    def blobs(self, digests: Sequence[str]) -> dict[str, Any]:
        """The first blob, and as many of the next as are worth fetching with it: up to about 64 MB in all.

        One that is not there is left out. So the first is in the result unless the store does not have it.
        """

    @abstractmethod
    def events(self, run: str, cursor: int, limit: int = 1000) -> list[Event]:
        """The log from position `cursor` on. A plan's first states are in its steps, not always in the log."""

    @abstractmethod
    def notes_of(self, run: str, numbers: Sequence[int]) -> list[Event]:
        """The events that name any of these steps, in the log's order. Its cost does not grow with the run."""

    @abstractmethod
    def wait(self, run: str, number: int, timeout: float) -> tuple[Value, bool]:
        """Block until the step has ended, or for `timeout` seconds. Raises `UnknownResultError`.

        Returns the step, and whether the run has any OUTPUT or DISPLAY events.
        """

    @abstractmethod
    def wait_for_events(self, run: str, cursor: int, timeout: float) -> None:
        """Block until the log has more than `cursor` events, or for `timeout` seconds."""

    @abstractmethod
    def queues(self, owner: str = "") -> dict[str, int]:
        """How many steps of this owner's runs are QUEUED in each queue that has any."""

    @abstractmethod
    def ready(self) -> Ready:
        """Of the runs that have no owner. Its cost does not grow with the length of the queues."""

    @abstractmethod
    def scheduled(self, limit: int) -> list[tuple[str, int]]:
        """The DELAYED steps that are due first, as run and number."""

    # Steering

    @abstractmethod
    def cancel(self, run: str) -> None:
        """Make an unfinished run CANCELLED: its open steps that are not STARTED end as REVOKED."""

    @abstractmethod
    def revoke(self, run: str, numbers: Sequence[int]) -> None:
        """End these open steps as REVOKED, which skips what depends on them. A STARTED one is DOOMED."""

    @abstractmethod
    def purge(self, owner: str, queue: str | None) -> int:
        """Revoke this owner's QUEUED, THROTTLED and DELAYED steps in one queue, or in all; count them."""

    @abstractmethod
    def pause(self, run: str, token: str) -> bool:
        """Finish the run's deferred work and make it PAUSED; False if another token has it paused.

        `tidy` cancels a run that stays PAUSED for a minute with no `rewrite`, as its resumer has died.
        """

    @abstractmethod
    def rewrite(self, run: str, token: str, changes: Sequence[Change]) -> None:
        """Change steps of a run paused under this token, or raise `ResumeError`.

        A ready step that is not reset stays in the lane that it is in, whoever owns the run after `unpause`.
        A reset step leaves its queue or its holder, and loses its value, retries, losses and times.
        """

    @abstractmethod
    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        """Make it ACTIVE, log RESUMED, and settle its WAITING steps that wait for nothing."""

    @abstractmethod
    def forget(self, run: str, number: int | None = None) -> None:
        """Delete a run, or mark one step FORGOTTEN and drop its value.

        While the run has open steps, the run is deleted when they end and a step is only marked.
        """

    @abstractmethod
    def set_interval(self, task: str, interval: float | None) -> None:
        """Override the `interval` of every step of a task. 0 lifts its limit; None ends the override."""

    @abstractmethod
    def tidy(self, owner_is_gone: Callable[[str], bool]) -> bool:
        """Do a piece of the housekeeping, and say whether more is due.

        It deletes expired runs with their blobs, entries and fixed ids, what dead senders left STAGING,
        and old mail. A run with open steps expires only if it has an owner and that owner is gone.
        """

    # Mail, for remote control

    @abstractmethod
    def post(self, box: str, message: str) -> None:
        """Leave a message. One that is not collected within a minute may be dropped."""

    @abstractmethod
    def collect(self, box: str, timeout: float) -> list[str]:
        """Take a box's messages in order, blocking for at most `timeout` seconds until it has one."""

    # Entries: small named values, for the cache, saved groups and schedules

    @abstractmethod
    def entry(self, space: str, key: str) -> bytes | None: ...

    @abstractmethod
    def entries(self, space: str) -> dict[str, bytes]: ...

    @abstractmethod
    def put_entry(self, space: str, key: str, value: bytes, *, run: str | None = None) -> None:
        """Set an entry. One that names a run is deleted with it."""

    @abstractmethod
    def swap_entry(self, space: str, key: str, old: bytes | None, new: bytes, *, run: str | None = None) -> bool:
        """As `put_entry`, but only if the entry is `old` (None: absent). Says whether it is now `new`."""

    @abstractmethod
    def delete_entries(self, space: str, key: str | None = None) -> None:
        """Delete one entry, or a whole space."""

    @abstractmethod
    def close(self) -> None: ...
