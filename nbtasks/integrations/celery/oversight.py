"""What a driver looks after now and then: revocations, steps that were left behind, and steps that stay silent."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple, TypeVar

from nbtasks.core.plan import DOOMED, FAILURE, QUEUED, STAGED, STARTED
from nbtasks.exceptions import UnknownResultError
from nbtasks.integrations.celery.broker import Broker
from nbtasks.integrations.celery.desk import Desk
from nbtasks.integrations.celery.errand import Errand
from nbtasks.integrations.celery.ledger import Key
from nbtasks.integrations.celery.survey import Survey
from nbtasks.store.contract import Store
from nbtasks.store.records import CANCELLED, Outcome, Value

logger = logging.getLogger("nbtasks.celery")
T = TypeVar("T")
MOST_ASKED: Final = 1000
VANISHED: Final = (
    "Its queue is empty, no Celery worker that answers has it, and no result has come. It may have raised Ignore, "
    "been lost, or stored its result elsewhere. revoke() and resume() send it again."
)


def _stored(store: Store, steps: Mapping[Key, T]) -> Iterator[tuple[Key, T, Value | None, bool]]:
    """Each with its state in the store, if its run is still there, and whether that run is cancelled."""
    by_run: dict[str, list[int]] = {}
    for run, number in steps:
        by_run.setdefault(run, []).append(number)
    for run, numbers in by_run.items():
        info = store.run(run)
        try:
            values: list[Value | None] = [*store.values(run, numbers)]
        except UnknownResultError:
            values = [None] * len(numbers)
        for number, value in zip(numbers, values, strict=True):
            yield (run, number), steps[run, number], value, bool(info and info.status == CANCELLED)


def pass_on_revocations(desk: Desk) -> None:
    doomed = []
    for _, errand, stored, cancelled in _stored(desk.connection.store, dict(desk.errands)):
        if errand.outcome:
            continue
        if stored is None or stored.state != STARTED:  # taken from us by a resume, or when our lease ran out
            desk.forget(errand)
        elif (cancelled or stored.flags & DOOMED) and not errand.revoked:
            doomed.append(errand)
    revoke(desk, doomed, terminate=False)


def revoke(desk: Desk, errands: Iterable[Errand], terminate: bool) -> None:
    """Without `terminate` a step stays in hand until `release_revoked` finds that no worker is running it."""
    errands = list(errands)
    if ours := [errand.celery_id for errand in errands if errand.sending and not errand.watches]:
        desk.broker.revoke(ours, terminate)
    for errand in errands:
        with desk.settling(errand):
            errand.revoked = True
            if terminate or errand.watches or errand.key in desk.unsent:
                errand.hand_back()


def running(broker: Broker, survey: Survey | None, celery_ids: list[str]) -> set[str]:
    with broker.remote() as remote:
        places = remote.places(celery_ids, len(survey.workers) if survey else 1)
    return {name for name, place in places.items() if place == "active"}


def release_revoked(desk: Desk, asked: list[str], still_running: set[str]) -> None:
    over = [name for name in asked if name not in still_running]
    desk.hear(desk.backend.read(over).items())  # it may just have finished
    for errand in [errand for name in over for errand in desk.by_id.get(name, ()) if errand.revoked]:
        with desk.settling(errand):
            errand.hand_back()


def sweep(desk: Desk, holder_prefix: str) -> None:
    """Take back what a dead driver held, and revoke what is out for steps that were revoked while nobody held them."""
    store = desk.connection.store
    for lease in store.leases(expired=True):
        if lease.holder.startswith(holder_prefix):
            store.finish_and_claim(
                lease.holder, [Outcome(claim.run, claim.number, claim.token, QUEUED) for claim in lease.claims]
            )
            store.retire(lease.holder)
    loose = {key: sending for key, sending in desk.ledger.all().items() if key not in desk.errands}
    unwanted = {
        key: sending.celery_id
        for key, sending, stored, _ in _stored(store, loose)
        if stored and (stored.state == STAGED or stored.state > FAILURE)
    }
    if unwanted:
        desk.broker.revoke(list(unwanted.values()))
    for key in unwanted:
        desk.ledger.drop(key)


class Findings(NamedTuple):
    survey: Survey
    vanished: set[str]


def investigate(broker: Broker, queues: Mapping[str, str | None]) -> Findings:
    """`queues` has each silent task's, by its id. This takes seconds, and needs no desk."""
    with broker.remote() as remote:
        survey = Survey.take(remote)
        empty = {queue for queue in set(queues.values()) if queue and survey.serving(queue) and not remote.depth(queue)}
        taken = [name for name, queue in queues.items() if queue in empty][:MOST_ASKED]
        return Findings(survey, set(taken) - remote.places(taken, len(survey.workers)).keys() if taken else set())


def act_on(desk: Desk, asked: Iterable[str], findings: Findings) -> None:
    """A step fails only for what is certain. A task that replaced itself, or waits for a rate limit, looks lost too."""
    desk.survey, said = findings.survey, set()
    errands = [errand for name in asked for errand in desk.by_id.get(name, ()) if not errand.watches]
    desk.hear(desk.backend.read([errand.celery_id for errand in errands]).items())
    for errand in errands:
        if errand.heard or errand.outcome:
            continue
        unserved = errand.queue and findings.survey.unserved(errand.queue)
        remark = VANISHED if errand.celery_id in findings.vanished else unserved or ""
        with desk.settling(errand):
            if objection := desk.objection(errand):
                raise objection
            if remark != errand.remark:
                errand.say_pending(remark)
                said |= {f"{errand.claim.task}: {remark}"} if remark else set()
    for warning in sorted(said):
        logger.warning("%s", warning)
