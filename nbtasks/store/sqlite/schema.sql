-- Format 2; formats.py migrates to it. States, statuses and event kinds are numbered in plan.py and store/records.py.
-- A step's key is (run key << 24) + its number, and an event's (run key << 32) + its position, so that
-- all of a run's rows lie together and are found by range.

CREATE TABLE runs (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    owner TEXT NOT NULL,
    context TEXT NOT NULL,
    status INTEGER NOT NULL,
    head INTEGER NOT NULL,
    size INTEGER NOT NULL,
    total INTEGER NOT NULL,
    open INTEGER NOT NULL,
    failed INTEGER NOT NULL DEFAULT 0,
    events INTEGER NOT NULL DEFAULT 0,
    created REAL NOT NULL,
    updated REAL NOT NULL,
    keep_success REAL NOT NULL,
    keep_failure REAL NOT NULL,
    review REAL NOT NULL,                -- no later than when housekeeping has to look at it
    noisy INTEGER NOT NULL DEFAULT 0,    -- has output
    listeners TEXT NOT NULL,             -- "step:port ..." to wake once when that step ends
    pauser TEXT NOT NULL DEFAULT '',
    named INTEGER NOT NULL DEFAULT 0,    -- a user gave it its name
    kept INTEGER NOT NULL DEFAULT 0      -- it never expires
);
CREATE INDEX runs_to_review ON runs (review);
CREATE INDEX named_runs ON runs (name) WHERE named;

CREATE TABLE steps (
    key INTEGER PRIMARY KEY,
    state INTEGER NOT NULL,
    flags INTEGER NOT NULL,
    waits INTEGER NOT NULL,
    cause INTEGER NOT NULL DEFAULT 1073741824,
    floor INTEGER NOT NULL,
    uses INTEGER NOT NULL,
    token INTEGER NOT NULL DEFAULT 0,
    retries INTEGER NOT NULL DEFAULT 0,
    losses INTEGER NOT NULL DEFAULT 0,
    lane TEXT NOT NULL,
    queue TEXT NOT NULL,
    priority INTEGER NOT NULL,
    due REAL NOT NULL,
    delay REAL NOT NULL,
    eta REAL NOT NULL,
    interval REAL NOT NULL,
    holder TEXT NOT NULL DEFAULT '',
    started REAL NOT NULL DEFAULT 0,
    ended REAL NOT NULL DEFAULT 0,
    source INTEGER NOT NULL,
    next TEXT NOT NULL,                  -- numbers; "*" where they are in `fanouts`
    task TEXT NOT NULL,
    call TEXT NOT NULL,
    args BLOB NOT NULL,
    value BLOB NOT NULL DEFAULT x'',
    cap INTEGER NOT NULL DEFAULT 0,
    needs TEXT NOT NULL DEFAULT '',
    scope TEXT NOT NULL DEFAULT ''
);
CREATE INDEX delayed_steps ON steps (due) WHERE state = 2;
-- THROTTLED steps, and CAPPED ones in any state: a cap is checked by counting those that run, so nothing can leak.
-- One index serves both, since each further one is opened for every change to any step.
CREATE INDEX limited_steps ON steps (task || scope, state, iif(state = 4, lane, ''), priority, key >> 24, due)
    WHERE state = 3 OR flags & 32768;
CREATE INDEX queued_steps ON steps (lane, priority, key >> 24, due) WHERE state = 4;

-- Whose turn it is among a lane's queued steps, or a task's throttled ones: the first run after `last`, up to `until`.
CREATE TABLE turns (
    state INTEGER,
    name TEXT,
    priority INTEGER,
    last INTEGER NOT NULL,
    until INTEGER NOT NULL,
    PRIMARY KEY (state, name, priority)
) WITHOUT ROWID;

CREATE TABLE fanouts (step INTEGER, piece INTEGER, next TEXT NOT NULL, PRIMARY KEY (step, piece));

-- Deferred work: see store/deferred.py.
CREATE TABLE chores (
    key INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    kind INTEGER NOT NULL,
    first INTEGER NOT NULL,
    last INTEGER NOT NULL
);

CREATE TABLE events (key INTEGER PRIMARY KEY, kind INTEGER NOT NULL, step INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX notes ON events (key >> 32, step) WHERE step >= 0;

CREATE TABLE fixed_ids (id TEXT PRIMARY KEY, run INTEGER NOT NULL, number INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX fixed_ids_by_run ON fixed_ids (run);

-- `data` is NULL for a blob that is a file in blobs/.
CREATE TABLE blobs (digest TEXT PRIMARY KEY, size INTEGER NOT NULL, data BLOB);
CREATE TABLE blob_uses (run INTEGER, step INTEGER, digest TEXT, PRIMARY KEY (run, step, digest)) WITHOUT ROWID;
CREATE INDEX blob_uses_by_digest ON blob_uses (digest);

CREATE TABLE workers (id TEXT PRIMARY KEY, info TEXT NOT NULL, seen REAL NOT NULL, until REAL NOT NULL) WITHOUT ROWID;

CREATE TABLE leases (
    holder TEXT PRIMARY KEY,
    until REAL NOT NULL,
    held TEXT NOT NULL DEFAULT '',       -- keys of the steps that it claimed and has not finished
    idle_since REAL NOT NULL DEFAULT 0,
    port INTEGER NOT NULL DEFAULT 0,     -- where to wake it while it is idle
    lanes TEXT NOT NULL DEFAULT '',      -- what for, each between newlines
    kept_time REAL NOT NULL DEFAULT 0,   -- when it last looked, if it did so as its lanes' timekeeper
    serial INTEGER NOT NULL DEFAULT 0,   -- of its last `finish_and_claim_more`
    newest TEXT NOT NULL DEFAULT ''      -- keys of the steps that that call claimed
) WITHOUT ROWID;

-- The state of a task's rate limit and cap. `task` is its steps' `task || scope`.
CREATE TABLE gates (
    task TEXT PRIMARY KEY,
    opens REAL NOT NULL DEFAULT 0,       -- when the next step may start
    wake REAL,                           -- when to queue the next THROTTLED step, if there may be one
    override REAL,                       -- replaces the steps' own interval
    written REAL NOT NULL DEFAULT 0,     -- shows if the clock has gone back since
    admitted INTEGER,                    -- the step that was let through, until any starts
    cap INTEGER                          -- replaces the steps' own
) WITHOUT ROWID;

CREATE TABLE mail (key INTEGER PRIMARY KEY, box TEXT NOT NULL, message TEXT NOT NULL, posted REAL NOT NULL);
CREATE TABLE mail_waiters (box TEXT PRIMARY KEY, port INTEGER NOT NULL, until REAL NOT NULL) WITHOUT ROWID;

CREATE TABLE entries (space TEXT, key TEXT, value BLOB NOT NULL, run INTEGER, PRIMARY KEY (space, key));
CREATE INDEX entries_by_run ON entries (run) WHERE run IS NOT NULL;
