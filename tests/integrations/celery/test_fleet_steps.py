"""Against real Celery workers, on Redis and on RabbitMQ."""

import asyncio
import json
import re
import subprocess
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal

import celery
import kombu
import psutil
import pytest
from hypothesis import given

from nbtasks import exceptions, group
from nbtasks.integrations.celery import CeleryFleet, FleetAccessError, FleetError
from tests.integrations.celery.conftest import ROOT, CeleryWorker, celery_id, lines
from tests.support import Gate, canvases, eventually, is_running
from tests.support.tasks import add, xsum


def test_values_go_out_and_come_back(fleet):
    values = {"when": datetime(2030, 1, 2, tzinfo=UTC), "price": Decimal("1.10"), "text": "é" * 200_000}
    assert fleet.task("echo").delay(1, None, **values).get(60) == [[1, None], values]


def test_fleet_steps_and_local_steps_of_one_name_mix(fleet):
    theirs = fleet.task("add")
    run = (add.s(1, 1) | group(theirs.s(1), theirs.s(2) | add.s(3)) | xsum.s() | theirs.s(10)).delay()
    assert run.get(60) == 20
    assert run.queue == fleet._attachment.queue
    assert theirs.chunks([(1, 2), (3, 4), (5, 6)], 2).delay().get(60) == [[3, 7], [11]]
    assert fleet.task("echo").map([1]).delay().get(60) == [[[1], {}]]


def test_a_cell_task_can_replace_itself_with_fleet_steps(app, fleet):
    theirs = fleet.task("add")

    @app.task(bind=True)
    def hand_over(self, n):
        return self.replace(group(theirs.s(i, i) for i in range(n)))

    assert hand_over.delay(3).get(60) == [0, 2, 4]


def test_a_thousand_are_out_at_once_and_hold_no_local_executor(fleet, tmp_path):
    busy = Gate(tmp_path / "busy")
    try:
        blockers = fleet.task("gated").each(range(3), gate=busy.path).delay()
        busy.arrived(3)
        run = group(fleet.task("add").s(i, i) for i in range(1000)).delay()
        eventually(lambda: run[-1]._reference.record.value)  # the broker has confirmed the last
        assert add.delay(1, 2).get(60) == 3
        assert run.completed_count() == 0
    finally:
        busy.open()
    assert blockers.get(60) == [0, 1, 2]
    assert run.get(120) == list(range(0, 2000, 2))


def test_options_reach_the_worker(fleet):
    task, sent = fleet.task("request", queue="images", time_limit=50), time.time()
    run = task.apply_async(countdown=0.3, expires=600, soft_time_limit=40, headers={"tenant": "a"})
    seen = run.get(60)
    assert seen["delivery_info"]["routing_key"] == "images"
    assert (seen["timelimit"], seen["tenant"], seen["nbtasks_step"]) == ([50, 40], "a", run.id)
    assert seen["now"] >= sent + 0.3
    assert sent + 599 < datetime.fromisoformat(seen["expires"]).timestamp() < time.time() + 601


def test_a_topic_exchange_routes_and_a_miss_is_an_error(fleet):
    task = fleet.task("add", exchange="media", routing_key="image.png")
    assert task.delay(1, 2).get(60) == 3
    with pytest.raises(exceptions.RoutingError, match=r"routing key 'video\.avi'"):
        task.apply_async((1, 2), routing_key="video.avi").get(60)
    with pytest.raises(exceptions.RoutingError, match="exchange 'meida'"):
        task.apply_async((1, 2), exchange="meida").get(60)
    mixed = group(
        task.s(n, n).set(**route) for n, route in enumerate([{}, {"routing_key": "x"}, {"exchange": "x"}, {}])
    )
    first, *missed, last = mixed.delay().get(60, propagate=False)
    assert (first, [type(error) for error in missed], last) == (0, [exceptions.RoutingError] * 2, 6)


def test_waiting_steps_run_by_priority_unless_they_expire(fleet, urls, log):
    with kombu.Connection(urls["broker"]) as connection:
        kombu.Queue("ranked", kombu.Exchange("ranked"), "ranked", max_priority=9)(connection).declare()
    mark = fleet.task("mark", queue="ranked")
    ranked = group(mark.s(p, log).set(priority=p) for p in (9, 3, 0, 6)).delay()
    late = mark.apply_async(("late", log), expires=0.5)
    eventually(lambda: ranked[-1]._reference.record.value and (late.ready() or late._reference.record.value))
    time.sleep(0.5)
    with CeleryWorker("-P", "solo", "--prefetch-multiplier", "1", "-Q", "ranked", **urls):
        ranked.get(60)
        with pytest.raises(exceptions.TaskRevokedError, match="expired"):
            late.get(60)
    assert lines(log) == ["0", "3", "6", "9"]


