"""A step has the user's modules as the notebook had them at the send."""

import pytest

from tests.snapshot.conftest import START

SHOP = """
RATE = 1
def price(x):
    return x * RATE
"""
PRICE = "import LIB\n@task\ndef f(x):\n    return LIB.price(x)"


def test_what_a_cell_assigns_to_a_module_is_seen(notebook):
    notebook.write(SHOP)
    notebook.run(PRICE)
    assert notebook.both("f(10)") == "10"
    notebook.run("LIB.RATE = 2")
    assert notebook.both("f(10)") == "20"
    notebook.run("LIB.RATE = 2.0")
    assert notebook.both("f(10)") == "20.0"
    notebook.run("runs = []\nfor LIB.RATE in range(6):\n    runs.append(f.delay(1))")
    assert notebook.value("[run.get() for run in runs]") == "[0, 1, 2, 3, 4, 5]"


STATEFUL = """
import functools, threading, types
import numpy as np
RATES = {"a": 1, "lock": threading.Lock()}
NAMES = ["a"]
WEIGHTS = np.ones(3)
OPTIONS = types.SimpleNamespace(depth=1)
class Config:
    size = 1
    def __init__(self):
        self.level, self.lock = 1, threading.Lock()
config = Config()
SCALE = 1
def set_scale(scale):
    global SCALE
    SCALE = scale
def helper():
    return 1
@functools.cache
def memoised():
    return SCALE
def everything(names=NAMES):
    return (
        RATES.get("a"), list(names), WEIGHTS.tolist(), OPTIONS.depth, Config.size, config.level, SCALE, helper(),
        globals().get("EXTRA"),
    )
"""


@pytest.mark.parametrize(
    "change",
    [
        "LIB.RATES['a'] = 5",
        "del LIB.RATES['a']",
        "LIB.NAMES.append('b')",
        "LIB.WEIGHTS[1] = 5",
        "LIB.OPTIONS.depth = 5",
        "LIB.Config.size = 5",
        "LIB.config.level = 5",
        "LIB.set_scale(5)",
        "LIB.helper = lambda: 5",
        "LIB.EXTRA = range(5)",
    ],
)
def test_each_way_to_change_a_module_is_seen_and_a_reload_takes_it_back(notebook, change):
    notebook.write(STATEFUL)
    notebook.run("import LIB\n@task\ndef f():\n    return LIB.everything()")
    before = notebook.both("f()")
    notebook.run(change)
    assert notebook.both("f()") != before
    notebook.run("importlib.reload(LIB)")
    assert notebook.both("f()") == before or "EXTRA" in change


def test_a_cells_function_in_a_module_follows_the_cells_globals(notebook):
    notebook.write(SHOP)
    notebook.run(PRICE + "\noriginal = LIB.price\nBONUS = 1\nLIB.price = lambda x: original(x) + BONUS")
    assert notebook.both("f(10)") == "11"
    notebook.run("BONUS = 2")
    assert notebook.both("f(10)") == "12"
    notebook.run("LIB.price = original")
    assert notebook.both("f(10)") == "10"


def test_an_executors_memo_does_not_outlive_the_value_that_it_came_from(notebook):
    notebook.write(STATEFUL)
    notebook.run("import LIB\n@task\ndef f(_):\n    return LIB.memoised()")
    assert notebook.value("set(~f.each(range(20)))") == "{1}"
    notebook.run("LIB.SCALE = 2")
    assert notebook.value("set(~f.each(range(20)))") == "{2}"


def test_a_run_keeps_its_version_while_the_file_is_saved_and_reloaded(notebook, tmp_path):
    notebook.write("def version():\n    return 'old'")
    notebook.run(f"""
        import LIB
        gate = Gate({str(tmp_path / "gate")!r})
        @task
        def held(_):
            gate.wait()
            return LIB.version()
        @task
        def f():
            return LIB.version()
        first = held.each(range(40)).delay()
    """)
    notebook.write("def version():\n    return 'new'")
    cell = notebook.run("second = f.delay()\nf.delay();")
    assert cell.stderr.count("\n") == 1
    assert f"importlib.reload({notebook.name})" in cell.stderr
    assert notebook.run("importlib.reload(LIB)\nthird = held.each(range(40)).delay()\ngate.open()").stderr == ""
    assert notebook.value("set(first.get()), second.get(), set(third.get())").count("old") == 2
    assert notebook.value("set(first.get()), set(third.get())") == "({'old'}, {'new'})"


def test_a_traceback_in_a_step_shows_the_version_that_ran(notebook):
    notebook.write("import inspect\ndef f():\n    return inspect.getsource(f)  # old")
    notebook.run("import LIB")
    notebook.write("import inspect\ndef f():\n    return inspect.getsource(f)  # new")
    assert "# old" in notebook.value("task(lambda: LIB.f()).delay().get()")


def test_a_modules_own_task_follows_reloads_and_assignments(notebook):
    source = "from nbtasks import task\nRATE = 1\n@task\ndef f(x):\n    return x * RATE"
    notebook.write(source)
    notebook.run("import LIB\nLIB.RATE = 3")
    assert notebook.both("LIB.f(2)") == "6"
    notebook.write(source + " + 1")
    assert notebook.both("LIB.f(2)") == "6"
    notebook.run("importlib.reload(LIB)")
    assert notebook.both("LIB.f(2)") == "3"


