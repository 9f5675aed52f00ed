"""Telling the store what became of a dead executor's steps, from its journal and from why it was killed."""

import logging
import signal
from typing import Final

from nbtasks.codec.plain_errors import plain_error
from nbtasks.core.plan import FAILURE, QUEUED, REVOKED
from nbtasks.store.contract import Store
from nbtasks.store.records import OUTPUT, Claim, Outcome
from nbtasks.worker.endings import Ending, endings_among
from nbtasks.worker.supervising import losses, shared_steps
from nbtasks.worker.supervising.child import Child, ticket_of

logger = logging.getLogger("nbtasks.worker")
KILL: Final = getattr(signal, "SIGKILL", signal.SIGTERM)


def bury(child: Child, store: Store, secret: str | None, awaits_resume: bool) -> list[Ending]:
    """Returns what hooks and signals are to hear of. `awaits_resume` says that no other worker will take its steps."""
    if child.journal.sharing():
        return _bury_shared(child, store, secret, awaits_resume)
    batch = child.journal.read()
    outcomes = {(outcome.run, outcome.number, outcome.token): outcome for outcome in batch.done}
    stopped: list[Claim] = []
    for claim in child.claims(store):
        ticket = ticket_of(claim)
        if ticket not in (batch.running, batch.unrecorded):
            outcomes.setdefault(ticket, Outcome(*ticket, QUEUED))
            continue
        if child.was_signalled_for(ticket):
            outcomes[ticket] = Outcome(*ticket, REVOKED)
        else:
            outcomes[ticket] = _outcome_of_running(child, claim, awaits_resume)
            stopped.append(claim)
        if not child.verdict or child.verdict[0] == FAILURE:
            logger.info("Executor %s %s while it ran %s.", child.holder, child.how_it_ended(), claim.task)
        _add_last_words(child, claim, outcomes[ticket], store, secret)
    store.finish_and_claim(child.holder, list(outcomes.values()))
    endings = endings_among(stopped, list(outcomes.values()), KILL)
    if child.signalled:
        endings.append(child.signalled[0])
        child.signalled = None
    return endings


def _outcome_of_running(child: Child, claim: Claim, awaits_resume: bool) -> Outcome:
    if not child.verdict:
        return losses.blamed(claim, child.how_it_ended())
    state, error = child.verdict
    if state == QUEUED:
        return losses.handed_back(claim, child.how_it_ended(), awaits_resume)
    return Outcome(*ticket_of(claim), state, plain_error(error))


def _bury_shared(child: Child, store: Store, secret: str | None, awaits_resume: bool) -> list[Ending]:
    claims = {(claim.run, claim.number): claim for claim in child.claims(store)}
    outcomes = shared_steps.after_death(child, list(claims.values()), awaits_resume)
    if outcomes:
        if not child.verdict:
            logger.info("Executor %s %s while it ran %d steps.", child.holder, child.how_it_ended(), len(claims))
        culprit = outcomes[0]
        _add_last_words(child, claims[culprit.run, culprit.number], culprit, store, secret)
    store.finish_and_claim(child.holder, outcomes)
    return endings_among(list(claims.values()), outcomes)


def _add_last_words(child: Child, claim: Claim, outcome: Outcome, store: Store, secret: str | None) -> None:
    """What a step printed just before its executor died."""
    words = child.unread_output()
    if not words:
        return
    from nbtasks.codec.notes import pack_output
    from nbtasks.codec.values import Codec  # a supervisor starts sooner without the pickling machinery

    codec = Codec(store.private, secret, store.max_value_size, store.blob)
    outcome.notes = [(OUTPUT, pack_output(words, codec.for_reply(claim.args))), *outcome.notes]
