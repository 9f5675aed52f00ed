"""On a Dask cluster, a step does what it does on local workers."""

import decimal
import importlib
import os
import re
import sys
import time

import numpy as np
import pytest
from hypothesis import given

from nbtasks import group, signals
from nbtasks.codec import quick_digests
from nbtasks.exceptions import (
    ConfigurationError,
    Ignore,
    Reject,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
    WorkerLostError,
)
from nbtasks.integrations.dask import DaskWorkers
from nbtasks.integrations.dask.entry import QUICK
from nbtasks.integrations.dask.messages import PIECE_SIZE
from nbtasks.integrations.dask.server import Server
from tests.integrations.dask.tasks import where
from tests.support import Gate, ended, eventually, in_cell, is_running
from tests.support.canvases import GRAPHS, check, quick, specs


@quick(25)
@given(specs(GRAPHS))
def test_random_canvases_and_graphs_follow_the_rules(app, tmp_path, spec):
    check(spec, app, tmp_path)


def test_a_step_has_the_workers_folder_and_variables_and_none_of_the_senders(app, cluster, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", token := os.urandom(12).hex())
    sent = []
    send = Server._send
    monkeypatch.setattr(Server, "_send", lambda *call: (sent.append(repr(call[2])), send(*call)))

    @app.task(bind=True)
    def look(self):
        return os.getcwd(), where(), os.environ.get("SHOP_TOKEN"), self.request.delivery_info["queue"]

    assert look.apply_async(queue="big").get(60) == (str(cluster.folder), "on the cluster", None, "big")
    assert "SenderEnvironment" in "".join(sent)
    assert token not in "".join(sent)


def test_cell_code_helper_modules_and_settings_travel(app, tmp_path, monkeypatch):
    (tmp_path / "dask_helper.py").write_text("RATE = 2\ndef scale(x): return x * RATE")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    source = """
import decimal, dask_helper, nbtasks
dask_helper.RATE, OFFSET = 10, 1
@task
def compute(x):
    return dask_helper.scale(x) + OFFSET, decimal.getcontext().prec, nbtasks.current_app().conf.task_max_retries
"""
    cell = in_cell(app, source, monkeypatch)
    app.conf.task_max_retries = 17
    with decimal.localcontext(prec=7):
        assert cell.compute.delay(4).get(60) == (41, 7, 17)
    del sys.modules["dask_helper"]


def test_signal_receivers_travel(app, log):
    def note(**details):
        log.add(where())

    signals.task_prerun.connect(note)
    try:
        app.task(lambda: None, name="nothing").delay().get(60)
    finally:
        signals.task_prerun.disconnect(note)
    assert log.lines() == ["on the cluster"]


def test_steps_that_run_at_once_share_no_process_with_each_other_or_with_dask(app, cluster, gate):
    @app.task
    def meddle(number):
        os.environ["MINE"] = str(number)
        print("from", number)
        gate.wait()
        return os.environ["MINE"]

    run = meddle.each(range(4)).delay()
    assert len(set(gate.arrived(4)) - {process.pid for process in cluster.workers.values()}) == 4
    untouched = cluster.client.run(eval, "'MINE' not in __import__('os').environ")
    watching = cluster.client.run(eval, "'nbtasks.app' in __import__('sys').modules")
    gate.open()
    assert run.get(60) == ["0", "1", "2", "3"]
    assert [member.output for member in run] == [f"from {number}\n" for number in range(4)]
    assert all(untouched.values()) and not any(watching.values())


def test_output_and_progress_arrive_while_the_step_runs(app, gate):
    @app.task(bind=True)
    def slow(self):
        print("halfway")
        self.update_state(state="LOADING", meta={"current": 1, "total": 2})
        gate.wait()

    run = slow.delay()
    eventually(lambda: run.output == "halfway\n" and run.state == "LOADING")
    assert run.info == {"current": 1, "total": 2}
    gate.open()
    run.get(60)


def test_a_failure_comes_back_with_its_variables(app):
    @app.task
    def broken(rows):
        table = np.arange(rows)
        return table.missing

    error = broken.delay(100_000).get(60, propagate=False)
    traceback = error.__traceback__
    while traceback.tb_frame.f_code.co_name != "broken":
        traceback = traceback.tb_next
    assert isinstance(error, AttributeError)
    assert traceback.tb_frame.f_locals["table"].shape == (100_000,)


def test_a_retry_waits_and_may_change_its_arguments(app):
    @app.task(bind=True)
    def flaky(self, word):
        if not self.request.retries:
            raise self.retry(args=["second"], countdown=0.05)
        return word, where(), self.request.delivery_info["queue"]

    assert flaky.apply_async(["first"], queue="big").get(60) == ("second", "on the cluster", "big")


def test_a_rejected_step_stays_on_the_cluster_and_an_ignored_one_says_so(app):
    @app.task(bind=True)
    def reject_once(self):
        if not self.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)
        return where()

    @app.task
    def ignore():
        time.sleep(2 * QUICK)  # so that the sender hears of its start
        raise Ignore()

    assert reject_once.delay().get(60) == "on the cluster"
    assert ended(ignore.delay()).state == "IGNORED"


