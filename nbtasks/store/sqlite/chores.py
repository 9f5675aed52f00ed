"""Work that grows with a run, done a piece at a time."""

from collections.abc import Iterable

from nbtasks.core.plan import REPLACED, STAGED, STARTED, WAITING
from nbtasks.store.chores import COUNT_USES, OPEN, PIECE, RELEASE, SWEEP, WIDE
from nbtasks.store.records import ACTIVE, CANCELLED
from nbtasks.store.sqlite.blobs import release_blobs
from nbtasks.store.sqlite.transaction import SETTLE_COLUMNS, RunRow, Transaction


def do_chore(tx: Transaction) -> None:
    """Do a piece of the oldest chore, if there is one."""
    chore = tx.row("SELECT * FROM chores ORDER BY key LIMIT 1")
    if chore is None:
        return
    key, run_key, kind, first, last = chore
    run, more = tx.run(run_key), False
    if run and kind == COUNT_USES:
        count_uses(tx, run, map(int, str(first).split()))
    elif run and kind == RELEASE:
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
    if run.status != ACTIVE:
        return False
    found = []
    for successors, cause in tx.steps("next, cause", [run.base + number]):
        found = [(successors,)]
        if successors == WIDE:
            query = "SELECT next FROM fanouts WHERE step = ? AND piece >= ? ORDER BY piece LIMIT 2"
            found = tx.sql(query, (run.base + number, piece)).fetchall()
        tx.releases += [(run, number, successors, cause) for (successors,) in found[:1]]
    return len(found) > 1


def _visit(tx: Transaction, run: RunRow, kind: int, first: int, stop: int) -> None:
    rows = tx.sql(
        f"SELECT {SETTLE_COLUMNS} FROM steps WHERE key >= ? AND key < ? AND state < {STARTED}",
        (run.base + first, run.base + stop),
    ).fetchall()
    rows = [row for row in rows if row[1] != STAGED or kind == OPEN]
    if run.status == CANCELLED:
        for row in rows:
            tx.revoke(row[0], "")
    else:
        tx.write([tx.advanced(row, row[3], row[4]) for row in rows if row[1] <= WAITING])


def visit_all(tx: Transaction, run: RunRow, kind: int) -> None:
    [(size,)] = tx.sql("SELECT size FROM runs WHERE key = ?", (run.key,))
    tx.add_chore(run, kind, 0, size - 1)


def cancel(tx: Transaction, run: RunRow) -> None:
    run.status, run.dirty = CANCELLED, True
    visit_all(tx, run, SWEEP)


def count_uses(tx: Transaction, run: RunRow, used: Iterable[int]) -> None:
    for number in used:
        query = "UPDATE steps SET uses = uses - 1 WHERE key = ? RETURNING uses"
        if tx.sql(query, (run.base + number,)).fetchall() == [(0,)]:
            drop_value(tx, run, number)


def drop_value(tx: Transaction, run: RunRow, number: int) -> None:
    tx.sql(f"UPDATE steps SET value = x'' WHERE key = ? AND NOT flags & {REPLACED}", (run.base + number,))
    release_blobs(tx, run.key, number)