def test_a_task_with_no_priority_is_level_with_celerys_own(fleet, urls, log):
    ranked = kombu.Queue("ranked", kombu.Exchange("ranked"), "ranked", max_priority=9)
    with celery.Celery(broker=urls["broker"], set_as_current=False) as theirs:
        theirs.send_task("mark", ("before", log), queue=ranked)
        fleet.task("mark", queue="ranked", wait=False).delay("ours", log).get(60)
        theirs.send_task("mark", ("after", log), queue=ranked)
    fleet.task("mark", queue="ranked", wait=False).apply_async(("chosen", log), priority=5).get(60)
    with CeleryWorker("-P", "solo", "--prefetch-multiplier", "1", "-Q", "ranked", **urls):
        eventually(lambda: len(lines(log)) == 4)
    level = ["before", "ours", "after"]  # which is the lowest priority on RabbitMQ, and the highest on Redis
    assert lines(log) == (["chosen", *level] if "amqp" in urls["broker"] else [*level, "chosen"])


def test_a_failure_is_raised_as_itself_with_the_remote_traceback(fleet):
    fail = fleet.task("fail")
    with pytest.raises(KeyError) as key:
        (run := (fail.s("key") | add.s(1)).delay()).get(60)
    assert key.value.args == ("k",)
    assert "celery_project.py" in run.traceback
    with pytest.raises(FileNotFoundError) as file:
        fail.delay("file").get(60)
    assert file.value.errno == 2
    with pytest.raises(exceptions.RemoteError, match=r"QuotaError: \('over', 3\)"):
        fail.delay("own").get(60)
    assert "tests.integrations.celery.celery_project" not in sys.modules
    with pytest.raises(exceptions.SoftTimeLimitExceeded):
        fleet.task("sleep", soft_time_limit=0.1).delay(60).get(60)


def test_retries_are_followed_and_each_error_is_kept(fleet):
    run = fleet.task("flaky").delay(2)
    assert run.get(60) == 2
    assert [repr(error) for error in run.attempts] == ["ConnectionError('try 0')", "ConnectionError('try 1')"]
    with pytest.raises(ConnectionError, match="try 2"):
        fleet.task("flaky").delay(3).get(60)


def test_progress_comes_back_and_another_handle_can_watch(fleet, gate):
    run = fleet.task("gated").delay("x", gate.path)
    other = fleet.AsyncResult(celery_id(run))
    assert (run.info["current"], run.info["total"]) == (3, 4)
    assert (other.state, other.info, other.ready()) == ("WORKING", run.info, False)
    with pytest.raises(TimeoutError):
        other.get(0.01)
    after, dropped = (other.s() | add.s("y")).delay(), other.s().delay()
    eventually(lambda: after.parent.state == dropped.state == "WORKING")
    dropped.revoke(terminate=True)
    gate.open()
    assert (other.get(60), run.get(60), after.get(60), dropped.state) == ("x", "x", "xy", "REVOKED")

    async def later():
        return await other

    assert asyncio.run(later()) == "x"


def test_a_revoked_step_is_not_run_by_the_workers_until_it_is_resumed(fleet, gate, log):
    blockers = fleet.task("gated").each(range(3), gate=gate.path).delay()
    gate.arrived(3)
    run = group(fleet.task("mark").s(name, log) for name in ("dropped", "kept")).delay()
    eventually(lambda: run[1]._reference.record.value)
    run[0].revoke()
    with pytest.raises(exceptions.TaskRevokedError):
        run[0].get(60)
    gate.open()
    blockers.get(60), run[1].get(60)
    assert lines(log) == ["kept"]
    run.resume().get(60)
    assert lines(log) == ["kept", "dropped"]


def test_a_running_step_outlives_a_plain_revoke_and_dies_with_terminate(fleet, urls, gate):
    run = (fleet.task("gated").s(1, gate.path) | add.s(1)).delay()
    first, [pid] = celery_id(run.parent), gate.arrived()
    run.revoke()
    eventually(lambda: urls.was_revoked(first))
    assert psutil.pid_exists(pid)
    run.revoke(terminate=True)
    eventually(lambda: not psutil.pid_exists(pid))
    assert run.parent.state == "REVOKED"
    assert celery_id(run.resume().parent) != first
    gate.open()
    assert run.get(60) == 2


def test_resume_sends_again_only_what_failed(fleet, tmp_path, log):
    run = group(fleet.task("mark").s("mark", log), fleet.task("needs").s(str(tmp_path / "input"), log)).delay()
    with pytest.raises(FileNotFoundError):
        run.get(60)
    (tmp_path / "input").write_text("there")
    assert run.resume().get(60)[1] == "there"
    assert sorted(lines(log)) == ["mark", "needs", "needs"]


