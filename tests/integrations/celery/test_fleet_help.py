"""The examples in the bridge's help, run against a real fleet with the lines that they skip elsewhere."""

import doctest

import pytest
from celery import Celery

from nbtasks.integrations.celery import CeleryFleet, errors, fleet, tasks, watching, workers
from tests.support import eventually
from tests.support.tasks import add

EXAMPLES = [
    example
    for module in (errors, fleet, tasks, watching, workers)
    for example in doctest.DocTestFinder().find(module)
    if example.examples
]


@pytest.fixture(scope="module")
def names(shared_app, redis_fleet):
    @shared_app.task
    def square(x):
        return x * x

    known = set(shared_app.tasks)
    with Celery(set_as_current=False, **redis_fleet) as sender:
        theirs = sender.send_task("add", (1, 2))
        eventually(theirs.ready)
    yield {
        "app": shared_app,
        "add": add,
        "square": square,
        "BROKER": redis_fleet["broker"],
        "BACKEND": redis_fleet["backend"],
        "celery_id": theirs.id,
    }
    for name in set(shared_app.tasks) - known:
        shared_app.tasks.unregister(name)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name.rpartition("celery.")[2])
def test_an_example_gives_what_it_shows(app, names, example):
    example.globs = dict(names)
    for line in example.examples:
        line.options.pop(doctest.SKIP, None)
    assert not doctest.DocTestRunner(verbose=False).run(example).failed


def test_completion_shows_only_public_names(app, redis_fleet):
    with CeleryFleet(app, **redis_fleet) as attached:
        public = [name for name in dir(attached) if not name.startswith("_")]
        assert public == ["AsyncResult", "close", "table", "task", "workers"]
        assert not {"reserved_queue", "watches"} & set(dir(attached.task("add")))
