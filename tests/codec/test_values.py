import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import os
import random
import subprocess
import threading
import traceback
import uuid

import numpy as np
import pandas as pd
import pytest

from nbtasks import group, resource
from nbtasks.exceptions import EncodeError, LimitExceededError, RemoteError
from tests.support import ended
from tests.support.tasks import identity


def test_arrays_and_frames_make_the_trip_both_ways(app):
    arrays = [np.arange(100_000), np.asfortranarray(np.ones((300, 400))), np.arange(100_000)[::2], np.array([])]
    for sent, back in zip(arrays, ~identity.each(arrays), strict=True):
        np.testing.assert_array_equal(sent, back)
        back += 1
    frame = pd.DataFrame({"a": range(50_000), "b": "text"})
    pd.testing.assert_frame_equal(identity.delay(frame).get(60), frame)


def test_instances_come_back_as_the_senders_own_classes_left_untouched(app):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass(frozen=True)
    class Point:
        x: int
        colour: Colour

        def double(self):
            return Point(2 * self.x, self.colour)

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    Pair = collections.namedtuple("Pair", "point number")
    method = Point.double

    @app.task
    def work(point):
        assert isinstance(point, Point)
        return Pair(dataclasses.replace(point.double()), fibonacci(80))

    pair = work.delay(Point(1, Colour.RED)).get(60)
    assert (type(pair), pair) == (Pair, (Point(2, Colour.RED), fibonacci(80)))
    assert pair.point.colour is Colour.RED
    assert Point.double is method


@pytest.mark.parametrize("size", [10, 100_000, 3_000_000])
def test_no_step_sees_anothers_changes_and_a_shared_value_is_stored_once(app, size):
    shared, seen = np.zeros(size), []

    class Counter:
        pass

    @app.task
    def change(number, argument):
        before = shared[0], argument[0], len(seen), hasattr(Counter, "used")
        shared[0] = argument[0] = Counter.used = 1
        seen.append(number)
        return before

    run = change.each(range(20), argument=shared).delay()
    assert run.get(60) == [(0, 0, 0, False)] * 20
    assert app._engine.connection.store.footprints([run.id])[run.id] < shared.nbytes + 40_000


def test_a_global_that_a_step_rebinds_is_fresh_for_the_next(app):
    count = 0

    @app.task
    def bump(_, seen=[]):  # noqa: B006
        nonlocal count
        count += 1
        seen.append(1)
        return count, len(seen)

    assert set(~bump.each(range(50))) == {(1, 1)}


@pytest.mark.parametrize(
    "body",
    [
        "global N; N += 1; return N",
        "helper.n = getattr(helper, 'n', 0) + 1; return helper.n",
        "globals()['N'] = N + 1; return N",
        "append(1); return len(append.__self__)",
        "NESTED[0].append(1); return len(NESTED[0])",
    ],
)
def test_no_way_of_changing_a_global_reaches_the_next_step(app, body):
    source = f"N, NESTED, append = 0, ([],), [].append\ndef helper(): pass\ndef f(_):\n    {body}"
    exec(source, cell := {"__name__": "__main__"})
    assert set(~app.task(cell["f"]).each(range(20))) == {1}


def test_each_send_sees_globals_and_helpers_as_they_are_then(app):
    exec("def f(): return helper() + N", cell := {"__name__": "__main__", "N": 1})
    task, runs = app.task(cell["f"]), []
    for change in ("pass", "def helper(): return 10", "N = 2", "def helper(): return N * 10", "N = 3.0", "N = 3"):
        exec(change, cell)
        runs.append(task.delay())
    assert isinstance(runs[0].get(60, propagate=False), NameError)
    assert [repr(run.get(60)) for run in runs[1:]] == ["11", "12", "22", "33.0", "33"]


