"""What is particular to delivery through RabbitMQ."""

import os
import socket
import traceback

import pytest
from kombu import Exchange, Queue

from nbtasks import group
from nbtasks.exceptions import StoreError, StoreUnavailableError
from tests.support import eventually, is_running
from tests.support.servers import LOOPBACK, RabbitServer, free_port
from tests.support.tasks import add, gated, mark, xsum


def test_a_message_refers_to_its_step_and_a_lost_one_is_published_again(fleet, outsider):
    fleet.app()
    run = add.delay(12345, 1)
    body = outsider.take().body
    assert (run.id in body, "12345," in body, outsider.state()) == (True, False, (0, 0))
    fleet.worker()
    assert run.get(60) == 12346


def test_a_doubled_message_runs_its_step_once(fleet, outsider, log):
    fleet.app()
    run = mark.delay(1, log.path)
    message = outsider.take()
    for _ in range(5):
        outsider.put(message)
    fleet.worker(concurrency=2)
    run.get(60)
    eventually(lambda: outsider.state() == (0, 2))
    assert log.lines() == ["1"]


def test_a_running_step_holds_no_message_that_the_broker_could_deliver_again(fleet, outsider, gate):
    worker = fleet.worker()
    fleet.app()
    gated.delay(1, gate.path)
    [executor] = gate.arrived()
    assert outsider.state()[1] == 0
    outsider.channel.queue_purge(outsider.queue)
    worker.kill()
    eventually(lambda: not is_running(executor))
    assert outsider.state() == (0, 0)  # one that was not acknowledged would be back


def test_one_send_puts_every_idle_executor_to_work(fleet, gate):
    fleet.worker(concurrency=3, worker_lease=600)  # no heartbeat comes to help
    fleet.app()
    group(gated.s(n, gate.path) for n in range(3)).delay()
    assert len(set(gate.arrived(3))) == 3


def test_queues_and_exchanges_are_declared_durable_and_bound(fleet, outsider):
    fleet.app(task_queues=[Queue("video", Exchange("media", "topic"), "video.#")])
    add.apply_async((1, 1), exchange="media", routing_key="video.cut")
    channel, media, video = outsider.channel, outsider.prefix + "media", outsider.prefix + "video"
    assert channel.queue_declare(video, durable=True, auto_delete=False).message_count == 1
    channel.exchange_declare(media, "topic", durable=True, auto_delete=False)
    channel.basic_publish(channel.prepare_message(b"x"), media, "video.any.thing")
    assert channel.queue_purge(video) == 2


def test_a_queue_that_exists_in_another_form_or_is_deleted_still_works(fleet, outsider):
    outsider.channel.queue_declare(outsider.queue, durable=True, auto_delete=False, arguments={"x-max-priority": 9})
    outsider.channel.exchange_declare(outsider.queue, "topic")
    fleet.worker()
    fleet.app()
    assert add.delay(1, 1).get(60) == 2
    outsider.channel.queue_delete(outsider.queue)
    assert add.delay(2, 2).get(60) == 4


def test_a_message_from_another_program_is_left_in_its_queue(fleet, outsider):
    outsider.channel.queue_declare(outsider.queue, durable=True, auto_delete=False)
    outsider.put(outsider.channel.prepare_message(b"theirs"))
    worker = fleet.worker()
    eventually(lambda: "not from nbtasks" in worker.log)
    fleet.app()
    assert add.delay(1, 1).get(60) == 2
    assert eventually(outsider.take).body == b"theirs"


def test_with_no_backend_only_a_worker_that_shares_the_embedded_store_takes_the_step(fleet, outsider, tmp_path):
    fleet.settings.update(result_backend=None, home=tmp_path / "home")
    fleet.app()
    run = add.delay(1, 1)
    stranger = fleet.start("worker", "-c", 1, home=tmp_path / "elsewhere")
    eventually(lambda: "backend=" in stranger.log)
    eventually(lambda: outsider.state() == (1, 0))
    fleet.worker("--app-name", "project", app=None)
    assert run.get(60) == 2


def test_a_message_left_by_an_abandoned_store_blocks_nothing(fleet, tmp_path):
    fleet.app(result_backend=None, home=tmp_path / "home").send_task("add", [1, 1])
    worker = fleet.worker()
    eventually(lambda: "backend=" in worker.log)
    assert fleet.app().send_task("add", [2, 2]).get(60) == 4


def test_amqps_checks_the_certificate(fleet):
    fleet.worker()
    assert fleet.app(broker_url=fleet.rabbit.tls_url).send_task("add", [1, 1]).get(60) == 2
    with pytest.raises(StoreError, match=r"not trusted.*ssl_ca_certs"):
        fleet.app(broker_url=fleet.rabbit.tls_url.partition("?")[0]).send_task("add", [1, 1])
    with pytest.raises(StoreError, match=r"not trusted.*not valid for 'localhost'"):
        fleet.app(broker_url=fleet.rabbit.tls_url.replace(LOOPBACK, "localhost")).send_task("add", [1, 1])


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("amqp://guest:hunter2@{host}:{port}//", "refused the login"),
        ("amqp://guest:guest@{host}:{port}/absent", "virtual host"),
        ("amqp://guest:hunter2@{host}:{dead}//", "cannot be used for now"),
        ("amqp://guest:hunter2@{host}:port//", "URL cannot be used"),
        ("amqp://{host}:{dead}/hunter2@{host}//", "URL cannot be used"),
        ("amqp://guest:hunter2@{host}:{port}//?ssl_ca_certs=x", "Only amqps"),
    ],
)
def test_a_broker_that_cannot_be_used_fails_the_send_and_shows_no_password(fleet, url, said):
    url = url.format(host=LOOPBACK, port=fleet.rabbit.port, dead=free_port())
    with pytest.raises(StoreError, match=said) as caught:
        fleet.app(broker_url=url, broker_connection_timeout=0.1).send_task("add", [1, 1])
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert (caught.value.__context__, fleet.store.runs(1)) == (None, [])


def test_a_broker_that_never_answers_fails_the_send(fleet, monkeypatch):
    monkeypatch.setattr("nbtasks.store.amqp.connection.TIMEOUT", 0.2)
    with socket.create_server((LOOPBACK, 0)) as silent, pytest.raises(StoreUnavailableError, match="timed out"):
        url = f"amqp://{LOOPBACK}:{silent.getsockname()[1]}//"
        fleet.app(broker_url=url, broker_connection_timeout=0.1).send_task("add", [1, 1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sends_without_disturbing_its_parent(fleet):
    app = fleet.app()
    add.delay(1, 1)
    if not (child := os.fork()):
        try:
            add.delay(2, 2)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    add.delay(3, 3)
    fleet.worker()
    assert [run.get(60) for run in app.runs()] == [6, 4, 2]


def test_steps_wait_while_the_broker_is_down_and_go_on_after_its_restart(make_fleet, gate):
    with RabbitServer() as server:
        fleet = make_fleet("rabbitmq", rabbit=server)
        first, _ = fleet.worker(), fleet.worker("-Q", "next")
        fleet.app()
        run = (group([gated.s(1, gate.path)]) | xsum.s().set(queue="next")).delay()
        gate.arrived()
        server.kill()
        gate.open()
        eventually(lambda: "until it is back" in first.log)
        assert run.state == "PENDING"
        server.start()
        assert (run.get(60), add.delay(1, 1).get(60), len(gate.arrivals())) == (1, 2, 1)
        fleet.close()
