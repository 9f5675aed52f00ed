"""Objects for which a plain copy would be silently wrong."""

import pytest


def test_all_executors_go_through_a_set_in_one_order(notebook, tmp_path):
    notebook.run(f"""
        import os, pathlib, time
        @task
        def order(_):
            folder = pathlib.Path({str(tmp_path)!r})
            (folder / str(os.getpid())).touch()
            while len(list(folder.iterdir())) < 2:
                time.sleep(0.01)
            return os.getpid(), tuple({{f"name{{n}}" for n in range(30)}})
    """)
    assert notebook.value("[len(set(column)) for column in zip(*~order.each(range(2)))]") == "[2, 1]"


def test_writes_to_a_mapped_array_reach_its_file(notebook):
    notebook.run("""
        import numpy as np
        out = np.memmap("out.dat", "f8", "w+", offset=16, shape=(4, 3))
        @task
        def fill(array, row):
            array[row] = row + 1
            array.flush()
        @task
        def fill_view(view):
            view[:] = 9
            return view
        ~group(fill.s(out, row) for row in range(3))
        returned = ~fill_view.s(np.asarray(out)[3, ::-2])
        returned[:] = 0
    """)
    assert notebook.value("np.fromfile('out.dat')[2:].tolist()") == repr(
        [1.0] * 3 + [2.0] * 3 + [3.0] * 3 + [9.0, 0.0, 9.0]
    )


def test_on_a_fleet_such_a_write_fails(new_notebook, make_fleet):
    fleet = make_fleet("redis", secret="a shared secret")
    fleet.worker(app=None)
    notebook = new_notebook(**fleet.environment())
    notebook.run("%load_ext nbtasks\nimport numpy as np\nout = np.memmap('out.dat', 'f8', 'w+', shape=3)")
    assert notebook.value("~task(lambda array: float(array.sum())).s(out)") == "0.0"
    assert "read-only" in notebook.refusal("~task(lambda array: array.fill(1)).s(out)")


@pytest.mark.parametrize(
    "definition",
    [
        "UNSET = object()",
        "class Unset:\n    pass\nUNSET = Unset()",
        "from LIB import PLAIN as UNSET",
        "from LIB import OF_A_CLASS as UNSET",
    ],
)
def test_a_sentinel_is_itself(notebook, definition):
    notebook.write("PLAIN = object()\nclass Marker:\n    pass\nOF_A_CLASS = Marker()")
    notebook.run(definition + "\nsame = task(lambda x: x)\n@task\ndef is_unset(x=UNSET):\n    return x is UNSET")
    assert notebook.both("is_unset(UNSET)") == "True"
    assert notebook.both("is_unset(object())") == "False"
    assert notebook.value("~(same.s(UNSET) | is_unset.s()), ~same.s([UNSET]) == [UNSET]") == "(True, True)"


@pytest.mark.parametrize("setting", ["global db\n    db = 1", "db['x'] = 1", "db.update(x=1)", "connect()"])
def test_a_global_that_a_receiver_sets_is_refused_by_name(notebook, setting):
    notebook.run(
        "from nbtasks import signals\ndb = {}\nf = task(lambda: db)\n~f.s()\ndef connect():\n    global db\n    db = 1"
    )
    notebook.run(f"@signals.worker_process_init.connect\ndef prepare(**_):\n    {setting}")
    try:
        refusal = notebook.refusal("f.delay()")
    finally:
        notebook.run("signals.worker_process_init.disconnect(prepare)")
    assert "'db'" in refusal
    assert "@resource" in refusal


def test_loguru_logs_to_the_steps_output(notebook):
    pytest.importorskip("loguru")
    notebook.run("""
        from loguru import logger
        bound = logger.bind(part=1)
        @task
        def f():
            logger.info("first line")
            bound.info("second line")
        run = ended(f.delay())
    """)
    assert notebook.value("'first line' in run.output, 'second line' in run.output") == "(True, True)"


@pytest.mark.parametrize("load", ["pickle.load(open('point.pkl', 'rb'))", "pd.read_pickle('point.pkl')", "LIB.read()"])
def test_a_step_loads_a_pickle_of_a_cells_class(notebook, load):
    notebook.write("import pickle\ndef read():\n    return pickle.load(open('point.pkl', 'rb'))")
    notebook.run(f"""
        import pickle, LIB, pandas as pd
        SCALE = 2
        def negate(x):
            return -x
        class Point:
            def __init__(self, x):
                self.x, self.rule = x, negate
            def scaled(self):
                return self.rule(self.x * SCALE)
        with open("point.pkl", "wb") as file:
            pickle.dump(Point(3), file)
        @task
        def f():
            return {load}.scaled()
    """)
    assert notebook.both("f()") == "-6"
    notebook.run("SCALE = 3")
    assert notebook.both("f()") == "-9"


@pytest.mark.parametrize(
    "use", ["len(frame.query('x > @limit'))", "eval('3 - limit')", "3 - globals().get('limit', 0)"]
)
def test_a_global_that_is_named_in_a_string_travels(notebook, use):
    notebook.run(f"import pandas as pd\nframe = pd.DataFrame({{'x': [1, 2, 3]}})\nlimit = 1\nf = task(lambda: {use})")
    assert notebook.both("f()") == "2"
    notebook.run("limit = 2")
    assert notebook.both("f()") == "1"
