import socket

import pytest

from tests.display.reading import text_of
from tests.support import eventually
from tests.support.kernels import Kernel
from tests.support.servers import RedisServer


@pytest.fixture(scope="module")
def own_kernel(tmp_path_factory):
    """One whose user had names of their own, and whose settings may be changed."""
    with Kernel(tmp_path_factory.mktemp("own"), NBTASKS_BROKER_CONNECTION_TIMEOUT="0.5") as kernel:
        kernel.loading = kernel.run("from itertools import chain\n%load_ext nbtasks")
        kernel.run("@task\ndef square(x):\n    return x * x")
        yield kernel


def test_the_extension_leaves_a_users_names_alone_and_can_be_reloaded(own_kernel):
    assert "nbtasks.chain" in own_kernel.loading.stdout
    own_kernel.run("before = app\n%reload_ext nbtasks")
    assert own_kernel.value("(chain.__module__, app is before, group.__name__, crontab.__name__)") == repr(
        ("itertools", True, "group", "crontab")
    )
    assert own_kernel.value("square.delay(3).get()") == "9"


def test_workers_sets_the_number_of_executors(own_kernel, gate):
    assert own_kernel.run("%nbtasks workers 3").stdout == "3 local executors.\n"
    own_kernel.run("from tests.support.tasks import gated")
    own_kernel.run(f"run = gated.each(range(3), gate={gate.path!r}).delay()")
    assert len(set(gate.arrived(3))) == 3


def test_the_button_resumes_a_run_whose_workers_were_stopped(own_kernel, gate):
    view = own_kernel.run(f"from tests.support.tasks import gated\ngated.delay(7, {gate.path!r})")
    gate.arrived()
    own_kernel.run("app.close()")
    own_kernel.until(lambda: "‖ interrupted" in text_of(own_kernel.live(view)))
    gate.open()
    own_kernel.click(view, "Resume")
    own_kernel.until(lambda: "Result 7" in text_of(view.html))


def test_connect_says_at_once_what_is_wrong_or_missing(own_kernel):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{unserved.getsockname()[1]}/0"
        refused = own_kernel.run(f"%nbtasks connect {url}", may_fail=True)
    assert "UsageError" in refused.stderr and "hunter2" not in refused.stderr + refused.stdout
    assert own_kernel.value("(app.conf.broker_url, square.delay(4).get())") == "(None, 16)"
    with RedisServer() as redis:
        assert "No secret is set" in own_kernel.run(f"%nbtasks connect {redis.url}").stdout
        assert "secret" not in own_kernel.run(f"app.conf.secret = 'ours'\n%nbtasks connect {redis.url}").stdout
        dashboard = own_kernel.run("square.delay(1)\n%nbtasks")
        assert "default 1 nobody" in text_of(dashboard.html)
        redis.kill()
        own_kernel.until(lambda: "not up to date" in own_kernel.live(dashboard))
    own_kernel.run("app.conf.broker_url = None")


def test_the_dashboard_follows_queues_and_runs_and_purge_empties_a_queue(kernel, gate):
    dashboard = kernel.run("%nbtasks")
    kernel.run("run = held.each(range(2), gate=gate).delay()")
    gate.arrived(2)
    kernel.run("square.each(range(5)).apply_async(queue='later');")
    kernel.until(lambda: "later 5 local workers" in text_of(kernel.live(dashboard)))
    assert "local up 2 all" in text_of(kernel.live(dashboard))
    assert kernel.run("%nbtasks purge later").stdout == "Cancelled 5 waiting steps.\n"
    kernel.until(lambda: "square ×5 ■ cancelled" in text_of(kernel.live(dashboard)))


def test_runs_and_routes_are_tables_whose_text_does_not_vary(kernel):
    runs = kernel.run("square.delay(2).get()\n%nbtasks runs 1")
    assert runs.text.split() == ["run", "state", "0", "square", "done"] and "Size" in text_of(runs.html)
    assert "anything else queue default" in text_of(kernel.run("%nbtasks routes").html)


@pytest.mark.parametrize(
    ("line", "said"),
    [("wrokers 2", "'workers'"), ("workers 0", "from 1 up"), ("connect", "connect URL"), ("runs '", "cannot read")],
)
def test_a_wrong_command_says_how_to_write_it(kernel, line, said):
    assert said in kernel.run(f"%nbtasks {line}", may_fail=True).stderr


def test_an_entry_put_into_the_schedule_in_place_fires(kernel, gate):
    kernel.run("app.conf.beat_schedule['often'] = {'task': held.name, 'schedule': 0.5, 'args': (1, gate)}")
    try:
        assert eventually(gate.arrivals)
    finally:
        kernel.run("app.conf.beat_schedule = {}")