def test_a_package_with_one_part_reloaded(notebook):
    notebook.write("", "LIB/__init__.py")
    notebook.write("RATE = 1\ndef base():\n    return 10", "LIB/config.py")
    source = "from . import config\nfrom .config import RATE, base\ndef all():\n    return RATE, base(), config.base()"
    notebook.write(source, "LIB/prices.py")
    notebook.run("import LIB.prices\n@task\ndef f():\n    return LIB.prices.all()")
    assert notebook.both("f()") == "(1, 10, 10)"
    notebook.write("RATE = 2\ndef base():\n    return 20", "LIB/config.py")
    notebook.run("importlib.reload(LIB.config)")
    assert notebook.both("f()") == "(1, 10, 20)"
    notebook.run("importlib.reload(LIB.prices)")
    assert notebook.both("f()") == "(2, 20, 20)"


@pytest.mark.parametrize(
    "body",
    [
        "import LIB\n    return LIB.price(10)",
        "return importlib.import_module('LIB').price(10)",
        "return argument(10)",
    ],
)
def test_a_module_is_found_however_a_step_gets_to_it(notebook, body):
    notebook.write(SHOP)
    notebook.run(f"import LIB as module\nmodule.RATE = 2\n@task\ndef f(argument):\n    {body}")
    assert notebook.both("f(module.price)" if "argument" in body else "f(None)") == "20"


def test_what_a_step_sends_or_becomes_has_the_same_modules(notebook):
    notebook.write(SHOP)
    notebook.run(PRICE)
    notebook.run("""
        LIB.RATE = 2
        @task(bind=True)
        def becomes(self):
            return self.replace(f.s(10))
        @task
        def sends():
            return f.delay(10)
    """)
    assert notebook.value("becomes.delay().get(), sends.delay().get().get()") == "(20, 20)"


def test_a_steps_spawned_child_has_them_too(notebook):
    notebook.write(SHOP)
    notebook.run("""
        import LIB, multiprocessing
        LIB.RATE = 2
        @task
        def f():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(LIB.price, [10])
    """)
    assert notebook.value("f.delay().get()") == "[20]"


def test_what_a_module_makes_for_itself_stays_the_executors_own(notebook):
    notebook.write("""
        import os, sqlite3, threading
        LOCK = threading.Lock()
        _database = None
        def database():
            global _database
            if _database is None:
                print("connecting")
                _database = sqlite3.connect(":memory:")
            return _database
        def double(x):
            with LOCK:
                return database().execute("select 2 * ?", (x,)).fetchone()[0]
    """)
    notebook.run("import LIB\nLIB.double(1)\nrun = ended(task(lambda x: LIB.double(x)).each(range(30)).delay())")
    assert notebook.value("run.get() == list(range(0, 60, 2)), 1 <= run.output.count('connecting') <= 2") == (
        "(True, True)"
    )


def test_a_steps_assignment_to_a_module_does_not_reach_the_next(notebook):
    notebook.write(SHOP)
    notebook.run("import LIB\n@task\ndef f(x):\n    before, LIB.RATE = LIB.RATE, 99\n    return before")
    assert notebook.value("set(~f.each(range(30)))") == "{1}"


@pytest.mark.parametrize("value", ["threading.Lock()", "random.Random(0)"])
def test_what_cannot_be_sent_is_refused_by_name_and_only_where_it_is_reached(notebook, value):
    notebook.write(SHOP)
    notebook.run(f"{PRICE}\nimport random, threading\nLIB.tool = {value}")
    try:
        assert "LIB.tool" in notebook.refusal("f.delay(1)")
        assert notebook.value("task(lambda: 1).delay().get()") == "1"
    finally:
        notebook.run("del LIB.tool")


def test_a_credential_that_a_module_read_is_not_stored(new_notebook, tmp_path):
    notebook = new_notebook(API_TOKEN="sk-93jf8s7d6f5g4h3j", NBTASKS_HOME=str(tmp_path / "home"))
    notebook.write("import os\nTOKEN = os.environ['API_TOKEN']\ndef size():\n    return len(TOKEN)")
    notebook.run(START + "\nimport LIB\nf = task(lambda: LIB.size())")
    assert notebook.both("f()") == "19"
    stored = b"".join(path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file())
    assert b"def size" in stored
    assert b"sk-93jf8s7d6f5g4h3j" not in stored