def test_time_limits_hold_even_inside_c_code_and_spare_the_dask_worker(app, cluster):
    @app.task(time_limit=0.3)
    def stuck():
        re.match(r"(a+)+$", "a" * 60 + "b")

    @app.task(soft_time_limit=0.5)
    def sleepy():
        time.sleep(60)

    hard, soft = stuck.delay(), sleepy.delay()
    assert isinstance(hard.get(60, propagate=False), TimeLimitExceeded)
    assert isinstance(soft.get(60, propagate=False), SoftTimeLimitExceeded)
    assert [process.poll() for process in cluster.workers.values()] == [None, None]


def test_revoking_lets_running_steps_finish_and_starts_no_others(app, gate, log):
    @app.task
    def step(number):
        time.sleep(QUICK)  # those of a quick task do not ask before they start
        gate.wait()
        log.add(number)

    run = step.each(range(30)).delay()
    gate.arrived(4)
    run.revoke()
    gate.open()
    ended(run)
    assert len(log.lines()) == len(gate.arrivals()) == 4
    assert run.state == "REVOKED"


def test_a_queue_is_purged_by_its_own_name(app, gate):
    run = app.task(gate.wait, name="waits", queue="big").apply_async(countdown=60)
    assert app.control.purge(queue="default") == 0
    assert app.control.purge(queue="big") == 1
    assert run.state == "REVOKED"


def test_a_step_can_wait_for_what_it_sent(app):
    inner = app.task(lambda: np.arange(50_000), name="inner")

    @app.task
    def outer():
        return len(inner.delay().get(60, disable_sync_subtasks=False))

    assert outer.delay().get(60) == 50_000


def test_terminating_kills_the_step_and_resume_runs_it_again(app, gate):
    run = app.task(gate.wait, name="waits").delay()
    [pid] = gate.arrived()
    run.revoke(terminate=True)
    assert not is_running(pid)
    with pytest.raises(TaskRevokedError):
        run.get(60)
    gate.open()
    run.resume().get(60)
    assert len(gate.arrivals()) == 2


@pytest.mark.parametrize("stop", [lambda step: step.revoke(terminate=True), lambda step: step.prune()])
def test_a_step_of_a_quick_task_is_killed_before_the_sender_has_heard_of_its_start(app, gate, stop):
    step = app.task(lambda waits: waits and gate.wait(), name="mostly_quick")
    step.each([False] * 20).delay().get(60)
    run = step.each([False, True]).delay()
    [pid] = gate.arrived()
    stop(run[1])
    assert not is_running(pid)


@pytest.mark.parametrize("is_quick", [False, True])
def test_terminating_sends_its_signal_first(app, gate, log, is_quick):
    @app.task(name=f"tidy-{is_quick}")
    def tidy(waits):
        try:
            return waits and gate.wait()
        except KeyboardInterrupt:
            log.add("tidied")

    if is_quick:
        tidy.each([False] * 20).delay().get(60)
    run = tidy.delay(True)
    gate.arrived()
    run.revoke(terminate=True, signal="SIGINT")
    assert (run.state, log.lines()) == ("REVOKED", ["tidied"])


def test_a_step_that_kills_its_executor_is_blamed_for_it(app, log):
    @app.task(acks_late=False)
    def fatal():
        log.add("started")
        os._exit(3)

    with pytest.raises(WorkerLostError, match="exited with code 3"):
        fatal.delay().get(60)
    assert log.lines() == ["started"]


def test_the_cache_hits_and_watches_the_workers_files(app, cluster, log):
    (cluster.folder / "prices.txt").write_text("1")

    @app.task(cache=True)
    def price():
        with open("prices.txt") as file:
            return file.read(), os.urandom(50_000)

    first = price.delay().get(60)
    assert group(price.s() for _ in range(4)).delay().get(60) == [first] * 4
    (cluster.folder / "prices.txt").write_text("22")
    assert price.delay().get(60)[0] == "22"


def test_resume_runs_only_what_failed_with_the_fixed_code(app, log, monkeypatch):
    source = """
import os
@task
def load(log): log.add("loaded"); return 3
@task
def divide(x): return x / BY, os.environ["WHERE"]
BY = 0
"""
    cell = in_cell(app, source, monkeypatch)
    run = (cell.load.s(log) | cell.divide.s()).delay()
    assert isinstance(run.get(60, propagate=False), ZeroDivisionError)
    cell.BY = 2
    assert run.resume().get(60) == (1.5, "on the cluster")
    assert log.lines() == ["loaded"]


def test_code_and_a_large_shared_value_cross_once_for_each_worker(app, monkeypatch):
    asked = []
    answer = Server._answer
    monkeypatch.setattr(Server, "_answer", lambda *call: (asked.append((call[1], call[2].request)), answer(*call)))
    shared = np.random.default_rng(0).bytes(PIECE_SIZE + 1000)

    @app.task
    def pick(data, index):
        time.sleep(0.01)
        return data[-index]

    assert group(pick.s(shared, n) for n in range(24)).delay().get(60) == [shared[-n] for n in range(24)]
    pieces = [(host, *request.args) for host, request in asked if request.method == "piece"]
    assert len(pieces) == len(set(pieces))
    assert len({host for host, _, offset in pieces if offset == PIECE_SIZE}) == 2


