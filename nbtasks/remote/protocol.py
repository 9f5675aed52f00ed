"""What a system implements to run steps. A *job* is a step as that system knows it, under an id of its own."""

import logging
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nbtasks.exceptions import NbtasksError
from nbtasks.store.records import Outcome
from nbtasks.tasks.request import Attempt


class OutageError(NbtasksError):
    """The system cannot be reached for now. Steps wait for it, unless it has never been reached."""


class AccessError(NbtasksError):
    """The system refuses the login, or is not trusted. Waiting cannot cure that, so the steps fail."""


class SystemLostError(NbtasksError):
    """From `poll`: the system is gone for good. The dispatcher closes, which interrupts the runs that need it."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A step, encoded for a system. A subclass adds whatever else the system needs to submit it."""

    task: str
    body: bytes  # its arguments; a resume that changes them makes a new job. Emptied once the job is confirmed
    wait: bool = True  # with False, the step ends with None as soon as the job is confirmed


@dataclass(frozen=True)
class Watch:
    """In the place of a job: the step takes the outcome of someone else's, and never submits or cancels it."""

    job_id: str


@dataclass(frozen=True)
class Pending:
    """The job has not started. Ignored once anything else has been heard of it."""

    job_id: str
    reason: str = ""  # shown as the step's progress, and logged


@dataclass(frozen=True)
class Running:
    """The job's latest progress. Ignored if it equals the update before it."""

    job_id: str
    state: str = "STARTED"
    current: float | None = None
    total: float | None = None
    label: str = ""
    info: Any = None
    retried_after: bytes | None = None  # the error of an attempt that the system retries, as `codec.errors` stores one


@dataclass(frozen=True)
class Succeeded:
    job_id: str
    value: Any  # what JSON can hold


@dataclass(frozen=True)
class Failed:
    job_id: str
    error: Exception | bytes  # bytes are an error as `codec.errors` stores one
    revoked: bool = False  # by the system, as when the job expires there


@dataclass(frozen=True)
class Stopped:
    """A job that was cancelled is not running, and will not start."""

    job_id: str


@dataclass(frozen=True, eq=False)
class Reported:
    """From a system that runs nbtasks' own executors: notes of the running step, as the store keeps them."""

    job_id: str
    notes: Sequence[tuple[int, bytes]]


@dataclass(frozen=True, eq=False)
class Ended:
    """From such a system: the step's outcome, as the store takes it."""

    job_id: str
    outcome: Outcome


Update = Pending | Running | Reported | Succeeded | Failed | Ended | Stopped
Arguments = Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]  # loads a step's args and kwargs
Confirm = Callable[[str, Exception | None], None]  # takes a job's id, and why it was rejected if it was
J = TypeVar("J", bound=Job)


class RemoteSystem(ABC, Generic[J]):
    """It never saves a step's outcome. Any method that talks to it may raise `OutageError` or `AccessError`.

    `poll` has a thread to itself, `check_cancelled` and `diagnose` share another, and the rest share a third.
    """

    logger = logging.getLogger("nbtasks.remote")
    jobs_outlive_dispatcher = True  # so their ids are stored, for the next dispatcher to pick them up
    reports_kills = False  # with True, a terminated step is held until its job ends or is reported as `Stopped`

    @abstractmethod
    def prepare(self, attempt: Attempt, arguments: Arguments) -> J | Watch:
        """Encode a step. An error fails that step alone."""

    @abstractmethod
    def submit(self, jobs: Mapping[str, J], confirm: Confirm) -> None:
        """Start these jobs under these ids, and call `confirm` for each before returning.

        After an outage or a crash, one that was not confirmed is submitted again under the same id.
        """

    @abstractmethod
    def poll(self, job_ids: Sequence[str], timeout: float) -> list[Update]:
        """Wait at most `timeout` seconds for updates, and return them in order. Those of other jobs are ignored."""

    @abstractmethod
    def cancel(self, job_ids: Sequence[str], terminate: bool) -> None:
        """Keep these jobs from starting and, with `terminate`, kill those that have.

        Without `terminate`, a step is held until its job ends or is reported as `Stopped`.
        """

    # The rest is optional.

    def new_id(self) -> str:
        return str(uuid.uuid4())

    def room(self) -> int:
        """How many more jobs it wants now. The rest wait in the store. Any thread may ask."""
        return sys.maxsize

    def send_signal(self, job_ids: Sequence[str], signum: int) -> None:
        """As `cancel` with `terminate`, but a job that has started gets this signal before it is killed."""
        self.cancel(job_ids, terminate=True)

    def look_up(self, job_ids: Sequence[str]) -> list[Update]:
        """The latest update of each job that the system already has. Those are not submitted."""
        return []

    def check_cancelled(self, job_ids: Sequence[str]) -> list[Update]:
        """Find out which cancelled jobs have stopped, where `poll` does not tell. It may take seconds."""
        return []

    def diagnose(self, jobs: Mapping[str, J]) -> list[Update]:
        """Find out why nothing has been heard of these jobs. It may take seconds."""
        return []

    def last_updates(self) -> list[Update]:
        """Before `close`, once `poll` has returned: what becomes of the jobs, if they do not outlive the dispatcher."""
        return []

    def close(self) -> None:
        """Let go of connections."""
