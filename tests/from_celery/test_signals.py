import os
import signal
import textwrap
import time

import pytest

from nbtasks import chord, group, signals
from nbtasks.exceptions import ConfigurationError, SoftTimeLimitExceeded, TimeLimitExceeded
from tests.support import ended, eventually, is_running
from tests.support.tasks import add, identity, xsum


def test_a_receiver_that_would_fail_at_every_signal_is_refused():
    with pytest.raises(ValueError, match=r"\*\*kwargs"):
        signals.task_success.connect(lambda sender, result: None)


def test_signals_tell_of_the_members_of_an_each_and_not_of_the_steps_that_a_graph_adds(define, connect, log):
    for name in ("task_prerun", "task_success", "task_postrun"):
        connect(name, lambda sender, name=name, **details: log.add(f"{name} {sender.name}"))
    double = define(lambda self, x: 2 * x)
    items = identity.lazy([1, 2])
    assert group(double.each(items), items, items).delay().get(60) == [[2, 4], [1, 2], [1, 2]]
    for name in ("task_prerun", "task_success", "task_postrun"):
        heard = sorted(line.split()[1] for line in log.lines() if line.startswith(name))
        assert heard == sorted([double.name, double.name, identity.name])


def test_a_revoked_each_that_has_no_members_yet_is_not_announced(app, connect):
    heard = []
    connect("task_revoked", lambda request, **details: heard.append(request.task))
    items = identity.lazy([1]).set(countdown=600)
    run = add.each(items, y=1).delay()
    run.revoke()
    assert heard == [identity.name]


def test_headers_and_keywords_from_before_task_publish_reach_every_step(define, connect, log, app):
    def before(sender, headers, body, routing_key, **details):
        if "probe" in sender:
            headers["trace"] = f"{headers['id']} {headers['retries']} {routing_key}"
            body[1]["extra"] = headers["retries"]

    connect("before_task_publish", before)
    connect("after_task_publish", lambda sender, headers, **details: log.add(headers.get("trace", sender)))

    @define
    def probe(self, what, extra=None):
        if what == "retry" and not self.request.retries:
            self.retry(countdown=0)
        if what == "replace":
            self.replace(self.s("plain"))
        assert self.request.trace == f"{self.request.id} {extra} default"
        return self.request.retries + self.request.get("own", 0)

    members = probe.s("plain").set(headers={"own": 10}), probe.s("retry"), probe.s("replace")
    assert chord(members, xsum.s()).delay().get(60) == 11
    assert (len(log.lines()), log.lines().count(xsum.name)) == (6, 1)


def test_added_headers_are_encrypted_as_any_others(make_fleet, connect):
    connect("before_task_publish", lambda headers, **details: headers.update(user="ada lovelace"))
    run = make_fleet("redis", secret="s" * 32).app().send_task("add", (1, 2))
    assert '"headers"' in run._reference.record.call
    assert "lovelace" not in run._reference.record.call


def test_before_task_publish_can_hide_arguments_and_is_refused_what_it_cannot_change(app, connect):
    changes = {"argsrepr": "(hidden)"}
    connect("before_task_publish", lambda headers, **details: headers.update(changes))
    reference = add.apply((1, 2))._reference
    assert reference.reader.describe(reference.record) == "add((hidden))"
    changes["expires"] = "2030-01-01"
    with pytest.raises(ConfigurationError, match="changed the 'expires'"):
        add.apply((1, 2))


def test_each_call_of_an_executor_is_published(app, connect, log):
    connect("after_task_publish", lambda headers, **details: log.add(headers["id"]))
    with app.executor() as pool:
        ids = [pool.submit(abs, x).handle.id for x in range(3)]
    assert log.lines() == ids


@pytest.mark.parametrize("options", [{}, {"concurrency": 2, "threads": True}], ids=["alone", "shared"])
def test_task_failure_is_sent_for_a_step_that_times_out_or_loses_its_process(app, connect, log, options):
    def failure(sender, task_id, exception, args, **details):
        log.add(f"{task_id == sender.request.id} {type(exception).__name__} {args}")

    connect("task_failure", failure)

    @app.task(acks_late=False, on_failure=lambda self, exc, *rest: log.add("on_failure"), **options)
    def doomed(how):
        while how == "hangs":
            time.sleep(0.01)
        os._exit(1)

    assert type(doomed.apply_async(["hangs"], time_limit=0.1).get(60, propagate=False)) is TimeLimitExceeded
    eventually(lambda: len(log.lines()) == 2)
    ended(doomed.delay("dies"))
    eventually(lambda: len(log.lines()) == 3)
    assert log.lines() == ["on_failure", "True TimeLimitExceeded ('hangs',)", "True WorkerLostError ('dies',)"]


