"""`app.schedule`: the entries that this process defines, and the loop that fires them."""

import contextlib
import contextvars
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, tzinfo
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from nbtasks.core import current
from nbtasks.core.forks import fork_safe_lock
from nbtasks.core.tables import Table
from nbtasks.engine import EngineApp, engine_of
from nbtasks.exceptions import ConfigurationError, NbtasksError, StoreUnavailableError, suggestion
from nbtasks.results.connection import Connection
from nbtasks.schedule.entries import Entry, read_canvas, read_entry
from nbtasks.schedule.ledger import Ledger, State
from nbtasks.schedule.scheduler import GLANCE, Scheduler, logger
from nbtasks.schedule.status import Status, has_scheduler, status_of, table_of
from nbtasks.store.opening import Address


class _Execution(NamedTuple):
    cell: str | None  # its id, where the front end tells it
    number: int


class _Background(NamedTuple):
    connection: Connection
    wake: threading.Event


_backgrounds: dict[Address, _Background] = {}  # one for each store: a cell that is run again makes its App anew


class Schedule(current.Shown):
    """The entries of `beat_schedule` and of `add_periodic_task`. `schedule[name]` tells how one stands."""

    def __init__(self, app: EngineApp, clock: Callable[[], float] = time.time) -> None:
        self.app = app
        self.clock = clock
        self._added: dict[str, Mapping[str, Any]] = {}
        self._unnamed: dict[str, _Execution] = {}
        self._read: dict[str, tuple[list[Any], Entry]] = {}
        self._scheduler: Scheduler | None = None
        self._fired_at: Address | None = None  # where this process's thread was last started
        self._trouble = ""
        self._lock = fork_safe_lock()

    # Defining

    def add(
        self,
        schedule: Any,
        canvas: Any,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
        *,
        catch_up: bool = False,
        overlap: bool = True,
        relative: bool = False,
        **options: Any,
    ) -> str:
        """Define an entry, in place of any other of that name. It is named after its canvas unless it has `name`."""
        form = {"task": canvas, "schedule": schedule, "args": args, "kwargs": kwargs, "options": options}
        form.update(catch_up=catch_up, overlap=overlap, relative=relative)
        entry = read_entry(self.app, repr(read_canvas(self.app, form)) if name is None else name, form, self.zone)
        if self._runs_here():
            engine_of(self.app).sender().prepare(entry.canvas)  # so that a mistake raises in the cell
        with self._lock:
            if name is None:
                self._replace_unnamed(entry.name)
            self._added[entry.name] = form
        self.refresh()
        return entry.name

    def _replace_unnamed(self, name: str) -> None:
        """An edit to its arguments gives an entry another name, so a cell drops those of its earlier runs."""
        now = _this_execution()
        if self._unnamed.get(name) == now:
            warnings.warn(f"The schedule entry {name!r} replaces another. To keep both, give a name=.", stacklevel=4)
        for other, then in list(self._unnamed.items()):
            if now.cell and then.cell == now.cell and then.number != now.number:
                del self._unnamed[other], self._added[other]
        self._unnamed[name] = now

    @property
    def zone(self) -> tzinfo:
        """UTC unless `timezone` is set, so that schedulers on different machines agree."""
        zone = self.app.conf.timezone
        return ZoneInfo(zone) if isinstance(zone, str) else zone or UTC

    def _forms(self) -> dict[str, Any]:
        if not isinstance(configured := self.app.conf.beat_schedule, Mapping):
            raise ConfigurationError("Setting 'beat_schedule' must be a dict of entries by name.")
        return {**configured, **self._added}

    def _entry(self, name: str, form: Any) -> Entry:
        """The same object for as long as its form is unchanged. A form may be edited in place."""
        parts = [self.zone, form, *(form.values() if isinstance(form, Mapping) else ())]
        if name not in self._read or list(map(id, self._read[name][0])) != list(map(id, parts)):
            self._read[name] = parts, read_entry(self.app, name, form, self.zone)
        return self._read[name][1]

    def _entries(self) -> dict[str, Entry]:
        return {name: self._entry(name, form) for name, form in self._forms().items()}

    # Running

    def tick(self) -> float:
        """Fire what is due, and return the seconds until the next look. `run` calls this in a loop."""
        return self._tick(self._connection())

    def _tick(self, connection: Connection) -> float:
        with self._lock:
            entries, mistake = {}, None
            for name, form in self._forms().items():
                try:
                    entries[name] = self._entry(name, form)
                except NbtasksError as error:
                    mistake = error
            if self._scheduler is None or self._scheduler.connection is not connection:
                self._scheduler = Scheduler(self.app, connection, self.clock)
            pause = self._scheduler.fire_due(entries, self.zone)
            self._report(mistake)
            return pause

    def _tick_and_survive(self, connection: Connection) -> float:
        try:
            return self._tick(connection)
        except Exception as error:
            self._report(error)
            return GLANCE

    def _report(self, error: Exception | None) -> None:
        trouble = f"{type(error).__name__}: {error}" if error else ""
        if trouble and trouble != self._trouble:
            logger.error("The schedule is held up. %s", trouble, exc_info=not isinstance(error, NbtasksError))
        self._trouble = trouble

    def run(self, stop: threading.Event) -> None:
        """Be a scheduler until `stop` is set. It waits out an outage of the store."""
        self.app.finalize()
        connection = self._connection()
        for entry in self._entries().values():
            logger.info("%s: %r, %s (%s).", entry.name, entry.canvas, entry.rule.text, self.zone)
        try:
            while not stop.is_set():
                stop.wait(self._tick_and_survive(connection))
        finally:
            self._leave()

    def _leave(self) -> None:
        with self._lock, contextlib.suppress(StoreUnavailableError):
            if self._scheduler:
                self._scheduler.leave()

    def _connection(self) -> Connection:
        return engine_of(self.app).sending_connection

    def _runs_here(self) -> bool:
        """With a broker, only for a notebook's own app: a shell that imports a project must not fire its entries."""
        its_own = engine_of(self.app).is_the_notebooks or not self.app.conf.broker_url
        return its_own and current.is_interactive() and not current.in_executor

    def follow(self) -> None:
        """Move the thread, if the app has come to use another store."""
        if self._fired_at and self._fired_at != engine_of(self.app).address:
            self.refresh()

    def refresh(self) -> None:
        """Check the entries. In a notebook, also see to it that a thread is firing them."""
        with self._lock:
            if not ((self._entries() or self._scheduler) and self._runs_here()):
                return
            connection, address = self._connection(), engine_of(self.app).address
            self._tick(connection)
            self._fired_at = address
            background = _backgrounds.get(address)
            if not background or background.connection is not connection:
                _backgrounds[address] = background = _Background(connection, threading.Event())
                context = contextvars.copy_context()  # keeps what it logs with this cell
                threading.Thread(
                    target=context.run, args=(self._keep_time, address, background), name="nbtasks beat", daemon=True
                ).start()
            background.wake.set()

    def _keep_time(self, address: Address, background: _Background) -> None:
        connection = background.connection
        while _backgrounds.get(address) is background and self._runs_here() and not connection.closed:
            background.wake.clear()
            background.wake.wait(self._tick_and_survive(connection))
        if _backgrounds.get(address) is background:
            del _backgrounds[address]
        if self._scheduler and self._scheduler.connection is connection:
            self._leave()

    # Steering

    def pause(self, name: str) -> None:
        """Stop an entry for every scheduler, also across restarts, until `resume`."""
        self._change(name, lambda state: state._replace(paused=True))

    def resume(self, name: str) -> None:
        """Go on from now. The ticks of the pause are not made up for."""
        now = round(self.clock(), 3)
        self._change(name, lambda old: old._replace(paused=False, last=max(old.last, now)) if old.paused else old)
        self.refresh()

    def remove(self, name: str) -> None:
        """Take an entry away from every scheduler, until it is defined again. Its runs go on."""
        with self._lock:
            self._change(name, lambda state: State(meaning="removed", removed=True))
            for place in self._added, self._unnamed, self._read:
                place.pop(name, None)
            if name in (configured := self.app.conf.beat_schedule):
                self.app.conf.beat_schedule = {key: form for key, form in configured.items() if key != name}

    def _change(self, name: str, change: Callable[[State], State]) -> None:
        with self._lock:
            self._state(name)
            Ledger(self.app, self._connection()).change(name, change)

    # Showing

    def _states(self) -> dict[str, State]:
        """Of the entries that are defined here, or that a scheduler elsewhere has."""
        with self._lock:
            stored, now = Ledger(self.app, self._connection()).states(self._forms()), self.clock()
            own = {name: stored.get(name, State()) for name in self._forms()}
            return own | {name: state for name, state in sorted(stored.items()) if has_scheduler(state, now)}

    def _state(self, name: str) -> State:
        if name not in (states := self._states()):
            raise UnknownEntryError(f"The schedule has no entry {name!r}.{suggestion(str(name), states)}")
        return states[name]

    def _status(self, name: str, state: State) -> Status:
        entry = self._entry(name, forms[name]) if name in (forms := self._forms()) else None
        return status_of(name, entry, state, self.app, self.zone, self.clock())

    def __getitem__(self, name: str) -> Status:
        return self._status(name, self._state(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._states())

    def table(self) -> Table:
        if self._scheduler is None:
            self.refresh()  # `beat_schedule` may have been filled in place
        return table_of([self._status(name, state) for name, state in self._states().items()], self.zone)

    def __repr__(self) -> str:
        return repr(self.table())


class UnknownEntryError(NbtasksError, LookupError):
    """No entry of the schedule has this name."""


def _this_execution() -> _Execution:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    request = getattr(shell, "parent_header", None) or {}
    return _Execution(request.get("metadata", {}).get("cellId"), getattr(shell, "execution_count", 0))
