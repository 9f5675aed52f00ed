"""Files that a step's code gives no sign of, and changes that leave a file's times alone."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path

import pytest

from nbtasks.tasks.files.stamps import Stamper, is_current
from tests.support.files import next_tick, put

numpy = pytest.importorskip("numpy")
pytest.importorskip("polars")

IMPORTS = "import glob, json, os, sqlite3, subprocess, sys, polars\nfrom nbtasks import resource\n"
TOTAL = "def total(path): return polars.read_parquet(path)['n'].sum()\n"


def call(task, *args):
    """Its value, and whether that was a hit."""
    run = task.delay(*args)
    return run.get(60), run.why().hit


def execute(path, *statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(*statement)


WAYS = {
    "json": "def f(): return total(json.load(open('settings.json'))['source'])",
    "yaml": "def f(): return total(open('settings.yaml').read().partition(': ')[2].strip())",
    "template": "def f(): return total(json.load(open('template.json')).format('jan'))",
    "sqlite": "def f(): return total(sqlite3.connect('index.db').execute('select b from t').fetchone()[0])",
    "resource": "@resource\ndef n(): return total(json.load(open('settings.json'))['source'])\ndef f(): return n()",
    "variable": "def f(): return total(os.path.expandvars('$FAR/jan.parquet'))",
    "listing": "def f(): return total(glob.glob(BACKWARDS[::-1])[0])",
    "child": "def f(): return total(__import__('io').BytesIO(subprocess.check_output(['cat', BACKWARDS[::-1]])))",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_path_that_a_step_learns_as_it_runs_counts(cell, tmp_path, monkeypatch, way):
    if way == "child" and sys.platform == "win32":
        pytest.skip("it has no cat")
    path = str(tmp_path / "far away" / "jan.parquet")
    if way in ("json", "resource"):
        put("settings.json", json.dumps({"source": path}))
    elif way == "yaml":
        put("settings.yaml", f"source: {path}\n")
    elif way == "template":
        put("template.json", json.dumps(path.replace("jan.", "{}.")))
    elif way == "sqlite":
        execute("index.db", "create table t (a, b, c)")
        execute("index.db", "insert into t values ('before', ?, 'after')", [path])
    monkeypatch.setenv("FAR", str(tmp_path / "far away"))
    task = cell(f"{IMPORTS}BACKWARDS = {path[::-1]!r}\n{TOTAL}{WAYS[way]}")
    results = []
    for number in (1, 1, 2, 2):
        put(path, number)
        next_tick()
        results.append(call(task))
    assert results == [(1, False), (1, True), (2, False), (2, True)]


@pytest.mark.parametrize("place", ["sales", "../sales"])
def test_a_new_file_in_a_folder_that_only_the_settings_name_counts(cell, place):
    task = cell(IMPORTS + TOTAL + WAYS["json"])
    put("settings.json", json.dumps({"source": place}))
    put(f"{place}/a.parquet", 1)
    assert [call(task), call(task)] == [(1, False), (1, True)]
    put(f"{place}/b.parquet", 2)
    assert [call(task), call(task)] == [(3, False), (3, True)]


def test_an_output_that_only_the_settings_name_counts(cell, tmp_path):
    task = cell(IMPORTS + "def f(): polars.DataFrame({'n': [1]}).write_csv(json.load(open('settings.json')))")
    put("settings.json", json.dumps(str(tmp_path / "out.csv")))
    assert [call(task)[1], call(task)[1]] == [False, True]
    (tmp_path / "out.csv").unlink()
    assert not call(task)[1]


@pytest.mark.parametrize("path", ["shop.db", "../shop.db"])
@pytest.mark.parametrize("spelling", ["{!r}", "{!r}[::-1]"])
def test_rows_in_a_write_ahead_log_count(cell, path, spelling):
    spelled = spelling.format(path[::-1] if "::" in spelling else path)
    task = cell(f"{IMPORTS}def f(): return sqlite3.connect({spelled}).execute('select count(*) from t').fetchone()[0]")
    execute(path, "pragma journal_mode = wal")
    execute(path, "create table t (a)")
    next_tick()
    assert [call(task), call(task)] == [(0, False), (0, True)]
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("insert into t values (1)")
        assert [call(task), call(task)] == [(1, False), (1, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells that a file is open for writing")
def test_a_write_through_a_memory_map_is_seen(folder):
    mapped = numpy.memmap("n.dat", "u1", "w+", shape=4)
    for number in (1, 2, 3):
        next_tick()
        stamp = Stamper(10).stamp("n.dat")
        assert is_current("n.dat", stamp)
        mapped[0] = number
        assert not is_current("n.dat", stamp)


def test_a_step_that_fills_a_memory_map_runs_again_for_an_empty_one(cell, tmp_path):
    task = cell("def f(out): out[:2] = 7")
    first, second = (numpy.memmap(tmp_path / name, "u1", "w+", shape=4) for name in "ab")
    for out in (first, second, first, first[:2], first[2:]):
        first[:] = 0
        call(task, out)
        assert list(out[:2]) == [7, 7]


def test_a_link_that_is_pointed_at_another_file_counts(cell):
    task = cell(IMPORTS + TOTAL + "def f(): return total('latest.parquet')")
    results = []
    for number, name in enumerate(["jän [1].parquet", "it's {feb}.parquet"]):
        put(f"../{name}", number)
        Path("latest.parquet").unlink(missing_ok=True)
        Path("latest.parquet").symlink_to(f"../{name}")
        results += [call(task), call(task)]
    assert results == [(0, False), (0, True), (1, False), (1, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which files were opened")
def test_a_file_that_a_step_neither_names_nor_opens_may_change(cell):
    task = cell(IMPORTS + TOTAL + "def f(): return total('teuqrap.a'[::-1])")
    put("../real.parquet", 1)
    Path("a.parquet").symlink_to("../real.parquet")
    results = []
    for number in (1, 2, 3):
        put("results.csv", number)
        results.append(call(task))
    assert results == [(1, False), (1, True), (1, True)]
    put("../real.parquet", 2)
    assert call(task) == (2, False)


def test_a_file_that_an_earlier_step_read_into_memory_counts(make_app, folder, monkeypatch):
    put(
        "loading.py",
        "import functools, polars\n@functools.cache\n"
        "def load(): return polars.read_parquet('teuqrap.a'[::-1])['n'].sum()",
    )
    monkeypatch.syspath_prepend(folder)

    def f(step):
        import loading

        return loading.load()

    for number in (1, 2):
        put("a.parquet", number)
        with make_app(worker_concurrency=1) as app:
            task = app.task(f, cache=True)
            assert [call(task, step)[0] for step in range(2)] == [number] * 2


LAZY = {
    "polars": ("polars.scan_parquet(place + '/*.parquet')", "SOURCE.collect()['n'].sum()"),
    "polars, by folder": ("polars.scan_parquet(place)", "SOURCE.collect()['n'].sum()"),
    "bytes": ("os.fsencode(place)", "polars.read_parquet(os.fsdecode(SOURCE))['n'].sum()"),
}


@pytest.mark.parametrize("place", ["sales", "../far away from the working folder/sales"])
@pytest.mark.parametrize(("source", "read"), LAZY.values(), ids=LAZY)
def test_a_path_that_an_object_keeps_as_bytes_counts(cell, place, source, read):
    put(f"{place}/a.parquet", 1)
    task = cell(f"{IMPORTS}place = {place!r}\nSOURCE = {source}\ndef f(): return {read}")
    assert [call(task), call(task)] == [(1, False), (1, True)]
    put(f"{place}/a.parquet", 2)
    assert call(task) == (2, False)
    put(f"{place}/b.parquet", 3)
    assert call(task) == (5, False)


@pytest.mark.skipif(sys.platform == "win32", reason="it calls the C library")
def test_a_file_that_native_code_changes_in_place_is_an_output(cell):
    task = cell(
        "import ctypes\ndef f(mark):\n    c = ctypes.CDLL(None)\n"
        "    file = c.open(b's.h5', 2)\n    c.write(file, mark.encode(), 1)\n    c.close(file)"
    )
    put("s.h5", "0000")
    results = [(call(task, mark)[1], Path("s.h5").read_text()) for mark in "1211"]
    assert results == [(False, "1000"), (False, "2000"), (False, "1000"), (True, "1000")]
