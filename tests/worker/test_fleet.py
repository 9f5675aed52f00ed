"""Delivery and routing, through every broker, to workers that are started on their own."""

import signal
import time

import pytest
from hypothesis import given
from kombu import Exchange, Queue

from nbtasks import chord, group
from nbtasks.exceptions import ConfigurationError, RoutingError, TaskRevokedError
from tests.support import eventually
from tests.support.canvases import check, quick, specs
from tests.support.tasks import add, delivery, gated, identity, mark, mul, xsum

LEASE = 2


def test_random_canvases_follow_the_rules(fleet, tmp_path):
    fleet.worker("-l", "critical", concurrency=2)
    app = fleet.app()

    @quick(60)
    @given(specs())
    def follow(spec):
        check(spec, app, tmp_path)

    follow()


def test_a_countdown_and_a_step_that_outlast_the_lease_run_once(fleet, gate, log):
    for _ in range(2):
        fleet.worker(worker_lease=LEASE)
    fleet.app()
    long, sent = gated.delay(1, gate.path), time.time()
    late = mark.apply_async(("late", log.path), countdown=1.6 * LEASE)
    assert late.get(60) == "late"
    assert late._reference.record.started >= sent + 1.6 * LEASE
    gate.open()
    assert long.get(60) == 1
    assert (len(gate.arrivals()), log.lines()) == (1, ["late"])


def test_a_chord_gets_its_value_though_a_worker_is_killed_in_the_middle(fleet, gate):
    doomed, _ = (fleet.worker(worker_lease=LEASE) for _ in range(2))
    fleet.app()
    run = chord([gated.s(n, gate.path) for n in range(6)], xsum.s()).delay()
    gate.arrived(2)
    doomed.kill()
    gate.open()
    assert run.get(60) == 15


def test_priority_0_runs_first_and_one_past_9_is_refused(fleet, log):
    fleet.app()
    runs = [mark.apply_async((priority, log.path), priority=priority) for priority in (9, 1, 0, 2)]
    with pytest.raises(ConfigurationError, match="priority"):
        mark.apply_async((50, log.path), priority=50)
    fleet.worker()
    assert [run.get(60) for run in runs] == [9, 1, 0, 2]
    assert log.lines() == ["0", "1", "2", "9"]


def test_a_route_that_only_the_sender_knows_holds_for_a_later_step(fleet):
    fleet.worker(name="light")
    app = fleet.app(task_routes={"mul": "heavy"})
    run = (add.s(1, 1) | mul.s(3)).delay()
    eventually(lambda: app._engine.connection.store.queues() == {"heavy": 1})
    fleet.worker("-Q", "heavy", name="strong")
    assert run.get(60) == 6
    assert (run.queue, run.worker.split("~")[0], run.parent.worker.split("~")[0]) == ("heavy", "strong", "light")


def test_a_step_whose_key_matches_two_queues_runs_once_from_the_first(fleet, log):
    media = Exchange("media", "topic")
    fleet.worker("-Q", "video,rest")
    fleet.app(task_queues=[Queue("video", media, "video.*"), Queue("rest", media, "*.#")])
    route = {"exchange": "media", "routing_key": "video.cut"}
    run = (mark.s(1, log.path).set(**route) | delivery.s().set(**route)).delay()
    assert run.get(60).items() >= route.items()
    assert (run.queue, log.lines()) == ("video", ["1"])
    with pytest.raises(RoutingError, match="no queue"):
        identity.apply_async([1], exchange="other", routing_key="x")


def test_a_worker_serves_the_default_and_declared_queues_in_turn(fleet, gate, log):
    app = fleet.app()
    long = group(mark.s("long", log.path) for _ in range(3000)).delay()
    short = mark.apply_async(("short", log.path), queue="short")
    left_out = identity.apply_async([1], queue="left out")
    fleet.worker("-l", "error", "-X", "left out", task_queues='["short", "left out"]')
    long.get(60), short.get(60)
    assert log.lines().index("short") < 1000
    assert (left_out.state, app._engine.connection.store.queues()) == ("PENDING", {"left out": 1})


def test_a_revoked_chain_stays_revoked_on_a_worker_that_starts_later(fleet, gate, log):
    first = fleet.worker()
    app = fleet.app()
    run = (gated.s(1, gate.path) | mark.s(log.path)).delay()
    gate.arrived()
    app.AsyncResult(run.id).revoke()
    first.signal()
    gate.open()
    first.wait()
    fleet.worker()
    assert add.delay(1, 1).get(60) == 2
    with pytest.raises(TaskRevokedError):
        run.get(60)
    assert not log.lines()
    assert run.resume().get(60) == 1


def test_sigterm_finishes_the_running_step_and_leaves_the_rest(fleet, gate):
    worker = fleet.worker()
    app = fleet.app()
    running, waiting = gated.delay(1, gate.path), add.delay(1, 1)
    gate.arrived()
    worker.signal()
    eventually(lambda: app.control.inspect().stats()[worker.name]["stopping"])
    gate.open()
    assert worker.wait() == 0
    assert (running.get(0), waiting.state, fleet.names(), fleet.store.leases()) == (1, "PENDING", [], [])
    assert f"gated[{running.id}] from default succeeded" in worker.log


def test_a_second_sigterm_stops_now_and_loses_nothing(fleet, gate):
    worker = fleet.worker(worker_lease=600)
    fleet.app()
    run = gated.delay(1, gate.path)
    gate.arrived()
    worker.signal(signal.SIGTERM)
    eventually(lambda: "Ask again" in worker.log)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert (run.state, run._reference.record.losses) == ("PENDING", 0)
    gate.open()
    fleet.worker()
    assert run.get(60) == 1
