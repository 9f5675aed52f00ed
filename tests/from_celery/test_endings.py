"""How an attempt can end: hooks, retries, `Ignore` and `Reject`."""

import pytest

from nbtasks import Task, group
from nbtasks.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry, TaskRevokedError
from tests.support import ended
from tests.support.tasks import identity


def test_before_start_can_refuse_or_put_off_an_attempt(define, log):
    class Guarded(Task):
        def before_start(self, task_id, args, kwargs):
            if args == ("refuse",):
                raise PermissionError("no")
            if not self.request.retries:
                self.retry(countdown=0)

        def on_failure(self, exc, task_id, args, kwargs, einfo):
            log.add(f"failed {exc!r}")

    @define(base=Guarded, autoretry_for=[PermissionError])
    def work(self, what):
        log.add(f"ran {what} {self.request.retries}")

    with pytest.raises(PermissionError):
        work.delay("refuse").get(60)
    work.delay("later").get(60)
    assert log.lines() == ["failed PermissionError('no')", "ran later 1"]


def test_hooks_can_be_given_to_the_decorator(define, log):
    def note(name):
        return lambda self, first, *rest: log.add(f"{name} {self.request.args[0]}")

    names = "before_start", "on_success", "on_failure", "after_return"

    @define(**{name: note(name) for name in names})
    def divide(self, x):
        return 1 // x

    assert divide.delay(1).get(60) == 1
    assert isinstance(divide.delay(0).get(60, propagate=False), ZeroDivisionError)
    assert log.lines() == [
        *("before_start 1", "on_success 1", "after_return 1"),
        *("before_start 0", "on_failure 0", "after_return 0"),
    ]


def test_a_retry_with_no_exc_and_none_left_raises_max_retries_exceeded(define):
    @define(max_retries=1)
    def hopeless(self, is_caught):
        try:
            raise OSError("down")
        except OSError:
            try:
                self.retry(countdown=0)
            except self.MaxRetriesExceededError as error:
                if is_caught:
                    return error.task_args
                raise

    assert hopeless.delay(True).get(60) == (True,)
    with pytest.raises(MaxRetriesExceededError):
        hopeless.delay(False).get(60)


def test_a_retry_with_no_exc_in_a_direct_call_raises_retry(app):
    @app.task(bind=True)
    def flaky(self):
        try:
            raise OSError("down")
        except OSError:
            self.retry()

    with pytest.raises(Retry):
        flaky()


def test_a_retry_happens_even_if_it_is_not_raised(define):
    def on_failure(self, *details):
        self.retry(countdown=0)

    @define(on_failure=on_failure)
    def flaky(self):
        match self.request.retries:
            case 0:
                self.retry(countdown=0, throw=False)
            case 1:
                try:
                    self.retry(countdown=0)
                except Exception:
                    return "swallowed"
            case 2:
                raise OSError("for the hook")
        return self.request.retries

    assert flaky.delay().get(60) == 3


def test_a_retry_takes_headers_and_an_expiry_and_keeps_changes_to_the_request(define):
    @define
    def step(self, **kwargs):
        request = self.request
        if kwargs.get("expires"):
            self.retry(countdown=0, expires=-1)
        if request.retries == 0:
            self.retry(countdown=0, headers={"first": 1})
        if request.retries == 1:
            request.headers["second"] = 2
            request.kwargs["page"] = 2
            self.retry(countdown=0)
        return request.headers, kwargs, request.eta is not None

    assert step.apply_async(headers={"old": 0}).get(60) == ({"first": 1, "second": 2}, {"page": 2}, True)
    with pytest.raises(TaskRevokedError, match="expired"):
        step.delay(expires=True).get(60)


def test_ignore_stops_what_follows_with_no_failure_and_no_errback(define, log, app):
    @define(autoretry_for=[Exception], after_return=lambda *details: log.add("hook"))
    def skip(self):
        raise Ignore()

    note = app.task(lambda name: log.add(name))
    app.conf.task_eager_propagates = True
    run = ended((skip.s() | note.si("next")).on_error(note.si("errback")).delay())
    assert (run.parent.state, run.state, run.failed(), log.lines()) == ("IGNORED", "IGNORED", False, [])
    with pytest.raises(Ignore):
        run.get(60)


def test_ignore_calls_no_errback_through_redis(make_fleet):
    fleet = make_fleet("redis", secret="s" * 32)
    fleet.worker()
    app = fleet.app()

    @app.task(bind=True)
    def skip(self):
        self.update_state(state="SKIPPED", meta="why")
        raise Ignore()

    errback = app.signature("add", (1, 2), immutable=True)
    unused = errback.freeze()
    run = ended(skip.s().on_error(errback).delay())
    assert (run.state, run.info, unused.successful()) == ("SKIPPED", "why", False)


def test_ignore_keeps_the_state_that_the_task_has_set(define):
    @define
    def report(self, state):
        self.update_state(state=state, meta={"rows": 3})
        raise Ignore()

    assert report.delay("SUCCESS").get(60) == {"rows": 3}
    own, failed = ended(report.delay("DUPLICATE")), ended(report.delay("FAILURE"))
    assert (own.state, own.info, failed.failed()) == ("DUPLICATE", {"rows": 3}, True)
    assert ended((report.s("SUCCESS") | identity.s()).delay()).state == "IGNORED"


def test_ignore_does_not_keep_an_earlier_attempts_state(define):
    @define
    def upload(self):
        if not self.request.retries:
            self.update_state(state="UPLOADING", meta={"old": 1})
            raise self.retry(countdown=0)
        raise Ignore()

    assert ended(upload.delay()).state == "IGNORED"


def test_a_resume_runs_an_ignored_step_again(app, tmp_path):
    @app.task
    def wait_for_data():
        if not (tmp_path / "data").exists():
            raise Ignore()
        raise ValueError("bad data")

    run = ended(wait_for_data.delay())
    (tmp_path / "data").touch()
    assert ended(run.resume(stale=True)).state == "FAILURE"


def test_reject_fails_a_step_or_queues_it_again_without_using_a_retry(define, log, connect):
    connect("task_failure", lambda exception, **details: log.add(repr(exception)))

    @define(max_retries=0, on_failure=lambda *details: log.add("hook"))
    def choosy(self, requeue):
        if not self.request.delivery_info["redelivered"]:
            raise Reject("busy", requeue=requeue)
        return self.request.retries

    again, refused = group(choosy.s(True), choosy.s(False)).delay().get(60, propagate=False)
    assert (again, type(refused), refused.reason) == (0, Reject, "busy")
    assert log.lines() == ["Reject('busy')"]


def test_a_step_without_acks_late_never_starts_twice_for_a_reject(either):
    @either.task(acks_late=False)
    def choosy():
        raise Reject(requeue=True)

    assert isinstance(choosy.delay().get(60, propagate=False), Reject)
