import socket

import pytest

from tests.display.reading import press, sees, text_of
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


def test_the_extensions_task_has_the_help_of_the_packages(own_kernel):
    own_kernel.run("import inspect, nbtasks")
    assert own_kernel.value("task.__doc__ == nbtasks.task.__doc__") == "True"
    assert own_kernel.value("inspect.signature(task) == inspect.signature(nbtasks.task)") == "True"


def test_workers_sets_the_number_of_executors(own_kernel, gate):
    assert own_kernel.run("%nbtasks workers 3").stdout == "3 local executors.\n"
    assert "Their capacity is cpu=5, db=2, " in own_kernel.run("%nbtasks workers db=2 cpu=5").stdout
    own_kernel.run("from tests.support.tasks import gated")
    own_kernel.run(f"run = gated.each(range(3), gate={gate.path!r}).delay()")
    assert len(set(gate.arrived(3))) == 3


def test_the_button_resumes_a_run_whose_workers_were_stopped(own_kernel, gate):
    view = own_kernel.run(f"from tests.support.tasks import gated\ngated.delay(7, {gate.path!r})")
    gate.arrived()
    own_kernel.run("app.close()")
    own_kernel.until(lambda: "‖ interrupted" in text_of(own_kernel.live(view)))
    gate.open()
    press(own_kernel, view, "Resume")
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
    sees(kernel, dashboard, "local up 2 of 2 busy all")
    assert kernel.run("%nbtasks purge later").stdout == "Cancelled 5 waiting steps.\n"
    kernel.until(lambda: "square ×5 ■ cancelled" in text_of(kernel.live(dashboard)))


def test_runs_and_routes_are_tables_whose_text_does_not_vary(kernel):
    runs = kernel.run("square.delay(2).get()\n%nbtasks runs 1")
    assert runs.text.split() == ["run", "state", "0", "square", "done"] and "Size" in text_of(runs.html)
    assert "names no queue queue default" in text_of(kernel.run("%nbtasks routes").html)


def test_routes_shows_each_tasks_real_queue(kernel):
    routes = kernel.run("@task(queue='gpu')\ndef fit(): ...\n%nbtasks routes")
    assert "notebook.fit gpu" in text_of(routes.html) and "notebook.square default" in text_of(routes.html)
    assert "task 'notebook.fit' -> queue 'gpu'" in routes.text


def test_a_long_run_stays_on_the_dashboard_with_its_executor_counted(kernel, gate):
    dashboard = kernel.run("held.delay(1, gate)\nfor n in range(12):\n    total.delay([n]).get()\n%nbtasks")
    sees(kernel, dashboard, "held ▸ running, 0% 1 ")
    sees(kernel, dashboard, "1 of 2 busy")
    press(kernel, dashboard, "local up")
    assert "Only on local" in text_of(kernel.live(dashboard)) and "total" not in text_of(kernel.live(dashboard))
    press(kernel, dashboard, "held ▸")
    press(kernel, dashboard, "Cancel")
    sees(kernel, dashboard, "■ 1 cancelled")


def test_the_table_of_runs_opens_a_run_and_goes_back(kernel):
    runs = kernel.run("square.delay(12).get()\ntotal.delay([1]).get()\napp.runs()")
    press(kernel, runs, "1 square")
    sees(kernel, runs, "Result 144")
    press(kernel, runs, "All runs")
    assert "0 total" in text_of(kernel.live(runs)) and "as of 20" in text_of(runs.html)


def test_cancel_says_so_while_redis_is_down_and_cells_do_not_wait_for_the_views(tmp_path):
    # The store's patience outlasts the test, so a cell that waited for it would never end.
    with RedisServer() as redis, Kernel(tmp_path, NBTASKS_BROKER_URL=redis.url) as kernel:
        kernel.run("%load_ext nbtasks\napp.conf.broker_connection_timeout = 0.5")
        hasty = kernel.run("app.send_task('add', (1, 1))")
        kernel.run("patient = App('patient', broker_connection_timeout=1000)")
        views = [kernel.run("patient.send_task('add', (1, 1))") for _ in range(9)]
        sees(kernel, views[-1], "1 queued")
        redis.kill()
        press(kernel, hasty, "Cancel")
        sees(kernel, hasty, "Cancel did not go through. StoreUnavailableError")
        sees(kernel, hasty, "This view is not up to date since 20")
        assert kernel.value("1 + 1") == "2"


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
