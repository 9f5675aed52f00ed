"""Runs that outlive their kernel, and Jupyter."""

import json
import os
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest
from jupyter_client import BlockingKernelClient

from tests.notebook.conftest import START
from tests.support import Gate, eventually, is_running
from tests.support.kernels import ROOT

TASKS = """
import os
os.environ["FLAVOUR"] = "the sender's"

@task
def held(gate):
    Gate(gate).wait()
    return gate

@task(bind=True)
def flaky(self, _):
    if not self.request.retries:
        raise self.retry(countdown=0.3)
    return os.environ["FLAVOUR"]

@task
def note(text, log):
    Log(log).add(text)

@task
def send_on(text, log):
    note.apply_async(("sent by a step with " + text, log), countdown=0.6)
    return text

def flow(gate, log):
    return (held.s(gate) | flaky.s() | send_on.s(log)).set(link=note.si("callback", log))
"""
NOTED = ["callback", "sent by a step with the sender's"]


def family(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def started_under(mark):
    """Processes with this variable, whenever they were started and whoever their parent is now."""
    return [each.pid for each in psutil.process_iter(["environ"]) if mark in (each.info["environ"] or ())]


def all_end(pids):
    eventually(lambda: not any(map(is_running, pids)), 30)


def test_a_detached_run_outlives_a_killed_kernel_while_its_others_are_interrupted(open_notebook, gate, log, tmp_path):
    kernel, others = open_notebook(), Gate(tmp_path / "others")
    mark = f"MARK_{os.urandom(6).hex()}"
    kernel.run(f"import os; os.environ[{mark!r}] = '1'")
    kernel.run(TASKS + f"flow({gate.path!r}, {log.path!r}).apply_async(detach=True, name='night');")
    gate.arrived()
    assert started_under(mark)
    kernel.run(f"held.each([{others.path!r}] * 3).apply_async(name='attached');")
    [busy_with_another] = others.arrived()
    workers = family(kernel.pid)
    os.killpg(kernel.pid, signal.SIGKILL)  # as Jupyter does with one that does not answer
    all_end([busy_with_another])

    later = open_notebook()
    later.run("night, attached = app.runs()['night'], app.runs()['attached']")
    assert later.value("(night.state, attached.state)") == "('PENDING', 'INTERRUPTED')"
    assert "still running, detached" in later.run("night.resume()", may_fail=True).error["evalue"]
    assert len(others.arrivals()) == 1
    others.open()
    later.run("attached.resume()")
    assert later.value("len(attached.get())") == "3"
    assert later.value("app.runs(state='running')[0] == night") == "True"

    gate.open()
    assert later.value("night.get()") == repr("the sender's")
    all_end(workers)
    eventually(lambda: not started_under(mark))
    assert (sorted(log.lines()), len(gate.arrivals())) == (NOTED, 1)
    assert later.value("[len(app._engine.connection.store.workers()), len(app.runs(state='done'))]") == "[1, 3]"


def test_a_detached_run_takes_along_the_run_that_it_waits_for(open_notebook, gate):
    kernel = open_notebook()
    kernel.run(TASKS + f"flaky.lazy(held.delay({gate.path!r})).apply_async(detach=True, name='night');")
    gate.arrived()
    os.killpg(kernel.pid, signal.SIGKILL)
    later = open_notebook()
    assert later.value("len(app.runs(state='running'))") == "2"
    gate.open()
    assert later.value("app.runs()['night'].get()") == repr("the sender's")


def test_the_views_button_detaches_a_run_and_a_restarted_kernel_cancels_it(open_notebook, gate):
    kernel = open_notebook()
    # As on Windows, where a kernel that shuts down ends all of its descendants.
    kernel.run("import psutil; get_ipython().kernel._process_children = lambda: psutil.Process().children(True)")
    kernel.run(TASKS)
    cell = kernel.run(f"run = held.delay({gate.path!r})\nrun")
    [executor] = gate.arrived()
    kernel.until(lambda: ">Detach<" in kernel.live(cell))
    kernel.request(cell, {"do": "detach", "run": kernel.value("run.id").strip("'")})
    kernel.until(lambda: ">detached<" in kernel.live(cell))
    workers = family(kernel.pid)
    kernel.restart()
    kernel.run(START)
    assert (kernel.value("app.runs()[0].state"), is_running(executor)) == ("'STARTED'", True)
    kernel.run("app.runs()[0].revoke(terminate=True)")
    assert kernel.value("app.runs()[0].state") == "'REVOKED'"
    all_end(workers)
    assert "in use" in kernel.run("%nbtasks disk").html
    assert "Would delete 0 runs" in kernel.run("%nbtasks clean --older 7d --dry-run").stdout
    assert "Write: %nbtasks clean --older" in kernel.run("%nbtasks clean", may_fail=True).stderr


@pytest.fixture
def server(tmp_path):
    """A Jupyter server on loopback, and a client of a kernel that it started."""
    own = tmp_path / ".jupyter"
    folders = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"), str(own))
    token = os.urandom(16).hex()
    options = ["--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"]
    process = subprocess.Popen(
        [sys.executable, "-m", "jupyter_server", *options, "--ServerApp.jpserver_extensions={}"],
        cwd=tmp_path,
        env={**os.environ, **folders, "PYTHONPATH": str(ROOT), "JUPYTER_NO_CONFIG": "1"},
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    client = BlockingKernelClient()
    try:
        url = json.loads(eventually(lambda: "".join(file.read_text() for file in own.glob("jpserver-*.json"))))["url"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{url}api/kernels?token={token}", b"{}") as reply:
            client.load_connection_file(own / f"kernel-{json.load(reply)['id']}.json")
        client.start_channels()
        client.wait_for_ready(120)
        yield process, client
    finally:
        client.stop_channels()
        process.kill()
        process.wait()


def test_a_detached_run_outlives_the_jupyter_server(server, open_notebook, gate, log):
    process, client = server
    for cell in START, TASKS + f"flow({gate.path!r}, {log.path!r}).apply_async(name='night').detach();":
        assert client.execute_interactive(cell, timeout=120)["content"]["status"] == "ok"
    gate.arrived()
    [kernel], everything = psutil.Process(process.pid).children(), family(process.pid)
    os.killpg(process.pid, signal.SIGKILL)
    all_end([kernel.pid])
    gate.open()
    all_end(everything)
    assert sorted(log.lines()) == NOTED
    assert open_notebook().value("app.runs()['night'].get()") == repr("the sender's")