def test_what_cannot_be_sent_is_refused_by_name(app):
    lock = threading.Lock()

    def helper():
        return lock

    with pytest.raises(EncodeError, match=r"helper uses the variable 'lock'.*@resource"):
        app.task(lambda: helper()).delay()

    class Holder:
        held = lock

    with pytest.raises(EncodeError, match=r"class Holder.*module"):
        identity.delay(Holder())
    with pytest.raises(EncodeError, match=r"argument of identity.*@resource"):
        identity.delay(lock)
    with pytest.raises(EncodeError, match=r"result of .* does not pickle"):
        app.task(lambda: threading.Lock()).delay().get(60)


def test_a_resource_is_built_once_in_each_executor_and_again_when_it_changes(app, log):
    def task_with(setting):
        @resource
        def connection():
            log.add(f"{setting} {os.getpid()}")
            return threading.Lock(), setting

        return app.task(lambda _: connection()[1])

    for setting in ("old", "old", "new"):
        assert ~task_with(setting).each(range(30)) == [setting] * 30
    assert len(log.lines()) == len(set(log.lines()))


@pytest.mark.parametrize("generator", [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)])
def test_a_global_random_generator_is_refused(app, generator):
    with pytest.raises(EncodeError, match=r"'generator'.*generator\.spawn\(n\)"):
        app.task(lambda: generator.random()).delay()


def test_spawned_generators_and_each_processs_own_draw_different_numbers(app):
    draw, rand = random.random, np.random.rand
    spawned = app.task(lambda rng: rng.random()).each(np.random.default_rng(0).spawn(5))
    assert len(set(~group(spawned, app.task(lambda _: draw() + rand()).each(range(5))))) == 10


def test_the_environment_and_the_secret_are_never_stored(make_app, monkeypatch, tmp_path):
    monkeypatch.setenv("API_TOKEN", "hunter2hunter2")
    app, environ = make_app(secret="hunter2"), os.environ
    conf = app.conf
    assert app.task(lambda: (len(environ["API_TOKEN"]), conf.max_nesting, app.main)).delay().get(60) == (14, 200, "own")
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_json_carries_what_it_can_unchanged_and_refuses_the_rest(app):
    app.conf.task_serializer = "json"
    now = datetime.datetime.now(datetime.UTC)
    values = [now, now.date(), decimal.Decimal("1.10"), uuid.uuid4(), b"\xff", {"é": [None, 1.5, 2**80]}, "\ud800"]
    assert identity.delay(values).get(60) == values
    assert identity.delay((1, 2)).get(60) == [1, 2]
    for value in ({1: 2}, {1, 2}, np.float32(1), collections.OrderedDict(), {"__type__": "uuid", "__value__": 1}):
        with pytest.raises(EncodeError, match="JSON"):
            identity.delay(value)
    with pytest.raises(EncodeError, match=r"result of .*JSON"):
        app.task(lambda: {1}).delay().get(60)


@pytest.mark.parametrize("value", ["x" * 200_000, [0.5] * 100_000, np.zeros(100_000)], ids=["text", "list", "array"])
def test_a_value_past_the_limit_is_refused(app, value):
    app.conf.max_value_size = 100_000
    with pytest.raises(LimitExceededError, match="max_value_size"):
        identity.delay(value)
    with pytest.raises(LimitExceededError, match="max_value_size"):
        app.task(lambda: bytes(200_000)).delay().get(60)


