"""`needs=` on real workers. Their GPUs are only declared."""

import asyncio
import os
import signal
import time

import pytest

from nbtasks import App, group, resource
from nbtasks.core import current
from nbtasks.core.reprs import format_size
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.step_html import step_html
from nbtasks.exceptions import ConfigurationError, TimeLimitExceeded
from tests.display.reading import text_of
from tests.support import Gate, eventually, in_cell, is_running

CAPACITY = {"gpu": 2, "cpu": 4, "db": 1}


@pytest.fixture(scope="module")
def gpu_app(private_home):
    app = App("needs", worker_concurrency=3, worker_capacity=CAPACITY, set_as_current=False)
    yield app
    app.close()


@pytest.fixture
def app(gpu_app, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    gpu_app.set_current()
    yield gpu_app
    gpu_app.conf.update(worker_capacity=CAPACITY, worker_concurrency=3, task_always_eager=False)
    current.latest_app = None


def surroundings(gate=None):
    if gate:
        Gate(gate).wait()
    return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]


def states(run):
    return sorted(run.to_dataframe()["state"])


def test_steps_wait_in_the_store_for_their_devices_and_a_model_loads_once_for_each(app, gate, log):
    @resource
    def model():
        log.add(os.environ["CUDA_VISIBLE_DEVICES"])

    @app.task(needs={"gpu": 1})
    def fit(_):
        model()
        return surroundings(gate.path)[:2]

    run = fit.each(range(8)).delay()
    gate.arrived(2)
    assert app.task(surroundings).delay().get(60)[1] == "4,7"
    assert states(run) == ["queued"] * 6 + ["running"] * 2
    eventually(lambda: "fit waits for gpu=1. In use: gpu 2 of 2." in text_of(run))
    gate.open()
    places = {*run.get(60), fit.delay(0).get(60)}
    assert sorted(devices for _, devices in places) == sorted(log.lines()) == ["4", "7"]

    both = app.task(surroundings).apply_async(needs={"gpu": 2, "cpu": 3})
    assert both.get(60)[1:] == ("4,7", "3")
    eventually(lambda: not any(is_running(pid) for pid, _ in places))  # or their models would fill the devices


def test_dedicated_executors_count_towards_the_concurrency(app, gate):
    task = app.task(surroundings)
    run = group(*[task.s(gate.path).set(needs={"gpu": 0.25}) for _ in range(4)], task.s(gate.path)).delay()
    gate.arrived(3)
    assert states(run) == ["queued"] * 2 + ["running"] * 3
    gate.open()
    run.get(60)


def test_room_comes_back_however_a_step_ends(app, gate):
    @app.task(bind=True, needs={"gpu": 1, "db": 1})
    def end(self, how):
        if how == "retry" and not self.request.retries:
            raise self.retry(countdown=0.01)
        if how == "die" and not gate.arrivals():
            gate.open()
            gate.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 if how == "hang" else 0)
        return 1 / (how != "fail")

    hanging = end.apply_async(["hang"], time_limit=0.05)
    results = [end.delay(how) for how in ("retry", "die", "fail", "succeed")]
    assert [repr(it.get(60, propagate=False))[:4] for it in results] == ["1.0", "1.0", "Zero", "1.0"]
    assert isinstance(hanging.get(60, propagate=False), TimeLimitExceeded)


def test_a_stream_of_small_steps_does_not_starve_a_large_one(app, gate, tmp_path):
    @app.task(bind=True, needs={"db": 0.4})
    def small(self):
        gate.wait()
        time.sleep(0.01)
        if not (tmp_path / "done").exists():
            raise self.retry(countdown=0, max_retries=10**6)

    stream = group(small.s() for _ in range(6)).delay()
    gate.arrived(2)
    large = app.task(lambda: (tmp_path / "done").touch(), name="large", needs={"db": 1}).delay()
    gate.open()
    large.get(60)
    stream.get(60)


