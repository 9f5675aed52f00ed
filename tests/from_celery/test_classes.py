"""Base classes: the app's own, and what they override."""

import asyncio
import contextvars
import sys
import textwrap
import uuid
from unittest import mock

import pytest

from nbtasks import Task, group, shared_task, signature
from nbtasks.exceptions import ConfigurationError, Retry, SoftTimeLimitExceeded, TimeLimitExceeded
from nbtasks.tasks import registry
from tests.support import run_script

place = contextvars.ContextVar("place", default="outside")


def where():
    return place.get()


def enter(name):
    return place.set(name)


def leave(token):
    place.reset(token)


class InContext(Task):
    region = "eu"

    def __call__(self, *args, **kwargs):
        token = enter("inside")
        try:
            return [self.run(*args, **kwargs), "wrapped"]
        finally:
            leave(token)


@pytest.fixture(autouse=True)
def no_shared_task_stays(monkeypatch, shared_app):
    shared_app.tasks.finalize()
    seen = shared_app.tasks._shared_seen
    monkeypatch.setattr(registry, "_shared", registry._shared[:])
    yield
    shared_app.tasks._shared_seen = seen


def test_a_shared_task_has_the_base_class_of_each_app(make_app):
    @shared_task(bind=True)
    def look(self):
        return where()

    with_base = make_app(task_cls=InContext, worker_concurrency=1)
    assert look() == look.apply().get() == look.delay().get(60) == ["inside", "wrapped"]
    assert look.region == "eu"
    with mock.patch.object(look, "region", "us"):
        assert with_base.tasks[look.name].region == "us"
    assert look.region == "eu"

    make_app("plain")
    assert look() == look.apply().get() == "outside"
    assert not hasattr(look, "region")


def test_a_base_class_that_a_factory_sets_later_reaches_tasks_that_name_none(make_app):
    app = make_app()
    early, own = app.task(where), app.task(where, base=Task, name="own")
    app.Task = InContext
    assert (early(), early.apply().get(), own()) == (["inside", "wrapped"], ["inside", "wrapped"], "outside")


FLASK_PROJECT = """
    from flask import Flask, current_app
    from nbtasks import App, Task, shared_task

    def create_app():
        site = Flask("shop")
        site.config["CURRENCY"] = "EUR"
        {extra}

        class FlaskTask(Task):
            def __call__(self, *args, **kwargs):
                with site.app_context():
                    return self.run(*args, **kwargs)

        App(site.name, task_cls=FlaskTask, worker_concurrency=1).set_default()
        return site

    @shared_task
    def currency():
        return current_app.config["CURRENCY"]

    @shared_task(bind=True)
    async def hand_over(self):
        assert current_app.config["CURRENCY"]
        return self.replace(currency.s())
"""


def flask_project(folder, last_line="", extra=""):
    (folder / "shop.py").write_text(textwrap.dedent(FLASK_PROJECT).format(extra=extra) + last_line)


def test_flasks_app_context_reaches_shared_tasks_on_local_workers(tmp_path):
    flask_project(tmp_path, "site = create_app()", extra="site.lock = __import__('threading').Lock()")
    done = run_script(tmp_path, "import shop; print(shop.currency.delay().get(60), shop.hand_over.delay().get(60))")
    assert done.stdout == "EUR EUR\n", done.stderr


def test_a_task_never_runs_without_a_base_class_that_could_not_be_sent(tmp_path):
    flask_project(tmp_path, extra="site.lock = __import__('threading').Lock()")
    done = run_script(tmp_path, "import shop; shop.create_app(); shop.currency.delay().get(60)")
    assert "FlaskTask, which cannot be sent to local workers" in done.stderr


def test_a_base_class_from_a_script_reaches_a_modules_tasks(tmp_path):
    (tmp_path / "library.py").write_text(
        "from nbtasks import App, shared_task\napp = App('shop', worker_concurrency=1)\n"
        "@shared_task\ndef one(): return 1\n@app.task\ndef two(): return 2\n"
    )
    script = """
        import library
        class Negated(library.app.Task):
            def __call__(self):
                return -self.run()
        library.app.Task = Negated
        print(library.one.delay().get(60), library.two.delay().get(60))
    """
    done = run_script(tmp_path, textwrap.dedent(script))
    assert done.stdout == "-1 -2\n", done.stderr


@pytest.mark.parametrize("cache", [False, True])
def test_an_overridden_call_is_around_the_whole_function(define, cache):
    @define(base=InContext, cache=cache)
    def look(self, unique):
        return where()

    call = look.s(str(uuid.uuid4()))
    assert call.delay().get(60) == call.delay().get(60) == ["inside", "wrapped"]


class RunsItsOwnLoop(Task):
    def __call__(self, *args, **kwargs):
        return [self.finish(self.run(*args, **kwargs)), "wrapped"]

    def finish(self, coroutine):
        return asyncio.run(coroutine)


