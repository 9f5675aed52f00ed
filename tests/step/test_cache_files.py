import contextlib
import os
import sqlite3
import sys
from pathlib import Path

import pytest

from nbtasks.tasks.files.places import MOST_FILES
from nbtasks.tasks.files.stamps import Stamper, is_current
from tests.support import in_cell
from tests.support.files import next_tick, put


def call(task, *args):
    """Its value, and whether that was a hit."""
    run = task.delay(*args)
    value = run.get(60)
    call.why = run.why()
    print(call.why)  # for the report of a test that fails
    return value, call.why.hit


READERS = {
    "pandas": ("pandas", "pandas.read_parquet(f'data/{name}.parquet').n.sum()"),
    "pandas by DATA": ("pandas", "pandas.read_parquet(DATA / (name + '.parquet')).n.sum()"),
    "pandas by folder": ("pandas", "pandas.read_parquet(DATA).n.sum()"),
    "polars": ("polars", "polars.read_parquet(f'data/{name}.parquet')['n'].sum()"),
    "polars by DATA": ("polars", "polars.scan_parquet(DATA / f'{name}.parquet').collect()['n'].sum()"),
    "pyarrow": ("pyarrow.parquet", "pyarrow.parquet.read_table(f'data/{name}.parquet')['n'][0].as_py()"),
    "duckdb": ("duckdb", "duckdb.sql(\"select sum(n) from 'data/jan.parquet'\").fetchall()[0][0]"),
    "duckdb by name": ("duckdb", "duckdb.sql(f\"select n from read_parquet('data/{name}.parquet')\").fetchall()[0][0]"),
    "a name that it never holds": ("polars", "polars.read_parquet('teuqrap.naj/atad'[::-1])['n'].sum()"),
}


@pytest.mark.parametrize(("library", "read"), READERS.values(), ids=READERS)
def test_a_file_that_native_code_read_counts(cell, library, read):
    pytest.importorskip(library)
    task = cell(f"import pathlib, {library}\nDATA = pathlib.Path('data')\ndef f(name): return {read}")
    put("data/jan.parquet", 1)
    assert [call(task, "jan"), call(task, "jan")] == [(1, False), (1, True)]
    put("data/jan.parquet", 2)
    assert call(task, "jan") == (2, False)
    assert f"data{os.sep}jan.parquet changed" in call.why
    put("data/jan.parquet", 2)
    assert call(task, "jan") == (2, True)


@pytest.mark.parametrize(
    "place", ["'../far away'", "{far!r}", "os.environ['FAR']", "pathlib.Path.cwd().parent / 'far away'"]
)
def test_a_file_outside_the_working_folder_counts(cell, tmp_path, monkeypatch, place):
    pytest.importorskip("polars")
    monkeypatch.setenv("FAR", far := str(tmp_path / "far away"))
    source = f"import os, pathlib, polars\ndef f(name):\n    place = {place.format(far=far)}\n"
    task = cell(source + "    return polars.read_parquet(f'{place}/{name}.parquet')['n'].sum()")
    results = []
    for number in (1, 1, 2):
        put(f"{far}/jan.parquet", number)
        results.append(call(task, "jan"))
    assert results == [(1, False), (1, True), (2, False)]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_paths_in_a_table_count(cell, tmp_path, library):
    table = pytest.importorskip(library).DataFrame({"path": [str(tmp_path / "a.parquet")]})
    task = cell("import pyarrow.parquet as pq\ndef f(table): return pq.read_table(table['path'][0])['n'][0].as_py()")
    results = []
    for number in (1, 1, 2):
        put(tmp_path / "a.parquet", number)
        results.append(call(task, table))
    assert results == [(1, False), (1, True), (2, False)]


@pytest.mark.parametrize(
    ("read", "given"),
    [
        ("duckdb.read_parquet(given).sum('n').fetchall()[0][0]", "data/*.parquet"),
        ("duckdb.sql(given).fetchall()[0][0]", "select sum(n) from 'data/**/*.parquet'"),
        ("pandas.read_parquet(given).n.sum()", "data"),
    ],
)
def test_a_file_that_joins_or_leaves_a_pattern_or_a_data_set_counts(cell, read, given):
    pytest.importorskip("duckdb")
    task = cell(f"import duckdb, pandas\ndef f(given): return {read}")
    put("data/x.parquet", 1)
    assert [call(task, given), call(task, given)] == [(1, False), (1, True)]
    put("data/y.parquet", 2)
    assert call(task, given) == (3, False)
    os.remove("data/x.parquet")
    assert call(task, given) == (2, False)
    assert "x.parquet is gone" in call.why


def test_a_file_opened_in_a_thread_counts_wherever_it_is(cell, tmp_path):
    path = tmp_path / "r-packages" / "n.txt"
    task = cell(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def read(path):\n    with open(path) as file: return file.read()\n"
        "def f(path):\n    with ThreadPoolExecutor() as pool: return pool.submit(read, path).result()"
    )
    put(path, 1)
    assert [call(task, bytes(path)), call(task, bytes(path))] == [("1", False), ("1", True)]
    put(path, 2)
    assert call(task, bytes(path)) == ("2", False)


