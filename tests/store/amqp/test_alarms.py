"""Leases and connections while RabbitMQ has an alarm, or does not answer."""

import os
import threading

import pytest

from nbtasks import group
from tests.store.amqp.outsider import Outsider
from tests.support import eventually
from tests.support.tasks import add


@pytest.fixture
def no_timeout(monkeypatch):
    """A call that waits for RabbitMQ then hangs the test."""
    monkeypatch.setattr("nbtasks.store.amqp.connection.TIMEOUT", 3600)


def announcers():
    return {thread for thread in threading.enumerate() if thread.name == "nbtasks-announcer"}


def test_heartbeats_and_taking_steps_back_do_not_wait_for_a_frozen_broker(fleet, outsider, no_timeout):
    store = fleet.app()._engine.connection.store
    add.delay(1, 1)
    outsider.take()
    with fleet.rabbit.frozen():
        for _ in range(3):
            store.heartbeat("w", "{}", ["w/1"], 60)
            store.finish_and_claim("w/1", [])
        assert [lease.holder for lease in store.leases()] == ["w/1"]
    eventually(outsider.take)


def test_an_alarm_blocks_one_connection_of_a_process_and_none_of_its_calls(fleet, no_timeout, caplog):
    app = fleet.app()
    add.delay(0, 0)
    with fleet.rabbit.memory_alarm():
        for number in range(5):
            sender = threading.Thread(target=app.send_task, args=("add", [1, 1]), kwargs={"queue": f"q{number}"})
            sender.start()
            sender.join()
            app._engine.connection.store.heartbeat("w", "{}", ["w/1"], 60)
        assert fleet.rabbit.control("list_connections", "state").count("blocked") == 1
        assert (len(app.runs()), caplog.text.count("memory or disk alarm")) == (6, 1)


def test_during_an_alarm_workers_drain_what_was_announced_and_the_rest_runs_after_it(fleet):
    fleet.app()
    announced = group(add.s(n, n) for n in range(5)).delay()
    with fleet.rabbit.memory_alarm():
        worker = fleet.worker(concurrency=2, worker_lease=2)
        assert announced.get(60) == [0, 2, 4, 6, 8]
        add.apply_async((1, 1), queue="unserved")
        later = add.delay(2, 2)
        eventually(lambda: "memory or disk alarm" in worker.log)
    assert later.get(60) == 4
    assert worker.log.count("Steps wait") == 1
    assert "was lost" not in worker.log


def test_closing_an_app_makes_its_last_announcement_and_ends_the_thread(fleet, outsider):
    others = announcers()
    app = fleet.app()
    add.delay(1, 1)
    outsider.take()
    app._engine.connection.store.finish_and_claim("w/1", [])
    [announcer] = announcers() - others
    app.close()
    eventually(lambda: not announcer.is_alive())
    eventually(outsider.take)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_announces_with_a_thread_of_its_own(fleet, outsider):
    store = fleet.app()._engine.connection.store
    add.delay(1, 1)
    outsider.take()
    store.finish_and_claim("w/1", [])
    eventually(outsider.take)
    child = os.fork()
    if not child:
        try:
            store.finish_and_claim("w/1", [])
            with (own := Outsider(fleet)).connection:
                eventually(lambda: own.state()[0])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert outsider.take()
