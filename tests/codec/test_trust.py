"""What a worker and a sender will load from a Redis that others can write to."""

import hashlib
import pickle
from pathlib import Path

import pytest
import redis

from nbtasks.exceptions import DecodeError, EncodeError, NotRegistered, TrustError
from tests.support import in_cell
from tests.support.tasks import add, identity

SECRET = "correct horse battery staple"


class Trap:
    """Loading it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


CELL = """
factor = 3

@task
def scale(numbers):
    return {number * factor for number in numbers}
"""


def test_with_no_secret_values_are_json_and_tasks_are_the_worker_s_own(make_fleet, monkeypatch):
    fleet = make_fleet()
    fleet.worker()
    app = fleet.app()
    assert identity.delay({"a": (1, None)}).get(60) == {"a": [1, None]}
    with pytest.raises(EncodeError, match="secret"):
        identity.delay({1, 2})
    with pytest.raises(TrustError, match="secret"):
        identity.apply_async([1], serializer="pickle")
    with pytest.raises(EncodeError, match=r"result of a_set.*secret"):
        app.send_task("a_set").get(60)
    with pytest.raises(NotRegistered, match=r"os\.getcwd"):
        app.send_task("os.getcwd").get(60)
    with pytest.raises(TrustError, match="NBTASKS_SECRET"):
        in_cell(app, CELL, monkeypatch).scale.delay([1])


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_a_worker_with_only_the_broker_and_the_secret_runs_a_notebook_s_tasks(make_fleet, monkeypatch, kind):
    fleet = make_fleet(kind, secret=SECRET)
    worker = fleet.worker("--broker", fleet.settings["broker_url"], "-l", "debug", app=None, broker_url=None)
    cell = in_cell(fleet.app("notebook"), CELL, monkeypatch)
    assert cell.scale.delay({1, 2}).get(60) == {3, 6}
    assert add.delay(1, 2).get(60) == 3
    assert SECRET not in worker.log
    assert "guest:guest" not in worker.log


@pytest.mark.parametrize("its_secret", ["another", None])
def test_a_worker_with_the_wrong_secret_fails_the_step_and_says_so(make_fleet, monkeypatch, its_secret):
    fleet = make_fleet(secret=SECRET)
    worker = fleet.worker(app=None, secret=its_secret)
    cell = in_cell(fleet.app(), CELL, monkeypatch)
    for run in cell.scale.delay([1]), add.delay(1, 1):
        with pytest.raises(TrustError, match="secret"):
            run.get(60)
    assert "Executor" not in worker.log


def test_a_module_or_a_python_that_the_worker_lacks_fails_the_step_and_says_so(make_fleet, monkeypatch, tmp_path):
    fleet = make_fleet(secret=SECRET)
    fleet.worker(app=None)
    app = fleet.app()
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "only_here.py").write_text("value = 1")
    monkeypatch.syspath_prepend(folder)
    cell = in_cell(app, "import only_here\n@task\ndef read(): return only_here.value", monkeypatch)
    with pytest.raises(ImportError, match="only_here"):
        cell.read.delay().get(60)
    cell = in_cell(app, CELL + "@task\ndef from_the_future(): pass", monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr("nbtasks.codec.pickling.PYTHON", "cpython 3.99")
        run = cell.from_the_future.delay()
    with pytest.raises(DecodeError, match=r"3\.99"):
        run.get(60)
    assert cell.scale.delay([1]).get(60) == {3}


class Intruder:
    """Writes to a fleet's Redis, and does not have the secret."""

    def __init__(self, fleet, trap):
        self.redis, self.prefix = redis.Redis.from_url(fleet.redis.url), f"{fleet.settings['key_prefix']}:/"
        self.trap = b"p" + pickle.dumps(Trap(trap))

    def forgeries(self, signed):
        """Bare, as if signed, and as if encrypted."""
        return self.trap, b"s" + signed[1:33] + self.trap, b"\xff" + signed[1:33] + self.trap

    def read(self, run, field):
        return self.redis.hget(f"{self.prefix}run:{run.id}", f"{field}000000")

    def write(self, run, field, data):
        self.redis.hset(f"{self.prefix}run:{run.id}", f"{field}000000", data)

    def replace_blobs(self):
        keys = self.redis.keys(f"{self.prefix}blob:*")
        assert keys
        for key in keys:
            self.redis.set(key, self.trap)


@pytest.mark.parametrize("secret", [SECRET, None])
def test_an_unsigned_or_altered_argument_or_result_is_never_loaded(make_fleet, tmp_path, secret):
    fleet = make_fleet(secret=secret)
    intruder, runs = Intruder(fleet, tmp_path / "sprung"), []
    fleet.app()
    for which in 0, 1, 2:
        runs.append(run := identity.delay(1))
        call, _, arguments = intruder.read(run, "d").partition(b"\0")
        intruder.write(run, "d", call + b"\0" + intruder.forgeries(arguments.ljust(33))[which])
    fleet.worker()
    for run in runs:
        with pytest.raises(TrustError):
            run.get(60)
        repr(run)
    run = identity.delay(1)
    run.get(60)
    for forgery in intruder.forgeries(intruder.read(run, "v").ljust(33)):
        intruder.write(run, "v", forgery)
        with pytest.raises(TrustError):
            run.get(60)
    assert not (tmp_path / "sprung").exists()
    pickle.loads(intruder.trap[1:])
    assert (tmp_path / "sprung").exists()


def test_altered_or_unsigned_code_and_altered_blobs_are_never_loaded(make_fleet, monkeypatch, tmp_path):
    fleet = make_fleet(secret=SECRET)
    intruder, app = Intruder(fleet, tmp_path / "sprung"), fleet.app()
    runs = [in_cell(app, CELL, monkeypatch).scale.delay([1]), identity.delay(b"x" * 100_000)]
    intruder.replace_blobs()
    for forgery in intruder.forgeries(b"s" * 33):  # under their true digests
        runs.append(run := identity.delay(1))
        digest = hashlib.sha256(forgery).hexdigest()[:32]
        intruder.redis.set(f"{intruder.prefix}blob:{digest}", forgery)
        arguments = intruder.read(run, "d").partition(b"\0")[2]
        intruder.write(run, "d", b'{"code":"%b"}\0%b' % (digest.encode(), arguments))
    fleet.worker(app=None)
    for run in runs:
        with pytest.raises(TrustError):
            run.get(60)
    intruder.redis.delete(*intruder.redis.keys(f"{intruder.prefix}blob:*"))
    large = identity.delay(b"y" * 100_000)
    large.get(60)
    intruder.replace_blobs()
    with pytest.raises(TrustError, match="altered"):
        large.get(60)
    assert not (tmp_path / "sprung").exists()
