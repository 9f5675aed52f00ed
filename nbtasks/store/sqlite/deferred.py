"""Work that grows with a run, done a piece at a time."""

from collections.abc import Iterable

from nbtasks.core.plan import REPLACED, STAGED, STARTED, WAITING
from nbtasks.store.deferred import Deferred
from nbtasks.store.pieces import PIECE, WIDE
from nbtasks.store.records import ACTIVE, CANCELLED
from nbtasks.store.sqlite.blobs import release_blobs
from nbtasks.store.sqlite.transaction import WAITING_COLUMNS, RunRow, Transaction, WaitingRow


def do_deferred(tx: Transaction) -> None:
    """Do a piece of the oldest deferred work, if there is any."""
    work = tx.row("SELECT * FROM chores ORDER BY key LIMIT 1")
    if work is None:
        return
    key, run_key, kind, first, last = work
    run, more = tx.run(run_key), False
    if run and kind == Deferred.COUNT_USES:
        count_uses(tx, run, map(int, str(first).split()))
    elif run and kind == Deferred.RELEASE:
        more = _release_piece(tx, run, first, last)
        last += 1
    elif run:
        stop = min(first + PIECE, last + 1)
        _visit(tx, run, kind, first, stop)
        first, more = stop, stop <= last
    if more:
        tx.sql("UPDATE chores SET first = ?, last = ? WHERE key = ?", (first, last, key))
    else:
        tx.sql("DELETE FROM chores WHERE key = ?", (key,))
    tx.release()


def _release_piece(tx: Transaction, run: RunRow, number: int, piece: int) -> bool:
    """Says whether the step has more pieces of successors."""
    if run.status != ACTIVE:
        return False
    step = tx.row("SELECT next, cause FROM steps WHERE key = ?", (run.base + number,))
    if step is None:
        return False
    successors, cause = step
    remaining = [successors]
    if successors == WIDE:
        query = "SELECT next FROM fanouts WHERE step = ? AND piece >= ? ORDER BY piece LIMIT 2"
        remaining = [some for (some,) in tx.sql(query, (run.base + number, piece)).fetchall()]
    if remaining:
        tx.releases.append((run, number, remaining[0], cause))
    return len(remaining) > 1


def _visit(tx: Transaction, run: RunRow, kind: int, first: int, stop: int) -> None:
    """Settle the unstarted steps in this range or, in a cancelled run, revoke them."""
    rows = tx.sql(
        f"SELECT {WAITING_COLUMNS} FROM steps WHERE key >= ? AND key < ? AND state < {STARTED}",
        (run.base + first, run.base + stop),
    ).fetchall()
    steps = [step for step in map(WaitingRow._make, rows) if step.state != STAGED or kind == Deferred.OPEN]
    if run.status == CANCELLED:
        for step in steps:
            tx.revoke(step.key, "")
    else:
        tx.write([tx.advanced(step, step.waits, step.cause) for step in steps if step.state <= WAITING])


def visit_all(tx: Transaction, run: RunRow, kind: Deferred) -> None:
    """Defer this work on every step of the run."""
    [(size,)] = tx.sql("SELECT size FROM runs WHERE key = ?", (run.key,))
    tx.defer(run, kind, 0, size - 1)


def cancel(tx: Transaction, run: RunRow) -> None:
    run.status, run.dirty = CANCELLED, True
    visit_all(tx, run, Deferred.SWEEP)


def count_uses(tx: Transaction, run: RunRow, used: Iterable[int]) -> None:
    """Count one use of each of these TRANSIENT steps, and drop the values that have had their last."""
    for number in used:
        query = "UPDATE steps SET uses = uses - 1 WHERE key = ? RETURNING uses"
        if tx.sql(query, (run.base + number,)).fetchall() == [(0,)]:
            drop_value(tx, run, number)


def drop_value(tx: Transaction, run: RunRow, number: int) -> None:
    tx.sql(f"UPDATE steps SET value = x'' WHERE key = ? AND NOT flags & {REPLACED}", (run.base + number,))
    release_blobs(tx, run.key, number)
