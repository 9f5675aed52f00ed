"""The steps that a dispatcher holds: submitting and cancelling them, applying updates, and saving their outcomes."""

import contextlib
import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from nbtasks.core.plan import REVOKED
from nbtasks.exceptions import StoreUnavailableError, TaskRevokedError
from nbtasks.remote.protocol import AccessError, Job, OutageError, RemoteSystem, Update, Watch
from nbtasks.remote.step import RemoteStep
from nbtasks.remote.submissions import NoSubmissions, StepKey, Submission, Submissions
from nbtasks.results.connection import Connection
from nbtasks.store.records import Claim

RETRY_DELAY: Final = 1.0


class HeldSteps:
    """Only one thread changes it. Every method is safe to repeat after the store or the system was unavailable."""

    def __init__(self, connection: Connection, queue: str, system: RemoteSystem[Any]) -> None:
        self.connection = connection
        self.system = system
        kind = Submissions if system.jobs_outlive_dispatcher else NoSubmissions
        self.submissions = kind(connection.store, queue)
        self.steps: dict[StepKey, RemoteStep] = {}
        self.unconfirmed: dict[StepKey, RemoteStep] = {}
        self.by_job_id: dict[str, list[RemoteStep]] = {}  # several steps may watch one job
        self._ended: dict[StepKey, RemoteStep] = {}
        self._has_reached_system = False
        self._retry_at = 0.0

    def add(self, holder: str, claims: Iterable[Claim]) -> None:
        for claim in claims:
            step = RemoteStep(self.connection, holder, claim)
            if step.key in self.steps:
                self.let_go(self.steps[step.key])
            self.steps[step.key] = step
            self.unconfirmed[step.key] = step

    def let_go(self, step: RemoteStep) -> None:
        """Of a step that was taken from this dispatcher. Its job is kept only if the next holder can pick it up."""
        self.forget(step)
        if step.job and not self.system.jobs_outlive_dispatcher:
            self.system.cancel([step.job_id], terminate=True)

    def forget(self, step: RemoteStep) -> None:
        for table in (self.steps, self.unconfirmed, self._ended):
            table.pop(step.key, None)
        others = [other for other in self.by_job_id.pop(step.job_id, ()) if other is not step]
        if others:
            self.by_job_id[step.job_id] = others

    @contextlib.contextmanager
    def _changing(self, step: RemoteStep) -> Iterator[None]:
        """An error fails this step alone, unless it concerns them all. An outcome is noted for `save_outcomes`."""
        try:
            yield
        except (StoreUnavailableError, OutageError, AccessError):
            raise
        except Exception as error:
            step.fail(error)
        if step.outcome:
            self.unconfirmed.pop(step.key, None)
            self._ended[step.key] = step

    # Submitting

    def submit(self) -> None:
        """An outage is waited out, unless the system has never been reached: then a wrong address is likelier."""
        if not self.unconfirmed or time.monotonic() < self._retry_at:
            return
        try:
            self._prepare()
            self._pick_up()
            self._submit_new()
        except AccessError as error:
            self.give_up(list(self.unconfirmed.values()), error)
        except OutageError as error:
            self._retry_at = time.monotonic() + RETRY_DELAY
            if self._has_reached_system:
                self._report_outage(str(error))
            else:
                self.give_up(list(self.unconfirmed.values()), error)

    def _report_outage(self, reason: str) -> None:
        for step in list(self.unconfirmed.values()):
            if step.pending_reason != reason:
                with self._changing(step):
                    step.report_pending(reason)

    def _prepare(self) -> None:
        for step in list(self.unconfirmed.values()):
            if step.submission:
                continue
            with self._changing(step):
                prepared = step.prepare(self.system)
                if isinstance(prepared, Watch):
                    step.submission = Submission(prepared.job_id, "", confirmed=True)
                else:
                    step.submission = self._submission_for(step, prepared)
                    step.job = prepared
                self.by_job_id.setdefault(step.job_id, []).append(step)

    def _submission_for(self, step: RemoteStep, job: Job) -> Submission:
        """That of an earlier claim, if it had the same arguments."""
        digest = hashlib.sha256(job.body).hexdigest()[:32]
        if step.claim.token > 1:
            earlier = self.submissions.get(step.key)
            if earlier and earlier.digest == digest:
                return earlier
            if earlier:
                self.system.cancel([earlier.job_id], terminate=False)
        return Submission(self.system.new_id(), digest)

    def _pick_up(self) -> None:
        """Find the jobs that are out already."""
        steps = list(self.unconfirmed.values())
        known = {update.job_id: update for update in self.system.look_up([step.job_id for step in steps])}
        for step in steps:
            assert step.submission
            if step.submission.confirmed or step.job_id in known:
                with self._changing(step):
                    self._mark_confirmed(step, known.get(step.job_id))

    def _submit_new(self) -> None:
        for step in list(self.unconfirmed.values()):
            assert step.submission
            with self._changing(step):
                if step.has_expired():
                    step.fail(TaskRevokedError(f"{step.claim.task} expired before it could be sent."), REVOKED)
                else:
                    self.submissions.put(step.key, step.submission)
        steps = {step.job_id: step for step in self.unconfirmed.values()}

        def confirm(job_id: str, rejection: Exception | None) -> None:
            step = steps[job_id]
            with self._changing(step):
                if rejection:
                    step.fail(rejection)
                else:
                    self._mark_confirmed(step, None)

        if steps:
            self.system.submit({job_id: step.job for job_id, step in steps.items()}, confirm)

    def _mark_confirmed(self, step: RemoteStep, latest: Update | None) -> None:
        self._has_reached_system = True
        step.mark_confirmed()
        if step.job and step.submission:
            self.submissions.put(step.key, step.submission)
        if step.job and not step.job.wait:
            step.succeed(None)
        elif latest:
            step.apply(latest)
        else:
            step.report_pending()
        del self.unconfirmed[step.key]

    # Updates and endings

    def apply(self, updates: Iterable[Update]) -> None:
        warnings = set()  # once for each task, however many steps it has
        for update in updates:
            for step in self.by_job_id.get(update.job_id, ()):
                reason_before = step.pending_reason
                with self._changing(step):
                    step.apply(update)
                if step.pending_reason not in ("", reason_before):
                    warnings.add(f"{step.claim.task}: {step.pending_reason}")
        for warning in sorted(warnings):
            self.system.logger.warning("%s", warning)

    def cancel(self, steps: Sequence[RemoteStep], terminate: bool, signum: int | None = None) -> None:
        """Without `terminate`, a step whose job is out stays held until that job has stopped."""
        own = [step for step in steps if step.job]
        if own:
            job_ids = [step.job_id for step in own]
            try:
                if signum is None:
                    self.system.cancel(job_ids, terminate)
                else:
                    self.system.send_signal(job_ids, signum)
            except AccessError as error:
                self.give_up(own, error)
        is_over = terminate and not self.system.reports_kills
        for step in steps:
            if step.outcome:
                continue
            with self._changing(step):
                step.cancelled = True
                if is_over or not step.job or step.key in self.unconfirmed:
                    step.hand_back()

    def give_up(self, steps: Iterable[RemoteStep], error: Exception) -> None:
        """Fail steps because the system cannot be used. Their jobs may be running there."""
        for step in steps:
            if self.steps.get(step.key) is step and not step.outcome:
                with self._changing(step):
                    step.keeps_submission = True
                    step.fail(error)

    def save_outcomes(self) -> None:
        ended = list(self._ended.values())
        if not ended:
            return
        for step in ended:
            if step.cancelled:  # first, as it may be queued again, and the system now refuses its job's id
                self.submissions.delete(step.key)
        self.connection.store.finish_and_claim(ended[0].holder, [step.outcome for step in ended if step.outcome])
        for step in ended:
            if not step.keeps_submission:
                self.submissions.delete(step.key)
            self.forget(step)