SENDER = """
import json, sys, time
from nbtasks import App, group
from nbtasks.integrations.celery import CeleryFleet

home, urls, gate = json.loads(sys.argv[1])
fleet = CeleryFleet(App("own", home=home, worker_concurrency=1), **urls, control_timeout=0.1)
run = (fleet.task("gated").each([1, 2], gate=gate) | fleet.task("echo").s()).delay()
while not all(member.state == "WORKING" for member in run.parent):
    time.sleep(0.01)
print(run.id, "celery" in sys.modules, flush=True)
time.sleep(120)
"""


def test_after_the_sender_is_killed_resume_picks_up_what_was_out(make_app, urls, gate, tmp_path):
    command = [sys.executable, "-c", SENDER, json.dumps([str(tmp_path / "home"), urls, gate.path])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sender:
        try:
            run_id, imported_celery = sender.stdout.readline().split()
            workers = psutil.Process(sender.pid).children()
        finally:
            sender.kill()
    eventually(lambda: not any(is_running(worker.pid) for worker in workers))  # one may only now be starting
    assert imported_celery == "False"
    app = make_app(worker_concurrency=1)
    run = app.AsyncResult(run_id)
    connection = app._engine.connection
    eventually(lambda: connection.pool.is_abandoned(connection.reader(run_id).info(), connection.store))
    assert run.state == "INTERRUPTED"
    gate.open()
    with CeleryFleet(app, **urls, control_timeout=0.1):
        assert run.resume().get(60) == [[[1, 2]], {}]
    assert len(gate.arrivals()) == 2
    stored = b"".join(path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file())
    assert b"gated" in stored
    assert not re.search(rb"fleet-pass-9|guest|127\.0\.0\.1", stored)


def test_a_misspelt_name_and_a_task_with_no_result_are_errors(fleet, log):
    with pytest.raises(exceptions.NotRegistered, match=r"images\.resise"):
        fleet.task("images.resise", queue="images").delay("a").get(60)
    with pytest.raises(FleetError, match=r"ignore_result.*wait=False"):
        (run := fleet.task("quiet").delay(log)).get(60)
    fleet.task("quiet", wait=False)
    assert run.resume().get(60) is None
    eventually(lambda: lines(log))


def test_a_wrong_password_fails_the_step_and_is_not_shown(make_app, urls):
    wrong = re.sub(r":[^:/]*@", ":hunter2@", urls["broker"])
    fleet = CeleryFleet(make_app(worker_concurrency=1), broker=wrong, backend=urls["backend"])
    with pytest.raises(FleetAccessError, match=r"broker refused the login.*password") as error:
        fleet.task("add").delay(1, 2).get(60)
    assert "hunter2" not in f"{error.value} {fleet} {fleet.table()}"


def test_the_fleet_shows_its_workers_queues_and_tasks(fleet):
    [[worker, queues, tasks]] = eventually(lambda: fleet.table().rows)
    assert worker.endswith("@test")
    assert re.fullmatch(r"celery \(\d+ waiting\), images \(0 waiting\)", queues)
    assert "images.resize, " in tasks and "quiet (no result)" in tasks
    assert not re.search("fleet-pass-9|:guest", repr(fleet))


def _given_exceptions(spec, inside=False):
    """The labels of the calls that may be handed an exception, which JSON cannot carry."""
    found = {spec["label"]} if inside and "label" in spec else set()
    for name in ("body", "link", "errback", "replace", "add"):
        if name in spec:
            found |= _given_exceptions(spec[name], inside or (name == "body" and spec["allow_failures"]))
    return found.union(*(_given_exceptions(part, inside) for part in spec.get("parts", ())))


@canvases.quick(40)
@given(spec=canvases.specs())
def test_random_canvases_with_fleet_steps_mixed_in(app, fleet, tmp_path, spec):
    theirs, local = fleet.task("node"), _given_exceptions(spec)

    def task_for(call):
        ours = call["label"] in local or call.keys() & {"replace", "add"} or int(call["label"][1:]) % 3 == 2
        return None if ours else theirs

    canvases.check(spec, app, tmp_path, task_for=task_for)


def test_the_docs_page_runs(make_app, urls, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER", urls["broker"])
    monkeypatch.setenv("CELERY_BACKEND", urls["backend"])
    first, *others = re.findall(r"```python\n(.*?)```", (ROOT / "docs/celery-fleet.md").read_text(), re.DOTALL)
    names = {"__name__": "page"}
    try:
        exec(first, names)
        assert names["run"].get(60) == 8000
        names["celery_id"] = names["fleet"].task("mark").delay("x", "/dev/null").get(60)
        for block in others:
            exec(block, names)
        assert names["theirs"].successful()
    finally:
        names["app"].close()
