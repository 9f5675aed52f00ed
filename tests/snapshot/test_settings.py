"""Libraries' settings and seeds go with a step, and nothing goes on from one step to the next."""

import pytest

# The imports, a change, its undoing, and an expression that shows it.
SETTINGS = {
    "decimal": (
        "import decimal",
        "decimal.getcontext().prec = 50",
        "decimal.getcontext().prec = 28",
        "str(decimal.Decimal(1) / 3)",
    ),
    "decimal traps": (
        "import decimal",
        "decimal.getcontext().traps[decimal.Inexact] = True",
        "decimal.getcontext().traps[decimal.Inexact] = False",
        "decimal.getcontext().traps[decimal.Inexact]",
    ),
    "recursion": (
        "import sys",
        "sys.setrecursionlimit(7000)",
        "sys.setrecursionlimit(3000)",
        "sys.getrecursionlimit() > 6000",
    ),
    "warnings": (
        "import warnings\ndef warns():\n    try:\n        warnings.warn('x', UserWarning)\n"
        "    except UserWarning:\n        return 'raised'",
        "warnings.simplefilter('error', UserWarning)",
        "warnings.filters.remove(('error', None, UserWarning, None, 0))",
        "warns()",
    ),
    "calendar": (
        "import calendar",
        "calendar.setfirstweekday(6)",
        "calendar.setfirstweekday(0)",
        "calendar.weekheader(2)",
    ),
    "csv": ("import csv", "csv.field_size_limit(10**6)", "csv.field_size_limit(131072)", "csv.field_size_limit()"),
    "locale": (
        "import locale",
        "locale.setlocale(locale.LC_TIME, 'C.UTF-8')",
        "locale.setlocale(locale.LC_TIME, 'C')",
        "locale.setlocale(locale.LC_TIME)",
    ),
    "environment": ("import os", "os.environ['MODE'] = 'x'", "del os.environ['MODE']", "os.environ.get('MODE')"),
    "time zone": (
        "import os, time\nZONE = os.environ.get('TZ', 'UTC')",
        "os.environ['TZ'] = 'XYZ-5'; time.tzset()",
        "os.environ['TZ'] = ZONE; time.tzset()",
        "time.localtime(0).tm_hour",
    ),
    "folder": ("import os\nHERE = os.getcwd()", "os.chdir('..')", "os.chdir(HERE)", "os.getcwd()"),
    "numpy errors": ("import numpy as np", "np.seterr(divide='raise')", "np.seterr(divide='warn')", "np.geterr()"),
    "numpy printing": (
        "import numpy as np",
        "np.set_printoptions(formatter={'float': lambda x: 'f'}, linewidth=9)",
        "np.set_printoptions(linewidth=75)",
        "str(np.ones(9))",
    ),
    "pandas": (
        "import pandas as pd",
        "pd.options.display.float_format = '{:.1f}!'.format",
        "pd.reset_option('display.float_format')",
        "pd.Series([1.25]).to_string()",
    ),
    "sklearn": (
        "import sklearn\nfrom sklearn.preprocessing import StandardScaler",
        "sklearn.set_config(transform_output='pandas')",
        "sklearn.set_config(transform_output='default')",
        "type(StandardScaler().fit_transform([[1.0], [2.0]])).__name__",
    ),
    "matplotlib": (
        "import matplotlib.pyplot as plt",
        "plt.style.use('ggplot')",
        "plt.style.use('default')",
        "str(plt.rcParams['axes.prop_cycle']), plt.rcParams['axes.facecolor']",
    ),
    "polars": (
        "import polars as pl",
        "pl.Config.set_float_precision(1); pl.Config.set_tbl_hide_dataframe_shape(True)",
        "pl.Config.restore_defaults()",
        "str(pl.DataFrame({'a': [1.234]}))",
    ),
    "torch": (
        "import torch",
        "torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False)",
        "torch.set_default_dtype(torch.float32); torch.set_grad_enabled(True)",
        "str(torch.ones(1).dtype), torch.is_grad_enabled()",
    ),
}


