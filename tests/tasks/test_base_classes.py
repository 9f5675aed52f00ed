import uuid

import pytest

from nbtasks import Task

NAMES = ("state", "home", "cache", "function", "memo", "parameters")


class OnTheClass(Task):
    state = home = cache = function = memo = parameters = {"region": "eu"}  # noqa: RUF012


class OnTheInstance(Task):
    def __init__(self):
        for name in NAMES:
            setattr(self, name, {"region": "eu"})


@pytest.mark.parametrize("base", [OnTheClass, OnTheInstance])
@pytest.mark.parametrize("options", [{}, {"cache": True}])
def test_a_base_class_keeps_its_own_attributes_and_only_the_option_turns_caching_on(make_app, base, options):
    @make_app(worker_concurrency=1).task(base=base, bind=True, **options)
    def look(self):
        return [getattr(self, name) for name in NAMES], uuid.uuid4()

    seen, first = look.delay().get(60)
    _, second = look.delay().get(60)
    assert seen == look()[0] == [{"region": "eu"}] * len(NAMES)
    assert (first == second) is bool(options)


def test_cache_true_on_a_base_class_turns_caching_on(app):
    class Cached(Task):
        cache = True

    @app.task(base=Cached)
    def draw():
        return uuid.uuid4()

    assert draw.delay().get(60) == draw.delay().get(60)


def test_a_time_on_a_base_class_may_have_units(app):
    class Limited(Task):
        time_limit = "1h"

    @app.task(base=Limited, bind=True)
    def limit(self):
        return self.time_limit

    assert limit.time_limit == limit.delay().get(60) == 3600
