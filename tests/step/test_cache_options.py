import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest

from nbtasks import signals
from nbtasks.codec.values import ENCRYPTED
from nbtasks.exceptions import ConfigurationError
from nbtasks.step.caching import cache_space
from nbtasks.store.records import FILES, WHY
from tests.support import eventually, in_cell
from tests.support.files import put
from tests.support.kernels import Kernel


def why(task, *args, **kwargs):
    run = task.delay(*args, **kwargs)
    run.get(60)
    return run.why()


def test_why_names_what_changed(cell, monkeypatch):
    source = "import os\nRATE = 1\ndef helper(x): return x + 0\ndef f(x): return helper(x) * RATE, os.getenv('STAGE')"
    monkeypatch.setenv("STAGE", "dev")
    assert why(cell(source), 1).reason == "It ran: the cache has no result for it."
    assert "It hit the cache" in why(cell(source), 1)
    assert why(cell(source), 2).reason == "It ran: the argument x changed."
    assert why(cell(source := source.replace("= 1", "= 2")), 2).reason == "It ran: the global RATE changed."
    assert why(cell(source := source.replace("+ 0", "+ 1")), 2).reason == "It ran: the code of helper changed."
    monkeypatch.setenv("STAGE", "prod")
    assert why(cell(source), 2).reason == "It ran: the environment variable STAGE changed."


def test_why_says_what_was_watched_and_masks_credentials(cell, monkeypatch):
    monkeypatch.setenv("API_TOKEN", token := "a8Fk29sLq0zXw7Rt")
    put(f"{token}.txt", 1)
    task = cell("def f(name): open('out.txt', 'w').write(open(name).read())")
    assert why(task, f"{token}.txt").watched == "‹$API_TOKEN›.txt (read or named); out.txt (written)"


def test_why_speaks_for_groups_and_for_steps_that_are_not_cached(app, cell):
    task = cell("def f(x): return 1")
    why(task, 1)
    run = task.each([1, 2, 3]).delay()
    run.get(60)
    assert str(run.why()) == "1 of 3 cached steps hit.\n2 × It ran: the argument x changed."
    assert "cache=True" in why(app.task(abs), 1)

    class Opaque:
        def __reduce__(self):
            return threading.Lock, ()

    assert "the argument x cannot be compared" in why(task, Opaque())


def test_ignored_arguments_are_left_out_of_the_key(cell):
    task = cell("def f(x, verbose=False, **more): return x", cache_ignore=["verbose", "colour"])
    calls = [{}, {"verbose": True, "colour": "red"}, {"size": 1}]
    assert [why(task, 1, **kwargs).hit for kwargs in calls] == [False, True, False]


def test_a_result_is_reused_only_up_to_its_age(cell):
    source = "def f(): return 1"
    assert [why(cell(source, cache=age)).hit for age in ("1d", timedelta(hours=1))] == [False, True]
    brief = cell(source, cache="200ms")
    assert eventually(lambda: "older than 0.2 s" in why(brief))  # hits do not make it younger


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "soon"}, "such as '1d'"),
        ({"cache": -1}, "such as '1d'"),
        ({"inputs": 3}, "a path or a pattern"),
        ({"inputs": ["a", None]}, "a path or a pattern"),
        ({"cache_ignore": [1]}, "parameters' names"),
        ({"cache_ignore": ["verbos"]}, "Did you mean 'verbose'"),
    ],
)
def test_a_bad_option_is_refused(cell, options, message):
    with pytest.raises(ConfigurationError, match=message):
        cell("def f(verbose): pass", **options)


def test_an_inputs_function_that_does_not_fit_fails_the_step(cell):
    with pytest.raises(ConfigurationError, match="has to take the task's arguments"):
        why(cell("def f(x): pass", inputs=lambda: []), 1)


def test_an_edited_worker_process_init_receiver_is_a_miss(make_app, folder, monkeypatch):
    app = make_app(worker_concurrency=1)
    source = """
import decimal
from nbtasks import signals
@signals.worker_process_init.connect
def set_up(**details):
    decimal.MODE = {}
@task(cache=True)
def mode():
    return decimal.MODE
"""
    results = []
    for version in (1, 1, 2):
        main = in_cell(app, source.format(version), monkeypatch)
        try:
            run = main.mode.delay()
            results.append((run.get(60), run.why().hit))
        finally:
            signals.worker_process_init.disconnect(main.set_up)
    assert results == [(1, False), (1, True), (2, False)]
    assert "worker_process_init receiver changed" in run.why()


