"""The steps that this process has in hand for a fleet: sending them, hearing of them, and saving their outcomes."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Final

from nbtasks.core.calls import read_call
from nbtasks.core.plan import REVOKED
from nbtasks.exceptions import StoreUnavailableError, TaskRevokedError
from nbtasks.integrations.celery.backend import Backend
from nbtasks.integrations.celery.broker import Broker
from nbtasks.integrations.celery.errand import Errand
from nbtasks.integrations.celery.errors import FleetUnavailableError
from nbtasks.integrations.celery.ledger import Key, Ledger
from nbtasks.integrations.celery.survey import Survey
from nbtasks.results.connection import Connection
from nbtasks.store.records import Claim

FRESH: Final = 3.0  # seconds for which a survey is good enough to refuse a step
RETRY_AFTER: Final = 1.0


class Desk:
    """Belongs to one thread. Every method is safe to repeat after the store or the fleet was unavailable."""

    def __init__(self, connection: Connection, queue: str, broker: Broker, backend: Backend) -> None:
        self.connection = connection
        self.broker = broker
        self.backend = backend
        self.ledger = Ledger(connection.store, queue)
        self.errands: dict[Key, Errand] = {}
        self.unsent: dict[Key, Errand] = {}
        self.by_id: dict[str, list[Errand]] = {}  # several steps may watch one task
        self.survey: Survey | None = None
        self._ended: dict[Key, Errand] = {}
        self._vetted: set[tuple[str, str | None]] = set()
        self._has_worked = False
        self._retry_at = 0.0

    def take(self, holder: str, claims: Iterable[Claim]) -> None:
        for claim in claims:
            errand = Errand(self.connection, holder, claim)
            if earlier := self.errands.get(errand.key):
                self.forget(earlier)
            self.errands[errand.key] = self.unsent[errand.key] = errand

    def forget(self, errand: Errand) -> None:
        for table in (self.errands, self.unsent, self._ended):
            table.pop(errand.key, None)
        if rest := [other for other in self.by_id.pop(errand.celery_id, ()) if other is not errand]:
            self.by_id[errand.celery_id] = rest

    @contextlib.contextmanager
    def settling(self, errand: Errand) -> Iterator[None]:
        """Whatever goes wrong with one step, short of an outage, fails that step alone."""
        try:
            yield
        except (StoreUnavailableError, FleetUnavailableError):
            raise
        except Exception as error:
            errand.fail(error)
        if errand.outcome:
            self.unsent.pop(errand.key, None)
            self._ended[errand.key] = errand

    # Sending

    def send(self) -> None:
        """An outage is waited out, unless the fleet has never been reached: then its URLs are the likelier cause."""
        if not self.unsent or time.monotonic() < self._retry_at:
            return
        try:
            self._identify()
            self._pick_up()
            self._publish()
        except FleetUnavailableError as error:
            self._retry_at = time.monotonic() + RETRY_AFTER
            for errand in list(self.unsent.values()):
                with self.settling(errand):
                    if not self._has_worked:
                        errand.cut_off = True
                        errand.fail(error)
                    elif errand.remark != str(error):
                        errand.say_pending(str(error))

    def _identify(self) -> None:
        for errand in [errand for errand in self.unsent.values() if not errand.sending]:
            with self.settling(errand):
                errand.prepare()
                self._choose_id(errand)
                self.by_id.setdefault(errand.celery_id, []).append(errand)

    def _pick_up(self) -> None:
        """Those that are out already. This also shows that the backend works, before anything depends on it."""
        known = self.backend.read([errand.celery_id for errand in self.unsent.values()])
        for errand in list(self.unsent.values()):
            if errand.celery_id in known or (errand.sending and errand.sending.confirmed):
                with self.settling(errand):
                    self._is_out(errand, known.get(errand.celery_id))

    def _publish(self) -> None:
        for errand in list(self.unsent.values()):
            with self.settling(errand):
                self._clear_to_go(errand)
        going = {errand.celery_id: errand for errand in self.unsent.values()}

        def answer(celery_id: str, refusal: Exception | None) -> None:
            with self.settling(errand := going[celery_id]):
                if refusal:
                    errand.fail(refusal)
                else:
                    self._is_out(errand, None)

        if going:
            self.broker.publish({name: errand.message for name, errand in going.items() if errand.message}, answer)

    def _is_out(self, errand: Errand, known: bytes | None) -> None:
        assert errand.sending
        errand.sending, errand.message = errand.sending._replace(confirmed=True), None
        errand.began, self._has_worked = time.monotonic(), True
        if not errand.watches:
            self.ledger.put(errand.key, errand.sending)
        if not errand.waits:
            errand.succeed(None)
        elif known:
            errand.hear(known)
        else:
            errand.say_pending()
        del self.unsent[errand.key]

    def _choose_id(self, errand: Errand) -> None:
        if errand.message:
            earlier = self.ledger.get(errand.key) if errand.claim.token > 1 else None
            if earlier and earlier.digest != errand.message.digest:
                self.broker.revoke([earlier.celery_id])
                earlier = None
            errand.sending = earlier or self.ledger.new(errand.message.digest)

    def _clear_to_go(self, errand: Errand) -> None:
        assert errand.sending
        expires = read_call(errand.claim.call).expires
        if expires is not None and expires < time.time():
            errand.fail(TaskRevokedError(f"{errand.claim.task} expired before it could be sent."), REVOKED)
            return
        if self._needs_survey(errand):
            with self.broker.remote() as remote:
                self.survey = Survey.take(remote)
        self._vetted.add((errand.claim.task, errand.queue))
        if objection := self.objection(errand):
            raise objection
        self.ledger.put(errand.key, errand.sending)

    def _needs_survey(self, errand: Errand) -> bool:
        """An old one is enough to let a step through, but not to refuse it, nor to judge a task that it lacks."""
        if not self.survey:
            return True
        if self.objection(errand):
            return time.monotonic() - self.survey.taken > FRESH
        task, queue = errand.claim.task, errand.queue
        return (task, queue) not in self._vetted and not self.survey.able(task, queue)

    def objection(self, errand: Errand) -> Exception | None:
        database = self.backend.database if errand.waits else None
        return self.survey.objection(errand.claim.task, errand.queue, database) if self.survey else None

    # Collecting

    def hear(self, changes: Iterable[tuple[str, bytes]]) -> None:
        for celery_id, data in changes:
            for errand in self.by_id.get(celery_id, ()):
                with self.settling(errand):
                    errand.hear(data)

    def save(self) -> None:
        ended = list(self._ended.values())
        if not ended:
            return
        for errand in ended:
            if errand.revoked:  # first, as it may be queued again, and workers now refuse its id
                self.ledger.drop(errand.key)
        self.connection.store.finish_and_claim(ended[0].holder, [errand.outcome for errand in ended if errand.outcome])
        for errand in ended:
            if not errand.cut_off:
                self.ledger.drop(errand.key)
            self.forget(errand)