def test_a_large_result_comes_back_and_goes_on(app):
    make = app.task(lambda size: np.arange(size), name="make")
    total = app.task(lambda numbers: int(numbers.sum()), name="total")
    size = max(PIECE_SIZE, quick_digests.SMALLEST) // 7
    run = (make.s(size) | group(total.s() for _ in range(4))).delay()
    assert run.get(60) == [size * (size - 1) // 2] * 4


def test_an_array_that_writes_to_the_senders_file_arrives_read_only(app, tmp_path):
    array = np.memmap(tmp_path / "array", dtype="u1", mode="w+", shape=4)
    assert app.task(lambda array: array.flags.writeable, name="writable").delay(array).get(60) is False


def test_needs_become_dasks_resources_and_hold_up_no_other_step(app, cluster, gate, log):
    @app.task(needs={"gpu": 1, "memory": "2GB"})
    def fit(number):
        gate.wait()
        log.add(number)
        return os.getppid()

    run = fit.each(range(20)).delay()
    gate.arrived()
    assert app.task(where).delay().get(60) == "on the cluster"
    assert len(gate.arrivals()) == 1
    gate.open()
    assert set(run.get(60)) == {cluster.workers["worker-1"].pid}
    assert list(map(int, log.lines())) == list(range(20))


def test_a_step_says_which_resources_no_worker_has(app):
    run = app.task(where, name="large", needs={"gpu": 2}).delay()
    eventually(lambda: "Start one with --resources gpu=2. The workers declare gpu, memory." in str(run.info))
    run.revoke()
    assert ended(run).state == "REVOKED"


def test_a_missing_library_is_named(app, monkeypatch):
    cell = in_cell(app, "@task\ndef plot():\n    import not_on_the_cluster", monkeypatch)
    with pytest.raises(ModuleNotFoundError, match="not_on_the_cluster"):
        cell.plot.delay().get(60)


def test_another_python_version_is_named(app, monkeypatch):
    monkeypatch.setattr("nbtasks.integrations.dask.system.versions", lambda: "cpython 3.2 with nbtasks 0.1.0")
    here = rf"cpython 3\.{sys.version_info.minor}"
    with pytest.raises(ConfigurationError, match=rf"sent from cpython 3\.2 .* the Dask worker has {here}"):
        app.task(where).delay().get(60)


def test_only_the_named_queues_go_to_the_cluster_wherever_their_steps_come_from(make_app, cluster, tmp_path, caplog):
    app = make_app(worker_concurrency=1)
    here, there = app.task(where, name="here"), app.task(where, name="there", queue="big")

    @app.task(bind=True)
    def become(self, other):
        return self.replace(other)

    @app.task
    def send(other):
        return other.delay().id

    @app.task(bind=True)
    def move(self, queue):
        if not self.request.retries:
            raise self.retry(queue=queue, countdown=0)
        return where()

    with DaskWorkers(app, cluster.client, queues=["big"]):
        for start in ("default", "big"):
            flow = group(
                *(become.s(task.s()).set(queue=start) for task in (here, there)),
                *(move.s(queue).set(queue=start) for queue in ("default", "big")),
            )
            assert flow.delay().get(60) == ["here", "on the cluster"] * 2
            ids = group(send.s(task.s()).set(queue=start) for task in (here, there)).delay().get(60)
            assert [app.AsyncResult(id).get(60) for id in ids] == ["here", "on the cluster"]
        assert there.apply().get() == "here"
        assert here.apply_async(needs={"cpu": 1}).get(60) == "here"

        gate = Gate(tmp_path / "gate")
        run = app.task(gate.wait, name="waits", queue="big").delay()
        gate.arrived()
        assert [record.message for record in caplog.records if record.exc_info] == []
        with DaskWorkers(app, cluster.client) as again:  # as when the cell is edited and run again
            assert here.delay().get(60) == "on the cluster"
            gate.open()
            run.get(60)
            assert len(gate.arrivals()) == 1
            assert "has 2 workers with 4 threads. Every step runs there." in repr(again)
    assert there.delay().get(60) == "here"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda app, client: DaskWorkers(client, app), "App first"),
        (lambda app, client: DaskWorkers(app, client.scheduler.address), r"not a str\. Client\(cluster\)"),
        (lambda app, client: DaskWorkers(app, client, queues=[]), "names no queue"),
        (lambda app, client: DaskWorkers(app, client, queues=["@big"]), "'queues' must be"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(app, cluster, make, message):
    with pytest.raises(ConfigurationError, match=message):
        make(app, cluster.client)
    assert app.task(where).delay().get(60) == "on the cluster"


def test_an_app_with_a_broker_is_refused(make_app, cluster, tmp_path):
    with pytest.raises(ConfigurationError, match="uses a broker"):
        DaskWorkers(make_app(broker_url=f"sqlite:///{tmp_path}/store"), cluster.client)
