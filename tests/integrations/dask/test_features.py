"""Graphs, sweeps, adapters and limits on a Dask cluster."""

import asyncio
import itertools
import os
import time

import joblib
import pytest

from nbtasks import as_completed, group, record
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.exceptions import ConfigurationError
from nbtasks.integrations.celery import CeleryFleet
from nbtasks.integrations.dask import DaskWorkers
from tests.integrations.celery.conftest import CeleryWorker
from tests.integrations.dask.tasks import where
from tests.support import eventually, is_running
from tests.support.servers import RedisServer

THERE = "on the cluster"


def test_a_graph_takes_nodes_handles_and_a_width_that_a_step_decides(app, gate):
    late = app.task(lambda: gate.wait() or 10, name="late").delay()
    first = app.task(lambda count: list(range(count)), name="first")
    add = app.task(lambda x, y: (x + y, where()), name="add")
    members = add.each(first.lazy(3), y=late)
    run = app.task(lambda pairs: dict(pairs), name="collect").lazy(members).delay()
    gate.arrived()
    gate.open()
    assert run.get(60) == {10: THERE, 11: THERE, 12: THERE}
    assert run[members][2].get(60) == (12, THERE)


@pytest.mark.parametrize("by_a_step", [False, True])
def test_a_pruned_member_is_killed_and_keeps_what_it_recorded(app, gate, by_a_step):
    @app.task
    def train(rate):
        record(epoch=0, loss=rate)
        if rate > 1:
            gate.wait()
        return rate

    run = train.grid(rate=[1, 2]).delay()
    [pid] = gate.arrived()
    eventually(lambda: list(run.metrics().get("loss", ())) == [1, 2])
    if by_a_step:
        assert app.task(lambda handle: handle.prune(), name="judge").delay(run[1]).get(60)
    else:
        assert run[1].prune()
    assert not is_running(pid)
    assert run.get(60) == [1]
    assert list(run.table()["state"]) == ["done", "pruned"]
    assert list(run.metrics()["loss"]) == [1, 2]


def test_handles_are_yielded_as_they_complete(app, gate):
    slow, quick = app.task(gate.wait, name="waits").delay(), app.task(where).delay()
    completed = as_completed([slow, quick], timeout=60)
    assert next(completed).get() == THERE
    gate.open()
    assert next(completed).id == slow.id


def test_all_of_an_executors_calls_run_there_in_one_run(app):
    with app.executor() as pool:
        assert [pool.submit(where).result(60) for _ in range(3)] == [THERE] * 3
    assert len(app.runs(1)[0]) == 3


def test_an_executors_calls_go_where_sends_go_at_the_time(make_app, cluster):
    app = make_app(worker_concurrency=1)
    with app.executor() as pool:
        assert pool.submit(where).result(60) == "here"
        with DaskWorkers(app, cluster.client):
            assert pool.submit(where).result(60) == THERE
        assert pool.submit(where).result(60) == "here"


def test_joblib_uses_all_of_the_clusters_threads(app):
    with joblib.parallel_config(backend="nbtasks"):
        assert joblib.effective_n_jobs(-1) == 4
        assert joblib.Parallel()(joblib.delayed(where)() for _ in range(20)) == [THERE] * 20


@pytest.mark.parametrize("threads", [False, True])
def test_a_cap_holds_and_each_capped_step_has_an_executor_to_itself(app, gate, log, threads):
    def blocking(number):
        log.add(1)
        gate.wait()
        log.add(-1)
        return number

    async def coroutine(number):
        return await asyncio.to_thread(blocking, number)

    capped = app.task(blocking if threads else coroutine, concurrency=3, threads=threads)
    run = capped.each(range(12)).delay()
    assert len(set(gate.arrived(3))) == 3
    assert app.task(where).delay().get(60) == THERE
    gate.open()
    assert run.get(60) == list(range(12))
    assert max(itertools.accumulate(map(int, log.lines()))) == 3


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_rate_limit_holds_for_steps_that_have_waited_for_a_worker(app, gate, is_ordered):
    busy = group(app.task(gate.wait, name="waits").s() for _ in range(4)).delay()
    gate.arrived(4)
    limited = app.task(lambda _: time.time(), name=f"limited-{is_ordered}", rate_limit=None if is_ordered else "8/s")
    if is_ordered:
        app.control.rate_limit(limited.name, "8/s")
    run = limited.each(range(3)).delay()
    eventually(lambda: all(member._reference.record.holder for member in run))  # Dask has them all
    opened_at = time.time()
    gate.open()
    assert max(run.get(60)) - opened_at >= 2 / 8
    busy.get(60)


