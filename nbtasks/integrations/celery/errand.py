"""One claimed step on its way through a fleet, and what the fleet's news means for it."""

import time

from nbtasks.codec.notes import Progress, as_number
from nbtasks.codec.plain_errors import plain_error
from nbtasks.codec.values import ERROR
from nbtasks.core.calls import read_call
from nbtasks.core.credentials import starred
from nbtasks.core.plan import FAILURE, QUEUED, REVOKED, SUCCESS, TRANSIENT
from nbtasks.exceptions import TrustError
from nbtasks.integrations.celery.backend import News
from nbtasks.integrations.celery.errors import stored_failure
from nbtasks.integrations.celery.ledger import Key, Sending
from nbtasks.integrations.celery.messages import Message, message_for
from nbtasks.integrations.celery.tasks import FleetTask
from nbtasks.results.connection import Connection
from nbtasks.step.inputs import arguments_of
from nbtasks.store.records import ATTEMPT, PROGRESS, Claim, Outcome
from nbtasks.tasks.request import Attempt


class Errand:
    def __init__(self, connection: Connection, holder: str, claim: Claim) -> None:
        self.connection = connection
        self.holder = holder
        self.claim = claim
        self.key: Key = claim.run, claim.number
        self.sending: Sending | None = None
        self.message: Message | None = None  # until the broker has confirmed it
        self.began = time.monotonic()
        self.heard: bytes | None = None  # the backend's latest word
        self.remark = ""
        self.revoked = False  # the workers have been told
        self.cut_off = False  # it failed for want of the fleet, so it may be there, and a resume looks for it
        self.outcome: Outcome | None = None
        self.waits, self.watches = True, False
        self.queue: str | None = None  # the fleet's, unless an exchange decides
        self._used: list[int] = []
        self._codec = connection.codec.for_reply(claim.args)

    @property
    def celery_id(self) -> str:
        return self.sending.celery_id if self.sending else ""

    def is_silent(self, seconds: float) -> bool:
        """Whether we sent it that long ago, and have heard nothing."""
        ours = self.sending and self.sending.confirmed and not self.watches
        return bool(ours and not (self.heard or self.revoked) and time.monotonic() - self.began > seconds)

    def prepare(self) -> None:
        call, self._used = read_call(self.claim.call), []
        attempt = Attempt(self.connection, self.holder, self.claim, call)
        args, kwargs = arguments_of(FleetTask(self.claim.task, self.claim.queue, {}), attempt, self._used)
        assert call.foreign
        self.waits, self.watches = call.foreign["wait"], call.foreign["watches"]
        if self.watches:
            self.sending = Sending(args[0], "", confirmed=True)
        else:
            self.message = message_for(attempt, args, kwargs)
            self.queue = None if self.message.exchange else self.message.routing_key

    def hear(self, data: bytes) -> None:
        if data == self.heard or self.outcome:
            return
        state, result, traceback = News.read(data)
        if state == "SUCCESS":
            self.succeed(result)
        elif state == "REVOKED" and self.revoked:
            pass  # some versions of Celery say so at once, even of a task that goes on running
        elif state in ("FAILURE", "REVOKED"):
            self._end(FAILURE if state == "FAILURE" else REVOKED, self._failure(result, traceback))
        elif state == "RETRY":
            error = self._failure(result, traceback)
            self._report(Progress(state, meta=self._saved(result)), (ATTEMPT, error))
        else:
            told = result if isinstance(result, dict) else {}
            numbers = as_number(told.get("current")), as_number(told.get("total"))
            self._report(Progress(state, *numbers, str(told.get("status", "")), self._saved(result)))
        self.heard = data

    def say_pending(self, remark: str = "") -> None:
        self._report(Progress("PENDING", label=remark, meta=self._saved(remark or None)))
        self.remark = remark

    def succeed(self, value: object) -> None:
        unwanted = self.claim.flags & TRANSIENT and not self.claim.uses
        self._end(SUCCESS, b"" if unwanted else self._saved(value))

    def fail(self, error: Exception, state: int = FAILURE) -> None:
        data = plain_error(error)
        self._end(state, data if isinstance(error, TrustError) else self._codec.encrypt(ERROR, data))

    def hand_back(self) -> None:
        """The store ends a revoked step as such. One that was resumed meanwhile is queued again."""
        self._end(QUEUED, b"")

    def _end(self, state: int, value: bytes) -> None:
        used = self._used if state == SUCCESS else ()
        self.outcome = self.outcome or Outcome(*self.key, self.claim.token, state, value, used=used)

    def _failure(self, told: object, traceback: str | None) -> bytes:
        return self._codec.encrypt(ERROR, starred(stored_failure(told, traceback, self.celery_id)))

    def _saved(self, value: object) -> bytes:
        return self.connection.save_value(self.claim, value, True)

    def _report(self, progress: Progress, *notes: tuple[int, bytes]) -> None:
        self.connection.store.report(*self.key, self.claim.token, [*notes, (PROGRESS, progress.pack(self._codec))])
