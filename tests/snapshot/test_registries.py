"""What cells and other modules register with a module's `singledispatch` function."""

import pytest

MODULE = """
    import functools, threading
    LOCK = threading.Lock()

    @functools.singledispatch
    def show(x):
        with LOCK:
            return "anything"

    @show.register
    def _(x: str):
        with LOCK:
            return "text"

    class Printer:
        @functools.singledispatchmethod
        def show(self, x):
            return "anything"

    def loudly(x):
        return "LOUD"
"""
TASK = "import LIB\nf = task(lambda x: LIB.show(x))"


@pytest.fixture
def lib(notebook):
    notebook.write(MODULE)
    notebook.run(TASK)
    assert notebook.both("f(1)") == "'anything'"
    return notebook


@pytest.mark.parametrize(
    ("registering", "argument", "expected"),
    [
        ("@LIB.show.register\ndef _(x: int | float): return 'number'", "1", "number"),
        ("LIB.show.register(str, lambda x: 'replaced')", "'a'", "replaced"),
        ("LIB.show.register(int, LIB.loudly)", "1", "LOUD"),
        ("import numbers\nLIB.show.register(numbers.Real, lambda x: 'real')", "1", "real"),
        ("class Row: pass\nLIB.show.register(Row, lambda x: 'row')", "Row()", "row"),
    ],
)
def test_a_cells_registration_is_seen_and_a_reload_takes_it_back(lib, registering, argument, expected):
    lib.run(registering)
    assert lib.both(f"f({argument})") == repr(expected)
    lib.run("importlib.reload(LIB)")
    assert lib.both(f"f({argument})") in ("'anything'", "'text'")


def test_one_is_seen_where_the_task_has_the_function_and_not_its_module(lib):
    lib.run("from LIB import show\nshow.register(int, lambda x: 'number')\ng = task(lambda x: show(x))")
    assert lib.both("g(1)") == "'number'"


def test_one_for_a_method_is_seen(lib):
    lib.run("LIB.Printer.show.register(int, lambda self, x: 'number')\ng = task(lambda x: LIB.Printer().show(x))")
    assert lib.both("g(1)") == "'number'"


def test_one_follows_the_cells_globals_and_a_class_that_is_defined_again(lib):
    for word in "first", "second":
        lib.run("class Row: pass\nLIB.show.register(Row, lambda x: WORD)\nWORD = 'none'")
        assert lib.both("f(Row())") == "'none'"
        lib.run(f"WORD = {word!r}")
        assert lib.both("f(Row())") == repr(word)


def test_a_cached_step_runs_again_for_one(lib):
    lib.run("g = task(lambda x: LIB.show(x), cache=True)")
    assert lib.both("g(1)") == "'anything'"
    lib.run("LIB.show.register(int, lambda x: 'number')")
    assert lib.both("g(1)") == "'number'"


def test_another_modules_registration_is_seen_though_the_task_never_names_that_module(lib):
    plugin = "import threading, LIB\nLOCK = threading.Lock()\n@LIB.show.register\ndef _(x: int): return LOCK.locked()"
    lib.write(plugin + "\n@LIB.show.register\ndef _(x: float): return 'float'", "LIB_plugin.py")
    lib.run("import LIB_plugin")
    assert (lib.both("f(1)"), lib.both("f(1.5)")) == ("False", "'float'")


def test_one_that_cannot_be_sent_is_refused_by_name(lib):
    lib.run("import threading\nlock = threading.Lock()\nLIB.show.register(int, lambda x: lock.locked())")
    assert lib.refusal("f.delay(1)").startswith("What was registered with LIB.show cannot be sent")


def test_one_from_before_nbtasks_was_imported_is_seen(new_notebook):
    notebook = new_notebook()
    notebook.write(MODULE)
    notebook.run("import LIB\nLIB.show.register(int, lambda x: 'number')")
    notebook.run("%load_ext nbtasks\n" + TASK)
    assert notebook.both("f(1)") == "'number'"


def test_a_resume_goes_on_with_the_same_ones_and_takes_a_fixed_one(lib):
    lib.run("@LIB.show.register\ndef number(x: int): return 12 // x\nrun = ended(f.each([1, 0]).delay())")
    assert lib.value("ended(run.resume()).failed()") == "True"
    lib.run("@LIB.show.register\ndef number(x: int): return 12 // (x or 2)")
    assert "1 kept step ran older code" in lib.run("run.resume();").stdout
    assert lib.value("run.get()") == "[12, 6]"
