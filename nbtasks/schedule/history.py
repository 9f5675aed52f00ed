"""Finding the runs that a schedule's entry sent, however many have come since."""

from collections.abc import Callable, Iterator

from nbtasks.results.connection import Connection
from nbtasks.results.listing import pages
from nbtasks.runs.ticks import SEPARATOR, Tick, tick_of
from nbtasks.schedule.schedule import Schedule
from nbtasks.store.records import Run


def tick_test(schedule: Schedule, connection: Connection, entry: str) -> Callable[[Run], bool]:
    """Tells the entry's runs. If this schedule has an entry of that name, other notebooks' do not count."""
    space = schedule.own_space(entry)

    def is_tick(run: Run) -> bool:
        tick = tick_of(run, connection.codec)
        return tick is not None and tick.entry == entry and space in (None, tick.space)

    return is_tick


def run_of_tick(schedule: Schedule, connection: Connection, name: str) -> Run | None:
    """By "entry @ time". A time that is cut short means the newest of this schedule's that begins so."""
    entry, is_tick, time = name.rpartition(SEPARATOR)
    if not is_tick:
        return None
    space = schedule.own_space(entry)
    another_notebooks = None
    for run, tick in _ticks(connection):
        if tick.entry == entry and tick.time.startswith(time) and space in (None, tick.space):
            return run
        if another_notebooks is None and tick.name == name:
            another_notebooks = run
    return another_notebooks


def _ticks(connection: Connection) -> Iterator[tuple[Run, Tick]]:
    for page in pages(connection.store):
        for run in page:
            tick = tick_of(run, connection.codec)
            if tick:
                yield run, tick