def test_steps_that_share_an_executor_each_hold_their_own_needs_and_make_way(app, gate, tmp_path):
    @app.task(concurrency=50, needs={"db": 0.125, "gpu": 0.25})
    async def label(number):
        (tmp_path / f"running-{number}").touch()
        at_once = len(list(tmp_path.glob("running-*")))
        await asyncio.to_thread(gate.wait)
        await asyncio.sleep(0.01)
        (tmp_path / f"running-{number}").unlink()
        return at_once, os.environ["CUDA_VISIBLE_DEVICES"]

    run = label.each(range(200)).delay()
    assert len(set(gate.arrived(8))) <= 3
    assert states(run) == ["queued"] * 192 + ["running"] * 8
    alone = app.task(lambda: len(list(tmp_path.glob("running-*"))), name="alone", needs={"db": 1}).delay()
    gate.open()
    at_once, devices = zip(*run.get(60), strict=True)
    assert (max(at_once), set(devices), alone.get(60)) == (8, {"4", "7"}, 0)
    assert alone.to_dataframe()["started"].max() < run.to_dataframe()["started"].max()


def test_a_cap_holds_where_there_is_room_for_more(app, gate):
    run = app.task(surroundings, name="capped", concurrency=1, needs={"db": 0.1}).each([gate.path] * 3).delay()
    eventually(lambda: states(run) == ["running", "throttled", "throttled"])
    gate.open()
    run.get(60)


def test_needs_that_can_never_be_met_are_refused_at_the_send_or_where_a_step_adds_them(app):
    fit = app.task(abs, name="too_large", needs={"gpu": 3, "db": 1})
    with pytest.raises(ConfigurationError, match=r"too_large needs gpu=3, and the local workers have gpu=2"):
        fit.delay(-1)
    with pytest.raises(ConfigurationError, match="Did you mean 'db'"):
        fit.apply_async([-1], needs={"gpu": 0, "dbs": 1})
    assert fit.apply_async([-1], needs={"gpu": 0}).get(60) == 1
    with pytest.raises(ConfigurationError, match="too_large needs gpu=3"):
        fit.each(app.task(sorted).lazy([-1])).delay()
    with app.executor() as pool:
        pool.submit(abs, -1)
        with pytest.raises(ConfigurationError, match="too_large needs gpu=3"):
            pool.submit(fit, -1)

    @app.task(bind=True)
    def grow(self):
        raise self.replace(fit.s(-1))

    with pytest.raises(ConfigurationError, match="too_large needs gpu=3"):
        grow.delay().get(60)
    app.conf.task_always_eager = True
    assert fit.delay(-1).get() == grow.delay().get() == 1


def test_an_each_over_a_node_needs_nothing_and_its_members_and_an_executors_wait_for_room(app, gate):
    holding = app.task(surroundings).apply_async([gate.path], needs={"gpu": 2})
    gate.arrived()
    fit = app.task(lambda _: surroundings()[1], name="on_a_device", needs={"gpu": 1})
    run = fit.each(app.task(sorted).lazy([2, 1])).delay()
    eventually(lambda: states(run).count("queued") == 2 and "done" in states(run))
    with app.executor() as pool:
        futures = [pool.submit(abs, -1), pool.submit(fit, 0)]
        assert futures[0].result(60) == 1
        assert states(futures[1].handle).count("queued") == 1
        gate.open()
    assert {*run.get(60), futures[1].result()} <= {"4", "7"}
    holding.get(60)


def test_waiting_and_running_steps_can_be_pruned_and_purged_and_their_room_comes_back(app, gate):
    task = app.task(surroundings, name="with_db", needs={"db": 1})
    run = task.each([gate.path] * 4).delay()
    gate.arrived()
    assert run[3].prune() and run[0].prune()
    gate.arrived(2)
    assert app.control.purge() == 1
    assert states(run) == ["cancelled", "pruned", "pruned", "running"]
    gate.open()
    assert len(run.resume().get(60)) == 2
    task.delay().get(60)


