"""Firing each tick once, however many schedulers there are and wherever one of them dies.

A scheduler first claims the tick, which records a new run id in the entry's state, then sends the run, and then
deletes the claim. A claim that stays there for a lease is sent by whoever sees it. The store ignores a run whose id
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
from nbtasks.runs import ticks
from nbtasks.runs.sender import Sender
from nbtasks.schedule.entries import Entry
from nbtasks.schedule.rules import LONGEST_UNASKED, Asked
from nbtasks.schedule.states import ClaimedTick, EntryState, StateStore

POLL_INTERVAL: Final = 1.0  # most seconds between checks of the entries, their states and the clock
HEARTBEAT_INTERVAL: Final = 10.0  # seconds
IS_DUE_FAILED: Final = "is_due failed with "
logger = logging.getLogger("nbtasks.schedule")


class Scheduler:
    def __init__(self, app: EngineApp, states: StateStore, clock: Callable[[], float]) -> None:
        self.app = app
        self.connection = states.connection
        self.clock = clock
        self.states = states
        self._registered: dict[str, Entry] = {}

    def fire_due(self, entries: Mapping[str, Entry], zone: tzinfo) -> float:
        """Fire at most one tick of each entry, and return the seconds until there may be more to do."""
        self.leave(keeping=entries)
        states = self.states.read(entries)
        soonest = self.clock() + POLL_INTERVAL
        for entry in entries.values():
            state = states.get(entry.name, EntryState())
            if self._registered.get(entry.name) is not entry or not state.meaning:
                state = self._register(entry)
            if not state.removed:
                soonest = min(soonest, self._fire_if_due(entry, state, zone))
        return max(soonest - self.clock(), 0)

    def leave(self, keeping: Collection[str] = ()) -> None:
        """Withdraw its heartbeats. Any other scheduler that has those entries writes new ones."""
        for name in [name for name in self._registered if name not in keeping]:
            self.states.change(name, lambda state: state._replace(seen=0))
            del self._registered[name]

    def _register(self, entry: Entry) -> EntryState:
        """An entry that is known with the same rule keeps its place, which is how missed ticks are found."""
        rule = entry.rule
        now = self.clock()

        def registered(state: EntryState) -> EntryState:
            if state.removed:
                state = EntryState(steered=state.steered)
            if state.meaning != rule.key:
                state = state._replace(meaning=rule.key, last=max(rule.start(now), state.last), due=0)
            due = rule.next_due(state.last, min(state.due, now + LONGEST_UNASKED))  # its code may have changed
            return state._replace(sends=repr(entry.canvas), when=rule.text, due=due, seen=now)

        state = self.states.change(entry.name, registered)
        self._registered[entry.name] = entry
        if state.paused:
            logger.info("%s is paused.", entry.name)
        return state

    def _fire_if_due(self, entry: Entry, state: EntryState, zone: tzinfo) -> float:
        """Returns the moment at which to look again."""
        now = self.clock()
        if abs(now - state.seen) >= HEARTBEAT_INTERVAL or state.due < state.last:
            state = self.states.change(
                entry.name, lambda old: old._replace(seen=now, due=entry.rule.next_due(old.last, old.due))
            )
        for claim in state.unsent:
            if abs(now - claim.claimed_at) >= self.app.conf.worker_lease:
                self._take_over(entry, claim, zone)
        if state.paused:
            return now + POLL_INTERVAL
        due = entry.rule.next_due(state.last, state.due)
        if due > now:
            return due
        if isinstance(entry.rule, Asked):
            return self._fire_if_it_says_so(entry, entry.rule, state, zone)
        run = new_id()
        last_before = state.last
        state = self.states.change(entry.name, lambda state: self._claim_tick(entry, state, run, now))
        self._send_if_claimed(entry, state, run, zone)
        if state.last == last_before:  # the tick waits for the run before it
            return now + POLL_INTERVAL / 10
        return entry.rule.after(state.last)

    def _fire_if_it_says_so(self, entry: Entry, rule: Asked, asked: EntryState, zone: tzinfo) -> float:
        """Of the schedulers that ask at one time, only the first to store its answer acts on it."""
        error_text = ""
        try:
            is_due, wait = rule.ask(asked.last)
        except Exception as error:
            is_due, wait = False, POLL_INTERVAL
            error_text = masked(f"{IS_DUE_FAILED}{type(error).__name__}: {error}")
            if error_text != asked.error:
                logger.error("Schedule entry %r: %s", entry.name, error_text)
        run, now = new_id(), self.clock()

        def answered(state: EntryState) -> EntryState:
            if state.paused or state.removed or (state.last, state.due) != (asked.last, asked.due):
                return state
            if is_due:
                state = self._claim_tick(entry, state, run, now)
            if error_text or state.error.startswith(IS_DUE_FAILED):
                state = state._replace(error=error_text)
            return state._replace(due=now + wait)

        state = self.states.change(entry.name, answered)
        self._send_if_claimed(entry, state, run, zone)
        return state.due

    def _send_if_claimed(self, entry: Entry, state: EntryState, run: str, zone: tzinfo) -> None:
        for claim in state.unsent:
            if claim.run == run:
                self._send(entry, claim, zone)

    def _claim_tick(self, entry: Entry, state: EntryState, run: str, now: float) -> EntryState:
        rule = entry.rule
        due = rule.after(state.last)
        if state.paused or state.removed or due > now:
            return state
        tick = due if entry.catch_up else rule.latest(due, now)
        advanced = state._replace(last=tick, due=rule.after(tick))
        if not entry.overlap and state.newest and self._last_run_is_unfinished(state):
            if tick <= state.newest.claimed_at:  # it was missed before that run began, and waits its turn
                return state
            return advanced._replace(skipped=state.skipped + 1)
        claim = ClaimedTick(run, tick, now)
        return advanced._replace(unsent=(*state.unsent, claim), newest=claim, skipped=0, moved=False)

    def _last_run_is_unfinished(self, state: EntryState) -> bool:
        if state.unsent:
            return True
        found = self.states.newest_run(state)
        return bool(found and found.run.open and not found.connection.is_interrupted(found.run))

    def _take_over(self, entry: Entry, claim: ClaimedTick, zone: tzinfo) -> None:
        mine = claim._replace(claimed_at=self.clock())

        def taken_over(state: EntryState) -> EntryState:
            return state._replace(unsent=tuple(mine if other == claim else other for other in state.unsent))

        state = self.states.change(entry.name, taken_over)
        if mine in state.unsent:
            self._send(entry, mine, zone)

    def _send(self, entry: Entry, claim: ClaimedTick, zone: tzinfo) -> None:
        moment = datetime.fromtimestamp(claim.tick, zone)
        scheduled_at = moment.isoformat()
        tick = ticks.Tick(entry.name, ticks.time_text(moment), self.states.space)
        error_text = ""
        try:
            sender = Sender(self.app, self.connection)
            prepared = sender.prepare(entry.canvas, claim.run, scheduled_at)
            sender.submit(prepared._replace(run=ticks.marked(prepared.run, tick, self.connection.codec)))
            logger.info("Sent %r for %s as %s.", entry.name, scheduled_at, claim.run)
        except StoreUnavailableError:
            raise  # the claim stays, and is sent later
        except Exception as error:
            error_text = masked(f"{type(error).__name__}: {error}")
        is_new = False

        def without_claim(state: EntryState) -> EntryState:
            nonlocal is_new
            is_new = state.error != error_text
            return state._replace(
                unsent=tuple(other for other in state.unsent if other.run != claim.run), error=error_text
            )

        self.states.change(entry.name, without_claim)
        if error_text and is_new:
            logger.error("Schedule entry %r could not be sent. %s", entry.name, error_text)
