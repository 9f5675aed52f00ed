"""A look into a store that is not this process's own. Opening it properly would claim it and migrate it.

Unlike `cleaning`, it takes no lock and raises nothing, since it only serves a hint.
"""

import contextlib
import os
from typing import NamedTuple

import apsw

from nbtasks.core import ids
from nbtasks.core.forks import no_fork
from nbtasks.store.sqlite.files import DATABASE


class PeekedRun(NamedTuple):
    context: str
    created: float


def newest_run(folder: str) -> PeekedRun | None:
    return _peek(folder, "ORDER BY key DESC LIMIT 1")


def run_with_id(folder: str, id: str) -> PeekedRun | None:
    """The id may be a run's, or any of its steps'."""
    step = ids.split(id)
    run = step[0] if step else id
    return _peek(folder, "WHERE id = ? OR key = (SELECT run FROM fixed_ids WHERE id = ?)", run, id)


def _peek(folder: str, condition: str, *parameters: str) -> PeekedRun | None:
    """None also where the store cannot be read."""
    with no_fork(), contextlib.suppress(apsw.Error, UnicodeError):
        database = apsw.Connection(os.path.join(folder, DATABASE), flags=apsw.SQLITE_OPEN_READONLY)
        with contextlib.closing(database):
            database.set_busy_timeout(200)
            for row in database.execute(f"SELECT context, created FROM runs {condition}", parameters).fetchall():
                return PeekedRun._make(row)
    return None