class Awaits(Task):
    async def __call__(self, *args, **kwargs):
        return [await self.run(*args, **kwargs), "wrapped"]


@pytest.mark.parametrize(("base", "seen"), [(InContext, "inside"), (RunsItsOwnLoop, "outside"), (Awaits, "outside")])
def test_an_async_task_runs_under_any_kind_of_call(either, base, seen):
    @either.task(base=base)
    async def look():
        await asyncio.sleep(0)
        return where()

    class Look(base):
        async def run(self):
            return where()

    assert ~look.s() == ~either.register_task(Look).s() == [seen, "wrapped"]


def test_an_eager_async_task_is_inside_its_call_while_a_cells_loop_runs(app):
    @app.task(base=InContext)
    async def look():
        return where()

    async def cell():
        return look.apply().get()

    assert asyncio.run(cell()) == ["inside", "wrapped"]


def test_async_steps_under_a_plain_call_still_share_a_loop_and_keep_their_limits(make_app):
    @make_app(worker_concurrency=1).task(base=InContext, concurrency=3)
    async def meet(count):
        waiting = vars(asyncio.get_running_loop()).setdefault("waiting", [])
        waiting.append(None)
        while len(waiting) < count:
            await asyncio.sleep(0.01)
        return where()

    assert meet.each([3, 3, 3]).delay().get(60) == [["inside", "wrapped"]] * 3
    stopped = group(meet.s(99).set(time_limit=0.1), meet.s(99).set(soft_time_limit=0.1)).delay()
    assert list(map(type, stopped.get(60, propagate=False))) == [TimeLimitExceeded, SoftTimeLimitExceeded]


def test_autoretry_goes_through_an_overridden_retry_inside_the_call(define, log):
    class Base(InContext):
        def __call__(self, *args, **kwargs):
            try:
                return super().__call__(*args, **kwargs)
            except Retry:
                log.add("call saw a retry")
                raise

        def retry(
            self, args=None, kwargs=None, exc=None, throw=True, eta=None, countdown=None, max_retries=None, **more
        ):
            log.add(f"retry {exc!r} {where()}")
            return super().retry(args, kwargs, exc, throw, eta, 0, max_retries, **more)

    @define(base=Base, autoretry_for=[OSError])
    def flaky(self):
        if not self.request.retries:
            raise OSError("down")

    assert flaky.delay().get(60) == [None, "wrapped"]
    assert log.lines() == ["retry OSError('down') inside", "call saw a retry"]


class Stamps(Task):
    def apply_async(self, args=None, kwargs=None, task_id=None, producer=None, link=None, link_error=None, **options):
        return super().apply_async(args, kwargs, task_id, producer, link, link_error, headers={"by": "base"}, **options)


def test_a_lone_signature_is_sent_by_an_overridden_apply_async_and_a_canvas_says_that_it_is_not(either, caplog):
    @either.task(base=Stamps, bind=True)
    def stamp(self, *args):
        return self.request.get("by"), args

    assert stamp.delay().get(60) == ("base", ())
    assert stamp.s(2).set(queue="q").delay(1).get(60) == ("base", (1, 2))
    assert signature(stamp.name).apply_async(task_id=str(uuid.uuid4())).get(60) == ("base", ())
    assert not caplog.text
    assert ~group(stamp.s()) == [(None, ())]
    assert f"Stamps.apply_async() is not called for {stamp.name} in a canvas" in caplog.text


def test_a_retry_keeps_what_an_overridden_apply_async_gave_and_says_that_it_does_not_call_it(define, caplog):
    @define(base=Stamps)
    def stamp(self, retries):
        if self.request.retries < retries:
            raise self.retry(countdown=0)
        return self.request.get("by")

    plain = stamp.delay(0)
    assert (plain.get(60), plain.output, caplog.text) == ("base", "", "")
    retried = stamp.delay(1)
    assert retried.get(60) == "base"
    said = retried.output + caplog.text
    assert f"Stamps.apply_async() is not called for {stamp.name}" in said and "nor for a retry" in said


def test_the_name_of_a_base_class_is_not_that_of_its_tasks(app):
    named = type("Named", (Task,), {"name": "base"})
    one, other = app.task(abs, base=named), app.task(len, base=named)
    assert (one.apply([-1]).get(), other.apply(["ab"]).get()) == (1, 2)


@pytest.mark.parametrize(
    "body",
    [{"run": lambda self: None}, {"Request": "shop:Request"}, {"on_replace": print}, {"on_bound": sys.exit}],
    ids=lambda body: next(iter(body)),
)
def test_a_base_class_is_refused_for_what_would_mean_something_else(app, body):
    with pytest.raises(ConfigurationError, match=next(iter(body))):
        app.task(abs, base=type("Base", (Task,), body))
