"""Looking at a store that may be another project's, or another version's, and freeing its room.

A look changes nothing in the store, and never migrates it: the nbtasks that wrote it may be an older one.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import apsw

from nbtasks.core.forks import no_fork
from nbtasks.exceptions import StoreError
from nbtasks.store.pieces import PIECE
from nbtasks.store.records import DIGEST_KEY, PAUSED, STAGING
from nbtasks.store.sqlite import files, hosts
from nbtasks.store.sqlite.errors import explain
from nbtasks.store.sqlite.files import DATABASE
from nbtasks.store.sqlite.formats import FORMAT
from nbtasks.store.sqlite.guarding import guarded
from nbtasks.store.sqlite.session import Session
from nbtasks.store.sqlite.store import SQLiteStore

REMOVED: Final = ".removed"  # ends the name of a store's folder while its files are being deleted
UNFINISHED: Final = f"(open > 0 OR status IN ({STAGING}, {PAUSED}))"


@dataclass(frozen=True)
class Contents:
    is_current_format: bool
    is_in_use: bool  # some process has it open
    runs: int
    kept: int
    unfinished: int
    old: int  # finished, not kept, and last changed before the time that was asked about
    last_used: float
    context: str  # the newest run's
    has_own_state: bool = False  # that goes with no run, such as a schedule's pauses


def is_store(folder: Path) -> bool:
    return (folder / DATABASE).is_file() and (folder / "host").is_file()


def look(folder: Path, before: float = 0) -> Contents:
    """Raises `StoreError` if it is damaged, of a later format, or in use on another host."""
    with _closed_to_newcomers(folder):
        return _contents(folder, before)


def remove_if_unused(folder: Path, before: float) -> bool:
    """Delete the whole store, if it has nothing but old runs and nobody has it open."""
    removed = folder.with_name(f"{folder.name}.{os.urandom(3).hex()}{REMOVED}")
    with _closed_to_newcomers(folder) as locks:
        if not is_removable(_contents(folder, before), before):
            return False
        if os.name != "posix":
            locks.close()  # Windows renames no folder that has an open file, which guards it in place of the lock
        folder.rename(removed)  # at one stroke, so that a newcomer makes a fresh store and never finds half of this
    shutil.rmtree(removed, ignore_errors=True)  # the next clean finishes it
    return True


def is_removable(contents: Contents, before: float) -> bool:
    if contents.is_in_use or contents.has_own_state:
        return False
    return contents.old == contents.runs and contents.last_used < before


@contextlib.contextmanager
def _closed_to_newcomers(folder: Path) -> Iterator[contextlib.ExitStack]:
    """Hold the lock that every process takes to open the store."""
    try:
        with no_fork(), contextlib.ExitStack() as locks:
            files.check_private(folder)
            hosts.claim(folder / DATABASE)
            files.lock(locks.enter_context(hosts.open_claim(folder)))
            yield locks
    except (apsw.Error, OSError) as error:
        raise explain(error, folder) from error


def _is_in_use(database: Path) -> bool:
    """Every connection to a database in WAL mode holds a shared lock on it, even an idle one."""
    with contextlib.closing(apsw.Connection(str(database), flags=apsw.SQLITE_OPEN_READWRITE)) as probe:
        probe.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        try:
            probe.execute("PRAGMA locking_mode = exclusive; BEGIN EXCLUSIVE; ROLLBACK").fetchall()
        except apsw.BusyError:
            return True
    return False


def _contents(folder: Path, before: float) -> Contents:
    database = folder / DATABASE
    changed, is_in_use = database.stat().st_mtime, _is_in_use(database)
    session = Session(database)
    with contextlib.closing(session):
        [(found,)] = session.rows("PRAGMA user_version")
        if not 0 <= found <= FORMAT:
            raise StoreError(f"It has format {found}, and this nbtasks reads up to {FORMAT}.")
        if not found:  # its maker died at once
            return Contents(False, is_in_use, 0, 0, 0, 0, changed, "{}")
        is_kept = "kept" if found > 1 else "0"
        [(runs, kept, unfinished, old, updated)] = session.rows(
            f"SELECT count(*), total({is_kept}), total({UNFINISHED}),"
            f" total(NOT {is_kept} AND NOT {UNFINISHED} AND updated < ?), max(updated) FROM runs",
            (before,),
        )
        [(context,)] = session.rows("SELECT context FROM runs ORDER BY key DESC LIMIT 1") or [("{}",)]
        own_state = "SELECT 1 FROM entries WHERE run IS NULL AND space != ? LIMIT 1"
        has_own_state = bool(session.rows(own_state, (DIGEST_KEY,)))
    counts = runs, int(kept), int(unfinished), int(old)
    return Contents(found == FORMAT, is_in_use, *counts, updated or changed, context, has_own_state)


class Cleaner(SQLiteStore):
    """It may work beside the store's other users."""

    def delete_old_runs(self, before: float) -> int:
        """Delete the finished runs that are not kept and last changed before then, and count them."""
        is_old = f"NOT kept AND NOT {UNFINISHED} AND updated < ?"
        count, last = 0, 0
        while True:
            query = f"SELECT key, id FROM runs WHERE key > ? AND {is_old} ORDER BY key LIMIT {PIECE}"
            candidates = self._rows(query, last, before)
            if not candidates:
                return count
            count += sum(self._delete_if(run, is_old, before) for _, run in candidates)
            last, _ = candidates[-1]

    @guarded
    def _delete_if(self, run: str, condition: str, before: float) -> bool:
        """It is asked again in the change that hides the run, which may have been kept or resumed just now."""
        with self._change() as tx:
            if not tx.row(f"SELECT 1 FROM runs WHERE id = ? AND {condition}", (run, before)):
                return False
            self._delete_piece(tx, self._row(tx, run))
        self._delete(run)
        return True

    @guarded
    def shrink(self) -> None:
        """Give the free pages, and files that killed processes left, back to the disk."""
        self._dropped_files += self._blobs.abandoned_files()
        self._delete_dropped_files()
        [(free_pages,)] = self._rows("PRAGMA freelist_count")
        for _ in range(0, free_pages, PIECE):
            self._rows(f"PRAGMA incremental_vacuum({PIECE})")
        self._rows("PRAGMA wal_checkpoint(truncate)")
