"""The cache goes by the same snapshot as the step."""

import pytest

WHY = "(run := f.delay()).get(), run.why().hit"


@pytest.mark.parametrize(
    ("body", "change", "named"),
    [
        ("LIB.RATE", "LIB.RATE = 2", "RATE"),
        ("str(decimal.Decimal(1) / 3)", "decimal.getcontext().prec = 5", "a setting of decimal"),
        ("pd.Series([0.125]).to_string()", "pd.options.display.precision = 1", "a setting of pandas"),
        ("len(pd.DataFrame({'x': [1, 2]}).query('x > @limit'))", "limit = 1", "limit"),
    ],
)
def test_a_change_that_a_step_sees_is_a_miss(notebook, body, change, named):
    notebook.write("RATE = 1")
    notebook.run(f"import LIB, decimal, pandas as pd\nlimit = 0\n@task(cache=True)\ndef f():\n    return {body}")
    before = notebook.both("f()")
    assert notebook.value(WHY) == f"({before}, True)"
    notebook.run(change)
    assert notebook.value(WHY) == f"({notebook.value('f()')}, False)"
    assert named in notebook.value("run.why().reason")


def test_how_pictures_look_and_an_edit_that_is_not_reloaded_are_no_miss(notebook):
    notebook.write("RATE = 1")
    notebook.run("import LIB\n@task(cache=True)\ndef f():\n    return LIB.RATE\n~f.s()")
    notebook.write("RATE = 2")
    notebook.run("import matplotlib.pyplot as plt\nplt.style.use('ggplot')")
    assert notebook.value(WHY) == "(1, True)"


def test_the_seed_counts_for_a_step_that_draws(notebook):
    notebook.run("""
        import random
        @task(cache=True)
        def draws():
            return random.random()
        @task(cache=True)
        def f():
            return "the same"
        def drawn(seed):
            random.seed(seed)
            run = draws.delay()
            return run.get(), run.why().hit
        first, again, other = drawn(1), drawn(1), drawn(2)
        ~f.s()
    """)
    assert notebook.value("again == (first[0], True), other[0] != first[0]") == "(True, True)"
    assert notebook.value(WHY) == "('the same', True)"
