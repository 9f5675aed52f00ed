"""What only the SQLite store has: files."""

import os
import stat

import pytest

from nbtasks.core.plan import FAILURE, REVOKED, SUCCESS
from nbtasks.exceptions import StoreError
from nbtasks.store.records import CANCELLED
from nbtasks.store.sqlite import SQLiteStore
from tests.store.driving import DAY, Driver, chain, step
from tests.store.inspecting import alter

BIG = bytes(300_000)


@pytest.fixture
def store(tmp_path, clock):
    return SQLiteStore(tmp_path / "store", clock)


def files(store):
    return [path for path in store.folder.rglob("*") if path.is_file()]


def test_a_newer_format_is_refused_untouched(store):
    store.close()
    alter(store.folder, "PRAGMA user_version = 3")
    before = (store.folder / "store.db").read_bytes()
    with pytest.raises(StoreError, match=r"format 3.*Upgrade"):
        SQLiteStore(store.folder)
    assert (store.folder / "store.db").read_bytes() == before


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "store.db").write_text("notes " * 100)
    with pytest.raises(StoreError, match="not a database"):
        SQLiteStore(tmp_path)


def test_its_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        store = SQLiteStore(tmp_path / "store")
        Driver(store).send(chain(1), blobs={"big": BIG})
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [store.folder, *store.folder.rglob("*")]}
    private = dict.fromkeys(["store.db", "store.db-wal", "store.db-shm", "big"], 0o600)
    assert modes == private | {"host": 0o600, "store": 0o700, "blobs": 0o700}


@pytest.mark.parametrize("name", [".", "store.db"])
def test_a_store_that_others_can_write_is_refused(store, name):
    (store.folder / name).chmod(0o777)
    with pytest.raises(StoreError, match="chmod"):
        SQLiteStore(store.folder)


def test_a_long_path_with_spaces_and_accents_works_up_to_sqlite_s_limit(tmp_path):
    folder = tmp_path / "mes données? #1 100%" / ("x" * 200)
    folder /= "y" * (504 - len(os.fsencode(folder.resolve() / "store.db")) - 1)
    drive = Driver(SQLiteStore(folder))
    drive.send(chain(2), blobs={"big": BIG})
    assert len(drive.work()) == 2
    with pytest.raises(StoreError, match="shorter"):
        SQLiteStore(folder / "z")


def test_a_reader_s_changes_to_a_large_blob_stay_its_own(store, drive):
    drive.send(chain(1), blobs={"big": BIG})
    store.blob("big")[0] = 1
    assert store.blob("big")[0] == 0


def test_expiry_gives_the_disk_back(store, drive, clock):
    drive.send([step(args=bytes(2000))] * 3000, blobs={"big": BIG, "small": b"x"})
    drive.work()
    clock.ahead += 2 * DAY
    drive.tidy()
    store.close()
    assert {path.name for path in files(store)} == {"host", "store.db"}
    assert files(store)[0].stat().st_size < 300_000


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_s_writes_outlast_its_parent_s_connection(store, drive):
    drive.send(chain(2))
    (connected, tell_parent), (closed, tell_child) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            store.run("r")
            os.write(tell_parent, b".")
            os.read(closed, 1)
            drive.do(FAILURE)
        finally:
            os._exit(0)
    os.close(tell_parent)
    os.read(connected, 1)
    store.close()
    os.write(tell_child, b".")
    os.waitpid(child, 0)
    for descriptor in connected, closed, tell_child:
        os.close(descriptor)
    assert drive.states()[0] == FAILURE


@pytest.mark.parametrize("garbage", ["next = 'x'", "flags = 'x'", "source = 7", "call = CAST(x'ff' AS TEXT)"])
def test_a_malformed_step_cancels_its_run_and_no_other(store, drive, caplog, garbage):
    drive.send(chain(2), "bad")
    drive.send(chain(2))
    alter(store.folder, f"UPDATE steps SET {garbage} WHERE key = 1 << 24")
    drive.work()
    assert (drive.states(), drive.states("bad")) == ([SUCCESS] * 2, [REVOKED] * 2)
    assert (store.run("bad").status, store.run("bad").open) == (CANCELLED, 0)
    assert "step 0 of run 'bad'" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM runs WHERE id = 'other'",
        "UPDATE runs SET listeners = 'x'",
        "UPDATE leases SET held = 'x'",
        "INSERT INTO chores VALUES (NULL, 1, 0, 'x', 'y')",
        "INSERT INTO gates VALUES ('add', 'x', 'y', NULL, 'z', 'z', 'z')",
        "INSERT INTO turns VALUES (4, 'default', 5, 'x', 'y')",
    ],
)
def test_other_malformed_rows_are_set_aside(store, drive, caplog, damage):
    drive.send(chain(1), "other")
    drive.send(chain(2))
    alter(store.folder, damage)
    drive.work()
    assert drive.states() == [SUCCESS] * 2
    assert "Set aside" in caplog.text
