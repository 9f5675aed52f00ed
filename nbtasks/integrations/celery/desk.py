"""The steps that this process has in hand for a fleet: sending them, hearing of them, and saving their outcomes."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Final

from nbtasks.calls import read_call
from nbtasks.client import Client
from nbtasks.exceptions import StoreUnavailableError, TaskRevokedError
from nbtasks.integrations.celery.backend import Backend
from nbtasks.integrations.celery.broker import Broker
from nbtasks.integrations.celery.errand import Errand
from nbtasks.integrations.celery.errors import FleetUnavailableError
from nbtasks.integrations.celery.ledger import Key, Ledger
from nbtasks.integrations.celery.survey import Survey
from nbtasks.plan import REVOKED
from nbtasks.store.records import Claim

FRESH: Final = 3.0  # seconds for which a survey is good enough to refuse a step
RETRY_AFTER: Final = 1.0


class Desk:
    """Belongs to one thread. Every method is safe to repeat after the store or the fleet was unavailable."""

    def __init__(self, client: Client, queue: str, broker: Broker, backend: Backend) -> None:
        self.client = client
        self.broker = broker
        self.backend = backend
        self.ledger = Ledger(client.store, queue)
        self.errands: dict[Key, Errand] = {}
        self.unsent: dict[Key, Errand] = {}
        self.by_id: dict[str, list[Errand]] = {}  # several steps may watch one task
        self.survey: Survey | None = None
        self._ended: dict[Key, Errand] = {}
        self._has_worked = False
        self._retry_at = 0.0

    def take(self, holder: str, claims: Iterable[Claim]) -> None:
        for claim in claims:
            errand = Errand(self.client, holder, claim)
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
        if time.monotonic() < self._retry_at:
            return
        try:
            for errand in list(self.unsent.values()):
                with self.settling(errand):
                    self._send(errand)
                self.unsent.pop(errand.key, None)
                self._has_worked = self._has_worked or bool(errand.sending and errand.sending.confirmed)
        except FleetUnavailableError as error:
            self._retry_at = time.monotonic() + RETRY_AFTER
            for errand in list(self.unsent.values()):
                with self.settling(errand):
                    if not self._has_worked:
                        errand.cut_off = True
                        errand.fail(error)
                    elif errand.remark != str(error):
                        errand.say_pending(str(error))

    def _send(self, errand: Errand) -> None:
        if not errand.sending:
            errand.prepare()
            self._choose_id(errand)
            self.by_id.setdefault(errand.celery_id, []).append(errand)
        assert errand.sending
        # This also shows that the backend works, before anything is sent whose result it is to hold.
        known = self.backend.read([errand.celery_id]).get(errand.celery_id)
        if errand.message and not errand.sending.confirmed:
            if not known and not self._publish(errand):
                return
            errand.sending = errand.sending._replace(confirmed=True)
        if not errand.watches:
            self.ledger.put(errand.key, errand.sending)
        errand.message, errand.began = None, time.monotonic()
        if not errand.waits:
            errand.succeed(None)
        elif known:
            errand.hear(known)
        else:
            errand.say_pending()

    def _choose_id(self, errand: Errand) -> None:
        if errand.message:
            earlier = self.ledger.get(errand.key) if errand.claim.token > 1 else None
            if earlier and earlier.digest != errand.message.digest:
                self.broker.revoke([earlier.celery_id])
                earlier = None
            errand.sending = earlier or self.ledger.new(errand.message.digest)

    def _publish(self, errand: Errand) -> bool:
        assert errand.message and errand.sending
        expires = read_call(errand.claim.call).expires
        if expires is not None and expires < time.time():
            errand.fail(TaskRevokedError(f"{errand.claim.task} expired before it could be sent."), REVOKED)
            return False
        if not self.survey or (self.objection(errand) and time.monotonic() - self.survey.taken > FRESH):
            with self.broker.remote() as remote:
                self.survey = Survey.take(remote)
        if objection := self.objection(errand):
            raise objection
        self.ledger.put(errand.key, errand.sending)
        self.broker.publish(errand.message, errand.celery_id)
        return True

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
        self.client.store.trip(ended[0].holder, [errand.outcome for errand in ended if errand.outcome])
        for errand in ended:
            if not errand.cut_off:
                self.ledger.drop(errand.key)
            self.forget(errand)
