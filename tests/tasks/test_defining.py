import functools
import threading

import pytest

from nbtasks import App, Task, chord, group, shared_task
from nbtasks.exceptions import ConfigurationError, NotRegistered
from tests.support.tasks import add, identity, xsum


@shared_task
def from_a_library(x):
    return x + 1


def test_a_task_is_named_after_its_module_and_function(app):
    @app.task
    def report():
        """Its documentation."""

    assert report.name == f"{__name__}.report"
    assert app.tasks[report.name] is report
    assert report.__doc__ == "Its documentation."
    assert app.tasks[f"{__name__}.from_a_library"].app is app
    assert from_a_library.delay(1).get(60) == 2
    with pytest.raises(NotRegistered, match=r"Did you mean '.*\.report'"):
        app.send_task(f"{__name__}.reprot")


def test_settings_and_naming_made_after_the_decorator_apply():
    app = App("late", set_as_current=False)
    late, own = app.task(lambda: 1), app.task(max_retries=1, name="own")(lambda: 2)
    app.conf.task_max_retries = 9
    app.gen_task_name = lambda name, module: "renamed"
    app.finalize()
    assert (late.name, late.max_retries, own.name, own.max_retries) == ("renamed", 9, "own", 1)


def test_on_after_configure_is_called_once_with_the_app():
    app, called = App(set_as_current=False), []
    app.on_after_configure.connect(lambda sender, **details: called.append(sender))
    app.finalize()
    app.finalize()
    assert called == [app]


def test_defining_a_name_again_replaces_it_also_in_canvases_made_before(app):
    @app.task
    def version():
        return 1

    flow = version.s() | identity.s()

    @app.task
    def version():
        return 2

    assert ~flow == 2


def test_lambdas_and_tasks_from_one_factory_stay_different_tasks(app):
    def adder(n):
        return app.task(lambda x: x + n)

    tasks = [adder(1), adder(2), app.task(lambda x: x * 10), app.task(lambda x: x * 20)]
    tasks += [app.task(functools.partial(pow, 2)), app.task(functools.partial(pow, 3))]
    assert ~group(task.s(2) for task in tasks) == [3, 4, 20, 40, 4, 9]


@pytest.mark.parametrize(
    "source",
    [
        "a, b = task(Model(2).predict), task(Model(3).predict)",
        "a, b = task(Model(2)), task(Model(3))",
        "a = task(lambda x, n=2: x * n)\nb = task(lambda x, n=3: x * n)",
        "a, b = task(times(2)(same)), task(times(3)(same))",
        "a, b = task(Scale(2)), task(Scale(3))",
        "class U:\n @task\n def run(x): return 2\nclass W:\n @task\n def run(x): return 3\na, b = U.run, W.run",
        "made = []\nfor n in (2, 3):\n @task\n def f(x, n=n): return n\n made.append(f)\na, b = made",
    ],
)
def test_different_tasks_that_would_share_a_name_stay_different(app, source):
    cell = """
class Model:
    def __init__(self, n): self.n = n
    def predict(self, x): return self.n * x
    __call__ = predict
class Scale(Task):
    def __init__(self, n): self.n = n
    def run(self, x): return self.n * x
def same(x): return x
def times(n): return lambda function: wraps(function)(lambda x: n * function(x))
"""
    names = {"__name__": "__main__", "task": app.task, "Task": Task, "wraps": functools.wraps}
    exec(cell + source, names)
    assert ~group(names["a"].s(1), names["b"].s(1)) == [2, 3]


def test_an_edited_factory_leaves_its_earlier_tasks_as_they_were(app):
    cell = "def adder(n):\n    @app.task\n    def add_n(x):\n        return x + n\n    return add_n"
    tasks = []
    for n in (1, 2):
        exec(cell, names := {"__name__": "__main__", "app": app})
        tasks.append(names["adder"](n))
    assert ~group(task.s(0) for task in tasks) == [1, 2]