def test_a_failure_comes_back_as_itself_with_its_cause_lines_and_locals(app):
    class Refused(Exception):
        def __init__(self, code, *, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code

    def check(row):
        lock, large = threading.Lock(), bytes(50 << 20)  # noqa: F841
        try:
            return row["missing"]
        except KeyError as error:
            raise Refused(404, reason="no such row") from error

    run = app.task(lambda: check({"id": 1})).delay()
    with pytest.raises(Refused) as raised:
        run.get(60)
    error = raised.value
    assert (str(error), error.code, type(error.__cause__)) == ("404: no such row", 404, KeyError)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    assert [frame.f_code.co_name for frame in frames][1:] == ["get", "<lambda>", "check"]
    variables = frames[-1].f_locals
    assert variables["row"] == {"id": 1}
    assert "lock" in repr(variables["lock"])
    assert "bytes" in repr(variables["large"])
    assert 'raise Refused(404, reason="no such row") from error' in run.traceback
    assert "nbtasks" + os.sep + "execution" not in run.traceback


def test_awkward_exceptions_still_come_back(app):
    class HoldsLock(Exception):
        pass

    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    def holding():
        error = HoldsLock("held")
        error.lock = threading.Lock()
        raise error

    def throw(error):
        raise error

    def failure(function, *args):
        return ended(app.task(function).delay(*args)).result

    assert repr(failure(holding)) == "HoldsLock('held')"
    assert type(failure(lambda: throw(Unprintable()))) is Unprintable
    missing = failure(lambda: open("/no/such/file"))  # noqa: SIM115
    assert (type(missing), missing.errno, missing.filename) == (FileNotFoundError, 2, "/no/such/file")
    assert failure(lambda: b"\xff".decode()).reason == "invalid start byte"
    assert len(failure(lambda: throw(ExceptionGroup("both", [KeyError(), OSError()]))).exceptions) == 2
    leaving = failure(lambda: throw(SystemExit(3)))
    assert (type(leaving), str(leaving)) == (RemoteError, "builtins.SystemExit: 3")


def test_slots_enums_cached_properties_and_dispatchers_make_the_trip(app):
    @dataclasses.dataclass(slots=True)
    class Point:
        x: int

    class Planet(enum.Enum):
        EARTH = HOME = (6, 2)

        def __init__(self, mass, radius):
            self.density = mass / radius

    class Lazy:
        @functools.cached_property
        def value(self):
            return 5

    @functools.singledispatch
    def kind(value):
        return "other"

    kind.register(Point, lambda value: "point")
    task = app.task(lambda point: (Point(point.x + 1), Planet["HOME"], Planet.EARTH.density, Lazy().value, kind(point)))
    assert task.delay(Point(1)).get(60) == (Point(2), Planet.EARTH, 3, 5, "point")


def test_a_resources_value_is_of_every_steps_own_classes(app):
    class Mode(enum.Enum):
        FAST = 1

    class Model:
        mode = Mode.FAST

    @resource
    def model():
        return Model()

    check = app.task(lambda _: isinstance(model(), Model) and model().mode is Mode.FAST)
    assert set(~check.each(range(20))) == set(check.each(range(3)).apply().get()) == {True}


def test_a_generator_inside_a_users_object_is_refused(app):
    class Simulation:
        def __init__(self):
            self.rng = np.random.default_rng(0)

    simulation = Simulation()
    with pytest.raises(EncodeError, match=r"'simulation\.rng'"):
        app.task(lambda: simulation.rng.random()).delay()


def test_a_failures_variables_take_nothing_of_the_environment_into_the_store(make_app, monkeypatch, tmp_path):
    monkeypatch.setenv("API_TOKEN", "hunter2hunter2")
    monkeypatch.setenv("PLAIN", "hunter3hunter3")

    @make_app().task
    def calls_a_tool():
        token, harmless = os.environ["API_TOKEN"], [1]  # noqa: F841
        subprocess.run(["no-such-tool"], env={**os.environ})

    error = ended(calls_a_tool.delay()).result
    assert error.__traceback__.tb_frame.f_locals["harmless"] == [1]
    assert isinstance(ended(calls_a_tool.app.task(lambda: os.environ["NOPE"]).delay()).result, KeyError)
    assert not any(b"hunter" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_an_exception_that_is_falsy_is_still_raised(app):
    class Empty(Exception):
        def __len__(self):
            return 0

    @app.task
    def fails():
        raise Empty

    with pytest.raises(Empty):
        fails.delay().get(60)
