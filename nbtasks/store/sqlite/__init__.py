"""The embedded store: one SQLite file in WAL mode, with large values as files beside it.

- `store` joins the contract's parts, `runs/`, `leases`, `backlogs`, `mail` and `entries`, which build on `base`.
- `transaction` is one atomic change. Within it, `outcomes` ends steps, `claims` picks the next ones by `turns` and
  `gates` (rate limits and caps), `sharing` picks more for an executor that holds some, `deferred` does large work in
  pieces, and `idle` chooses whom to wake.
- `schema.sql` has the tables, `formats` their migrations, and `blobs` the large values.
- `database`, `session`, `files` and `hosts` open the file, and `guarding` keeps forks out of a call.
- `cleaning` measures a store and frees its room, for `disk` and `clean`. `peeking` reads one without opening it.
- `errors` explains failures, and `damage` sets malformed rows aside.
"""

from nbtasks.store.sqlite.store import SQLiteStore

__all__ = ["SQLiteStore"]
