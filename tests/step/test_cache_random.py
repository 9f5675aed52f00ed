"""Random pipelines over files that change at random give, with the cache, what they give without it."""

import os
import random
import shutil
from pathlib import Path

import pytest

from nbtasks import chain
from tests.support import in_cell

polars = pytest.importorskip("polars")
duckdb = pytest.importorskip("duckdb")

CELL = """
import glob, os, subprocess, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import duckdb, polars
PYTHON = [sys.executable, "-ISc"]

def read(how, path):
    if how == "python":
        return int(Path(path).read_text())
    if how == "thread":
        with ThreadPoolExecutor(1) as pool:
            return int(pool.submit(Path(path).read_text).result())
    if how == "polars":
        return polars.read_csv(path, has_header=False).item()
    if how == "duckdb":
        return duckdb.sql(f"select * from read_csv('{path}', header=false)").fetchall()[0][0]
    return int(subprocess.check_output([*PYTHON, f"print(open({path!r}).read())"]))

def write(how, path, number):
    if how == "python":
        Path(path).write_text(str(number))
    elif how == "thread":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(Path(path).write_text, str(number)).result()
    elif how == "polars":
        polars.DataFrame({"n": [number]}).write_csv(path, include_header=False)
    elif how == "duckdb":
        duckdb.sql(f"copy (select {number}) to '{path}' (header false)")
    else:
        subprocess.check_call([*PYTHON, f"open({path!r}, 'w').write('{number}')"])

def stage(total, reader, source, writer, target):
    paths = sorted(glob.glob(source)) if "*" in source else [f"data/{source}.csv"]
    number = sum(read(reader, path) for path in paths if os.path.exists(path))
    write(writer, f"data/{target}.csv", (number * 7 + 1) % 10)
    return total + number

cached = task(stage, cache=True, name=NAME)
"""
WAYS = ["python", "thread", "polars", "duckdb", "child"]
INPUTS = ["jan", "feb", "mar"]
OUTPUTS = ["first", "second", "third"]
FILES = [f"data/{name}.csv" for name in INPUTS + OUTPUTS] + ["sites/north.csv", "sites/south.csv"]


def random_stages(rng):
    sources = [*INPUTS, "sites/*.csv"]
    for target in OUTPUTS:
        yield rng.choice(WAYS), rng.choice(sources), rng.choice(WAYS), target
        sources += [target] * 2


def change_a_file(rng):
    path = Path(rng.choice(FILES))
    if path.exists() and rng.random() < 0.25:
        path.unlink()
        return
    before = path.stat() if path.exists() else None
    path.write_text(str(rng.randrange(10)))
    if before and rng.random() < 0.5:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def contents():
    return {path: Path(path).read_text().strip() for path in FILES if os.path.exists(path)}


def uncached(stage, stages, folder, monkeypatch):
    """The result and the files of plain calls, in a copy of the folder."""
    copy = folder.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(folder, copy)
    with monkeypatch.context() as patch:
        patch.chdir(copy)
        total = 0
        for arguments in stages:
            total = stage(total, *arguments)
        return total, contents()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CACHE_SEEDS", 6))))
def test_a_cached_pipeline_gives_what_an_uncached_one_does_and_repeats_nothing(app, folder, monkeypatch, seed):
    rng = random.Random(seed)
    main = in_cell(app, f"NAME = 'stage {seed}'{CELL}", monkeypatch)
    os.mkdir("data")
    os.mkdir("sites")
    pipelines = [list(random_stages(rng)) for _ in range(2)]

    def send(stages):
        run = chain(main.cached.s(*arguments) for arguments in stages).delay(0)
        return (run.get(60), contents()), [run.parent.parent.why(), run.parent.why(), run.why()]

    for stages in pipelines:  # native code that replaces a file which it has never written may have been reading it
        for name in OUTPUTS:
            Path(f"data/{name}.csv").unlink(missing_ok=True)
        send(stages)
    for _ in range(8):
        for _ in range(rng.randrange(4)):
            change_a_file(rng)
        stages = rng.choice(pipelines)
        expected = uncached(main.stage, stages, folder, monkeypatch)
        got, reasons = send(stages)
        assert got == expected, (stages, reasons)
        again, repeated = send(stages)
        assert again == expected, (stages, repeated)
        assert [why.reason for why in repeated if not why.hit] == [], (stages, reasons)
