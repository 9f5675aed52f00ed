"""Stores that the released code has just written, with all that a notebook puts in one."""

import json
import os
import subprocess
import sys

import pytest

import nbtasks
from nbtasks.codec import format_1
from tests.support import run_script
from tests.support.release import unpack_release
from tests.support.servers import RedisServer, shared
from tests.support.workers import Fleet

CELLS = """
import dataclasses, enum, functools, os
import numpy as np
import nbtasks
from nbtasks import App, resource

app = App("released", worker_concurrency=1, capture_locals=True)

class Unit(enum.Enum):
    KG = 1

@dataclasses.dataclass
class Reading:
    total: float
    unit: Unit = Unit.KG

class Refused(Exception):
    def __init__(self, code):
        super().__init__(f"refused {code}")
        self.code = code

@resource
def scale():
    return {"factor": 2}

@functools.cache
def offset():
    return 0

@app.task(bind=True)
def weigh(self, array, divisor):
    print("weighing", divisor)
    self.update_state(meta={"current": 1, "total": 2})
    if not divisor and BROKEN:
        kept = array[:3].tolist()
        raise Refused(7)
    return Reading(float(array.sum()) * scale()["factor"] / (divisor or 1) + offset())

@app.task
def total(readings):
    return Reading(sum(reading.total for reading in readings))

@app.task(cache=True)
def double(array):
    return array * 2

@app.task
def echo(*values):
    return values

large = np.ones(1_000_000)
entry = app.add_periodic_task(3600, echo.s("tick"))
"""

WRITE = """
BROKEN = True
assert nbtasks.__file__.startswith(os.environ["PYTHONPATH"])
double.apply_async([large], task_id="array").get(60)
echo.apply_async([echo, scale, app, app.conf, double.s(1), app.AsyncResult("array"), os.environ], task_id="own").get(60)
failed = (nbtasks.group(weigh.s(large, 1), weigh.s(large, 0)) | total.s()).apply_async(task_id="failed")
failed.get(60, propagate=False)
app.schedule.tick()
app.schedule.pause(entry)
"""

READ = """
BROKEN = False
assert [run.id for run in app.runs()] == ["failed", "own", "array"]
assert (app.AsyncResult("array").get() == 2).all()
task, its_resource, its_app, conf, signature, handle, environment = app.AsyncResult("own").get()
assert (task(1), its_resource(), its_app, conf, environment) == ((1,), {"factor": 2}, app, app.conf, os.environ)
assert (signature(), handle.state) == (2, "SUCCESS")
assert app.schedule[entry].paused

failed = app.AsyncResult("failed")
first, second = failed.parent
assert (first.get(), first.output) == (Reading(2e6), "weighing 1\\n")
error = second.result
assert (type(error), error.code) == (Refused, 7)
assert error.__traceback__.tb_frame.f_locals["kept"] == [1, 1, 1]
assert "raise Refused(7)" in second.traceback and "Refused" in failed._repr_html_()
before = first.date_done
assert failed.resume(stale=False).get(60) == Reading(4e6)
assert first.date_done == before
"""

RESUME_WITH_THE_STORED_CODE = """
from nbtasks import App

try:
    App("released", worker_concurrency=1).AsyncResult("failed").resume().get(60)
except Exception as error:
    print(type(error).__name__, error.code)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


def check(folder, **environment):
    done = run_script(folder, RESUME_WITH_THE_STORED_CODE, **environment)
    assert done.stdout == "Refused 7\n", done.stderr
    done = run_script(folder, CELLS + READ, **environment)
    assert done.returncode == 0, done.stderr


def test_an_embedded_store_of_the_release_opens_whole_and_resumes(release, tmp_path):
    done = run_script(tmp_path, CELLS + WRITE, PYTHONPATH=release)
    assert done.returncode == 0, done.stderr
    check(tmp_path)


def test_a_signed_redis_store_of_the_release_opens_whole_and_resumes(release, tmp_path):
    with Fleet("redis", tmp_path, redis=shared(RedisServer), secret="the release's secret") as fleet:
        settings = {name: value for name, value in fleet.environment().items() if name.startswith("NBTASKS_")}
        command = [sys.executable, "-m", "nbtasks", "worker", "-c", "1", "-l", "critical"]
        with subprocess.Popen(command, cwd=release, env={**os.environ, **settings, "PYTHONPATH": release}) as worker:
            try:
                done = run_script(tmp_path, CELLS + WRITE, **settings, PYTHONPATH=release)
            finally:
                worker.terminate()
        assert done.returncode == 0, done.stderr
        fleet.worker(app=None)
        check(tmp_path, **settings)


NAMES_IN_PICKLES = """
import json, pickle, sys
import nbtasks
from nbtasks import app, exceptions, resources, settings, signals
from nbtasks.codec import classes, pickling
from nbtasks.integrations import celery, dbapi, transactions

public = [getattr(nbtasks, name) for name in nbtasks.__all__]
public += [getattr(celery, name) for name in celery.__all__]
public += [value for value in vars(exceptions).values() if isinstance(value, type) and issubclass(value, BaseException)]
public += [*signals.ALL, dbapi.transaction, transactions.SendAfterCommitError, nbtasks, exceptions, signals]
loaders = [app._referred_app, settings._current_settings, settings.import_object, resources._Version]
loaders += [classes._find_class, classes._fill_class, pickling._load_code, pickling._load_exception]
loaders += [pickling._register, pickling._cached, pickling._attribute]

# cloudpickle lists each submodule of a package whose name is also in the function's code.
def uses_the_package():
    return nbtasks.task, nbtasks.client, nbtasks.resources, nbtasks.execution.runner, nbtasks.signals

import cloudpickle, nbtasks.execution.runner
print(json.dumps(nbtasks.__all__))
print(json.dumps([cloudpickle.dumps(value).hex() for value in public + loaders]))
import io
pickling.Pickler(file := io.BytesIO()).dump(uses_the_package)
print(file.getvalue().hex())
"""


def test_every_name_that_a_released_pickle_can_hold_still_loads(tmp_path):
    environment = {**os.environ, "PYTHONPATH": unpack_release(tmp_path / "release")}
    done = subprocess.run(
        [sys.executable, "-c", NAMES_IN_PICKLES], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    public, names, function = done.stdout.splitlines()
    loaded = [format_1.loads(bytes.fromhex(data)) for data in json.loads(names)]
    assert {getattr(value, "__name__", "") for value in loaded} >= set(json.loads(public)) - {"task"}
    assert nbtasks.Task in loaded
    assert format_1.loads(bytes.fromhex(function)).__name__ == "uses_the_package"