def test_cache_clear_leaves_another_notebooks_entries(cell, monkeypatch):
    task = cell("def f(): return 1")

    def in_notebook(name):
        monkeypatch.setattr(sys.modules["__main__"], "__session__", f"/{name}.ipynb", raising=False)
        return task

    assert [why(in_notebook(name)).hit for name in "abab"] == [False, False, True, True]
    in_notebook("a").cache_clear()
    assert [why(in_notebook(name)).hit for name in "ab"] == [False, True]


def test_entries_of_format_1_and_damaged_ones_are_not_trusted(app, cell):
    task, store = cell("def f(): return 1"), app._engine.connection.store
    why(task)
    space = cache_space(task.name, None)
    assert space != f"cache:{task.name}"
    for key in store.entries(space):
        store.put_entry(space, key, b"m[[1.0, {}, {}, []], 2]\nj7")
    assert (task.delay().get(60), why(task).hit) == (1, True)


COMPILED = {
    "torch": """
import torch
torch.manual_seed(0)
MODEL, WEIGHTS = torch.nn.Linear(2, 1), torch.full((2,), {}.0, dtype=torch.bfloat16)
GIVEN = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(4)[1:3]
def compute(given):
    return MODEL(given[0](given[1] * WEIGHTS.float())).item()
""",
    "numba": """
import numba
@numba.njit
def inner(x):
    return x + {}
@numba.njit
def outer(x):
    return inner(x)
@numba.vectorize
def each(x):
    return x
GIVEN = outer
def compute(given):
    return given(1) + outer(1.0) + each(1)
""",
}
USING = """
cached = task(compute, cache=True, name="cached")
plain = task(compute, name="plain")
@task
def last(value):
    assert READY
    return value
"""


@pytest.mark.parametrize("library", COMPILED)
def test_unchanged_tensors_and_compiled_functions_hit_and_resume_after_a_restart(
    make_app, folder, monkeypatch, library
):
    pytest.importorskip(library)

    def start(app, version, ready):
        return in_cell(app, f"READY = {ready}{COMPILED[library].format(version)}{USING}", monkeypatch)

    with make_app(worker_concurrency=1) as app:
        main = start(app, 1, ready=False)
        assert [why(main.cached, main.GIVEN).hit for _ in range(2)] == [False, True]
        failed = (main.plain.s(main.GIVEN) | main.last.s()).delay()
        assert isinstance(failed.get(60, propagate=False), AssertionError)
    with make_app(worker_concurrency=1) as app:
        main = start(app, 1, ready=True)
        expected = main.compute(main.GIVEN)
        assert why(main.cached, main.GIVEN).hit
        assert app.AsyncResult(failed.id).resume().get(60) == pytest.approx(expected)
        main = start(app, 2, ready=True)
        assert not why(main.cached, main.GIVEN).hit


def test_what_the_cache_stores_in_redis_is_encrypted(make_fleet, folder):
    fleet = make_fleet("redis", secret="a secret that is long enough to be one")
    fleet.worker(cwd=folder)
    app = fleet.app()
    put(path := folder / "payroll.txt", 1)
    task = app.task(lambda path: Path(path).read_text(), name="read", cache=True)
    first = task.delay(str(path))
    assert first.get(60) == "1"
    assert "payroll.txt" in why(task, str(path))
    store = app._engine.connection.store
    notes = [note.data for note in store.notes(first._reference.place.run, [0]) if note.kind in (WHY, FILES)]
    stored = [*notes, *store.entries(cache_space("read", None)).values()]
    assert len(notes) == 2
    assert {data[:1] for data in stored} == {ENCRYPTED}


@pytest.mark.parametrize("library", COMPILED)
def test_unchanged_tensors_and_compiled_functions_hit_and_resume_in_a_restarted_kernel(folder, library):
    pytest.importorskip(library)
    source = "from nbtasks import App\napp = App('compiled', worker_concurrency=1)\ntask = app.task\n"
    source += COMPILED[library].format(1) + USING
    with Kernel(folder) as kernel:
        kernel.run(f"{source}READY = False\ncached.delay(GIVEN).get(60)")
        kernel.run("failed = (plain.s(GIVEN) | last.s()).delay()\nfailed.get(60, propagate=False)")
        failed = kernel.value("failed.id")
        kernel.restart()
        kernel.run(f"{source}READY = True\nagain = cached.delay(GIVEN)\nagain.get(60)")
        assert kernel.value("again.why().hit") == "True"
        assert kernel.value(f"bool(app.AsyncResult({failed}).resume().get(60) == again.get())") == "True"
