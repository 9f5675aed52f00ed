import os
from pathlib import Path

import pytest

from nbtasks import resource
from nbtasks.exceptions import ResumeError
from tests.support import in_cell
from tests.support.files import next_tick, put

pytest.importorskip("polars")
pytest.importorskip("duckdb")

CELL = """
import glob, subprocess, sys
from pathlib import Path
import duckdb, polars

@task(**{options})
def load(name):
    return {read}

@task
def finish(numbers):
    assert not BROKEN
    return numbers
"""
NATIVE = "polars.read_csv(f'data/{name}.csv', has_header=False).item()"
READERS = {
    "python": ("int(Path('data', name + '.csv').read_text())", {}),
    "polars": (NATIVE, {}),
    "cached": (NATIVE, {"cache": True}),
    "duckdb": ("duckdb.sql(f\"from read_csv('data/{name}.csv', header=false)\").fetchall()[0][0]", {}),
    "child": ("int(subprocess.check_output([sys.executable, '-c', f'print(open(\"data/{name}.csv\").read())']))", {}),
    "declared": ("polars.read_csv('data/' + name + 'vsc.'[::-1], has_header=False).item()", {"inputs": "data/jan.*"}),
}


@pytest.fixture
def failed(app, tmp_path, monkeypatch):
    """Makes a run whose `load` steps have finished and whose last step has failed, and fixes that."""
    monkeypatch.chdir(tmp_path)
    put("data/jan.csv", 1)
    put("data/feb.csv", 2)

    def failed(read, options=None):
        main = in_cell(app, "BROKEN = True" + CELL.format(read=read, options=options or {}), monkeypatch)
        run = (main.load.each(["jan", "feb"]) | main.finish.s()).delay()
        assert run.get(60, propagate=False) and run.failed()
        main.BROKEN = False
        next_tick()
        return run

    return failed


@pytest.mark.parametrize(("read", "options"), READERS.values(), ids=READERS)
def test_a_changed_input_file_is_changed_data(failed, read, options):
    run = failed(read, options)
    put("data/jan.csv", 5)
    with pytest.raises(ResumeError, match=r"jan\.csv' changed after"):
        run.resume()
    assert run.resume(stale=False).get(60) == [1, 2]
    assert run.resume(stale=True).get(60) == [5, 2]
    assert run.resume().get(60) == [5, 2]


@pytest.mark.parametrize("read", [READERS["python"][0], NATIVE])
def test_a_deleted_input_file_is_changed_data(failed, read):
    run = failed(read)
    os.remove("data/jan.csv")
    with pytest.raises(ResumeError, match=r"data.* changed after 1 step"):
        run.resume()


@pytest.mark.parametrize("read", ["len(glob.glob('data/*.csv'))", "duckdb.sql(\"from 'data/*.csv'\").fetchall()"])
def test_a_new_file_in_a_pattern_is_changed_data(failed, read):
    run = failed(read)
    put("data/mar.csv", 3)
    with pytest.raises(ResumeError, match=r"mar\.csv' changed after 2 steps"):
        run.resume()


@pytest.mark.parametrize("read", [READERS["python"][0], NATIVE])
def test_fixing_the_file_that_a_step_failed_on_is_no_change(failed, read):
    put("data/feb.csv", "")
    run = failed(read)
    for name in ("data/feb.csv", "data/mar.csv", "Untitled.ipynb"):
        put(name, 2)
    assert run.resume().get(60) == [1, 2]


@pytest.mark.parametrize(
    "write",
    [
        "Path(f'data/{name}.csv').write_text(Path(f'data/{name}.csv').read_text() + '0')",
        "polars.read_csv(f'data/{name}.csv').write_csv(f'data/{name}_clean.csv')",
        "glob.glob('data/*'), polars.DataFrame({'a': [1]}).write_parquet('data/all.parquet')",
    ],
)
def test_what_the_runs_own_steps_wrote_is_no_change(failed, write):
    assert len(failed(write).resume().get(60)) == 2


def test_a_resumed_run_builds_a_resource_again_if_its_file_changed(app, tmp_path):
    put(path := tmp_path / "rate.txt", 1)
    rate = resource(lambda: int(Path(path).read_text()))
    run = app.task(lambda x: x * rate(), name="rated").each(range(4)).delay()
    assert run.get(60) == [0, 1, 2, 3]
    next_tick()
    put(path, 2)
    assert run.resume(stale=True).get(60) == [0, 2, 4, 6]


def test_a_file_that_only_the_settings_name_is_changed_data(failed, tmp_path):
    put("source.txt", tmp_path / "other" / "rates.dat")
    put("other/rates.dat", 1)
    run = failed("polars.read_csv(Path('source.txt').read_text(), has_header=False).item()")
    put("other/rates.dat", 2)
    with pytest.raises(ResumeError, match=r"rates\.dat' changed after 2 steps"):
        run.resume()
