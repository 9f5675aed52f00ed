"""Which of the SQLite store's errors are worth waiting on."""

import contextlib
import errno
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from nbtasks.exceptions import LimitExceededError, StoreError, StoreUnavailableError
from nbtasks.store.sqlite import SQLiteStore
from tests.store.driving import chain
from tests.store.inspecting import alter

BIG = bytes(300_000)


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "store")


@contextlib.contextmanager
def lasting(match):
    with pytest.raises(StoreError, match=match) as raised:
        yield
    assert not isinstance(raised.value, StoreUnavailableError)


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_an_error_in_sql_is_not_an_outage(store, drive):
    alter(store.folder, "DROP TABLE entries")
    for call in (lambda: store.entry("a", "b")), (lambda: store.put_entry("a", "b", b"")):
        with lasting(r"no such table.*move its folder"):
            call()


def test_a_read_only_store_is_not_an_outage(store, drive):
    store._rows("PRAGMA query_only = on")  # a file's mode would not stop root
    with lasting(r"readonly.*writable"):
        drive.send(chain(1))


def test_a_corrupt_store_is_not_an_outage(store, drive):
    drive.send(chain(100))
    store.close()
    with open(store.folder / "store.db", "r+b") as file:
        file.seek(1024)
        file.write(b"\xff" * 50_000)
    with lasting(r"malformed.*damaged"):
        store.run("r")


def test_a_folder_in_the_place_of_a_file_is_not_an_outage(store, drive):
    (store.folder / "blobs").touch()
    with lasting("NBTASKS_HOME"):
        drive.send(chain(1), blobs={"big": BIG})
    (store.folder / "other" / "store.db").mkdir(0o700, parents=True)
    with lasting("NBTASKS_HOME"):
        SQLiteStore(store.folder / "other")


def test_a_full_disk_is_an_outage(store, drive):
    store._rows("PRAGMA max_page_count = 1")
    with pytest.raises(StoreUnavailableError, match="full"):
        drive.send(chain(1000))
    with pytest.raises(StoreUnavailableError), limited(resource.RLIMIT_FSIZE, 1000):
        drive.send(chain(1), blobs={"big": BIG})
    assert (store.runs(1), os.listdir(store.folder / "blobs")) == ([], [])


def test_a_want_of_descriptors_is_an_outage_wherever_it_strikes(store):
    store.close()
    with contextlib.ExitStack() as taken:
        for _ in range(200):  # so that no lower numbers are free
            highest = taken.enter_context(open(os.devnull)).fileno()
        refusals = 0
        for spare in range(10):
            try:
                with limited(resource.RLIMIT_NOFILE, highest + 1 + spare):
                    store.runs(1)
                break
            except StoreUnavailableError:
                refusals += 1
    assert 4 <= refusals < 10


def test_a_blob_larger_than_the_whole_disk_is_past_a_limit(store, drive):
    class Vast:
        def __len__(self):
            return shutil.disk_usage(store.folder).total + 1

    drive.send(chain(1))
    with pytest.raises(LimitExceededError, match=r"whole disk.*NBTASKS_HOME"):
        store.put_blobs("r", 0, {"vast": Vast()})
    with pytest.raises(LimitExceededError):
        drive.send(chain(1), "other", blobs={"vast": Vast()})


def test_a_blob_that_is_in_use_is_neither_replaced_nor_has_to_be_deleted(store, drive, monkeypatch):
    def refuse(*paths, **options):  # as Windows does with a mapped file
        raise PermissionError(errno.EACCES, "Access is denied")

    drive.send(chain(1), blobs={"big": BIG})
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(Path, "unlink", refuse)
    drive.send(chain(1), "second", blobs={"big": BIG})
    drive.work()
    store.forget("r")
    store.forget("second")
    drive.send(chain(1), "third", blobs={"big": BIG})
    assert store.blob("big")[:] == BIG


def test_a_timeout_from_the_program_s_own_signal_handler_ends_a_wait(store, drive):
    def give_up(*details):
        raise TimeoutError("my own")

    drive.send(chain(1))
    before = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(TimeoutError, match="my own"):
            store.wait("r", 0, 30)
    finally:
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *timer)
