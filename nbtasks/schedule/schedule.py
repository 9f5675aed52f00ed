"""`app.schedule`: the entries that this process defines, and the loop that fires them."""

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from datetime import tzinfo
from typing import Any, NamedTuple, Unpack

from nbtasks.core import current
from nbtasks.core.completion import names_without
from nbtasks.core.forks import fork_safe_lock
from nbtasks.core.tables import Table
from nbtasks.engine import EngineApp, engine_of
from nbtasks.exceptions import ConfigurationError, NbtasksError, StoreUnavailableError, suggestion
from nbtasks.results.connection import Connection
from nbtasks.schedule.entries import Entry, EntryOptions, read_canvas, read_entry
from nbtasks.schedule.notebook_states import NotebookStates
from nbtasks.schedule.scheduler import POLL_INTERVAL, Scheduler, logger
from nbtasks.schedule.states import EntryState, StateStore
from nbtasks.schedule.status import Status, has_scheduler, status_of, table_of
from nbtasks.schedule.thread import SchedulerThread


class _CellExecution(NamedTuple):
    cell: str | None  # its id, where the front end tells it
    number: int


class _ParsedEntry(NamedTuple):
    parts: list[Any]  # the objects that it was made from
    entry: Entry


class Schedule(current.Shown):
    """`app.schedule`: the entries of `beat_schedule` and of `add_periodic_task`. It shows as a table.

    Iterating over it gives their names, and `app.schedule[name]` tells how one stands. In a notebook a thread fires
    them; a project with a broker runs `nbtasks beat`.

    Args:
        app: The app whose entries it holds.

    Example:
        >>> name = app.schedule.add("1h", add.s(1, 2), name="hourly")
        >>> name in app.schedule
        True
        >>> app.schedule[name].when
        'every 1 h'
        >>> app.schedule.remove(name)
    """

    def __init__(self, app: EngineApp) -> None:
        self._app = app
        self._clock: Callable[[], float] = time.time
        self._added: dict[str, Mapping[str, Any]] = {}
        self._unnamed: dict[str, _CellExecution] = {}
        self._parsed: dict[str, _ParsedEntry] = {}
        self._scheduler: Scheduler | None = None
        self._state_store: StateStore | None = None
        self._last_states: dict[str, EntryState] = {}  # what a notebook's entries take along to another store
        self._checked_for_pause: dict[str, Entry] = {}
        self._thread: SchedulerThread | None = None
        self._last_error = ""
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
        **options: Unpack[EntryOptions],
    ) -> str:
        """Define an entry, in place of any other of that name, and return its name.

        Args:
            schedule: Seconds, a timedelta, a time such as "5min", a `crontab`, a cron string such as "30 7 * * *", or
                an object with an `is_due` of its own.
            canvas: What each tick sends: a signature, any other canvas, a task, or a task's name.
            args: Positional arguments for it, as in `apply_async`.
            kwargs: Keyword arguments for it.
            name: The entry's name. With none, it is named after its canvas.
            catch_up: After downtime, fire once for every missed tick, instead of once in all.
            overlap: With False, skip a tick while the entry's last run is unfinished.
            relative: Count an interval from the start of the minute, hour or day.
            **options: The options of a send, such as `queue`, `priority` or `expires`.

        Example:
            >>> app.schedule.add("5min", add.s(1, 2), name="sums", overlap=False)
            'sums'
            >>> app.schedule.remove("sums")
        """
        definition = {"task": canvas, "schedule": schedule, "args": args, "kwargs": kwargs, "options": options}
        definition.update(catch_up=catch_up, overlap=overlap, relative=relative)
        entry_name = repr(read_canvas(self._app, definition)) if name is None else name
        entry = read_entry(self._app, entry_name, definition, self._zone)
        if self._runs_in_thread():
            engine_of(self._app).sender().prepare(entry.canvas, is_trial=True)  # so that a mistake raises in the cell
        with self._lock:
            if name is None:
                self._replace_unnamed(entry.name)
            self._added[entry.name] = definition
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
    def _zone(self) -> tzinfo:
        return self._app.conf.schedule_zone()

    def _definitions(self) -> dict[str, Any]:
        configured = self._app.conf.beat_schedule
        if not isinstance(configured, Mapping):
            raise ConfigurationError("Setting 'beat_schedule' must be a dict of entries by name.")
        return {**configured, **self._added}

    def _entry(self, name: str, definition: Any) -> Entry:
        """The same object for as long as its definition is unchanged. A definition may be edited in place."""
        parts = [self._zone, definition]
        if isinstance(definition, Mapping):
            parts += definition.values()
        parsed = self._parsed.get(name)
        if parsed is None or list(map(id, parsed.parts)) != list(map(id, parts)):
            parsed = _ParsedEntry(parts, read_entry(self._app, name, definition, self._zone))
            self._parsed[name] = parsed
        return parsed.entry

    def _entries(self) -> dict[str, Entry]:
        return {name: self._entry(name, definition) for name, definition in self._definitions().items()}

    # Running

    def tick(self) -> float:
        """Fire what is due, and return the seconds until there may be more. `run` calls this in a loop.

        Example:
            >>> name = app.schedule.add("1h", add.s(1, 2), name="hourly")
            >>> app.schedule.tick() <= 1
            True
            >>> app.schedule[name].has_scheduler
            True
            >>> app.schedule.remove(name)
        """
        return self._tick(self._connection())

    def _tick(self, connection: Connection) -> float:
        with self._lock:
            entries = {}
            bad_entry = None
            for name, definition in self._definitions().items():
                try:
                    entries[name] = self._entry(name, definition)
                except NbtasksError as error:
                    bad_entry = error
            states = self._states_in(connection)
            if self._scheduler is None or self._scheduler.states is not states:
                self._scheduler = Scheduler(self._app, states, self._clock)
            pause = self._scheduler.fire_due(entries, self._zone)
            self._log_once(bad_entry)
            return pause

    def _tick_or_log(self, connection: Connection) -> float:
        try:
            return self._tick(connection)
        except Exception as error:
            self._log_once(error)
            return POLL_INTERVAL

    def _log_once(self, error: Exception | None) -> None:
        text = f"{type(error).__name__}: {error}" if error else ""
        if text and text != self._last_error:
            logger.error("The schedule is held up. %s", text, exc_info=not isinstance(error, NbtasksError))
        self._last_error = text

    def run(self, stop: threading.Event) -> None:
        """Be a scheduler, in this thread, until `stop` is set. It waits out an outage of the store.

        Args:
            stop: An event that another thread, or a signal handler, sets.

        Example:
            >>> import threading
            >>> stop = threading.Event()
            >>> threading.Timer(0.1, stop.set).start()
            >>> app.schedule.run(stop)
        """
        self._app.finalize()
        connection = self._connection()
        for entry in self._entries().values():
            logger.info("%s: %r, %s (%s).", entry.name, entry.canvas, entry.rule.text, self._zone)
        try:
            while not stop.is_set():
                stop.wait(self._tick_or_log(connection))
        finally:
            self._leave()

    def _leave(self) -> None:
        with self._lock, contextlib.suppress(StoreUnavailableError):
            if self._scheduler:
                self._scheduler.leave()

    def _connection(self) -> Connection:
        return engine_of(self._app).sending_connection

    def _states_in(self, connection: Connection) -> StateStore:
        with self._lock:
            if self._state_store is None or self._state_store.connection is not connection:
                if self._runs_in_thread():
                    self._state_store = NotebookStates(self._app, connection, self._last_states)
                else:
                    self._state_store = StateStore(self._app, connection)
            return self._state_store

    def _runs_in_thread(self) -> bool:
        """With a broker, only for a notebook's own app: a shell that imports a project must not fire its entries."""
        its_own = engine_of(self._app).is_the_notebooks or not self._app.conf.broker_url
        return its_own and current.is_interactive() and not current.in_executor

    def after_cell(self) -> None:
        """The cell may have changed the settings, or put an entry into `beat_schedule` in place."""
        if self._thread:
            self._thread.wake()
        elif self._definitions():
            self.refresh()

    def own_space(self, name: str) -> str | None:
        """What tells this schedule's ticks of an entry from other notebooks', if it has such an entry."""
        if name in self._definitions() or name in self._states():
            return self._states_in(self._connection()).space
        return None

    def __dir__(self) -> list[str]:
        return names_without(self, "after_cell", "own_space")

    def refresh(self) -> None:
        """Check the entries now, and raise if one is wrong. In a notebook, also see that a thread is firing them.

        Adding an entry or setting `beat_schedule` does this. Call it after changing that dict in place.

        Example:
            >>> app.conf.beat_schedule = {"sums": {"task": add.s(1, 2), "schedule": "1h"}}
            >>> app.conf.beat_schedule["sums"]["schedule"] = "2h"
            >>> app.schedule.refresh()
            >>> app.schedule.remove("sums")
        """
        with self._lock:
            if not ((self._entries() or self._scheduler) and self._runs_in_thread()):
                return
            connection = self._connection()
            self._tick(connection)
            self._tell_of_pauses(connection)
            if not (self._thread and self._thread.is_wanted()):
                self._thread = SchedulerThread(engine_of(self._app), self._tick_in_thread, self._leave_thread)
                self._thread.start()
            self._thread.wake()

    def _tell_of_pauses(self, connection: Connection) -> None:
        """A pause outlasts a new definition, which would otherwise seem to do nothing."""
        entries = self._entries()
        states = self._states_in(connection).read(entries)
        for name, entry in entries.items():
            if self._checked_for_pause.get(name) is not entry and states.get(name, EntryState()).paused:
                print(f"The schedule entry {name!r} is paused. app.schedule.resume({name!r}) starts it again.")
        self._checked_for_pause = entries

    def _tick_in_thread(self, connect: Callable[[], Connection]) -> float:
        try:
            with self._lock:  # also over connecting, or this could tick in a store that a cell has just left
                if self._runs_in_thread():
                    return self._tick(connect())
                self._leave()
        except Exception as error:
            self._log_once(error)
        return POLL_INTERVAL

    def _leave_thread(self, thread: SchedulerThread) -> None:
        with self._lock:
            if self._thread is thread:
                self._leave()

    # Steering

    def pause(self, name: str) -> None:
        """Stop an entry for every scheduler, also across restarts, until `resume`.

        Args:
            name: The entry's name.

        Example:
            >>> name = app.schedule.add("1h", add.s(1, 2), name="hourly")
            >>> app.schedule.pause(name)
            >>> app.schedule[name].paused
            True
            >>> app.schedule.remove(name)
        """
        self._change(name, lambda state: state._replace(paused=True, steered=self._clock()))

    def resume(self, name: str) -> None:
        """Let a paused entry go on from now. The ticks of the pause are not made up for.

        Args:
            name: The entry's name.

        Example:
            >>> name = app.schedule.add("1h", add.s(1, 2), name="hourly")
            >>> app.schedule.pause(name)
            >>> app.schedule.resume(name)
            >>> app.schedule[name].paused
            False
            >>> app.schedule.remove(name)
        """
        now = round(self._clock(), 3)

        def resumed(state: EntryState) -> EntryState:
            if not state.paused:
                return state
            return state._replace(paused=False, last=max(state.last, now), steered=self._clock())

        self._change(name, resumed)
        self.refresh()

    def remove(self, name: str) -> None:
        """Take an entry away from every scheduler, until it is defined again. Its runs go on.

        Args:
            name: The entry's name.

        Example:
            >>> name = app.schedule.add("1h", add.s(1, 2), name="hourly")
            >>> app.schedule.remove(name)
            >>> name in app.schedule
            False
        """
        with self._lock:
            now = self._clock()
            self._change(name, lambda state: EntryState(meaning="removed", removed=True, last=now, steered=now))
            for table in (self._added, self._unnamed, self._parsed, self._checked_for_pause):
                table.pop(name, None)
            configured = self._app.conf.beat_schedule
            if name in configured:
                self._app.conf.beat_schedule = {
                    key: definition for key, definition in configured.items() if key != name
                }

    def _change(self, name: str, change: Callable[[EntryState], EntryState]) -> None:
        with self._lock:
            self._state(name)
            self._states_in(self._connection()).change(name, change)

    # Showing

    def _states(self) -> dict[str, EntryState]:
        """Of the entries that are defined here, or that a scheduler elsewhere has."""
        with self._lock:
            stored = self._states_in(self._connection()).read(self._definitions())
            now = self._clock()
            own = {name: stored.get(name, EntryState()) for name in self._definitions()}
            return own | {name: state for name, state in sorted(stored.items()) if has_scheduler(state, now)}

    def _state(self, name: str) -> EntryState:
        states = self._states()
        if name not in states:
            raise UnknownEntryError(f"The schedule has no entry {name!r}.{suggestion(str(name), states)}")
        return states[name]

    def _status(self, name: str, state: EntryState) -> Status:
        definitions = self._definitions()
        entry = self._entry(name, definitions[name]) if name in definitions else None
        return status_of(name, entry, state, self._states_in(self._connection()), self._zone, self._clock())

    def __getitem__(self, name: str) -> Status:
        return self._status(name, self._state(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._states())

    def table(self) -> Table:
        """Make the table that a notebook shows: each entry with its last tick, its outcome and its next time.

        Example:
            >>> name = app.schedule.add("1h", add.s(1, 2), name="hourly")
            >>> app.schedule.table().columns
            ['name', 'sends', 'when', 'last', 'outcome', 'next']
            >>> app.schedule.remove(name)
        """
        if self._scheduler is None:
            self.refresh()  # `beat_schedule` may have been filled in place
        return table_of([self._status(name, state) for name, state in self._states().items()], self._zone)

    def __repr__(self) -> str:
        return repr(self.table())


class UnknownEntryError(NbtasksError, LookupError):
    """No entry of the schedule has this name. It is a `LookupError`.

    Example:
        >>> try:
        ...     app.schedule.pause("absent")
        ... except LookupError as error:
        ...     print(error)
        The schedule has no entry 'absent'.
    """


def _this_execution() -> _CellExecution:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    request = getattr(shell, "parent_header", None) or {}
    return _CellExecution(request.get("metadata", {}).get("cellId"), getattr(shell, "execution_count", 0))
