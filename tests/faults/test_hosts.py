"""A store on a network file system. Each host is a process here, under a name that is not its own."""

import contextlib
import os
import socket
import subprocess
import sys

import machineid
import pytest

from nbtasks.exceptions import StoreUnavailableError
from nbtasks.store.sqlite import SQLiteStore, hosts
from tests.store.inspecting import connect
from tests.support.tasks import add
from tests.support.workers import ROOT

OTHER_HOST = """
import socket, sys
from nbtasks import App
from nbtasks.store.sqlite import database, hosts
hosts.this_host, hosts.RENEW_AFTER, socket.gethostname = lambda folder: "7", float(sys.argv[2]), lambda: "node7"
database.Database.session_for_writing = database.Database.session  # NFS can go on showing the old inode
store = App(broker=sys.argv[1], broker_connection_timeout=0.01)._engine.connection.store
for line in sys.stdin:
    try:
        store.put_entry("notes", line.strip(), bytes(50_000))
        print(*sorted(store.entries("notes")), flush=True)
    except Exception as error:
        print(error, flush=True)
"""


@contextlib.contextmanager
def other_host(folder, renew_after=0):
    """Gives a function that has it write a note, and returns all the notes that it then sees."""
    command = [sys.executable, "-c", OTHER_HOST, f"sqlite:///{folder}", str(renew_after)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:

        def write(note):
            print(note, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield write


def let_the_claim_lapse(folder):
    os.utime(f"{folder}/host", (0, 0))


@pytest.fixture(autouse=True)
def slow_to_lapse(monkeypatch):
    monkeypatch.setattr(hosts, "LAPSES_AFTER", 3600)


def test_a_second_host_is_refused_while_the_first_uses_the_store(make_app):
    app = make_app(broker_connection_timeout=0.01)
    with other_host(app._engine.address.folder) as write:
        assert write("a") == "a"
        with pytest.raises(StoreUnavailableError, match=r"another host \(node7\).*NBTASKS_HOME"):
            add.delay(1, 2)
        assert write("b") == "a b"


def test_past_runs_are_there_after_a_login_on_another_host(make_app):
    with make_app() as app:
        first = add.delay(1, 2).id
    let_the_claim_lapse(app._engine.address.folder)
    with other_host(app._engine.address.folder) as write:
        assert write("a") == "a"
    let_the_claim_lapse(app._engine.address.folder)
    assert [(run.id, run.get()) for run in make_app().runs()] == [(first, 3)]
    assert add.delay(2, 2).get(60) == 4


def test_a_host_that_slept_is_refused_and_later_sees_what_it_missed(make_app):
    app = make_app()
    with other_host(app._engine.address.folder) as write:
        assert write("a") == "a"
        let_the_claim_lapse(app._engine.address.folder)
        app._engine.connection.store.put_entry("notes", "b", b"")
        os.utime(f"{app._engine.address.folder}/host")
        assert "in use on another host" in write("refused")
        let_the_claim_lapse(app._engine.address.folder)
        assert write("c") == "a b c"


def test_a_host_that_wakes_and_writes_unawares_cannot_reach_the_store(make_app):
    app = make_app()
    with other_host(app._engine.address.folder, renew_after=3600) as write:
        assert write("a") == "a"
        let_the_claim_lapse(app._engine.address.folder)
        app._engine.connection.store.put_entry("notes", "b", b"")
        for number in range(60):  # enough for it to copy its log into its database
            write(f"late{number}")
    app._engine.connection.store.put_entry("notes", "c", b"")
    with connect(app._engine.address.folder) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT key FROM entries ORDER BY key").fetchall() == [("a",), ("b",), ("c",)]


def test_a_machine_with_no_boot_id_keeps_its_store_when_its_name_changes(tmp_path, monkeypatch, request):
    def be(machine, name):
        hosts._machine_id.cache_clear()
        monkeypatch.setattr(machineid, "id", lambda: machine)
        monkeypatch.setattr(socket, "gethostname", lambda: name)

    request.addfinalizer(hosts._machine_id.cache_clear)
    monkeypatch.setattr(hosts, "BOOT_ID", tmp_path / "absent")
    be("laptop", "at-home.local")
    first = SQLiteStore(tmp_path / "store")
    be("laptop", "dhcp-17.office")
    SQLiteStore(tmp_path / "store").put_entry("notes", "a", b"")
    assert first.entries("notes") == {"a": b""}
    be("desktop", "at-home.local")
    with pytest.raises(StoreUnavailableError, match="another host"):
        SQLiteStore(tmp_path / "store")
