"""`disk` and `clean`."""

import gc
import os
import subprocess
import sys
import time

import pytest

from nbtasks.core.plan import FAILURE, NO_STEP, Plan
from nbtasks.local import disk
from nbtasks.store.opening import Address
from nbtasks.store.records import NewRun
from nbtasks.store.sqlite import SQLiteStore, cleaning
from tests.faults.test_format_1 import make_sqlite
from tests.store.driving import DAY, Clock, Driver, step
from tests.store.inspecting import alter
from tests.support.tasks import add

WEEK = 7 * DAY
NO_STORE = Address("app", None, None, "nbtasks", None)


class Home:
    def __init__(self, folder):
        self.folder = folder

    def path(self, name):
        return self.folder / f"{name}-0123456789ab"

    def fill(self, name, *kinds):
        """A closed store with a run of each kind. All but "recent" were last changed eight days ago."""
        clock = Clock()
        store = SQLiteStore(self.path(name), clock)
        for kind in sorted(kinds, key=lambda kind: kind in ("queued", "interrupted")):
            clock.ahead = 0 if kind == "recent" else -8 * DAY
            drive, owner = Driver(store), "1-1." if kind == "interrupted" else ""
            context = f'{{"folder": "/projects/{name}"}}'
            store.submit(NewRun(kind, kind, owner, context, DAY, DAY, kind == "named"), Plan([step()], 0))
            store.put_blobs(kind, NO_STEP, {kind: os.urandom(1 << 20), f"small {kind}": os.urandom(200_000)})
            if kind == "failed":
                drive.do(FAILURE)
            elif kind not in ("queued", "interrupted"):
                drive.do()
            if kind == "kept":
                store.keep(kind, True)
            if kind == "being resumed":
                store.pause(kind, "token")
        store.close()
        gc.collect()
        return self.path(name)

    def runs(self, name):
        return {run for (run,) in alter(self.path(name), "SELECT id FROM runs")}

    def clean(self, older=WEEK, own=NO_STORE, **options):
        return disk.clean(self.folder, own, older, **options)


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


def test_clean_deletes_old_runs_and_never_a_kept_named_or_unfinished_one(home):
    spared = {"kept", "named", "queued", "interrupted", "being resumed", "recent"}
    home.fill("mixed", "done", "failed", *spared)
    [before] = disk.usage(home.folder, NO_STORE)
    assert (before.project, before.runs, before.kept, before.unfinished) == ("/projects/mixed", 8, 2, 3)
    assert (home.clean(dry_run=True).runs, len(home.runs("mixed"))) == (2, 8)

    cleaned = home.clean()
    [after] = disk.usage(home.folder, NO_STORE)
    assert (home.runs("mixed"), cleaned.runs, cleaned.stores) == (spared, 2, 0)
    assert min(cleaned.freed, before.size - after.size) > 2 * ((1 << 20) + 150_000)
    assert {file.name for file in home.path("mixed").glob("blobs/*")} == spared
    home.clean(older=0)
    assert home.runs("mixed") == spared - {"recent"}


def test_clean_spares_what_an_app_has_named_or_kept(make_app, home):
    app = make_app(home=home.folder)
    named, kept, plain = add.apply_async((1, 2), name="night"), add.delay(2, 3).keep(), add.delay(3, 4)
    assert [run.get(60) for run in (named, kept, plain)] == [3, 5, 7]
    assert home.clean(older=0).runs == 1
    assert (app.runs()["night"].get(), kept.get(), app.AsyncResult(plain.id).state) == (3, 5, "UNKNOWN")


@pytest.mark.parametrize("kind", ["kept", "named", "queued", "interrupted", "recent"])
def test_one_run_that_is_spared_spares_its_store(home, kind):
    home.fill("spared", kind)
    home.fill("old", "done", "failed")
    assert "Deleted 2 runs and 1 unused store" in str(home.clean())
    assert (list(home.folder.iterdir()), home.runs("spared")) == ([home.path("spared")], {kind})


def test_a_store_that_an_idle_process_has_open_is_never_removed(home):
    theirs, ours = home.fill("theirs", "done"), home.fill("ours", "done")
    store = SQLiteStore(ours)
    code = "import sys, pathlib; from nbtasks.store.sqlite import SQLiteStore as S; s = S(pathlib.Path(sys.argv[1]));"
    words = [sys.executable, "-uc", code + "print(); input(); print(len(s.runs(9)))", theirs]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as idle:
        idle.stdout.readline()
        files = [(folder / "store.db").stat().st_ino for folder in (theirs, ours)]
        assert [found.in_use for found in disk.usage(home.folder, NO_STORE)] == [True, True]
        assert [(cleaned.runs, cleaned.stores) for cleaned in (home.clean(0), home.clean(0))] == [(2, 0), (0, 0)]
        assert files == [(folder / "store.db").stat().st_ino for folder in (theirs, ours)]
        assert idle.communicate(b"\n")[0].strip() == b"0"
    assert (home.clean(0).stores, theirs.exists(), ours.exists()) == (1, False, True)
    store.close()


def test_a_store_that_another_host_is_using_is_left_alone(home):
    store = home.fill("shared", "done")
    (store / "host").write_text("another\n1234\nnode7\n")
    [found] = disk.usage(home.folder, NO_STORE)
    assert "in use on another host (node7)" in found.problem
    assert "in use on another host" in str(home.clean())
    assert home.runs("shared") == {"done"}


def test_a_run_that_is_kept_while_clean_is_at_work_stays(home):
    class Overtaken(cleaning.Cleaner):
        def _delete_if(self, run, *condition):
            self.keep("failed", True)
            return super()._delete_if(run, *condition)

    assert Overtaken(home.fill("raced", "done", "failed")).delete_old_runs(time.time()) == 1
    assert home.runs("raced") == {"failed"}


def test_other_formats_damaged_stores_schedules_and_the_users_own_files_are_left_as_they_are(home, tmp_path):
    earlier = make_sqlite(home.path("earlier"))
    (earlier / "host").touch()
    alter(home.fill("later", "done"), "PRAGMA user_version = 99")
    (home.fill("damaged", "done") / "store.db").write_bytes(b"not a database" * 100)
    alter(home.fill("scheduled", "done"), "INSERT INTO entries VALUES ('schedule', 'report', x'', NULL)")
    home.fill("mine", "done").rename(home.folder / "mine")
    home.path("link").symlink_to(home.folder / "mine")
    named_by_a_url = home.fill("url", "done").rename(tmp_path / "jobs")
    before = sorted(home.folder.iterdir())

    cleaned = home.clean(0, NO_STORE._replace(folder=str(named_by_a_url)))
    assert (cleaned.runs, cleaned.stores, len(cleaned.skipped)) == (2, 0, 3)
    assert (sorted(home.folder.iterdir()), named_by_a_url.exists()) == (before, True)
    assert (alter(earlier, "PRAGMA user_version"), len(home.runs("earlier"))) == ([(1,)], 2)
    assert home.runs("link") == {"done"}
