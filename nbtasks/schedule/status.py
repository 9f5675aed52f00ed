"""How an entry stands, for people."""

from datetime import datetime, tzinfo
from typing import Any, Final, NamedTuple

from nbtasks.core.tables import Table
from nbtasks.engine import EngineApp, engine_of
from nbtasks.results import AsyncResult, handle_for
from nbtasks.results.reference import Place
from nbtasks.schedule.entries import Entry
from nbtasks.schedule.ledger import State
from nbtasks.schedule.scheduler import PRESENCE

OUTCOMES: Final = {"SUCCESS": "done", "FAILURE": "failed", "REVOKED": "cancelled"}


class Status(NamedTuple):
    name: str
    sends: str
    when: str
    last_at: datetime | None
    last_run: AsyncResult[Any] | None
    outcome: str
    next_at: datetime | None
    paused: bool
    has_scheduler: bool


def has_scheduler(state: State, now: float) -> bool:
    return not state.removed and now - state.seen < 3 * PRESENCE


def status_of(name: str, entry: Entry | None, state: State, app: EngineApp, zone: tzinfo, now: float) -> Status:
    """`entry` is None for one that only another process defines."""
    sends, when, due = state.sends, state.when, state.due
    if entry:
        rule = entry.rule
        sends, when = repr(entry.canvas), rule.text
        due = rule.after(state.last if state.meaning == rule.meaning else rule.start(now))
    last_at = datetime.fromtimestamp(state.newest.tick, zone) if state.newest else None
    last_run, outcome = _last_run(state, app)
    if state.skipped:
        outcome += f"; {state.skipped:,} skipped since"
    if state.removed:
        outcome = "removed"
    next_at = None if state.paused or state.removed else datetime.fromtimestamp(due, zone)
    return Status(name, sends, when, last_at, last_run, outcome, next_at, state.paused, has_scheduler(state, now))


def _last_run(state: State, app: EngineApp) -> tuple[AsyncResult[Any] | None, str]:
    connection = engine_of(app).sending_connection
    if state.newest is None:
        return None, ""
    if (run := connection.store.run(state.newest.run)) is None:
        return None, "being sent" if state.unsent else f"not sent: {state.error}" if state.error else "expired"
    [head] = connection.store.records(run.id, [run.head])
    handle = handle_for(app, Place(connection, run.id, run.head), head.flags, head.call)
    if run.open:
        return handle, "interrupted" if connection.is_interrupted(run) else "not finished"
    return handle, OUTCOMES.get(handle.state, "ended")


def table_of(statuses: list[Status], zone: tzinfo) -> Table:
    def clock(moment: datetime | None) -> str:
        return f"{moment:%a %Y-%m-%d %H:%M:%S}" if moment else ""

    def upcoming(status: Status) -> str:
        if status.next_at is None:
            return "paused" if status.paused else ""
        return clock(status.next_at) + " (no scheduler)" * (not status.has_scheduler)

    rows: list[list[Any]] = [[s.name, s.sends, s.when, clock(s.last_at), s.outcome, upcoming(s)] for s in statuses]
    return Table(f"Schedule ({zone})", ["name", "sends", "when", "last", "outcome", "next"], rows)