def test_a_child_process_depends_on_its_script_and_on_files_that_the_task_never_names(cell):
    task = cell("import subprocess, sys\ndef f(): return int(subprocess.check_output([sys.executable, '-m', 'tool']))")
    Path("tool.py").write_text("print(open('hidden.dat').read())")
    put("hidden.dat", 1)
    assert [call(task), call(task)] == [(1, False), (1, True)]
    put("hidden.dat", 2)
    assert call(task) == (2, False)
    Path("tool.py").write_text("print(7)")
    assert call(task) == (7, False)


@pytest.mark.parametrize(
    "look",
    [
        "Path(f'sites/{site}/x.csv').exists()",
        "os.path.isdir(os.path.join('sites', site))",
        "glob.glob('sites/*/x.csv')",
        "list(Path().rglob('x.*'))",
        "os.listdir()",
    ],
)
def test_a_file_that_appears_later_counts(cell, look):
    task = cell(f"import glob, os\nfrom pathlib import Path\ndef f(site): return bool({look})")
    assert [call(task, "north"), call(task, "north")] == [(False, False), (False, True)]
    put("sites/north/x.csv", 1)
    assert call(task, "north") == (True, False)
    assert "is new" in call.why


def test_a_relative_path_means_another_file_in_another_folder(cell, folder):
    task = cell("def f():\n    with open('n.txt') as file: return file.read()")
    put("a/n.txt", 1)
    put("b/n.txt", 2)
    results = []
    for name in "aba":
        os.chdir(folder / name)
        results.append(call(task))
    assert results == [("1", False), ("2", False), ("1", True)]


@pytest.mark.parametrize(
    "write", ["open('clean.csv', 'w').write(month)", "polars.DataFrame({month: []}).write_csv('clean.csv')"]
)
def test_an_output_has_the_content_that_the_step_gave_it(cell, write):
    pytest.importorskip("polars")
    task = cell(f"import polars\ndef f(month): {write}")
    results = [(call(task, month)[1], Path("clean.csv").read_text().strip()) for month in ("jan", "feb", "jan", "jan")]
    assert results == [(False, "jan"), (False, "feb"), (False, "jan"), (True, "jan")]


def test_outputs_with_names_that_a_library_chose_count_too(cell):
    task = cell(
        "import pandas\ndef f(): pandas.DataFrame({'k': [1], 'n': [2]}).to_parquet('out', partition_cols=['k'])"
    )
    assert [call(task)[1], call(task)[1]] == [False, True]
    next(Path("out").rglob("*.parquet")).unlink()
    assert not call(task)[1]


def test_a_rewrite_that_keeps_size_and_time_is_seen(folder):
    for number in range(200):
        put("n", number % 2)
        before, stamp = os.stat("n"), Stamper(0 if number < 5 else 10).stamp("n")
        assert is_current("n", stamp)
        put("n", 7)
        os.utime("n", ns=(before.st_atime_ns, before.st_mtime_ns))
        assert not is_current("n", stamp)


def test_an_input_that_changes_while_the_step_runs_is_not_vouched_for(app, folder, gate):
    polars = pytest.importorskip("polars")

    @app.task(cache=True)
    def slow():
        number = polars.read_parquet("n.parquet")["n"].sum()
        gate.wait()
        return number

    put("n.parquet", 1)
    run = slow.delay()
    gate.arrived()
    put("n.parquet", 2)
    gate.open()
    assert (run.get(60), call(slow)) == (1, (2, False))
    assert "n.parquet changed while it ran" in run.why()


PIPELINE = """
import time
from pathlib import Path
import polars
DATA = Path("data")

@task(cache=FIRST)
def clean(month):
    polars.read_parquet(DATA / f"{month}.parquet").write_parquet(DATA / "clean.parquet")
    return DATA / "clean.parquet"

@task(cache=True)
def total(path):
    return polars.read_parquet(path)["n"].sum()

@task
def report(number):
    Path("report.txt").write_text(f"{number} {time.time()}")
    polars.DataFrame({"at": [time.time()]}).write_csv(DATA / "summary.csv")
    return number
"""


@pytest.mark.parametrize("first", [True, False])
def test_a_pipeline_hits_among_its_own_outputs_a_saved_notebook_and_a_restart(make_app, folder, monkeypatch, first):
    pytest.importorskip("polars")

    def hits(times):
        with make_app(worker_concurrency=1, home=folder / "home") as app:
            main = in_cell(app, f"FIRST = {first}{PIPELINE}", monkeypatch)
            for _ in range(times):
                run = (main.clean.s("jan") | main.total.s() | main.report.s()).delay()
                yield run.get(60), run.parent.parent.why().hit, run.parent.why().hit
                for name in ("Untitled.ipynb", ".ipynb_checkpoints/a.ipynb", "data/figure.png", "export.csv"):
                    put(name, run.id if name != "export.csv" else 0)
                next_tick()

    put("data/jan.parquet", 1)
    assert [*hits(3), *hits(1)] == [(1, False, False), *[(1, first, True)] * 3]
    put("data/jan.parquet", 2)
    assert [*hits(3)] == [(2, False, False), *[(2, first, True)] * 2]


