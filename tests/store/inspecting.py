"""Looking into an SQLite store from outside."""

import contextlib

import apsw


def connect(folder):
    """Always with apsw: two copies of SQLite in one process drop each other's locks."""
    database = apsw.Connection(f"{folder}/store.db")
    database.set_busy_timeout(60_000)
    return contextlib.closing(database)


def alter(folder, script):
    with connect(folder) as database:
        return database.execute(script).fetchall()  # apsw runs a script only as far as it is read
