import os
import signal

import psutil
import pytest

from tests.notebook.conftest import START
from tests.support import eventually, is_running

CELL = """
import dataclasses, subprocess
@dataclasses.dataclass
class Result:
    value: int
@task(cache=True)
def first(x):
    print("computing")
    return Result(x)
@task
def second(result, gate):
    subprocess.Popen(["sleep", "100"])
    Gate(gate).wait()
    return result.value + {}
"""


@pytest.mark.parametrize("how", ["restart", "kill"])
def test_workers_end_with_the_kernel_and_the_run_resumes_after_it(open_notebook, gate, how):
    kernel = open_notebook()
    kernel.run(CELL.format(1) + f"(first.s(1) | second.s({gate.path!r})).delay();")
    gate.arrived()
    family = [child.pid for child in psutil.Process(kernel.pid).children(recursive=True)]
    assert len(family) >= 4
    if how == "kill":
        os.kill(kernel.pid, signal.SIGKILL)
    else:
        kernel.restart()
    eventually(lambda: not any(map(is_running, family)), 20)
    kernel = open_notebook() if how == "kill" else kernel
    kernel.run(START)
    assert "interrupted" in kernel.run("%nbtasks runs").html
    kernel.run("[run] = app.runs()")
    assert kernel.value("(run.state, run.parent.get())") == "('INTERRUPTED', Result(value=1))"
    gate.open()
    if how == "kill":  # with no cell run again, it goes on with the code that it was sent with
        assert kernel.value("run.resume().get()") == "2"
        return
    kernel.run(CELL.format(10))
    assert kernel.run("run.resume();").stdout == "Resumed: 1 step to run, 1 kept.\n"
    assert kernel.value("(run.get(), run.parent.get() == Result(1))") == "(11, True)"
    assert kernel.value("(ended(first.delay(1)).output, ended(first.delay(2)).output)") == "('', 'computing\\n')"


def test_another_notebooks_task_of_the_same_name_never_replaces_a_runs_code(open_notebook, tmp_path):
    one, other = open_notebook("one.ipynb"), open_notebook("other.ipynb")
    one.run("@task\ndef load():\n    return open('input').read()\nended(load.delay());")
    other.run("@task\ndef load():\n    return 'the wrong task'")
    (tmp_path / "input").write_text("the right one")
    assert "one.ipynb" in other.run("run = app.runs()[0].resume()").stdout
    assert other.value("run.get()") == "'the right one'"


def test_a_notebooks_schedule_follows_it_to_a_broker(open_notebook, tmp_path):
    kernel = open_notebook()
    kernel.run("app.add_periodic_task(0.2, task(abs).s(-1), name='tick')")
    kernel.until(lambda: kernel.value("len(app.runs())") != "0")
    kernel.run(f"%nbtasks connect sqlite:///{tmp_path / 'shared'}")
    kernel.until(lambda: int(kernel.value("len(app.runs())")) >= 3)
    assert "no worker serves the queue 'default'" in kernel.run("app.runs()[0].get(0.01)", True).error["evalue"]
