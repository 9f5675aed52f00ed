"""Changing, or failing to change, where a notebook sends."""

import json
import re
import socket
import subprocess
import sys

import pytest

from tests.display.reading import press, sees, text_of
from tests.notebook.conftest import START
from tests.support import eventually, is_running
from tests.support.kernels import Kernel


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("connections")) as kernel:
        kernel.run(START + "\nfrom tests.support.tasks import gated\napp.conf.worker_concurrency = 1")
        kernel.run("import os\n@task\ndef pid():\n    return os.getpid()")
        kernel.run("@task\ndef read(path):\n    return open(path).read()")
        yield kernel


@pytest.fixture
def kernel(started):
    yield started
    started.run("%nbtasks disconnect\n%nbtasks workers 1")


@pytest.mark.parametrize("how", ["%nbtasks connect {}", "app.conf.broker_url = '{}'\napp.send_task('add', (1, 2))"])
def test_a_broker_that_never_answers_is_an_error_that_leaves_a_local_run_alone(kernel, gate, how):
    dashboard = kernel.run(f"run = gated.delay(7, {gate.path!r})\n%nbtasks")
    [executor] = gate.arrived()
    kernel.run("app.conf.broker_connection_timeout = 0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}/0?socket_timeout=0.1"
        refused = kernel.run(how.format(url), may_fail=True)
    assert "Redis at" in refused.stderr + str(refused.error)
    if how.startswith("%"):
        assert kernel.value("app.conf.broker_url") == "None"
        sees(kernel, dashboard, "gated ▸ running")
    assert is_running(executor)
    gate.open()
    assert kernel.value("run.get(60)") == "7" and gate.arrivals() == [executor]


def test_local_runs_go_on_and_resume_after_a_connect_and_disconnect_comes_back(kernel, gate, tmp_path):
    view = kernel.run(f"failed = ended(read.delay({str(tmp_path / 'input')!r}))\nfailed")
    kernel.run(f"run = gated.delay(7, {gate.path!r})")
    [executor] = gate.arrived()
    assert "Local workers go on with 1 run." in kernel.run(f"%nbtasks connect sqlite:///{tmp_path}/shared").stdout
    assert "Local workers go on with 1 run." in text_of(kernel.run("%nbtasks").html)
    assert kernel.value("(app.AsyncResult(run.id).state, len(app.runs()))") == "('STARTED', 0)"
    kernel.run("run.resume()\nremote = pid.delay()")
    (tmp_path / "input").write_text("found")
    press(kernel, view, "Resume")
    gate.open()
    sees(kernel, view, "Result 'found'")
    assert kernel.value("(run.get(60), failed.get(60))") == "(7, 'found')"
    assert "Using local workers" in kernel.run("%nbtasks disconnect").stdout
    assert kernel.value("(pid.delay().get(60), remote.state)") == f"({executor}, 'PENDING')"


@pytest.mark.parametrize("ending", ["", "app.close()"])
def test_idle_workers_stop_at_a_connect_and_start_again_for_a_resume(kernel, tmp_path, ending):
    executor = int(kernel.value("pid.delay().get(60)"))
    kernel.run(f"failed = ended(read.delay({str(tmp_path / 'input')!r}))")
    kernel.run(f"%nbtasks connect sqlite:///{tmp_path}/shared\n{ending}")
    assert not is_running(executor)
    (tmp_path / "input").write_text("found")
    assert kernel.value("failed.resume().get(60)") == "'found'"


def test_the_number_of_workers_can_be_set_again_after_remote_control_changed_it(kernel):
    size = "[stats['pool']['max-concurrency'] for stats in app.control.inspect().stats().values()]"
    kernel.run("pid.delay().get(60)")
    assert "pool size is 2" in kernel.value("app.control.pool_grow(1)[0]")
    assert kernel.run("%nbtasks workers").stdout.startswith("2 local executors.\nTheir capacity is cpu=")
    kernel.run("%nbtasks workers 1")
    eventually(lambda: kernel.value(size) == "[1]")
    kernel.run("app.conf.worker_concurrency = 2")  # with no send after it
    eventually(lambda: kernel.value(size) == "[2]")


def test_a_limit_on_an_executors_steps_can_be_set_and_lifted_after_the_first_send(kernel):
    kernel.run("pid.delay().get(60)\napp.conf.worker_max_tasks_per_child = 1")
    assert kernel.value("len({pid.delay().get(60) for _ in range(3)})") == "3"
    kernel.run("app.conf.worker_max_tasks_per_child = None\npid.delay().get(60)")
    assert kernel.value("len({pid.delay().get(60) for _ in range(3)})") == "1"


def test_a_relative_home_stays_where_it_is_after_a_change_of_folder(make_app, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = make_app(home="stores")
    before = app._engine.connection
    monkeypatch.chdir(tmp_path / "stores")
    app.conf.task_max_retries = 1
    assert app._engine.connection is before


def command(folder, *words):
    return subprocess.run([sys.executable, "-m", "nbtasks", *words], cwd=folder, capture_output=True, text=True)


def test_runs_are_found_from_a_shell_and_after_their_folder_is_renamed(tmp_path):
    folder, renamed = tmp_path / "draft", tmp_path / "100% final"
    folder.mkdir()
    (folder / "a.ipynb").write_text("{}")
    with Kernel(folder, JPY_SESSION_NAME=str(folder / "a.ipynb")) as kernel:
        kernel.run(START + "\napp.conf.worker_concurrency = 1")
        id = kernel.run("print(ended(task(abs).delay(-3)))").stdout.strip()
    assert [run["id"] for run in json.loads(command(folder, "runs", "--json").stdout)] == [id]
    assert command(folder, "result", id).stdout == "3\n"

    folder.rename(renamed)
    assert str(folder) in command(renamed, "runs").stderr
    with Kernel(renamed, JPY_SESSION_NAME=str(renamed / "a.ipynb")) as kernel:
        kernel.run(START)
        assert f"Runs that were sent from {folder}" in text_of(kernel.run("app.runs()").html)
        said = kernel.run(f"app.AsyncResult({id!r}).get()", may_fail=True).error["evalue"]
        assert f"from the folder {folder}" in said
        kernel.run(re.search("`(%nbtasks connect .*?)`", said)[1])
        assert kernel.value(f"app.AsyncResult({id!r}).get()") == "3"
        assert "never sent there" in kernel.run("app.AsyncResult('absent').get()", may_fail=True).error["evalue"]
