"""The `nbtasks` command, run as a process."""

import json
import socket
import subprocess
import sys

import pytest

from tests.support import eventually
from tests.support.servers import LOOPBACK, RedisServer, free_port
from tests.support.tasks import gated
from tests.support.workers import PROJECT


@pytest.fixture
def fleet(make_fleet):
    return make_fleet()


def run(fleet, *words, code=0, typed="", **settings):
    command, environment = [sys.executable, "-m", "nbtasks", *words], fleet.environment(**settings)
    done = subprocess.run(command, env=environment, cwd=fleet.folder, input=typed, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_call_result_and_runs_follow_a_task_from_its_send_to_its_end(fleet):
    fleet.worker()
    sent = run(fleet, "call", "add", "-a", "[1]", "-k", '{"y": 2}', "--priority", "1", "--json")["id"]
    assert run(fleet, "--json", "result", sent) == {"id": sent, "state": "SUCCESS", "result": 3, "traceback": None}
    assert run(fleet, "call", "identity", "-a", '["x"]', "--wait") == "'x'\n"
    failed = run(fleet, "call", "fail").strip()
    assert "ValueError: failed with ()" in run(fleet, "result", failed, code=1)
    listed = [(each["name"], each["state"]) for each in run(fleet, "runs", "--json")]
    assert listed == [("fail", "FAILURE"), ("identity", "SUCCESS"), ("add", "SUCCESS")]
    assert run(fleet, "runs", "--limit", "1").splitlines()[1].split()[:3] == [failed, "fail", "FAILURE"]


def test_runs_calls_a_canvas_started_once_any_of_its_steps_is(fleet, gate):
    app = fleet.app()
    (gated.s(1, gate.path) | app.signature("identity", queue="idle")).delay()

    def state():
        return run(fleet, "runs", "--json")[0]["state"]

    assert state() == "PENDING"
    fleet.worker()
    gate.arrived()
    assert state() == "STARTED"
    gate.open()
    eventually(lambda: "idle" in fleet.store.queues())
    assert state() == "STARTED"


def test_status_inspect_and_control_reach_a_busy_worker(fleet, gate):
    worker = fleet.worker(name="w")
    app = fleet.app()
    busy, _ = gated.delay(1, gate.path), app.send_task("add", [1, 1], queue="idle")
    gate.arrived()

    def ask(*words, **options):
        return run(fleet, *words, "--json", "-t", "60", **options)

    status = ask("status")
    assert (status["workers"]["w"]["pool"]["busy"], status["queues"]) == (1, {"idle": 1})
    assert ask("inspect", "active")["w"][0]["id"] == busy.id
    assert "gated(1, " in run(fleet, "inspect", "active", "-d", "w", "-t", "60")
    assert ask("control", "-d", "w", "add_consumer", "more") == [{"w": {"ok": "serving more"}}]
    assert "error" in ask("control", "pool_shrink", code=1)[0]["w"]
    assert "No worker replied" in run(fleet, "control", "-d", "other", "shutdown", code=1)
    assert "limited to 5/s" in str(run(fleet, "control", "rate_limit", "add", "5/s", "--json"))
    assert run(fleet, "control", "revoke", busy.id, "--terminate", "--json") == {"revoked": [busy.id]}
    assert busy.state == "REVOKED"
    ask("control", "shutdown")
    assert worker.wait() == 0
    assert "No worker replied" in run(fleet, "status", code=1)


def test_purge_asks_first(fleet):
    app = fleet.app()
    kept, dropped = (app.send_task("add", [1, 1], queue=queue) for queue in ("kept", "dropped"))
    run(fleet, "purge", typed="n\n", code=1)
    assert run(fleet, "purge", "-Q", "dropped", "-f", "--json") == {"purged": 1}
    assert (kept.state, dropped.state) == ("PENDING", "REVOKED")
    assert "Revoked 1 waiting step." in run(fleet, "purge", typed="y\n")


def test_a_worker_finds_a_package_s_app_its_settings_and_its_tasks(fleet):
    write(
        fleet.folder,
        {
            "shop/__init__.py": "",
            "shop/settings.py": "JOBS_TASK_DEFAULT_QUEUE = 'shop'\nJOBS_WORKER_MAX_TASKS_PER_CHILD = 1\nOTHER = 1",
            "shop/celery.py": "from nbtasks import App\njobs = App('shop')\n"
            "jobs.config_from_object('shop.settings', namespace='JOBS')\njobs.autodiscover_tasks(['billing'])",
            "billing/__init__.py": "",
            "billing/tasks.py": "import os, nbtasks\n@nbtasks.shared_task\ndef pid(): return os.getpid()",
        },
    )
    fleet.worker(app="shop", name="w@%h")
    assert fleet.names() == [f"w@{socket.gethostname()}"]
    first, second = (run(fleet, "call", "billing.tasks.pid", "-w", "-A", "shop") for _ in range(2))
    assert int(first) != int(second)


def test_a_worker_with_no_app_takes_tasks_from_included_modules(fleet):
    fleet.worker("-I", PROJECT + ",tests.support.tasks", "--max-tasks-per-child", 1, app=None)
    app = fleet.app()
    first, second = (app.send_task("add", [1, 1]) for _ in range(2))
    assert (first.get(60), second.get(60)) == (2, 2)
    assert first.worker != second.worker


@pytest.mark.parametrize("in_worker", [True, False])
def test_beat_sends_periodic_tasks_until_it_is_stopped(fleet, in_worker):
    schedule = json.dumps({"sum": {"task": "add", "schedule": 0.2, "args": [1, 2]}})
    if in_worker:
        beat = fleet.worker("-B", beat_schedule=schedule)
    else:
        beat, _ = fleet.start("-A", PROJECT, "beat", beat_schedule=schedule), fleet.worker()
    assert eventually(fleet.app().runs)[0].get(60) == 3
    beat.signal()
    assert beat.wait() == 0


@pytest.mark.parametrize(
    ("words", "settings", "said"),
    [
        ("worker", {"broker_url": None}, "--broker URL"),
        ("-A broken worker", {}, 'broken.py", line 1'),
        ("-A absent worker", {}, "No module named 'absent'"),
        ("-A empty worker", {}, "no nbtasks App in empty"),
        ("worker -X default", {}, "leaves none"),
        ("worker -Q @own", {}, "does not begin with '@'"),
        ("worker -b http://me:hunter2@{dead}", {}, "must begin with redis://"),
        ("worker -b redis://me:hunter2@{dead}", {}, "cannot be used for now"),
        ("worker -b amqp://me:hunter2@{dead}//", {}, "RabbitMQ at"),
        ("result unknown", {}, "nothing with the id"),
    ],
)
def test_a_mistake_ends_the_command_with_its_cause(fleet, words, settings, said):
    write(fleet.folder, {"broken.py": "import a_missing_module", "empty.py": ""})
    words = words.format(dead=f"{LOOPBACK}:{free_port()}").split()
    printed = run(fleet, *words, code=1, broker_connection_timeout=0.1, **settings)
    assert said in printed
    assert "hunter2" not in printed
    assert "Traceback" not in printed


def test_a_worker_refuses_a_server_that_could_evict_a_run(make_fleet):
    with RedisServer(maxmemory="100mb", options=["--maxmemory-policy", "allkeys-lru"]) as server:
        assert "noeviction" in run(make_fleet(redis=server), "worker", code=1)
