"""In a notebook `name?` is the manual, so every public name has help with an example that works."""

import doctest
import functools
import importlib
import inspect
import re
import time

import pytest

import nbtasks
from nbtasks import App, exceptions, schedules, signals, utils
from nbtasks.control.control import Inspect
from nbtasks.core import current
from nbtasks.futures import Executor, Future
from nbtasks.results.handle import ResultGraph

INTEGRATIONS = ("celery", "dask", "dbapi", "transactions")
TASKS = """
@app.task
def add(x, y):
    return x + y

@app.task
def square(x):
    return x * x

@app.task
def total(numbers):
    return sum(numbers)

@app.task
def fail():
    raise ValueError("it failed")
"""


def function_of(member):
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return getattr(member, "__func__", member)


def is_ours(thing):
    return (inspect.isfunction(thing) or inspect.isclass(thing)) and thing.__module__.startswith("nbtasks")


def public_surface():
    """The classes and functions that a user is offered, and the classes among them that only nbtasks makes."""
    app = App("surface", set_as_current=False)
    task = app.task(abs)
    named = [getattr(nbtasks, name) for name in nbtasks.__all__]
    named += [value for value in vars(exceptions).values() if inspect.isclass(value)]
    for name in INTEGRATIONS:
        module = importlib.import_module(f"nbtasks.integrations.{name}")
        named += [getattr(module, name) for name in module.__all__]
    named += [getattr(module, name) for module in (schedules, utils) for name in module.__all__]
    named += [type(nbtasks.current_app), Executor, Future, Inspect, ResultGraph]
    given = [app.conf, app.router, app.tasks, app.control, app.schedule, task.request, signals.task_prerun]

    found = [thing for thing in named + [type(instance) for instance in given] if is_ours(thing)]
    offers = [(cls, dir(cls)) for cls in named if inspect.isclass(cls)]
    offers += [(type(instance), dir(instance)) for instance in given]
    for cls, names in offers:
        members = [function_of(inspect.getattr_static(cls, name, None)) for name in names if name[0] != "_"]
        found += filter(is_ours, members)
    return list(dict.fromkeys(found)), {Future, Inspect, *map(type, given)}


SURFACE, MADE_BY_NBTASKS = public_surface()


def label(thing):
    return f"{thing.__module__}:{thing.__qualname__}"


def parameters(thing):
    if thing in MADE_BY_NBTASKS:
        return []
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not is_ours(function):
        return []
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


@pytest.mark.parametrize("thing", SURFACE, ids=label)
def test_a_public_name_says_what_it_does_names_its_parameters_and_has_an_example(thing):
    assert thing.__doc__, "it has no docstring of its own"
    text, _, example = inspect.cleandoc(thing.__doc__).partition("\nExample:\n")
    summary, _, args = text.partition("\nArgs:\n")
    assert summary.strip()
    named = re.findall(r"^    \*{0,2}(\w+): \S", args, re.MULTILINE)
    assert [name for name in parameters(thing) if name not in named] == []
    lines = doctest.DocTestParser().get_examples(example)
    assert [line for line in lines if not line.options.get(doctest.SKIP)], "no line of an example runs"


def test_every_example_runs(make_app, tmp_path, monkeypatch):
    app = make_app("examples")
    names = {name: getattr(nbtasks, name) for name in nbtasks.__all__} | {"__name__": "__main__", "app": app}
    names |= {name: getattr(module, name) for module in (schedules, utils) for name in module.__all__}
    exec(TASKS, names)
    assert names["add"].delay(1, 2).get(60) == 3
    settings = dict(app.conf)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    began = time.monotonic()
    for number, thing in enumerate(SURFACE):
        folder = tmp_path / str(number)
        folder.mkdir()
        monkeypatch.chdir(folder)
        example = doctest.DocTestParser().get_doctest(thing.__doc__ or "", names, label(thing), None, 0)
        runner.run(example, out=report.append)
        for name in list(app.schedule):
            app.schedule.remove(name)
        if dict(app.conf) != settings:
            app.conf.update(settings)
        if current.latest_app is not app:
            current.latest_app.close()
            app.set_current()
    assert not report, "".join(report)
    assert time.monotonic() - began < 20
