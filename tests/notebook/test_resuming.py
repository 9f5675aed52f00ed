"""A fix counts wherever the code travels, and a run stays with its folder and its notebook."""

import json

import pytest

from tests.notebook.conftest import START
from tests.support.kernels import Kernel
from tests.support.servers import RedisServer, shared
from tests.support.workers import Fleet

DEFINITIONS = """
import dataclasses, functools
def helper(x): return 12 // {divisor}
def share(x, extra=0): return 12 // {divisor} + extra
def through_helper(x): return helper(x)
@functools.cache
def cached(x): return 12 // {divisor}
def hidden(function):
    def wrapper(x): return function(x)
    return wrapper
@hidden
def decorated(x): return 12 // {divisor}
class Base:
    def apply(self, x): return 12 // {divisor}
@dataclasses.dataclass
class Model(Base):
    size: int = 1
    def __call__(self, x): return super().apply(x)
    @classmethod
    def of_class(cls, x): return 12 // {divisor}
    @staticmethod
    def static(x): return 12 // {divisor}
@task
def a_task(x): return 12 // {divisor}
"""
BROKEN, FIXED = DEFINITIONS.format(divisor="x"), DEFINITIONS.format(divisor="(x or 12)")
TASKS = """
@task
def call(held, x):
    while isinstance(held, dict | list):
        held = held[0]
    return (held() if isinstance(held, type) else held)(x)
@task
def identity(value): return value
@task(bind=True)
def hand_on(self, held, x): return self.replace(call.s(held, x))
"""
HELD = [
    *("Model()", "Model", "Model().apply", "Model.of_class", "Model.static", "share", "through_helper", "cached"),
    *("decorated", "functools.partial(share, extra=0)", "{0: [Model()], 1: bytes(100_000)}", "a_task"),
    "lambda x: helper(x)",
]
FLOWS = {
    "argument": "call.s({}, 0)",
    "kept result": "identity.s({}) | call.s(0)",
    "group's result": "identity.each([{}]) | call.s(0)",
    "replacement": "hand_on.s({}, 0)",
}


@pytest.mark.parametrize("held", HELD)
@pytest.mark.parametrize("flow", FLOWS)
def test_a_fix_counts_inside_a_steps_input(kernel, flow, held):
    kernel.run(BROKEN + TASKS + f"run = ended(({FLOWS[flow].format(held)}).delay())\nassert run.failed()")
    kernel.run(FIXED)
    assert kernel.value("run.resume().get(60)") == "1"


def test_a_fix_counts_in_a_result_that_a_task_made_and_in_what_the_resumed_step_sends(kernel):
    kernel.run(BROKEN + TASKS + "@task\ndef make(): return [[Model()], [share]]")
    kernel.run("""
@task(bind=True)
def spread(self, made, flow):
    made[0][0](0)
    return self.replace(group([call.s(held, 0) for held in made] + [flow]))
from nbtasks import group
run = ended((make.s() | spread.s(a_task.s(0))).delay())
""")
    kernel.run(FIXED)
    assert kernel.value("run.resume().get(60)") == "[1, 1, 1]"


def test_a_fix_counts_in_the_result_of_a_step_that_is_still_running(kernel, gate):
    kernel.run(BROKEN + TASKS + f"@task\ndef slow(): return Gate({gate.path!r}).wait() or Model()")
    kernel.run("run = (slow.s() | call.s(0)).delay()")
    gate.arrived()
    kernel.run(FIXED + "run.resume()")
    gate.open()
    assert kernel.value("run.get(60)") == "1"


@pytest.mark.parametrize("held", ["Model()", "through_helper"])
def test_steps_that_ran_an_arguments_older_code_count_as_stale_and_no_others(kernel, held):
    kernel.run(BROKEN + TASKS + f"from nbtasks import group\nheld = {held}")
    kernel.run("run = ended(group(call.s(held, 2), call.s(held, 0), call.s(abs, 3)).delay())")
    stored = kernel.value("[member._reference.record.args for member in run]")
    kernel.run(BROKEN)
    assert kernel.run("ended(run.resume());").stdout == "Resumed: 1 step to run, 2 kept.\n"
    kernel.run(FIXED)
    assert "1 kept step ran older code" in kernel.run("ended(run.resume());").stdout
    assert kernel.run("ended(run.resume(stale=True));").stdout == "Resumed: 1 step to run, 2 kept.\n"
    assert kernel.run("run.resume(stale=True);").stdout == "Nothing to run again.\n"
    assert kernel.value("run.get(60)") == "[6, 1, 3]"
    assert kernel.value("[member._reference.record.args for member in run]") == stored


def test_changed_data_that_an_arguments_code_read_is_not_mixed_in(kernel):
    kernel.run(TASKS + "TOTAL = 12\ndef part(x): return TOTAL // x\nfrom nbtasks import group")
    kernel.run("run = ended(group(call.s(part, 2), call.s(part, 0)).delay())\nTOTAL = 24")
    assert "'TOTAL' changed" in kernel.run("run.resume()", may_fail=True).error["evalue"]


