"""Code and large values, stored once by content hash, for as long as some run uses them."""

import contextlib
import mmap
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final

from nbtasks.store.chores import PIECE
from nbtasks.store.sqlite.database import Session, explain
from nbtasks.store.sqlite.transaction import Transaction

FILE_SIZE: Final = 1 << 18  # from here up a blob is a file, which readers map instead of copying
ABANDONED: Final = 3600.0


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder / "blobs"

    @contextlib.contextmanager
    def drafts(self, blobs: Mapping[str, Any]) -> Iterator[dict[str, Path]]:
        """Write the large ones before the transaction, so that nobody waits for that."""
        drafts: dict[str, Path] = {}
        try:
            for digest, data in blobs.items():
                if data is not None and len(data) >= FILE_SIZE:
                    drafts[digest] = self.folder / f"{digest}.{os.urandom(6).hex()}.draft"
                    self._draft(drafts[digest], self.folder / digest, data)
            yield drafts
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)

    def _draft(self, draft: Path, stored: Path, data: Any) -> None:
        try:
            draft.parent.mkdir(mode=0o700, exist_ok=True)
            with contextlib.suppress(OSError):
                if stored.stat().st_size == len(data):  # a power cut can leave it short
                    return os.link(stored, draft)  # keeps its content even if its last run expires meanwhile
            with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
        except OSError as error:
            raise explain(error) from error

    def keep(self, tx: Transaction, run: int, step: int, blobs: Mapping[str, Any], drafts: Mapping[str, Path]) -> None:
        for digest, data in blobs.items():
            if draft := drafts.get(digest):
                draft.replace(draft.with_name(digest))
            if not tx.sql("SELECT 1 FROM blobs WHERE digest = ?", (digest,)).fetchone():
                if data is None:
                    raise KeyError(digest)
                tx.sql("INSERT INTO blobs VALUES (?, ?, ?)", (digest, len(data), None if draft else data))
            tx.sql("INSERT OR IGNORE INTO blob_uses VALUES (?, ?, ?)", (run, step, digest))

    def delete_unused_files(self, tx: Transaction, digests: list[str]) -> None:
        """In a change of its own: a file must outlive a deletion that is rolled back."""
        for digest in digests:
            if not tx.sql("SELECT 1 FROM blobs WHERE digest = ?", (digest,)).fetchone():
                with contextlib.suppress(OSError):
                    (self.folder / digest).unlink()

    def abandoned_files(self) -> list[str]:
        """Old files, among which are any that a killed process left with no row."""
        old = []
        if self.folder.exists():
            for entry in os.scandir(self.folder):
                with contextlib.suppress(FileNotFoundError):
                    if entry.stat().st_ctime < time.time() - ABANDONED:
                        old.append(entry.name)
        return old

    def read(self, session: Session, digest: str) -> Any:
        rows = session.rows("SELECT data, size FROM blobs WHERE digest = ?", (digest,))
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
        if not tx.sql("SELECT 1 FROM blob_uses WHERE digest = ?", (digest,)).fetchone():
            tx.sql("DELETE FROM blobs WHERE digest = ?", (digest,))
            tx.dropped_files.append(digest)
    return bool(uses)