def test_a_detached_run_gets_the_devices_of_the_runs_that_were_interrupted(make_app, gate, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    app = make_app(worker_capacity={"gpu": 1})
    task = app.task(surroundings, needs={"gpu": 1})
    left = task.each([gate.path] * 2).delay()
    gate.arrived()
    detached = task.each([None] * 2).apply_async(detach=True)
    app.close()
    places = detached.get(60)
    assert [devices for _, devices, _ in places] == ["5", "5"]
    assert (left.state, len(gate.arrivals())) == ("INTERRUPTED", 1)
    gate.open()
    assert len(left.resume().get(60)) == 2


def test_a_resume_takes_the_tasks_new_needs_and_keeps_the_sends(app, monkeypatch):
    source = """
import os
@task(needs={needs})
def fit():
    assert os.environ["CUDA_VISIBLE_DEVICES"] in ("4", "7")
    return os.environ["OMP_NUM_THREADS"]
"""
    run = in_cell(app, source.format(needs=None), monkeypatch).fit.apply_async(needs={"cpu": 2})
    assert isinstance(run.get(60, propagate=False), AssertionError)
    in_cell(app, source.format(needs={"gpu": 3}), monkeypatch)
    with pytest.raises(ConfigurationError, match="fit needs gpu=3"):
        run.resume()
    in_cell(app, source.format(needs={"gpu": 1, "cpu": 1}), monkeypatch)
    assert run.resume().get(60) == "2"


def test_a_resume_moves_a_waiting_step_and_a_larger_capacity_is_used_at_once(app, gate, monkeypatch):
    holding = app.task(surroundings).apply_async([gate.path], needs={"db": 1})
    gate.arrived()
    source = "@task(needs={{'db': {}}})\ndef query(): return 1"
    moved = in_cell(app, source.format(1), monkeypatch).query.delay()
    cell = in_cell(app, source.format(0), monkeypatch)
    assert moved.resume().get(60) == 1
    app.conf.worker_capacity = CAPACITY | {"db": 3}
    assert cell.query.apply_async(needs={"db": 2}).get(60) == 1
    gate.open()
    holding.get(60)


def test_each_steps_peak_memory_is_its_own(app):
    @app.task
    def fill(megabytes):
        data = b"x" * (megabytes << 20)
        del data
        time.sleep(0.02)

    app.conf.worker_concurrency = 1
    run = (fill.si(100) | fill.si(0)).delay()
    run.get(60)
    large, small = run.to_dataframe()["peak_memory"]
    assert large - small > 80 << 20
    assert small > 10 << 20
    snapshots = SnapshotReader(run)
    snapshots.run()
    assert f"Peak memory {format_size(large)}" in text_of(step_html(snapshots.step(0)))


@pytest.mark.parametrize("sharing", [{}, {"concurrency": 9, "threads": True}])
def test_a_task_can_retire_its_executor(app, sharing):
    pids = app.task(lambda _: os.getpid(), name="leaky", max_tasks_per_child=2, needs={"db": 1, "gpu": 1}, **sharing)
    found = pids.each(range(4)).delay().get(60)
    assert sorted(map(found.count, set(found))) == [2, 2]


def test_on_a_fleet_a_step_waits_for_a_worker_that_has_what_it_needs(fleet, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fleet.worker("--capacity", "gpu=1")
    app = fleet.app()
    waiting = app.send_task("pid", needs={"gpu": 1, "licence": 1})
    assert app.send_task("add", [1, 2], needs={"gpu": 1}, countdown=0.05).get(60) == 3
    assert app.send_task("devices").get(60) == "0"  # only the worker knows that it needs one
    said = "No worker of the queue 'default' has gpu=1, licence=1, which {} needs. Start one with: nbtasks worker"
    assert said.format("pid") + " -Q default --capacity licence=1" in text_of(waiting)
    with pytest.raises(TimeoutError, match=said.format("a waiting step")):
        waiting.get(0.01)
    worker = fleet.worker("--capacity", "licence=1", worker_capacity="gpu=1")
    waiting.get(60)
    assert waiting.to_dataframe()["worker"][0].startswith(worker.name)