def test_what_is_not_a_current_definition_keeps_its_code(kernel, tmp_path):
    flag = tmp_path / "flag"
    kernel.run(f"""
@task
def all_of(functions):
    open({str(flag)!r}).close()
    return [function() for function in functions]
functions = [lambda: "lambda"]
for n in (1, 2):
    def numbered(n=n): return n
    functions.append(numbered)
def rebound(): return "rebound"
def deleted(): return "deleted"
run = ended(all_of.delay([*functions, rebound, deleted]))
rebound = numbered
del deleted
""")
    flag.touch()
    assert kernel.value("run.resume().get(60)") == "['lambda', 1, 2, 'rebound', 'deleted']"


def test_a_fix_counts_after_a_restart(open_notebook):
    kernel = open_notebook()
    kernel.run(BROKEN + TASKS + "from nbtasks import group")
    kernel.run("ended(group(call.s(share, 0), identity.s(Model()) | call.s(0), hand_on.s(Model().apply, 0)).delay());")
    kernel.restart()
    kernel.run(START + FIXED)
    assert kernel.value("app.runs()[0].resume().get(60)") == "[1, 1, 1]"


def test_a_fix_reaches_a_fleet_that_shares_the_secret(tmp_path):
    with Fleet("redis", tmp_path, redis=shared(RedisServer), secret="a secret of the fleet") as fleet:
        fleet.worker(app=None)
        settings = {name: value for name, value in fleet.environment().items() if name.startswith("NBTASKS_")}
        with Kernel(tmp_path, **settings) as kernel:
            kernel.run(START + BROKEN + TASKS + "from nbtasks import group")
            kernel.run("flow = group(call.s(share, 0), identity.s([Model(), bytes(50_000)]) | call.s(0))")
            kernel.run("run = ended(flow.delay())")
            assert "1 kept step ran older code" in kernel.run(FIXED + "run.resume();").stdout
            assert kernel.value("(run.get(60), bool(app.conf.broker_url))") == "([1, 1], True)"


def test_a_run_goes_on_in_its_own_folder(open_notebook, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (tmp_path / "input").write_text("the other folder's")
    kernel = open_notebook()
    kernel.run("import os\nread = task(lambda: open('input').read(), name='read')\nos.chdir('data')")
    kernel.run("run = ended(read.delay())\nended(read.delay())\nos.chdir('..')")
    (data / "input").write_text("its own")
    assert kernel.value("(run.resume().get(60), read.delay().get(60))") == repr(("its own", "the other folder's"))
    kernel.restart()
    kernel.run(START + "\n[run] = [run for run in app.runs() if run.failed()]")
    data.rename(tmp_path / "moved")
    assert f"{data}, where" in kernel.run("run.resume()", may_fail=True).error["evalue"]
    (tmp_path / "moved").rename(data)
    assert kernel.value("run.resume().get(60)") == "'its own'"


LOAD = "@task\ndef load(): return {}\n"


def save(path, *cells):
    path.write_text(json.dumps({"cells": [{"id": cell} for cell in cells]}, indent=1))
    return path


def test_renaming_the_notebook_changes_nothing(open_notebook, tmp_path):
    untitled = save(tmp_path / "Untitled.ipynb")
    kernel = open_notebook(untitled.name)
    kernel.run(LOAD.format("1 / 0") + "runs = [ended(load.delay()) for _ in range(2)]")
    untitled.rename(tmp_path / "sales.ipynb")
    kernel.run(LOAD.format("'fixed'"))
    assert kernel.value("runs[0].resume().get(60)") == "'fixed'"

    find = "[run] = [run for run in app.runs() if run.failed()]"
    stranger = open_notebook(save(untitled).name)  # the next new notebook gets the name that became free
    stranger.run(LOAD.format("'the wrong task'") + find)
    assert "another notebook" in stranger.run("assert ended(run.resume()).failed()").stdout

    reopened = open_notebook("sales.ipynb")
    reopened.run(LOAD.format("'fixed'") + find)
    assert reopened.run("run.resume();").stdout == "Resumed: 1 step to run, 0 kept.\n"
    assert reopened.value("run.get(60)") == "'fixed'"


def test_a_notebook_that_was_renamed_before_it_sent_anything_is_known_again(open_notebook, tmp_path):
    kernel = open_notebook("Untitled.ipynb")
    kernel.run(LOAD.format("1 / 0") + "runs = [ended(load.delay()) for _ in range(2)]", cell_id="sending-cell")
    renamed = save(tmp_path / "sales.ipynb")
    kernel.restart()
    kernel.run(f"__session__ = {str(renamed)!r}\n{START}\n" + LOAD.format("'fixed'"))  # as Jupyter Server restarts it
    assert kernel.value("app.runs()[0].resume().get(60)") == "'fixed'"
    reopened = open_notebook(save(renamed, "sending-cell").name)
    reopened.run(LOAD.format("'fixed'") + "[run] = [run for run in app.runs() if run.failed()]")
    assert reopened.value("run.resume().get(60)") == "'fixed'"


def test_another_notebooks_code_is_used_only_when_it_is_chosen(open_notebook, tmp_path):
    one = open_notebook(save(tmp_path / "one.ipynb", "shared-cell").name)
    copy = open_notebook(save(tmp_path / "copy.ipynb", "shared-cell").name)
    one.run(BROKEN + TASKS + "ended(call.delay(Model(), 0));", cell_id="shared-cell")
    copy.run(FIXED + TASKS + "[run] = app.runs()")
    assert "resume(use_current_code=True)" in copy.run("assert ended(run.resume()).failed()").stdout
    assert copy.value("run.resume(use_current_code=True).get(60)") == "1"