@pytest.fixture
def revoked(connect, log):
    def note(sender, request, terminated, signum, expired, **details):
        assert sender.name == request.task
        log.add(f"{request.id} {request.args} {terminated} {signum} {expired}")

    connect("task_revoked", note)
    return lambda count: eventually(lambda: len(log.lines()) >= count and log.lines())


def test_task_revoked_is_sent_for_an_expired_step(define, revoked):
    run = ended(define(lambda self, x: x).apply_async([1], expires=-1))
    assert revoked(1) == [f"{run.id} (1,) False None True"]


def test_task_revoked_is_sent_for_each_step_that_was_waiting(app, revoked):
    absolute = app.task(abs)
    run = (group(absolute.s(1), absolute.s(2)) | absolute.si(3)).apply_async(countdown="1h")
    first, second = run.parent.results
    first.revoke()
    run.revoke()
    assert revoked(2) == [f"{first.id} (1,) False None False", f"{second.id} (2,) False None False"]


@pytest.mark.parametrize(("options", "signum"), [({}, 9), ({"concurrency": 2, "threads": True}, None)])
def test_task_revoked_is_sent_for_a_terminated_step(app, revoked, gate, options, signum):
    run = app.task(lambda x: gate.wait(), **options).delay(1)
    gate.arrived()
    run.revoke(terminate=True)
    assert revoked(1) == [f"{run.id} (1,) True {signum} False"]


@pytest.mark.parametrize(("name", "raised"), [("SIGINT", KeyboardInterrupt), ("usr1", SoftTimeLimitExceeded)])
def test_revoke_sends_its_signal_first(app, revoked, gate, tmp_path, name, raised):
    @app.task(on_failure=lambda *details: (tmp_path / "failed").touch())
    def tidy():
        try:
            gate.wait()
        except raised:
            (tmp_path / "tidied").touch()
            if raised is KeyboardInterrupt:
                raise

    run = tidy.delay()
    gate.arrived()
    app.control.revoke(run.id, terminate=True, signal=name)
    assert (run.state, (tmp_path / "tidied").exists(), (tmp_path / "failed").exists()) == ("REVOKED", True, False)
    number = signal.SIGINT if name == "SIGINT" else signal.SIGUSR1
    assert revoked(1) == [f"{run.id} () True {number.value} False"]


def test_a_step_that_ignores_the_signal_is_killed(app, gate):
    @app.task
    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        gate.wait()

    run = stubborn.delay()
    [pid] = gate.arrived()
    with pytest.raises(ConfigurationError, match="no signal"):
        run.revoke(terminate=True, signal="SIGNONE")
    run.revoke(terminate=True, signal=signal.SIGTERM)
    assert ended(run).state == "REVOKED"
    assert not is_running(pid)


def test_local_executors_set_up_logging_and_say_when_they_end(make_app, connect, log, tmp_path):
    import logging

    app = make_app(worker_concurrency=1)
    connect("setup_logging", lambda **details: logging.basicConfig(filename=tmp_path / "own.log", level="INFO"))
    connect("worker_process_shutdown", lambda pid, exitcode, **details: log.add(f"{pid} {exitcode}"))
    run = app.task(lambda: logging.getLogger("shop").info("working") or os.getpid()).delay()
    pid = run.get(60)
    assert "working" in run.output
    app.close()
    assert log.lines() == [f"{pid} 0"]
    assert "working" in (tmp_path / "own.log").read_text()


def test_a_worker_leaves_logging_to_setup_logging_and_its_executors_say_when_they_end(make_fleet, tmp_path):
    project = """
        import logging
        from nbtasks import App, signals

        app = App("own")

        @signals.setup_logging.connect
        def set_up(loglevel, **details):
            logging.basicConfig(format="OWN %(message)s", level=loglevel)

        @signals.worker_process_shutdown.connect
        def farewell(**details):
            logging.info("farewell")

        @app.task(name="one")
        def one():
            return 1
    """
    (tmp_path / "own_project.py").write_text(textwrap.dedent(project))
    fleet = make_fleet("sqlite")
    worker = fleet.worker(app="own_project")
    assert fleet.app().send_task("one").get(60) == 1
    worker.signal()
    worker.wait()
    lines = worker.log.splitlines()
    assert [line for line in lines if not line.startswith("OWN ")] == []
    assert "OWN farewell" in lines
    assert len([line for line in lines if "succeeded" in line]) == 1
