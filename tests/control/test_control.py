import pytest

from nbtasks.core.plan import THROTTLED
from nbtasks.exceptions import ConfigurationError, TaskRevokedError, UnknownResultError
from tests.support import eventually
from tests.support.tasks import add, gated


def test_a_worker_whose_executors_are_all_busy_answers_and_obeys(fleet, gate):
    worker = fleet.worker(name="w")
    control = fleet.app().control
    busy, later = gated.delay(1, gate.path), add.apply_async((1, 2), countdown=600)
    nobody_s = add.apply_async((3, 4), countdown=700, queue="idle")
    [pid] = gate.arrived()
    inspect = control.inspect(timeout=60)

    assert control.ping(timeout=60) == [{"w": {"ok": "pong"}}]
    [active] = inspect.active()["w"]
    assert (active["id"], active["name"], active["worker_pid"]) == (busy.id, "gated", pid)
    scheduled = {name: [each["request"]["id"] for each in steps] for name, steps in inspect.scheduled().items()}
    assert scheduled == {"w": [later.id], "(no worker)": [nobody_s.id]}
    assert {"add", "limited"} <= set(inspect.registered()["w"])
    stats = inspect.stats()["w"]
    assert (stats["pid"], stats["pool"]["processes"], stats["pool"]["busy"]) == (worker.pid, [pid], 1)

    assert control.add_consumer("extra", timeout=60) == [{"w": {"ok": "serving extra"}}]
    assert [queue["name"] for queue in inspect.active_queues()["w"]] == ["default", "extra"]
    assert "error" in control.pool_shrink(timeout=60)[0]["w"]
    control.pool_grow(timeout=60)
    assert add.apply_async((1, 1), queue="extra").get(60) == 2
    control.pool_shrink(timeout=60)
    eventually(lambda: inspect.stats()["w"]["pool"]["processes"] == [pid])

    control.cancel_consumer("extra", timeout=60)
    unserved = add.apply_async((1, 1), queue="extra")
    control.revoke(busy.id, terminate=True)
    with pytest.raises(TaskRevokedError):
        busy.get(60)
    assert add.delay(2, 2).get(60) == 4
    assert (unserved.state, control.purge("extra"), unserved.state) == ("PENDING", 1, "REVOKED")
    assert (control.purge(), later.state) == (2, "REVOKED")

    control.shutdown(timeout=60)
    assert (worker.wait(), control.ping()) == (0, [])


def test_a_task_s_rate_limit_holds_for_a_sender_that_knows_only_its_name(fleet):
    fleet.worker()
    app = fleet.app()

    def held_back(name, *args):
        app.send_task(name, args).get(60)
        second = app.send_task(name, args)
        eventually(lambda: second._reference.record.state == THROTTLED)
        return second

    held = held_back("limited", 1)
    app.control.rate_limit("limited", 0)
    assert held.get(60) == 1
    app.control.rate_limit("limited", None)
    held_back("limited", 1)

    app.control.rate_limit(add, "1/h")
    fleet.worker()  # which must not undo that
    held = held_back("add", 1, 1)
    app.control.rate_limit(add, None)
    assert held.get(60) == 2


def test_orders_reach_only_their_destination_and_workers_may_share_a_name(make_fleet):
    fleet = make_fleet()
    for name in "gpu", "cpu", "cpu":
        fleet.worker(name=name)
    control = fleet.app().control
    assert control.pool_grow(2, destination=["gpu"], timeout=60) == [{"gpu": {"ok": "pool size is 3"}}]
    twins = control.inspect("c*", 60).stats()
    assert [(name[:4], stats["pool"]["max-concurrency"]) for name, stats in twins.items()] == [("cpu~", 1)] * 2
    assert control.ping(next(iter(twins)), 60) == [{"cpu": {"ok": "pong"}}]
    assert control.ping("absent") == []


def test_a_malformed_order_does_not_stop_a_worker(make_fleet):
    fleet = make_fleet()
    fleet.worker(name="w")
    control = fleet.app().control
    fleet.store.post(fleet.store.workers()[0].id, "not JSON")
    assert "no command" in control.ask("dance", None, 60)["w"]["error"]
    assert "error" in control.ask("pool_grow", None, 60, n="many")["w"]


def test_bad_orders_are_refused_before_they_are_sent(make_fleet):
    control = make_fleet().app().control
    for order in lambda: control.pool_grow(0), lambda: control.add_consumer(""), lambda: control.rate_limit("a", "x"):
        with pytest.raises(ConfigurationError, match="must be"):
            order()
    kept = add.delay(1, 1)
    with pytest.raises(UnknownResultError):
        control.revoke([kept, "unknown"])
    assert kept.state == "PENDING"


def test_local_workers_obey_their_own_process_only(make_app, gate):
    other, app = make_app(), make_app()
    other.send_task("add", [1, 1]).get(60)
    assert app.control.ping() == []
    run = gated.delay(1, gate.path)
    gate.arrived()
    inspect = app.control.inspect(timeout=60)
    [[active]], [tasks] = inspect.active().values(), inspect.registered().values()
    assert (active["id"], "gated" in tasks) == (run.id, True)
    assert "every queue" in repr(app.control.add_consumer("x", timeout=60))


def test_replies_show_as_tables(make_fleet):
    fleet = make_fleet()
    fleet.worker(name="<b>")
    control = fleet.app().control
    assert repr(control.ping(timeout=60)).splitlines()[1:] == ["worker  reply", "<b>     pong"]
    for replies in control.ping(timeout=60), control.inspect(timeout=60).active_queues():
        assert "<table" in replies._repr_html_()
        assert "&lt;b&gt;" in replies._repr_html_()
