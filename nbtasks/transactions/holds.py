"""Keeping a send in the store while its transaction commits, so that a sender which dies then leaves a trace."""

import contextlib
import inspect
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Final, ParamSpec, TypeVar

from nbtasks.exceptions import DuplicateIdError, LimitExceededError, StoreError, StoreUnavailableError
from nbtasks.results.connection import Connection
from nbtasks.runs.sender import PreparedRun

logger = logging.getLogger("nbtasks")
RENEWALS_PER_LEASE: Final = 4
TICK: Final = 0.05  # seconds between the keeper's looks at its own lists
REST: Final = 10  # a store that failed is left alone for this many times as long as it took to fail

P = ParamSpec("P")
R = TypeVar("R")

_resting_until: weakref.WeakKeyDictionary[Connection, float] = weakref.WeakKeyDictionary()


def one_try(method: Callable[P, R]) -> Callable[P, R]:
    """A store's method, without the retries that a connection puts around it."""
    unwrapped: Callable[P, R] = inspect.unwrap(method, stop=inspect.ismethod)
    return unwrapped


class Hold:
    """A sender's lease on a HELD run. It is renewed until `let_go`, or until nothing refers to it.

    Each call of the store gets one try, since the user's transaction must not wait for an outage to end.
    """

    def __init__(self, connection: Connection, prepared: PreparedRun) -> None:
        self.connection = connection
        self.prepared = prepared
        self.is_stored = False  # for certain: a write that failed may have got through as well
        self.is_renewed = False
        self.lease: float = connection.settings.worker_lease
        self.next_renewal = 0.0
        self._was_tried = False
        self._renewed_at = 0.0  # by the wall clock, which goes on while a laptop sleeps
        self._has_lapsed = False

    def store(self) -> None:
        """A failure is only logged: the send is tried again after the commit, which raises if that fails too."""
        began = time.monotonic()
        if began < _resting_until.get(self.connection, 0):
            return
        run = self.prepared.run
        self._was_tried, self._renewed_at = True, time.time()
        try:
            one_try(self.connection.store.hold)(run, self.prepared.plan, self.lease)
        except (StoreError, DuplicateIdError, LimitExceededError) as error:
            if isinstance(error, StoreUnavailableError):
                _resting_until[self.connection] = time.monotonic() + REST * (time.monotonic() - began)
            logger.warning("%s is not stored before its commit, so a crash now would lose it: %s", run.name, error)
            return
        self.is_stored = self.is_renewed = True
        self.next_renewal = began + self.lease / RENEWALS_PER_LEASE
        _keeper().renew(self)

    def note_renewal(self, began: float) -> None:
        self._has_lapsed = self.may_have_lapsed()
        self._renewed_at = began

    def may_have_lapsed(self) -> bool:
        """Whether anyone can have seen its run in doubt."""
        return self._has_lapsed or (self.is_stored and time.time() - self._renewed_at >= self.lease)

    def let_go(self) -> None:
        """If the run is still HELD, it will be in doubt. This is safe in a finalizer."""
        self.is_renewed = False

    def give_up(self) -> None:
        """Put the run in doubt now."""
        self.let_go()
        if self.is_stored:
            with contextlib.suppress(StoreError):  # then it lapses by itself
                one_try(self.connection.store.renew_holds)([self.prepared.run.id], 0)

    def discard(self) -> None:
        """Remove the run: now, or when the store is back."""
        self.let_go()
        is_resting = time.monotonic() < _resting_until.get(self.connection, 0)
        if self._was_tried and (is_resting or not self.try_to_discard()):
            _keeper().discard_later(self)

    def try_to_discard(self) -> bool:
        """False if it is worth another try."""
        try:
            one_try(self.connection.store.discard)(self.prepared.run.id)
        except StoreError as error:
            return not isinstance(error, StoreUnavailableError)
        return True


def note_reachable(connection: Connection) -> None:
    _resting_until.pop(connection, None)


class _Keeper:
    """One process's thread for holds. It runs only while there are any, and a quick commit never needs the store."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self._to_discard: set[Hold] = set()
        self._is_running = False

    def renew(self, hold: Hold) -> None:
        with self._lock:
            self._holds.add(hold)
            self._start()

    def discard_later(self, hold: Hold) -> None:
        with self._lock:
            self._to_discard.add(hold)
            self._start()

    def _start(self) -> None:
        if not self._is_running:
            with contextlib.suppress(RuntimeError):  # the process is ending, or may have no more threads
                threading.Thread(target=self._work, name="nbtasks-holds", daemon=True).start()
                self._is_running = True

    def _work(self) -> None:
        while True:
            time.sleep(TICK)
            if not self._round():
                return

    def _round(self) -> bool:
        """Says whether there is anything left to see to."""
        with self._lock:
            live, to_discard = [hold for hold in self._holds if hold.is_renewed], list(self._to_discard)
            self._holds = weakref.WeakSet(live)
            if not (live or to_discard):
                self._is_running = False
                return False
        for holds in _due_by_connection(live):
            _renew(holds)
        for holds in _due_by_connection(to_discard):
            for hold in holds:
                if not (hold.connection.closed or hold.try_to_discard()):
                    break
                with self._lock:
                    self._to_discard.remove(hold)
        return True


def _due_by_connection(holds: list[Hold]) -> list[list[Hold]]:
    now, due = time.monotonic(), dict[Connection, list[Hold]]()
    for hold in holds:
        if hold.next_renewal <= now:
            hold.next_renewal = now + hold.lease / RENEWALS_PER_LEASE
            due.setdefault(hold.connection, []).append(hold)
    return list(due.values())


def _renew(holds: list[Hold]) -> None:
    began, runs = time.time(), [hold.prepared.run.id for hold in holds]
    with contextlib.suppress(StoreError):
        one_try(holds[0].connection.store.renew_holds)(runs, max(hold.lease for hold in holds))
        for hold in holds:
            hold.note_renewal(began)


_keepers: dict[int, _Keeper] = {}  # by process: a forked child has no such thread, and must not vouch for its parent


def _keeper() -> _Keeper:
    pid = os.getpid()
    return _keepers.get(pid) or _keepers.setdefault(pid, _Keeper())