def test_a_setting_imports_nothing_that_the_step_does_not(notebook):
    notebook.run("import sys, pandas as pd\npd.options.display.max_rows = 3")
    assert notebook.value("task(lambda: 'pandas' in sys.modules).delay().get()") == "False"
    notebook.run("@task\ndef f():\n    import pandas\n    return pandas.options.display.max_rows")
    assert notebook.both("f()") == "3"
    notebook.run("pd.reset_option('display.max_rows')")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_goes_with_a_step_and_not_from_one_step_to_the_next(notebook, name):
    if name in ("polars", "torch"):
        pytest.importorskip(name)
    imports, change, undo, shown = SETTINGS[name]
    notebook.run(f"{imports}\n@task\ndef f():\n    return {shown}")
    notebook.run(f"@task\ndef spoil(_):\n    before = {shown}\n    {change}\n    return repr(before)")
    default = notebook.both("f()")
    assert notebook.value("set(~spoil.each(range(6)))") == repr({default})
    notebook.run(change)
    try:
        assert notebook.both("f()") != default
    finally:
        notebook.run(undo)
    assert notebook.both("f()") == default


GENERATORS = {
    "random": ("import random", "random.seed(0)", "random.random()"),
    "numpy": ("import numpy as np", "np.random.seed(0)", "np.random.rand()"),
    "torch": ("import torch", "torch.manual_seed(0)", "torch.rand(1, dtype=torch.float64).item()"),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_seeded_run_repeats_and_no_two_steps_draw_the_same(notebook, name):
    pytest.importorskip(name)
    imports, seed, draw = GENERATORS[name]
    notebook.run(f"""
        {imports}
        @task
        def draw(_):
            return {draw}
        @task
        def seeds_itself(_):
            {seed}
        @task(bind=True)
        def grows(self, _):
            return self.replace(draw.each(range(2)))
        def experiment():
            {seed}
            grown = [number for pair in ~grows.each(range(5)) for number in pair]
            return ~draw.each(range(20)) + ~draw.each(range(20)) + grown, [{draw} for _ in range(700)]
    """)
    notebook.run("~seeds_itself.each(range(6));")
    assert (
        notebook.value("len({n for _ in range(3) for n in ~group(seeds_itself.s(0) | draw.s() for _ in range(4))})")
        == "12"
    )
    notebook.run(f"first, second = experiment(), experiment()\n{seed}\nundisturbed = [{draw} for _ in range(700)]")
    assert notebook.value("first == second, len(set(first[0])), first[1] == undisturbed") == "(True, 50, True)"


def test_a_seed_from_before_nbtasks_was_loaded_counts(new_notebook):
    def drawn():
        notebook = new_notebook()
        notebook.run("import random, numpy\nrandom.seed(1)\nnumpy.random.seed(1)\n%load_ext nbtasks")
        notebook.run("@task\ndef draw():\n    import numpy, random\n    return random.random(), numpy.random.rand()")
        return notebook.value("draw.delay().get()")

    assert drawn() == drawn()


def test_what_a_receiver_a_resource_or_an_import_sets_lasts(new_notebook):
    notebook = new_notebook()
    notebook.write("import os\nos.environ['BY_IMPORT'] = 'yes'")
    notebook.run("""
        %load_ext nbtasks
        import decimal, os
        from nbtasks import signals
        @signals.worker_process_init.connect
        def prepare(**_):
            decimal.getcontext().prec = 7
            os.environ["BY_RECEIVER"] = "yes"
        @resource
        def tool():
            os.environ["BY_RESOURCE"] = "yes"
        @task
        def f(_):
            import LIB
            tool()
            return decimal.getcontext().prec, *(os.environ.get("BY_" + by) for by in ("RECEIVER", "RESOURCE", "IMPORT"))
    """)
    assert notebook.value("set(~f.each(range(20)))") == "{(7, 'yes', 'yes', 'yes')}"