def test_base_classes_and_class_based_tasks(app):
    class Scaled(Task):
        abstract = True
        factor = 2
        max_retries = 7

        def __call__(self, *args):
            return self.factor * super().__call__(*args), self.request.id

    class Own(Scaled):
        name = "tests.own"

        def run(self, x):
            return x + self.max_retries

    @app.task(base=Scaled, factor=3)
    def based(x):
        return x

    runs = [based.delay(2), app.register_task(Own()).delay(1), app.task(Own).delay(2)]
    assert [run.get(60) for run in runs] == [(6, runs[0].id), (16, runs[1].id), (18, runs[2].id)]
    with pytest.raises(ConfigurationError, match="abstract"):
        app.register_task(Scaled)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda app: app.task(max_retrys=1)(print), "Did you mean 'max_retries'"),
        (lambda app: app.task(rate_limit="fast")(print), "'10/s'"),
        (lambda app: app.task("name"), "by keyword"),
        (lambda app: app.task(lambda: (yield)), "yields"),
        (lambda app: add.apply_async((1, 1), countdwon=1), "Did you mean 'countdown'"),
        (lambda app: add.apply_async((1, 1), priority=50), "from 0"),
        (lambda app: add.apply_async((1, 1), eta=5), "a datetime"),
    ],
)
def test_a_wrong_option_is_an_error_that_names_the_fix(app, make, message):
    with pytest.raises(ConfigurationError, match=message):
        make(app)


def test_the_request_describes_the_step(app):
    @app.task(bind=True)
    def about(self, *args, **kwargs):
        request = self.request
        names = "id", "args", "kwargs", "retries", "root_id", "parent_id", "delivery_info", "headers", "chain"
        return {name: getattr(request, name) for name in names}

    step = about.s(3, key=4).set(queue="q", priority=1, headers={"user": "a"})
    run = (add.s(1, 1) | step | identity.s() | group(identity.s())).delay()
    [told] = run.get(60)
    me = run.parent.parent
    assert [link["task"] for link in told.pop("chain")] == ["celery.group", "identity"]
    assert told == {
        **{"id": me.id, "args": (2, 3), "kwargs": {"key": 4}, "retries": 0, "headers": {"user": "a"}},
        **{"root_id": me.parent.id, "parent_id": me.parent.id},
        "delivery_info": {"queue": "q", "exchange": "q", "routing_key": "q", "priority": 1, "redelivered": False},
    }

    @app.task
    def sender():
        return about.delay()

    run = sender.delay()
    told = run.get(60).get(60)
    assert (told["root_id"], told["parent_id"]) == (run.id, run.id)


def test_nested_and_concurrent_calls_never_see_each_others_request(app):
    @app.task(bind=True)
    def nested(self, depth):
        inner = nested(depth - 1) if depth else []
        return [(self.request.args, self.request.id is None), *inner]

    assert nested.delay(2).get(60) == [((2,), False), ((1,), True), ((0,), True)]
    barrier, seen = threading.Barrier(4), {}

    @app.task(bind=True)
    def together(self, number):
        barrier.wait()
        seen[number] = self.request.args

    threads = [threading.Thread(target=together, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert seen == {number: (number,) for number in range(4)}
    assert together.request.id is None


def test_async_tasks_run_on_workers_and_eagerly_inside_a_running_loop(app):
    import asyncio

    @app.task(bind=True)
    async def later(self, x):
        await asyncio.sleep(0)
        return self.request.args[0] + x

    async def in_a_notebook():
        return later.apply((2,)).get(), await later(3)

    assert ~chord(later.each([1, 2]), xsum.s()) == 6
    assert asyncio.run(in_a_notebook()) == (4, 6)


def test_the_pytest_fixture_runs_any_apps_tasks_on_its_own_workers(nbtasks_app):
    import os

    project = App("project", broker="redis://127.0.0.1:1", set_as_current=False)
    run = project.task(os.getpid).delay()
    assert run.get(60) != os.getpid()
    assert nbtasks_app.runs() == [run]
