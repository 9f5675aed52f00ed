"""Workers that come and go, and a scheduler that is lost."""

import os
import random
import tempfile

import pytest

from nbtasks import display
from nbtasks.core import plan
from nbtasks.display.overview import read_overview
from nbtasks.display.overview_html import overview_text
from nbtasks.exceptions import ConfigurationError, RunInterruptedError, WorkerLostError
from nbtasks.integrations.dask import DaskWorkers
from tests.support import Gate, eventually, is_running
from tests.support.canvas_tasks import build
from tests.support.canvases import GRAPHS, executions, labels_of_inputs, random_spec, verify
from tests.support.dask_cluster import DaskCluster


@pytest.fixture(scope="module")
def spare(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("spare")) as cluster:
        yield cluster


@pytest.fixture
def app(make_app, spare):
    """On a cluster that has no workers."""
    app = make_app(worker_concurrency=1)
    with DaskWorkers(app, spare.client):
        yield app
    for name in list(spare.workers):
        spare.kill_worker(name)


def test_random_canvases_and_graphs_follow_the_rules_while_workers_are_killed(app, spare, tmp_path):
    for _ in range(3):
        spare.start_worker()
    spare.wait_for_workers()
    rng, sent = random.Random(int(os.environ.get("SEED", 1))), []
    for _ in range(40):
        file, log = tempfile.mkstemp(dir=tmp_path)
        os.close(file)
        spec = random_spec(rng, GRAPHS)
        sent.append((spec, log, build(spec, log).delay()))

    def executed():
        return sum(executions(log).total() for _, log, _ in sent)

    for _ in range(2):
        before = executed()
        eventually(lambda before=before: executed() > before + 20)
        assert any(handle._reference.reader.info().open for _, _, handle in sent)
        spare.kill_worker(next(iter(spare.workers)))
        spare.start_worker()
    repeated = 0
    for spec, log, handle in sent:
        expected, found = verify(spec, handle), executions(log)
        for label in labels_of_inputs(spec) - expected.keys():  # it may have started before its users were skipped
            del found[label]
        assert expected.keys() == found.keys() and not expected - found
        repeated += (found - expected).total()
    assert repeated <= 40  # what the dead had started, or had finished and not yet told of


def test_steps_wait_for_a_first_worker_and_a_lost_ones_follow_acks_late(app, spare, tmp_path, capsys):
    gate, once = Gate(tmp_path / "gate"), Gate(tmp_path / "once")

    @app.task(bind=True)
    def repeatable(self):
        gate.wait()
        return self.request.delivery_info["redelivered"]

    again, fragile = repeatable.delay(), app.task(once.wait, name="fragile", acks_late=False).delay()
    eventually(lambda: display.show(again) or "The Dask cluster has no workers yet" in capsys.readouterr().out)
    assert again.state == "PENDING"
    eventually(lambda: "2 steps handed over" in overview_text(read_overview(app)))

    first = spare.start_worker()
    executors = gate.arrived() + once.arrived()
    eventually(lambda: again.state == "STARTED")
    spare.kill_worker(first)
    with pytest.raises(WorkerLostError, match=r"lost with the Dask worker .* acks_late=False"):
        fragile.get(60)
    eventually(lambda: not any(map(is_running, executors)))

    gate.open()
    spare.start_worker()
    assert again.get(60) is True
    assert again._reference.reader.record(0).flags & plan.RAN_AGAIN
    assert (len(gate.arrivals()), len(once.arrivals())) == (2, 1)


def test_dask_does_not_start_a_step_twice_that_forbids_it(app, spare, gate):
    spare.start_worker()
    spare.start_worker()
    spare.wait_for_workers()
    run = app.task(gate.wait, name="fragile", acks_late=False).delay()
    spare.kill_worker(spare.worker_above(*gate.arrived()))
    with pytest.raises(WorkerLostError):
        run.get(60)
    assert len(gate.arrivals()) == 1


def test_a_worker_without_nbtasks_says_so_and_lives_on(app, spare, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['nbtasks'] = None")
    name = spare.start_worker(PYTHONPATH=str(tmp_path))
    with pytest.raises(ConfigurationError, match=r"ModuleNotFoundError: .*nbtasks.* Install nbtasks"):
        app.task(abs).delay(-1).get(60)
    assert spare.workers[name].poll() is None


def test_a_lost_scheduler_interrupts_the_run_and_it_resumes_on_another(make_app, cluster, tmp_path, gate, log):
    app = make_app(worker_concurrency=1)
    first = app.task(lambda: log.add("first"), name="first")
    second = app.task(lambda: gate.wait() or "done", name="second")
    with DaskCluster(tmp_path / "doomed") as doomed, DaskWorkers(app, doomed.client):
        doomed.start_worker()
        run = (first.s() | second.si()).delay()
        [executor] = gate.arrived()
        doomed.scheduler.kill()
        with pytest.raises(RunInterruptedError, match=r"Dask cluster is lost .* resume\(\)"):
            run.get(60)
        with pytest.raises(RunInterruptedError):  # and it does not quietly run here
            first.delay().get(60)
        app.runs()[0].revoke()
        eventually(lambda: not is_running(executor))
    gate.open()
    with DaskWorkers(app, cluster.client):
        assert run.resume().get(60) == "done"
    assert log.lines() == ["first"]


def test_closing_kills_running_steps_and_leaves_nothing_on_the_cluster(make_app, cluster, gate):
    app = make_app(worker_concurrency=1)

    def left():
        queues = cluster.client.run_on_scheduler(
            lambda dask_scheduler: list(dask_scheduler.extensions["queues"].queues)
        )
        return set(queues) | set(cluster.folder.glob("scratch/**/nbtasks-*"))

    before = left()
    with DaskWorkers(app, cluster.client):
        run = app.task(gate.wait, name="fragile", acks_late=False).delay()
        [executor] = gate.arrived()
        assert left() > before
    with pytest.raises(WorkerLostError, match="cut off"):
        run.get(60)
    eventually(lambda: not is_running(executor) and left() <= before)
