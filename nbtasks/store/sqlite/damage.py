"""Setting aside rows that cannot be read. The search is slow, so it is made only after a change has failed."""

import contextlib
import logging
from typing import Any, Final

from nbtasks.core.plan import NO_CAUSE, NO_STEP, STAGED, SUCCESS, WAITING
from nbtasks.store.deferred import Deferred
from nbtasks.store.pieces import WIDE
from nbtasks.store.records import STAGING
from nbtasks.store.sqlite.deferred import cancel
from nbtasks.store.sqlite.transaction import NUMBER, STEP_BITS, Transaction

NUMBERS: Final = (
    "flags",
    "waits",
    "cause",
    "floor",
    "uses",
    "token",
    "source",
    "due",
    "delay",
    "eta",
    "interval",
    "cap",
)
TEXTS: Final = ("lane", "queue", "holder", "task", "call", "next", "needs", "scope")

logger = logging.getLogger("nbtasks.store")


def _is_text(*values: Any) -> bool:
    with contextlib.suppress(UnicodeDecodeError):
        values[0].decode()
        return True
    return False


def _not_numbers(*columns: str) -> str:
    return " OR ".join(f"typeof({column}) NOT IN ('integer', 'real')" for column in columns)


def _not_list(column: str, separators: str = " ") -> str:
    return f"(typeof({column}) != 'text' OR {column} GLOB '*[^0-9{separators}]*')"


def set_damage_aside(tx: Transaction) -> None:
    found = _replace_steps(tx)
    bad_deferred = f"iif(kind = {Deferred.COUNT_USES}, first GLOB '*[^0-9 ]*', {_not_numbers('first', 'last')})"
    bad_gate = _not_numbers("opens", "coalesce(wake, 0)", "written")
    for what, statement in (
        ("steps that have no run", f"DELETE FROM steps WHERE key >> {STEP_BITS} NOT IN (SELECT key FROM runs)"),
        ("successors", f"DELETE FROM fanouts WHERE {_not_list('next')}"),
        ("deferred work", f"DELETE FROM chores WHERE {bad_deferred}"),
        ("a run's listeners", f"UPDATE runs SET listeners = '' WHERE {_not_list('listeners', ' :-')}"),
        ("an executor's hold", f"UPDATE leases SET held = '' WHERE {_not_list('held')}"),
        ("an executor's last claim", f"UPDATE leases SET newest = '' WHERE {_not_list('newest')}"),
        ("a cap", f"UPDATE gates SET cap = NULL WHERE {_not_numbers('coalesce(cap, 0)')}"),
        ("a timekeeper", f"UPDATE leases SET kept_time = 0 WHERE {_not_numbers('kept_time')}"),
        ("a rate limit", f"UPDATE gates SET opens = 0, wake = 0, written = 0 WHERE {bad_gate}"),
        ("a round of turns", f"DELETE FROM turns WHERE {_not_numbers('last', 'until')}"),
    ):
        if tx.changes(statement):
            found.append(what)
    for what in found:
        logger.error("Set aside malformed data in the SQLite store: %s", what)


def _replace_steps(tx: Transaction) -> list[str]:
    """Nothing says what an unreadable step led to, so its run is cancelled rather than left waiting."""
    tx.session.db.create_scalar_function("is_text", _is_text, 1)
    garbled = " OR ".join(f"NOT is_text(CAST({column} AS BLOB))" for column in TEXTS)
    rows = tx.sql(
        f"SELECT key FROM steps AS step WHERE key >> {STEP_BITS} IN (SELECT key FROM runs WHERE open > 0)"
        f" AND ({_not_numbers(*NUMBERS)} OR {garbled} OR (next != '{WIDE}' AND {_not_list('next')})"
        f" OR key IN (SELECT fanouts.step FROM fanouts WHERE {_not_list('fanouts.next')})"
        f" OR (source != {NO_STEP} AND state != {STAGED}"
        f"  AND NOT EXISTS (SELECT 1 FROM steps WHERE key = (step.key & ~{NUMBER}) + step.source)))"
    ).fetchall()
    blank = dict.fromkeys(NUMBERS, 0) | dict.fromkeys(TEXTS, "") | {"source": NO_STEP, "cause": NO_CAUSE}
    for (key,) in rows:
        tx.sql(
            f"UPDATE steps SET {', '.join(f'{column} = :{column}' for column in blank)},"
            f" state = iif(state > {STAGED} AND state < {SUCCESS}, {WAITING}, state) WHERE key = :key",
            blank | {"key": key},
        )
        run = tx.run_of(key)
        if run.status != STAGING:
            cancel(tx, run)
    return [f"step {key & NUMBER} of run {tx.run_of(key).id!r}, which is now cancelled" for (key,) in rows]
