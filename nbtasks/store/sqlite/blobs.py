"""Code and large values, stored once by content hash, for as long as some run uses them."""

import contextlib
import mmap
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final

from nbtasks.exceptions import LimitExceededError
from nbtasks.store.pieces import PIECE
from nbtasks.store.sqlite.database import Database
from nbtasks.store.sqlite.files import private
from nbtasks.store.sqlite.transaction import Transaction

FILE_SIZE: Final = 1 << 18  # from here up a blob is a file, which readers map instead of copying
ABANDONED: Final = 3600.0
_USE_STORED_BLOB: Final = "INSERT OR REPLACE INTO blob_uses SELECT ?, ?, digest FROM blobs WHERE digest = ?"


def _is_whole(path: Path, size: int) -> bool:
    """A power cut can leave a file short."""
    try:
        return path.stat().st_size == size
    except FileNotFoundError:
        return False


def _try_to_delete(path: Path) -> None:
    """Windows refuses while the file is mapped. It is then found again among the abandoned files."""
    with contextlib.suppress(OSError):
        path.unlink()


class Blobs:
    """Small blobs are rows of `blobs`. A large one has a row too, and its bytes in a file."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.folder = database.folder / "blobs"

    def check_size(self, blobs: Mapping[str, Any]) -> None:
        """Refuse blobs for which no amount of waiting would make room."""
        size = sum(len(data) for data in blobs.values() if data is not None)
        if size < FILE_SIZE:
            return
        self._database.session_for_writing()  # which makes the folder again, if it was deleted
        disk = shutil.disk_usage(self._database.folder).total
        if 0 < disk < size:  # some file systems give no size
            raise LimitExceededError(
                f"{size / 1e6:,.1f} MB cannot be stored in {self._database.folder}, whose whole disk has "
                f"{disk / 1e6:,.1f} MB. Put the store on a larger disk, with NBTASKS_HOME or in the sqlite:/// URL."
            )

    @contextlib.contextmanager
    def drafts(self, blobs: Mapping[str, Any]) -> Iterator[dict[str, Path]]:
        """Write the large ones before the transaction, so that nobody waits for that. Call `check_size` first."""
        drafts: dict[str, Path] = {}
        try:
            for digest, data in blobs.items():
                if data is not None and len(data) >= FILE_SIZE:
                    drafts[digest] = self.folder / f"{digest}.{os.urandom(6).hex()}.draft"
                    self._draft(drafts[digest], self.folder / digest, data)
            yield drafts
        finally:
            for draft in drafts.values():
                _try_to_delete(draft)

    def _draft(self, draft: Path, stored: Path, data: Any) -> None:
        draft.parent.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(OSError):
            if _is_whole(stored, len(data)):
                return os.link(stored, draft)  # keeps its content even if its last run expires meanwhile
        with open(draft, "xb", opener=private) as file:
            file.write(data)

    def keep(self, tx: Transaction, run: int, step: int, blobs: Mapping[str, Any], drafts: Mapping[str, Path]) -> None:
        """Store blobs, and note that this step of this run uses them."""
        for digest, data in blobs.items():
            draft = drafts.get(digest)
            if draft and not _is_whole(self.folder / digest, len(data)):  # Windows cannot replace a mapped file
                draft.replace(self.folder / digest)
            if not tx.changes(_USE_STORED_BLOB, (run, step, digest)):
                if data is None:
                    raise KeyError(digest)
                tx.sql("INSERT INTO blobs VALUES (?, ?, ?)", (digest, len(data), None if draft else data))
                tx.sql(_USE_STORED_BLOB, (run, step, digest))

    def delete_unused_files(self, tx: Transaction, digests: list[str]) -> None:
        """In a change of its own: a file must outlive a deletion that is rolled back."""
        for digest in digests:
            if not tx.row("SELECT 1 FROM blobs WHERE digest = ?", (digest,)):
                _try_to_delete(self.folder / digest)

    def abandoned_files(self) -> list[str]:
        """Old files, among which are any that a killed process left with no row."""
        old = []
        if self.folder.exists():
            for entry in os.scandir(self.folder):
                with contextlib.suppress(FileNotFoundError):
                    if entry.stat().st_ctime < time.time() - ABANDONED:
                        old.append(entry.name)
        return old

    def read(self, digest: str) -> Any:
        rows = self._database.session().rows("SELECT data, size FROM blobs WHERE digest = ?", (digest,))
        if rows and rows[0][0] is not None:
            return rows[0][0]
        if rows:
            with contextlib.suppress(FileNotFoundError), open(self.folder / digest, "rb") as file:
                if os.fstat(file.fileno()).st_size == rows[0][1]:
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        raise KeyError(digest)


def release_blobs(tx: Transaction, run: int, step: int | None) -> bool:
    """End one step's uses, or a piece of the whole run's. Says whether there were any."""
    query = "SELECT step, digest FROM blob_uses WHERE run = ?"
    if step is None:
        uses = tx.sql(f"{query} LIMIT {PIECE}", (run,)).fetchall()
    else:
        uses = tx.sql(f"{query} AND step = ?", (run, step)).fetchall()
    for user, digest in uses:
        tx.sql("DELETE FROM blob_uses WHERE run = ? AND step = ? AND digest = ?", (run, user, digest))
        if not tx.row("SELECT 1 FROM blob_uses WHERE digest = ? LIMIT 1", (digest,)):
            tx.sql("DELETE FROM blobs WHERE digest = ?", (digest,))
            tx.dropped_files.append(digest)
    return bool(uses)