def test_members_of_a_group_hit_beside_each_others_outputs(cell):
    pytest.importorskip("polars")
    task = cell("import polars\ndef f(i): polars.read_parquet(f'in_{i}.parquet').write_parquet(f'out/{i}.parquet')")
    os.mkdir("out")
    for i in range(6):
        put(f"in_{i}.parquet", i)

    def hits():
        run = task.each(range(6)).delay()
        run.get(60)
        return [member.why().hit for member in run]

    assert (hits(), hits()) == ([False] * 6, [True] * 6)
    put("in_4.parquet", 9)
    assert not hits()[4]
    assert hits() == [True] * 6


def test_past_the_bound_on_files_a_step_runs_again_until_it_declares_its_inputs(cell):
    for number in range(MOST_FILES + 1):
        os.close(os.open(f"{number}.dat", os.O_CREAT))
    source = "import numpy\ndef f(): return numpy.pi > 3"
    assert [call(cell(source)), call(cell(source))] == [(True, False)] * 2
    assert "too many files" in call.why
    assert [call(cell(source, inputs=[]))[1] for _ in range(2)] == [False, True]
    assert [call(cell("def f(): return 1"))[1] for _ in range(2)] == [False, True]


@pytest.mark.parametrize("inputs", ["data/jan.parquet", [Path("data")], "*/j*", lambda name: f"data/{name}.parquet"])
def test_declared_inputs_replace_the_net(cell, inputs):
    source = "import pandas, polars\ndef f(name):\n    polars.DataFrame({'a': [1]}).write_csv('out.csv')\n"
    pytest.importorskip("polars")
    task = cell(source + "    return polars.read_parquet(f'data/{name}.parquet')['n'].sum()", inputs=inputs)
    put("data/jan.parquet", 1)
    put("other.csv", 1)
    assert call(task, "jan") == (1, False)
    put("other.csv", 2)
    assert call(task, "jan") == (1, True)
    put("data/jan.parquet", 2)
    assert call(task, "jan") == (2, False)
    os.remove("out.csv")
    assert call(task, "jan") == (2, False)


def test_a_modules_source_file_is_not_data(make_app, folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    Path("beside_it.py").write_text("def one(): return 1")

    def f():
        import inspect

        import beside_it

        return bool(inspect.getsource(beside_it))

    task = make_app(worker_concurrency=1).task(f, cache=True)
    assert call(task) == (True, False)
    Path("beside_it.py").write_text("def one(): return 1  # a comment")
    assert call(task) == (True, True)
    assert "beside_it" not in sys.modules


def test_a_path_that_a_step_only_asks_about_counts(cell):
    task = cell("def f(path): return path.exists()")
    assert [call(task, Path("done")), call(task, Path("done"))] == [(False, False), (False, True)]
    put("done", 1)
    assert call(task, Path("done")) == (True, False)


def test_prose_and_separators_do_not_widen_the_net(cell, tmp_path):
    task = cell("import numpy\ndef f():\n    '.. note:: a / b ~ c ...'\n    return '/'.join(['~', str(numpy.pi)])")
    put(tmp_path / "above.csv", 1)
    call(task)
    assert call.why.watched == "no files"


def test_a_step_that_draws_a_figure_hits(cell):
    pytest.importorskip("matplotlib")
    source = "def f(name):\n    from matplotlib.figure import Figure\n    figure = Figure()\n"
    task = cell(source + "    figure.subplots().plot([1, 2])\n    figure.savefig(f'{name}.png')")
    assert [call(task, name)[1] for name in "abab"] == [False, False, True, True]


def test_comparing_a_database_leaves_the_locks_of_a_resources_connection(make_app, folder):
    app = make_app(worker_concurrency=1)
    with contextlib.closing(sqlite3.connect("shop.db")) as database:
        database.executescript("create table t (n); insert into t values (1);")
    source = """
import sqlite3
from nbtasks import resource
@resource
def database():
    connection = sqlite3.connect("shop.db", isolation_level=None)
    connection.execute("begin exclusive")
    return connection
def f(n):
    return database().execute("select n from t").fetchone()[0]
"""
    exec(source, names := {"__name__": "__main__"})
    task = app.task(names["f"], cache=True)
    assert [task.delay(n).get(60) for n in range(3)] == [1, 1, 1]
    other = sqlite3.connect("shop.db", timeout=0)
    with contextlib.closing(other), pytest.raises(sqlite3.OperationalError, match="locked"):
        other.execute("select n from t")
