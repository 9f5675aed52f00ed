import ctypes
import itertools
import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from nbtasks import Task, chord, group, signals
from nbtasks.core import plan
from nbtasks.exceptions import (
    MaxRetriesExceededError,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
)
from nbtasks.store.records import STATES
from tests.support import ended, eventually
from tests.support.tasks import add, fail, identity, xsum


def test_a_retry_keeps_the_input_and_the_route_and_records_each_error(app):
    @app.task(bind=True, default_retry_delay=0)
    def flaky(self, x):
        try:
            return [x, self.request.delivery_info["queue"]] if self.request.retries == 2 else {}[self.request.retries]
        except KeyError:
            raise self.retry() from None

    run = (add.s(1, 1) | flaky.s().set(queue="q")).delay()
    assert run.get(60) == [2, "q"]
    assert [repr(error) for error in run.attempts] == ["KeyError(0)", "KeyError(1)"]


def test_a_retry_can_change_arguments_and_queue(app):
    @app.task(bind=True)
    def halve(self, x):
        if x > 1:
            self.retry((x // 2,), countdown=0, queue="small")
        return self.request.retries, self.request.delivery_info["queue"]

    assert ~(add.s(4, 4) | halve.s()) == (3, "small")


def test_a_retry_with_other_keywords_gets_its_positional_arguments_afresh(app):
    @app.task(bind=True)
    def grows(self, items, left=2):
        items.append(1)
        return self.retry(kwargs={"left": left - 1}, countdown=0) if left else items

    assert ~(identity.s([]) | grows.s()) == [1]


def test_when_retries_run_out_the_last_error_is_raised(app):
    @app.task(bind=True, max_retries=1)
    def never(self, error):
        raise self.retry(exc=error, countdown=0)

    with pytest.raises(OSError, match="down"):
        never.delay(OSError("down")).get(60)
    with pytest.raises(MaxRetriesExceededError):
        never.delay(None).get(60)


def test_a_delayed_retry_waits_in_the_store_and_holds_no_worker(app):
    @app.task(autoretry_for=(OSError,), retry_backoff=1000, retry_backoff_max=700, retry_jitter=False)
    def down():
        raise OSError("down")

    runs = [down.delay() for _ in range(3)]
    eventually(lambda: all(run.state == "RETRY" for run in runs))
    assert isinstance(runs[0].info, OSError)
    assert 600 < runs[0]._reference.record.due - time.time() <= 700
    assert add.delay(1, 1).get(60) == 2
    for run in runs:
        run.revoke()


@pytest.mark.parametrize("jitter", [False, True])
def test_backoff_doubles_up_to_its_cap(app, jitter):
    delays = []
    options = {"retry_backoff": 2, "retry_backoff_max": 10, "retry_jitter": jitter, "max_retries": 4}

    @app.task(autoretry_for=(OSError,), dont_autoretry_for=(FileNotFoundError,), **options)
    def down(error):
        raise error

    def note(reason, **details):
        delays.append(reason.when)

    signals.task_retry.connect(note)
    try:
        assert down.apply((FileNotFoundError(),)).failed()
        assert isinstance(down.apply((OSError(),)).result, OSError)
    finally:
        signals.task_retry.disconnect(note)
    assert all(0 <= delay <= most for delay, most in zip(delays, [2, 4, 8, 10], strict=True))
    assert (delays == [2, 4, 8, 10]) != jitter


def test_countdown_and_eta_hold_back_a_canvas_but_not_each_step(app):
    clock = app.task(lambda *args: time.time())
    sent = time.time()
    naive = clock.apply_async(eta=datetime.now() + timedelta(seconds=0.3))
    aware = clock.apply_async(eta=datetime.now(UTC) + timedelta(seconds=0.3))
    flow = (clock.s() | clock.s()).apply_async(countdown=0.3)
    assert min(naive.get(60), aware.get(60), flow.parent.get(60)) >= sent + 0.299
    ended(flow)
    assert plan.DELAYED not in [
        state
        for event in flow._reference.reader.events()
        if event.kind == STATES
        for number, state in zip(*[iter(json.loads(event.data))] * 2, strict=True)
        if number == flow._reference.place.number
    ]


def test_a_step_that_expires_before_it_starts_is_revoked(app):
    run = (add.s(1, 1).set(countdown=0.2, expires=0.05) | add.s(1)).delay()
    with pytest.raises(TaskRevokedError, match="expired"):
        run.get(60)
    assert run.state == "REVOKED"


def test_a_soft_time_limit_lets_the_task_clean_up(app):
    @app.task(soft_time_limit=0.5)  # time to reach its `try` on a busy machine
    def patient():
        try:
            time.sleep(60)
        except SoftTimeLimitExceeded:
            return "cleaned up"

    assert patient.delay().get(60) == patient.apply().get() == "cleaned up"


def test_a_time_limit_kills_a_step_inside_c_code_and_no_other(app):
    @app.task
    def stuck(seconds):
        print("going in")
        ctypes.PyDLL(None).sleep(seconds)  # holds the GIL
        return seconds

    run = group(stuck.s(100).set(time_limit=0.3), stuck.s(0).set(time_limit=30), stuck.s(1)).delay()
    killed, *others = run.get(60, propagate=False)
    assert (type(killed), others) == (TimeLimitExceeded, [0, 1])
    assert run[0].output == "going in\n"


def test_a_rate_limit_holds_across_workers_and_delays_no_other_task(app):
    limited = app.task(rate_limit="10/s")(lambda _: None)
    run = group(limited.each(range(6)), identity.s(1)).delay()
    claimed = sorted(member._reference.record.started for member in ended(run).results[:6])
    assert claimed[-1] - run._reference.reader.info().created >= 0.5
    assert run[6]._reference.record.ended < claimed[-1]
    assert all(later > earlier for earlier, later in itertools.pairwise(claimed))


def test_hooks_run_in_order_and_cannot_break_a_chord(app, log):
    def hook(name):
        def failing(self, *args):
            log.add(f"{self.request.args[0]} {name}")
            if name != "before_start":
                raise RuntimeError(name)

        return failing

    names = "before_start", "on_success", "on_failure", "on_retry", "after_return"
    Hooked = type("Hooked", (Task,), {name: hook(name) for name in names})

    @app.task(base=Hooked, bind=True)
    def step(self, x):
        if x == 2 and not self.request.retries:
            self.retry(countdown=0)
        return 6 // x

    assert ~chord(step.each([1, 2]), xsum.s()) == 9
    assert "RuntimeError: on_failure" in ended(step.delay(0)).output
    called = {x: [line[2:] for line in log.lines() if line[0] == x] for x in "012"}
    assert called == {
        "0": ["before_start", "on_failure", "after_return"],
        "1": ["before_start", "on_success", "after_return"],
        "2": ["before_start", "on_retry", "before_start", "on_success", "after_return"],
    }


def test_signal_receivers_reach_local_workers(make_app, log):
    make_app(worker_concurrency=1)

    def note(signal, sender, **details):
        log.add(f"{signal.name} {getattr(sender, 'name', '')} {details.get('state', '')}".strip())

    for signal in set(signals.ALL) - {signals.before_task_publish, signals.after_task_publish, signals.setup_logging}:
        signal.connect(note)
    try:
        ended((add.s(1, 1) | fail.s()).delay())
    finally:
        for signal in signals.ALL:
            signal.disconnect(note)
    add.delay(1, 1).get(60)
    assert log.lines() == [
        "worker_process_init",
        *("task_prerun add", "task_success add", "task_postrun add SUCCESS"),
        *("task_prerun fail", "task_failure fail", "task_postrun fail FAILURE"),
    ]


def test_eager_runs_can_raise_at_the_call(app):
    assert fail.apply().failed()
    with pytest.raises(ValueError):
        fail.apply(throw=True)
    app.conf.update(task_always_eager=True, task_eager_propagates=True)
    with pytest.raises(ValueError):
        fail.delay()