def test_modules_that_were_imported_before_nbtasks_and_autoreload(new_notebook):
    notebook = new_notebook()
    notebook.write(STATEFUL)
    notebook.write("def f():\n    return 1 + len([])", "edited.py")
    notebook.run("import LIB, edited\nLIB.SCALE = 2\nLIB.WEIGHTS[0] = 7\nLIB.helper = lambda: 3\nLIB.config.level = 4")
    notebook.write("def f():\n    return 1 - len([])", "edited.py")
    notebook.run(START + "\nf = task(lambda: LIB.everything())")
    assert notebook.both("f()") == "(1, ['a'], [7.0, 1.0, 1.0], 1, 1, 4, 2, 3, None)"
    assert "importlib.reload(edited)" in notebook.refusal("task(lambda: edited.f()).delay()")

    notebook.run("%load_ext autoreload\n%autoreload 2")
    source = (
        "import math\nclass A:\n    def m(self):\n        return {0}\ndef f():\n    return math.floor({0}), A().m()\n"
    )
    notebook.write(source.format(1), "live.py")
    notebook.run("import live\ng = task(lambda: live.f())")
    for number, more in enumerate(["", "def added():\n    return 1\n", "CONSTANT = 1\n"], 2):
        notebook.write(source.format(number) + more, "live.py")
        assert notebook.run("run = g.delay()").stderr == ""
        assert notebook.value("run.get()") == f"({number}, {number})"


def connect(notebook, fleet):
    notebook.run(f"{START}\napp.conf.update({fleet.settings!r})")


def test_a_helper_beside_the_notebook_travels_to_a_fleet(new_notebook, make_fleet, tmp_path):
    fleet = make_fleet("redis", secret="a shared secret")
    notebook = new_notebook()
    (tmp_path / f"{notebook.name}.py").write_text("def price(x):\n    return 'an old copy'")
    fleet.worker(app=None)
    notebook.write(SHOP)
    notebook.write("def f():\n    return 'lazy'", "package/lazy.py")
    connect(notebook, fleet)
    notebook.run(PRICE + "\nLIB.RATE = 2\nimport decimal\ndecimal.getcontext().prec = 5")
    notebook.run("@task\ndef g():\n    from package import lazy\n    return lazy.f(), decimal.Decimal(1) / 3")
    assert notebook.both("f(10)") == "20"
    assert notebook.both("g()") == "('lazy', Decimal('0.33333'))"


@pytest.mark.parametrize("secret", ["a shared secret", None])
def test_a_workers_own_project_wins_and_the_step_is_marked(new_notebook, make_fleet, tmp_path, secret):
    fleet = make_fleet("redis", secret=secret)
    project = "from nbtasks import App\napp = App('shop')\n@app.task\ndef f():\n    return {!r}"
    (tmp_path / "shop.py").write_text(project.format("deployed"))
    fleet.worker(app="shop")
    notebook = new_notebook(**fleet.environment())
    notebook.write(project.format("deployed"), "shop.py")
    notebook.run("import shop\nrun = shop.f.delay()")
    assert notebook.value("run.get(60), run.output") == "('deployed', '')"
    notebook.write(project.format("edited"), "shop.py")
    notebook.run("importlib.reload(shop)\nrun = shop.f.delay()")
    assert notebook.value("run.get(60)") == "'deployed'"
    assert "its own shop, which differs" in notebook.value("run.output")


FAILS_ON_ZERO = "import LIB\n@task\ndef f(x):\n    return LIB.price(12 // x)\nrun = ended(f.each([1, 0]).delay())"


@pytest.mark.parametrize(
    ("change", "named"), [("LIB.RATE = 2", "'LIB.RATE'"), ("decimal.getcontext().prec = 9", "'decimal.prec'")]
)
def test_a_resume_does_not_mix_a_modules_data_or_a_setting(notebook, change, named):
    notebook.write(SHOP)
    notebook.run("import decimal\n" + FAILS_ON_ZERO)
    notebook.run(f"{change}\n@task\ndef f(x):\n    return LIB.price(12 // (x or 1))")
    try:
        assert named in notebook.refusal("run.resume()")
        assert notebook.value("run.resume(stale=True).get() == [f(1), f(0)]") == "True"
    finally:
        notebook.run("decimal.getcontext().prec = 28")


def test_a_resume_takes_a_fix_to_a_module_that_only_an_argument_uses(notebook):
    source = "class Share:\n    def of(self, x):\n        return {}"
    notebook.write(source.format("12 // x"))
    notebook.run("""
        import LIB, pandas as pd
        @task
        def f(x, share):
            return share.of(x)
        run = ended(f.each([1, 0], share=LIB.Share()).delay())
        pd.options.display.max_rows = 5
    """)
    notebook.write(source.format("12 // (x or 2)"))
    assert "1 kept step ran older code" in notebook.run("importlib.reload(LIB)\nrun.resume();").stdout
    assert notebook.value("run.get()") == "[12, 6]"


def test_a_modules_resource_is_built_again_only_for_a_global_that_it_reads(notebook):
    notebook.write("""
        import os
        from nbtasks import resource
        SIZE = OTHER = 1
        @resource
        def model():
            return SIZE, os.urandom(8)
    """)
    notebook.run("import LIB\nf = task(lambda _: LIB.model())\nbuilt = set(~f.each(range(9)))\nLIB.OTHER = 2")
    notebook.run("built |= set(~f.each(range(9)))\nLIB.OTHER = 3\nbuilt |= set(~f.each(range(9)))\nLIB.SIZE = 2")
    assert notebook.value("len(built) <= 2, {size for size, _ in ~f.each(range(9))}") == "(True, {2})"
