"""What a system implements to run steps. A *job* is a step as that system knows it, under an id of its own."""

import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nbtasks.exceptions import NbtasksError
from nbtasks.tasks.request import Attempt


class OutageError(NbtasksError):
    """The system cannot be reached for now. Steps wait for it, unless it has never been reached."""


class AccessError(NbtasksError):
    """The system refuses the login, or is not trusted. Waiting cannot cure that, so the steps fail."""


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


Update = Pending | Running | Succeeded | Failed | Stopped
Confirm = Callable[[str, Exception | None], None]  # takes a job's id, and why it was rejected if it was
J = TypeVar("J", bound=Job)


class RemoteSystem(ABC, Generic[J]):
    """It never touches the store. Any method that talks to it may raise `OutageError` or `AccessError`.

    `poll` has a thread to itself, `check_cancelled` and `diagnose` share another, and the rest share a third.
    """

    logger = logging.getLogger("nbtasks.remote")

    @abstractmethod
    def prepare(self, attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]) -> J | Watch:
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

    def look_up(self, job_ids: Sequence[str]) -> list[Update]:
        """The latest update of each job that the system already has. Those are not submitted."""
        return []

    def check_cancelled(self, job_ids: Sequence[str]) -> list[Update]:
        """Find out which cancelled jobs have stopped, where `poll` does not tell. It may take seconds."""
        return []

    def diagnose(self, jobs: Mapping[str, J]) -> list[Update]:
        """Find out why nothing has been heard of these jobs. It may take seconds."""
        return []

    def close(self) -> None:
        """Let go of connections. Jobs go on running."""
