"""The store's format: writing the current one into an empty database, and migrating from earlier ones."""

from pathlib import Path
from typing import Final

from nbtasks.exceptions import StoreError
from nbtasks.store.sqlite.session import Session

FORMAT: Final = 2

# From each format to the next. They must lead to what schema.sql makes.
MIGRATIONS: Final = {
    1: """
        ALTER TABLE runs ADD COLUMN named INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE runs ADD COLUMN kept INTEGER NOT NULL DEFAULT 0;
        CREATE INDEX named_runs ON runs (name) WHERE named;
        ALTER TABLE steps ADD COLUMN cap INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE steps ADD COLUMN needs TEXT NOT NULL DEFAULT '';
        ALTER TABLE steps ADD COLUMN scope TEXT NOT NULL DEFAULT '';
        DROP INDEX throttled_steps;
        DROP INDEX queued_steps;
        CREATE INDEX limited_steps ON steps (task || scope, state, iif(state = 4, lane, ''), priority, key >> 24, due)
            WHERE state = 3 OR flags & 32768;
        CREATE INDEX queued_steps ON steps (lane, priority, key >> 24, due) WHERE state = 4;
        CREATE TABLE turns (
            state INTEGER,
            name TEXT,
            priority INTEGER,
            last INTEGER NOT NULL,
            until INTEGER NOT NULL,
            PRIMARY KEY (state, name, priority)
        ) WITHOUT ROWID;
        ALTER TABLE leases ADD COLUMN kept_time REAL NOT NULL DEFAULT 0;
        ALTER TABLE gates ADD COLUMN written REAL NOT NULL DEFAULT 0;
        ALTER TABLE gates ADD COLUMN admitted INTEGER;
        ALTER TABLE gates ADD COLUMN cap INTEGER;
        ALTER TABLE leases ADD COLUMN serial INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE leases ADD COLUMN newest TEXT NOT NULL DEFAULT '';
    """,
}


def bring_up_to_date(session: Session) -> None:
    """After an error, close the session: that rolls the change back."""
    found = _format_of(session)
    if found == FORMAT:
        return
    if not found:
        session.rows("PRAGMA page_size = 1024")  # a small change writes several pages, each whole
        session.rows("PRAGMA auto_vacuum = incremental")
        session.rows("PRAGMA journal_mode = wal")
    session.rows("BEGIN IMMEDIATE")
    found = _format_of(session)  # another process may have been first
    if found:
        for older in range(found, FORMAT):
            session.rows(MIGRATIONS[older])
    else:
        session.rows(Path(__file__).with_name("schema.sql").read_text("utf-8"))
    session.rows(f"PRAGMA user_version = {FORMAT}")
    session.rows("COMMIT")


def _format_of(session: Session) -> int:
    [(found,)] = session.rows("PRAGMA user_version")
    if not 0 <= found <= FORMAT:
        raise StoreError(
            f"The store in {session.folder} has format {found}, and this nbtasks reads up to {FORMAT}. "
            "Upgrade nbtasks, or set NBTASKS_HOME to another folder."
        )
    return int(found)
