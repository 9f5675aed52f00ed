"""Firing each tick once, however many schedulers there are and wherever one of them dies.

A scheduler first takes the tick, which records a new run id in the ledger, then sends the run, and then strikes
the ticket off. A ticket that stays there for a lease is sent by whoever sees it. The store ignores a run whose id
it has, so that is harmless if the first scheduler had got as far as sending.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, tzinfo
from typing import Final

from nbtasks.core.credentials import masked
from nbtasks.core.ids import new_id
from nbtasks.engine import EngineApp
from nbtasks.exceptions import StoreUnavailableError
from nbtasks.results.connection import Connection
from nbtasks.runs.sender import Sender
from nbtasks.schedule.entries import Entry
from nbtasks.schedule.ledger import Ledger, State, Ticket

GLANCE: Final = 1.0  # most seconds between looks at the entries, the ledger and the clock
PRESENCE: Final = 10.0  # seconds between a scheduler's signs of life
logger = logging.getLogger("nbtasks.schedule")


class Scheduler:
    def __init__(self, app: EngineApp, connection: Connection, clock: Callable[[], float]) -> None:
        self.app, self.connection, self.clock = app, connection, clock
        self.ledger = Ledger(app, connection)
        self._enrolled: dict[str, Entry] = {}

    def fire_due(self, entries: Mapping[str, Entry], zone: tzinfo) -> float:
        """Fire at most one tick of each entry, and return the seconds until there may be more to do."""
        self.leave(keeping=entries)
        states, soonest = self.ledger.states(entries), self.clock() + GLANCE
        for entry in entries.values():
            state = states.get(entry.name, State())
            if self._enrolled.get(entry.name) is not entry or not state.meaning:
                state = self._enrol(entry)
            if not state.removed:
                soonest = min(soonest, self._tend(entry, state, zone))
        return max(soonest - self.clock(), 0)

    def leave(self, keeping: Collection[str] = ()) -> None:
        """Take back its signs of life. Any other scheduler that has those entries gives new ones."""
        for name in [name for name in self._enrolled if name not in keeping]:
            self.ledger.change(name, lambda state: state._replace(seen=0))
            del self._enrolled[name]

    def _enrol(self, entry: Entry) -> State:
        """An entry that is known with the same rule keeps its place, which is how missed ticks are found."""
        rule, now = entry.rule, self.clock()

        def enrolled(state: State) -> State:
            if state.removed:
                state = State()
            if state.meaning != rule.meaning:
                state = state._replace(meaning=rule.meaning, last=max(rule.start(now), state.last))
            return state._replace(sends=repr(entry.canvas), when=rule.text, due=rule.after(state.last), seen=now)

        state = self.ledger.change(entry.name, enrolled)
        self._enrolled[entry.name] = entry
        return state

    def _tend(self, entry: Entry, state: State, zone: tzinfo) -> float:
        """Returns the moment at which to look again."""
        now = self.clock()
        if abs(now - state.seen) >= PRESENCE or state.due < state.last:
            state = self.ledger.change(entry.name, lambda old: old._replace(seen=now, due=entry.rule.after(old.last)))
        for ticket in state.unsent:
            if abs(now - ticket.taken) >= self.app.conf.worker_lease:
                self._take_over(entry, ticket, zone)
        if state.paused:
            return now + GLANCE
        if (due := entry.rule.after(state.last)) > now:
            return due
        run, before = new_id(), state.last
        state = self.ledger.change(entry.name, lambda state: self._take(entry, state, run, now))
        for ticket in state.unsent:
            if ticket.run == run:
                self._send(entry, ticket, zone)
        return now + GLANCE / 10 if state.last == before else entry.rule.after(state.last)

    def _take(self, entry: Entry, state: State, run: str, now: float) -> State:
        rule = entry.rule
        if state.paused or state.removed or (due := rule.after(state.last)) > now:
            return state
        tick = due if entry.catch_up else rule.latest(due, now)
        passed = state._replace(last=tick, due=rule.after(tick))
        if not entry.overlap and state.newest and self._is_going(state):
            # A tick that was missed before that run began is being caught up on, and waits its turn.
            return state if tick <= state.newest.taken else passed._replace(skipped=state.skipped + 1)
        ticket = Ticket(run, tick, now)
        return passed._replace(unsent=(*state.unsent, ticket), newest=ticket, skipped=0)

    def _is_going(self, state: State) -> bool:
        run = state.newest and self.connection.store.run(state.newest.run)
        return bool(state.unsent or (run and run.open and not self.connection.is_interrupted(run)))

    def _take_over(self, entry: Entry, ticket: Ticket, zone: tzinfo) -> None:
        mine = ticket._replace(taken=self.clock())
        state = self.ledger.change(
            entry.name, lambda state: state._replace(unsent=tuple(mine if t == ticket else t for t in state.unsent))
        )
        if mine in state.unsent:
            self._send(entry, mine, zone)

    def _send(self, entry: Entry, ticket: Ticket, zone: tzinfo) -> None:
        scheduled_at, problem = datetime.fromtimestamp(ticket.tick, zone).isoformat(), ""
        try:
            sender = Sender(self.app, self.connection)
            sender.submit(sender.prepare(entry.canvas, ticket.run, scheduled_at))
            logger.info("Sent %r for %s as %s.", entry.name, scheduled_at, ticket.run)
        except StoreUnavailableError:
            raise  # the ticket stays, and is sent later
        except Exception as error:
            problem = masked(f"{type(error).__name__}: {error}")
        is_news = False

        def struck_off(state: State) -> State:
            nonlocal is_news
            is_news = state.error != problem
            return state._replace(unsent=tuple(t for t in state.unsent if t.run != ticket.run), error=problem)

        self.ledger.change(entry.name, struck_off)
        if problem and is_news:
            logger.error("Schedule entry %r could not be sent. %s", entry.name, problem)
