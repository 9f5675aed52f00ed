"""Saving how claims ended."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

from nbtasks.core.plan import (
    CAPPED,
    DELAYED,
    DOOMED,
    GREW,
    IGNORED,
    NO_CAUSE,
    REPLACED,
    STARTED,
    SUCCESS,
    TO_PRUNE,
    WAITING,
)
from nbtasks.store.deferred import Deferred
from nbtasks.store.pieces import NARROW, pieces
from nbtasks.store.records import CANCELLED, GROWN, Outcome, lane
from nbtasks.store.sqlite.deferred import count_uses
from nbtasks.store.sqlite.gates import Gates
from nbtasks.store.sqlite.transaction import RunRow, Transaction
from nbtasks.store.sqlite.turns import GATE

_STOPPED: Final = DOOMED | TO_PRUNE


def save_outcomes(tx: Transaction, outcomes: Sequence[Outcome]) -> list[int]:
    """Returns the keys of the steps that are no longer held."""
    by_key: dict[int, tuple[RunRow, Outcome]] = {}
    for outcome in outcomes:
        run = tx.run(outcome.run)
        if run is None:
            continue
        tx.refuse_if_paused(run)
        by_key[run.base + outcome.number] = run, outcome
    if not by_key:
        return []
    current = {}
    for keys in pieces(list(by_key)):
        for key, state, token, flags, successors in tx.steps("key, state, token, flags, next", keys):
            if state == STARTED:
                current[key] = token, flags, successors
    saved, endings, capped = [], [], []
    for key, (run, outcome) in by_key.items():
        if key not in current:
            continue
        token, flags, successors = current[key]
        if token != outcome.token:
            continue
        saved.append(key)
        if flags & CAPPED:
            capped.append(key)
        number = outcome.number
        for kind, data in outcome.notes:
            tx.log(run, kind, number, data)
        goes_on = outcome.state < SUCCESS or outcome.growths
        if flags & _STOPPED or (goes_on and run.status == CANCELLED):
            stop = tx.prune if flags & TO_PRUNE else tx.revoke
            stop(key, successors)
            continue
        if outcome.used or outcome.growths:
            _use_values(tx, run, outcome.used)
            _grow(tx, run, outcome)
        if outcome.state < SUCCESS:
            _go_on(tx, run, outcome)
            continue
        cause = NO_CAUSE if outcome.state == SUCCESS else number
        if outcome.flags & IGNORED:
            cause = ~number
        flags |= outcome.flags
        endings.append((outcome.state, flags, cause, outcome.value, outcome.started, outcome.ended or tx.now, key))
        tx.ended(run, number, outcome.state, cause, successors)
    tx.sql_many(
        "UPDATE steps SET state = ?, flags = ?, cause = ?, value = ?,"
        " started = coalesce(nullif(?, 0), started), ended = ? WHERE key = ?",
        endings,
    )
    tx.release()
    if capped:
        Gates(tx).refill(Counter(name for keys in pieces(capped) for (name,) in tx.steps(GATE, keys)))
    return saved


def _go_on(tx: Transaction, run: RunRow, outcome: Outcome) -> None:
    """Save an outcome that does not end its step: a replacement, a retry, or a step handed back."""
    key, state = run.base + outcome.number, outcome.state
    if outcome.resend:
        tx.sql(
            "UPDATE steps SET call = ?, args = ?, queue = ?, priority = ?, needs = coalesce(?, needs) WHERE key = ?",
            (*outcome.resend, key),
        )
    [(queue, needs, due, flags, value)] = tx.steps("queue, needs, due, flags, value", [key])
    lane_name, flags = lane(run.owner, queue, needs), flags | outcome.flags
    if state == WAITING:
        flags |= REPLACED
        [value] = [b"%d" % growth.head for growth in outcome.growths if growth.target == outcome.number]
    elif state == DELAYED:
        due, value = tx.now + outcome.delay, outcome.value
        state = tx.enqueued(lane_name, due)
    else:
        value = b""
        tx.lanes_to_wake.add(lane_name)
    tx.sql(
        "UPDATE steps SET state = ?, flags = ?, lane = ?, due = ?, value = ?, retries = retries + ?,"
        " losses = losses + ? WHERE key = ?",
        (state, flags, lane_name, due, value, outcome.state == DELAYED, outcome.lost, key),
    )
    tx.moved(run, outcome.number, state)


def _grow(tx: Transaction, run: RunRow, outcome: Outcome) -> None:
    """Make the steps that it staged part of the run."""
    for first, size, head, target in outcome.growths:
        tx.sql(
            "UPDATE steps SET waits = waits + 1, flags = flags | ? WHERE key = ?",
            (0 if target == outcome.number else GREW, run.base + target),
        )
        run.total += size
        run.open += size
        tx.log(run, GROWN, target, str([outcome.number, first, size, head]).encode())
        tx.defer(run, Deferred.OPEN, first, first + size - 1)


def _use_values(tx: Transaction, run: RunRow, used: Sequence[int]) -> None:
    count_uses(tx, run, used[:NARROW])
    for some in pieces(used[NARROW:]):
        tx.defer(run, Deferred.COUNT_USES, " ".join(map(str, some)), 0)
