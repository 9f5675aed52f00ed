"""How an entry stands, for people."""

from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any, Final

from nbtasks.core.tables import Table
from nbtasks.results import AsyncResult, handle_for
from nbtasks.results.reference import Place
from nbtasks.schedule.entries import Entry
from nbtasks.schedule.scheduler import HEARTBEAT_INTERVAL, IS_DUE_FAILED
from nbtasks.schedule.states import EntryState, StateStore

OUTCOMES: Final = {"SUCCESS": "done", "FAILURE": "failed", "REVOKED": "cancelled"}


@dataclass(frozen=True)
class Status:
    """How an entry stood when `app.schedule[name]` was read.

    Args:
        name: The entry's name.
        sends: Its canvas, as text.
        when: Its schedule, as text.
        last_at: The time of its last tick, or None.
        last_run: A handle on that tick's run, or None.
        outcome: What became of that run, such as "done", or why it was not sent.
        next_at: The time of its next tick, or None if it is paused. With an `is_due` of its own, of the next check.
        paused: Whether it is paused.
        has_scheduler: Whether a scheduler has reported on it in the last 30 seconds.

    Example:
        >>> name = app.add_periodic_task("1h", add.s(1, 2))
        >>> status = app.schedule[name]
        >>> status.when, status.last_run, status.paused
        ('every 1 h', None, False)
        >>> app.schedule.remove(name)
    """

    name: str
    sends: str
    when: str
    last_at: datetime | None
    last_run: AsyncResult[Any] | None
    outcome: str
    next_at: datetime | None
    paused: bool
    has_scheduler: bool


def has_scheduler(state: EntryState, now: float) -> bool:
    return not state.removed and now - state.seen < 3 * HEARTBEAT_INTERVAL


def status_of(
    name: str, entry: Entry | None, state: EntryState, states: StateStore, zone: tzinfo, now: float
) -> Status:
    """`entry` is None for one that only another process defines."""
    sends = state.sends
    when = state.when
    due = state.due
    if entry:
        rule = entry.rule
        sends = repr(entry.canvas)
        when = rule.text
        due = rule.next_due(state.last, state.due) if state.meaning == rule.key else rule.after(rule.start(now))
    last_at = datetime.fromtimestamp(state.newest.tick, zone) if state.newest else None
    last_run, outcome = _last_run(state, states)
    if state.skipped:
        outcome += f"; {state.skipped:,} skipped since"
    if state.error.startswith(IS_DUE_FAILED):
        outcome = state.error
    if state.removed:
        outcome = "removed"
    next_at = None if state.paused or state.removed else datetime.fromtimestamp(due, zone)
    return Status(name, sends, when, last_at, last_run, outcome, next_at, state.paused, has_scheduler(state, now))


def _last_run(state: EntryState, states: StateStore) -> tuple[AsyncResult[Any] | None, str]:
    if state.newest is None:
        return None, ""
    found = states.newest_run(state)
    if found is None:
        return None, _why_no_run(state)
    connection, run = found
    [head] = connection.store.records(run.id, [run.head])
    handle = handle_for(states.app, Place(connection, run.id, run.head), head.flags, head.call)
    if run.open:
        return handle, "interrupted" if connection.is_interrupted(run) else "not finished"
    return handle, OUTCOMES.get(handle.state, "ended")


def _why_no_run(state: EntryState) -> str:
    if state.unsent:
        return "being sent"
    if state.error:
        return f"not sent: {state.error}"
    if state.moved:
        return "sent to another store"
    return "expired"


def table_of(statuses: list[Status], zone: tzinfo) -> Table:
    rows = [
        [status.name, status.sends, status.when, _time_text(status.last_at), status.outcome, _next_text(status)]
        for status in statuses
    ]
    return Table(f"Schedule ({zone})", ["name", "sends", "when", "last", "outcome", "next"], rows)


def _time_text(moment: datetime | None) -> str:
    return f"{moment:%a %Y-%m-%d %H:%M:%S}" if moment else ""


def _next_text(status: Status) -> str:
    if status.paused:
        return "paused"
    if status.next_at and not status.has_scheduler:
        return f"{_time_text(status.next_at)} (no scheduler)"
    return _time_text(status.next_at)
