"""The SQLite store is deleted under processes that are using it."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nbtasks.exceptions import UnknownResultError
from nbtasks.store.sqlite import SQLiteStore
from tests.store.driving import chain
from tests.store.inspecting import alter
from tests.support import eventually
from tests.support.tasks import gated, identity
from tests.support.workers import ROOT

BIG = bytes(800_000)
WRITER = """
import pathlib, sys
from nbtasks.store.sqlite import SQLiteStore
store = SQLiteStore(pathlib.Path(sys.argv[1]))
for line in sys.stdin:
    store.put_entry("notes", line.strip(), b"")
    print(flush=True)
"""


def the_folder(folder):
    # In one move, as a process that makes the store again meanwhile would stop `rmtree` halfway.
    shutil.rmtree(Path(folder).rename(f"{folder}-deleted"))


def the_database(folder):
    os.unlink(f"{folder}/store.db")


deleting = pytest.mark.parametrize("delete", [the_folder, the_database])


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "store")


@deleting
def test_the_next_write_makes_a_fresh_private_store(store, drive, delete):
    drive.send(chain(1), "old")
    delete(store.folder)
    before = os.umask(0)
    try:
        drive.send(chain(1), blobs={"big": BIG})
    finally:
        os.umask(before)
    assert ([run.id for run in store.runs(9)], store.blob("big")[:]) == (["r"], BIG)
    for path in store.folder, *store.folder.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


@deleting
def test_a_wait_for_a_deleted_run_ends_in_an_error(store, drive, delete):
    drive.send(chain(1))
    delete(store.folder)
    with pytest.raises(UnknownResultError):
        store.wait("r", 0, 60)


def test_no_thread_reads_the_old_store_once_another_has_written_the_new(store, drive):
    the_folder(store.folder)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(drive.send, chain(1)).result()
    assert store.run("r")


@deleting
def test_processes_that_notice_at_once_all_end_up_in_one_store(store, delete):
    def all_write(round):
        for number, writer in enumerate(writers):
            print(f"{round}-{number}", file=writer.stdin, flush=True)
        assert [writer.stdout.readline() for writer in writers] == ["\n"] * 3

    command = [sys.executable, "-c", WRITER, store.folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen(command, cwd=ROOT, **pipes) for _ in range(3)]
    try:
        all_write("first")
        for round in range(20):
            delete(store.folder)
            all_write(round)
            assert sorted(SQLiteStore(store.folder).entries("notes")) == [f"{round}-{number}" for number in range(3)]
    finally:
        for writer in writers:
            writer.communicate()
    assert alter(store.folder, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("suffix", ["-wal", "-shm"])
def test_a_store_that_lost_a_side_file_does_not_split_in_two(store, suffix):
    def is_seen_by_a_newcomer():
        store.put_entry("notes", "new", b"")
        command = [sys.executable, "-c", WRITER + "print(*store.entries('notes'))", store.folder]
        return subprocess.run(command, cwd=ROOT, input="", capture_output=True, text=True).stdout == "new old\n"

    store.put_entry("notes", "old", b"")
    store.close()  # which copies the log into the database
    store.entries("notes")
    database = (store.folder / "store.db").stat().st_ino
    os.unlink(store.folder / f"store.db{suffix}")
    eventually(lambda: store.entries("notes") and (store.folder / "store.db").stat().st_ino != database)
    assert is_seen_by_a_newcomer()


@deleting
def test_an_app_and_its_workers_go_on_in_a_fresh_store(make_app, gate, delete):
    app = make_app(worker_concurrency=1)
    old = gated.delay(BIG, gate.path)
    gate.arrived()
    delete(app._engine.address.folder)
    gate.open()
    new = identity.delay(BIG)
    assert new.get(60) == BIG
    assert [run.id for run in app.runs()] == [new.id]
    with pytest.raises(UnknownResultError):
        old.get(60)