def test_needs_that_only_the_cluster_can_meet_are_not_refused_wherever_their_steps_come_from(app, cluster):
    fit = app.task(lambda *_: os.getppid(), name="fit", needs={"gpu": 1})
    become = app.task(lambda self: self.replace(fit.s()), name="become", bind=True)
    items = app.task(lambda: [1], name="items")
    pid = cluster.workers["worker-1"].pid
    assert group(become.s(), fit.each(items.lazy())).delay().get(60) == [pid, [pid]]
    with app.executor() as pool:
        assert [pool.submit(fit).result(60) for _ in range(2)] == [pid, pid]


def test_a_step_is_queued_while_its_submission_is_slow(app, cluster, gate, monkeypatch):
    submit = cluster.client.get
    monkeypatch.setattr(cluster.client, "get", lambda *args, **kwargs: gate.wait() or submit(*args, **kwargs))
    run = app.task(where).delay()
    view = SnapshotReader(run)
    view.run()
    gate.arrived()
    assert run.state == "PENDING"
    assert view.run().totals == SnapshotReader(run).run().totals == {"queued": 1}
    assert list(run.to_dataframe()["state"]) == ["queued"]
    gate.open()
    assert run.get(60) == THERE
    assert view.run().totals == {"done": 1}


def test_views_count_a_step_as_queued_until_it_starts_there(app, make_gate):
    gates = [make_gate(name) for name in "ab"]
    run = app.task(lambda gate: gate.wait(), name="takes_turns", needs={"gpu": 1}).each(gates).delay()
    view = SnapshotReader(run)
    eventually(lambda: sorted(member.state for member in run) == ["PENDING", "STARTED"])
    assert view.run().totals == SnapshotReader(run).run().totals == {"running": 1, "queued": 1}
    first, second = sorted(range(2), key=lambda place: run[place].state == "PENDING")
    waiting = view.step(run[second]._reference.place.number)
    assert (waiting.state, waiting.queue, waiting.attempts, waiting.seconds) == ("queued", "default", 0, None)
    assert sorted(run.table()["state"]) == sorted(run.to_dataframe()["state"]) == ["queued", "running"]

    opened_at = time.time()
    gates[first].open()
    eventually(lambda: view.run().totals == {"done": 1, "running": 1})
    assert view.step(waiting.number).started > opened_at
    gates[second].open()
    run.get(60)


def test_a_step_that_a_retry_brings_back_from_there_is_shown_running_here(make_app, cluster, make_gate):
    app, gates = make_app(worker_concurrency=1), [make_gate(name) for name in ("there", "here")]

    @app.task(bind=True, queue="cluster")
    def moves(self):
        gates[self.request.retries].wait()
        if where() == THERE:
            raise self.retry(queue="default", countdown=0)

    with DaskWorkers(app, cluster.client, queues=["cluster"]):
        run = moves.delay()
        view = SnapshotReader(run)
        gates[0].arrived()
        eventually(lambda: view.run().totals == {"running": 1})
        gates[0].open()
        gates[1].arrived()
        assert view.run().totals == {"running": 1}
        gates[1].open()
        run.get(60)


def test_a_step_that_dies_is_timed_from_its_start_there(app, gate):
    busy = app.task(gate.wait, name="has_the_gpu", needs={"gpu": 1}).delay()
    gate.arrived()
    run = app.task(lambda: os._exit(3), name="dies", needs={"gpu": 1}, acks_late=False).delay()
    eventually(lambda: run._reference.record.holder)
    opened_at = time.time()
    gate.open()
    busy.get(60)
    run.get(60, propagate=False)
    assert run.to_dataframe()["started"].item().timestamp() > opened_at


def test_a_steps_peak_memory_is_known(app):
    run = app.task(lambda: time.sleep(0.02) or len(b"x" * (100 << 20)), name="large").delay()
    run.get(60)
    assert run.to_dataframe()["peak_memory"].item() > 100 << 20


def test_a_run_with_steps_there_cannot_be_detached(app, gate):
    waits = app.task(gate.wait, name="waits")
    with pytest.raises(ConfigurationError, match="cannot be detached: it has steps on a Dask cluster"):
        waits.apply_async(detach=True)
    run = waits.delay()
    with pytest.raises(ConfigurationError, match="cannot be detached: it has steps on a Dask cluster"):
        run.detach()
    gate.open()
    run.get(60)


def test_a_run_goes_between_a_cluster_and_a_celery_fleet(app):
    with (
        RedisServer() as redis,
        CeleryWorker("-P", "solo", broker=redis.url, backend=redis.url),
        CeleryFleet(app, broker=redis.url, backend=redis.url) as fleet,
    ):
        add = fleet.task("add")
        become = app.task(lambda self, x: self.replace(add.s(x, 100)), name="become", bind=True)
        place = app.task(lambda x: (x, where()), name="place")
        assert (add.s(1, 2) | become.s() | place.s()).delay().get(60) == (103, THERE)
