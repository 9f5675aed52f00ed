"""One claimed step on its way through a remote system, and what each update means for it."""

import dataclasses
import time
from typing import Any

from nbtasks.codec.notes import Progress
from nbtasks.codec.plain_errors import plain_error
from nbtasks.codec.values import ERROR
from nbtasks.core.calls import read_call
from nbtasks.core.credentials import starred
from nbtasks.core.plan import FAILURE, QUEUED, REVOKED, SUCCESS, TRANSIENT
from nbtasks.exceptions import TrustError
from nbtasks.remote import starts
from nbtasks.remote.protocol import (
    Ended,
    Failed,
    Job,
    Pending,
    RemoteSystem,
    Reported,
    Running,
    Stopped,
    Succeeded,
    Update,
    Watch,
)
from nbtasks.remote.submissions import StepKey, Submission
from nbtasks.results.connection import Connection
from nbtasks.step.inputs import arguments_of
from nbtasks.store.records import ATTEMPT, PROGRESS, Claim, Outcome
from nbtasks.tasks.request import Attempt
from nbtasks.tasks.task import Task


class RemoteStep:
    def __init__(self, connection: Connection, holder: str, claim: Claim) -> None:
        self.holder = holder
        self.claim = claim
        self.key = StepKey(claim.run, claim.number)
        self.job: Job | None = None  # None until it is prepared, and for a step that watches someone else's
        self.submission: Submission | None = None
        self.pending_reason = ""
        self.cancelled = False  # the system has been told
        self.keeps_submission = False  # it failed for want of the system, so a resume looks for its job there
        self.outcome: Outcome | None = None
        self._connection = connection
        self._codec = connection.codec.for_reply(claim.args)
        self._reports_starts = starts.are_reported(claim.queue)
        self._used: list[int] = []
        self._confirmed_at: float | None = None
        self._last_update: Update | None = None

    @property
    def job_id(self) -> str:
        return self.submission.job_id if self.submission else ""

    def has_expired(self) -> bool:
        expires = read_call(self.claim.call).expires
        return expires is not None and expires < time.time()

    def is_silent(self, seconds: float) -> bool:
        """Whether its job was confirmed that long ago, and nothing has been heard of it."""
        if self._confirmed_at is None or self._last_update or self.cancelled:
            return False
        return time.monotonic() - self._confirmed_at > seconds

    def prepare(self, system: RemoteSystem[Any]) -> Job | Watch:
        attempt = Attempt(self._connection, self.holder, self.claim, read_call(self.claim.call))
        stand_in: Task[Any, Any] = Task()
        stand_in._internals.bind = True  # so that an errback is given the failed step's id, which JSON can carry
        self._used = []
        prepared: Job | Watch = system.prepare(attempt, lambda: arguments_of(stand_in, attempt, self._used))
        return prepared

    def mark_confirmed(self) -> None:
        assert self.submission
        self.submission = self.submission._replace(confirmed=True)
        self._confirmed_at = time.monotonic()
        if self.job:
            self.job = dataclasses.replace(self.job, body=b"")  # thousands may be out at once

    # Updates

    def apply(self, update: Update) -> None:
        if self.outcome or update == self._last_update:
            return
        match update:
            case Pending():
                if not self._last_update and update.reason != self.pending_reason:
                    self.report_pending(update.reason)
                return
            case Stopped():
                if self.cancelled:
                    self.hand_back()
                return
            case Running():
                self._report_running(update)
            case Reported():
                self._connection.store.report(self.claim.run, self.claim.number, self.claim.token, update.notes)
            case Ended():
                self.outcome = update.outcome
            case Succeeded():
                self.succeed(update.value)
            case Failed(revoked=False):
                self.fail(update.error)
            # A system may call a cancelled job revoked while it is still running, so that waits for `Stopped`.
            case Failed() if not self.cancelled:
                self.fail(update.error, REVOKED)
        self._last_update = update

    def report_pending(self, reason: str = "") -> None:
        if reason or self.pending_reason or not self._reports_starts:  # or else its lack of a note says as much
            self._report(Progress("PENDING", label=reason, meta=self._save(reason or None)), [])
        self.pending_reason = reason

    def _report_running(self, update: Running) -> None:
        notes = []
        if update.retried_after:
            notes.append((ATTEMPT, self._encode_error(update.retried_after)))
        self._report(Progress(update.state, update.current, update.total, update.label, self._save(update.info)), notes)

    def _report(self, progress: Progress, notes: list[tuple[int, bytes]]) -> None:
        claim = self.claim
        if self._reports_starts:
            progress = starts.mark(progress)
        notes = [*notes, (PROGRESS, progress.pack(self._codec))]
        self._connection.store.report(claim.run, claim.number, claim.token, notes)

    # Outcomes. The first one counts.

    def succeed(self, value: object) -> None:
        data = b""
        if self.claim.uses or not self.claim.flags & TRANSIENT:
            data = self._save(value)
        self._end(SUCCESS, data, self._used)

    def fail(self, error: Exception | bytes, state: int = FAILURE) -> None:
        self._end(state, self._encode_error(error), [])

    def hand_back(self) -> None:
        """The store ends a revoked step as such. One that was resumed meanwhile is queued again."""
        self._end(QUEUED, b"", [])

    def _end(self, state: int, value: bytes, used: list[int]) -> None:
        if not self.outcome:
            self.outcome = Outcome(self.claim.run, self.claim.number, self.claim.token, state, value, used=used)

    def _encode_error(self, error: Exception | bytes) -> bytes:
        if isinstance(error, bytes):
            return self._codec.encrypt(ERROR, starred(error))
        if isinstance(error, TrustError):  # its reader has another secret, and could not decrypt it
            return plain_error(error)
        return self._codec.encrypt(ERROR, plain_error(error))

    def _save(self, value: object) -> bytes:
        return self._connection.save_value(self.claim, value, as_json=True)
