import re

ANSI = re.compile(r"\x1b\[[0-9;]*m")


def test_the_first_example(kernel):
    kernel.run("@task\ndef square(x):\n    return x * x\n@task\ndef total(xs):\n    return sum(xs)")
    assert "<svg" in kernel.run("flow = group(square.s(i) for i in range(100)) | total.s()\nflow").html
    assert kernel.run("run = flow.delay()\nrun.get()").text.endswith("328350")
    assert kernel.value("square.name") == "'notebook.square'"


def test_an_edited_cell_runs_at_the_next_send(kernel):
    kernel.run("@task\ndef version():\n    return 1\nflow = group(version.s())")
    assert kernel.value("~flow") == "[1]"
    kernel.run("@task\ndef version():\n    return 2")
    assert kernel.value("(~flow, version.delay().get())") == "([2], 2)"


def test_each_send_sees_globals_and_helpers_as_they_were_then(kernel):
    kernel.run("RATE = 2\ndef helper(x):\n    return x * RATE")
    kernel.run("@task\ndef scaled(x):\n    return helper(x)\nfirst = scaled.apply_async((1,), countdown=0.3)")
    kernel.run("RATE = 3\nsecond = scaled.delay(1)")
    kernel.run("helper = lambda x: -x * RATE\nthird = scaled.delay(1)")
    assert kernel.value("[first.get(), second.get(), third.get()]") == "[2, 3, -3]"


def test_a_global_generator_and_a_lock_are_refused_by_name(kernel):
    kernel.run("import threading, numpy as np\nrng = np.random.default_rng(0)\nlock = threading.Lock()")
    refusal = kernel.run("task(lambda: rng.random()).delay()", may_fail=True).error["evalue"]
    assert "'rng'" in refusal
    assert "rng.spawn(n)" in refusal
    refusal = kernel.run("task(lambda: lock.locked()).delay()", may_fail=True).error["evalue"]
    assert "'lock'" in refusal
    assert "@resource" in refusal
    kernel.run("@resource\ndef lock():\n    print('built')\n    return threading.Lock()")
    kernel.run("run = ended(task(lambda _: lock().locked()).each(range(50)).delay())")
    assert kernel.value("1 <= run.output.count('built') <= 2") == "True"


def test_what_notebooks_hold_makes_the_trip_and_leaves_their_classes_alone(kernel):
    kernel.run("""
import dataclasses, enum, functools
import numpy as np, pandas as pd
UNIT = "m"
class Kind(enum.Enum):
    WIDE = 1
class TooWide(Exception):
    def __init__(self, width, limit):
        super().__init__(f"{width} > {limit}")
@dataclasses.dataclass
class Box:
    width: int
    kind: Kind = Kind.WIDE
    def label(self):
        return f"{self.width} {UNIT}"
@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
@task
def grow(box, frame):
    if box.width > 50:
        raise TooWide(box.width, 50)
    return Box(fib(box.width)), frame.assign(b=np.arange(2))
""")
    kernel.run("box, frame = grow.delay(Box(10), pd.DataFrame({'a': [1, 2]})).get()\nUNIT = 'ft'")
    assert kernel.value("(box == Box(55), box.kind is Kind.WIDE, box.label(), Box(1).label(), frame.shape)") == (
        "(True, True, '55 ft', '1 ft', (2, 2))"
    )
    kernel.run("try:\n    grow.delay(box, frame).get()\nexcept TooWide as error:\n    caught = str(error)")
    assert kernel.value("caught") == "'55 > 50'"


def test_a_module_beside_the_notebook_and_processes_of_a_tasks_own(kernel):
    kernel.run("%%writefile beside.py\ndef double(x):\n    return 2 * x")
    kernel.run("""
import beside, importlib, joblib
@task
def parallel():
    return joblib.Parallel(n_jobs=-1)(joblib.delayed(lambda x: beside.double(x))(x) for x in range(3))
""")
    assert kernel.value("parallel.delay().get()") == "[0, 2, 4]"
    kernel.run("%%writefile beside.py\ndef double(x):\n    return 200 * x")
    assert kernel.value("importlib.reload(beside) and parallel.delay().get()") == "[0, 200, 400]"


def test_a_failure_shows_the_cells_lines_and_debug_opens_on_its_frame(kernel):
    kernel.run("@task\ndef ratio(a, b):\n    gap = a - b\n    return a / gap")
    shown = ANSI.sub("", "\n".join(kernel.run("ratio.delay(7, 7).get()", may_fail=True).error["traceback"]))
    assert "return a / gap" in shown
    assert "Raised in step notebook.ratio(7, 7)" in shown
    assert "nbtasks/" not in shown
    cell = kernel.start("%debug")
    for typed in ("p 'seen', a, gap", "list", "quit"):
        kernel.client.get_stdin_msg(timeout=90)
        kernel.client.input(typed)
    kernel.until(lambda: cell.done)
    assert "('seen', 7, 0)" in cell.stdout
    assert "gap = a - b" in ANSI.sub("", cell.stdout)


def test_an_interrupt_ends_only_the_wait(kernel, gate):
    kernel.run(f"gate = Gate({gate.path!r})\nrun = task(lambda: gate.wait() or 'done').delay()")
    cell = kernel.start("print('waiting', flush=True); run.get()")
    kernel.until(lambda: cell.stdout and gate.arrivals())
    kernel.interrupt()
    kernel.until(lambda: cell.done)
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert kernel.value("task(abs).delay(-1).get()") == "1"
    gate.open()
    assert (kernel.value("run.get()"), len(gate.arrivals())) == ("'done'", 1)


def test_terminate_stops_a_step_inside_c_code(kernel):
    kernel.run("import ctypes\nrun = task(lambda: print('in') or ctypes.PyDLL(None).sleep(1000)).delay()")
    kernel.until(lambda: kernel.value("run.state") == "'STARTED'")
    kernel.run("run.revoke(terminate=True)")
    assert kernel.run("run.get()", may_fail=True).error["ename"] == "TaskRevokedError"


def test_fix_the_cell_and_resume(kernel):
    kernel.run("DATA = [6, 0, 3]\n@task\ndef step(i):\n    return 6 // DATA[i]")
    kernel.run("run = ended((step.each(range(3)) | task(sum).s()).delay())")
    kernel.run("DATA[1] = 1")
    assert "'DATA' changed" in kernel.run("run.resume()", may_fail=True).error["evalue"]
    kernel.run("DATA[1] = 0\n@task\ndef step(i):\n    return DATA[i] and 6 // DATA[i]")
    assert "2 kept steps ran older code" in kernel.run("run.resume();").stdout
    assert kernel.value("run.get()") == "3"
    kernel.run("# Only a comment is new.\n@task\ndef step(i):\n    return DATA[i] and 6 // DATA[i]")
    assert "3 steps to run, 1 kept" in kernel.run("run.resume(stale=True);").stdout


def test_a_handle_can_be_awaited_in_a_cell(kernel):
    assert kernel.run("await task(abs).delay(-4)").text.endswith("4")
