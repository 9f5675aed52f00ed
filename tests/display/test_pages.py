"""The HTML of public objects and of runs, as a saved notebook has it."""

import os
import re
import signal

import pytest

from nbtasks import group
from nbtasks.core.tables import Table
from nbtasks.display import steps
from nbtasks.display.timeline import timeline
from nbtasks.display.watch import Watch
from tests.display.reading import HOSTILE, assert_inert, text_of
from tests.support import eventually
from tests.support.tasks import add, fail, gated, identity, xsum
from tests.support.workers import Fleet


def watched(run):
    watch = Watch(*run._reference.place[:2])
    watch.advance()
    return watch


def test_an_app_its_tasks_and_its_routes_show_what_they_are(make_app):
    app = make_app(broker="redis://me:hunter2@127.0.0.1:1/0", secret="s3cret", task_routes={"*.fit": "gpu"})

    @app.task(max_retries=7)
    def fit(data, depth=3):
        """Fit one model."""

    assert "Fit one model. Queue gpu" in text_of(fit) and "max_retries 7" in text_of(fit)
    assert "fit(data, depth=3) gpu Fit one model." in text_of(app.tasks)
    assert "glob '*.fit' queue gpu" in text_of(app.router)
    assert "127.0.0.1:1" in text_of(app)
    assert not re.search("hunter2|s3cret", app._repr_html_())


def test_hostile_text_stays_text_everywhere(make_app):
    app = make_app(HOSTILE, task_routes={HOSTILE: "<b>"})

    @app.task(name=HOSTILE, bind=True)
    def hostile(self, text, fails):
        print(text)
        if fails:
            raise ValueError(text)
        return text

    hostile.__doc__ = HOSTILE
    run = group(hostile.s(HOSTILE + "\ud800", fails) for fails in (True, True, False)).delay()
    run.get(propagate=False)
    for shown in (app, hostile, app.tasks, app.router, run, run[2], app.runs(), Table(HOSTILE, [HOSTILE], [[HOSTILE]])):
        assert_inert(shown._repr_html_())
    for number in (1, 3):
        assert_inert(steps.step_html(watched(run), number))
    assert_inert(timeline(watched(run)))
    assert "\x1b" not in repr(app.runs())


def test_failed_steps_stay_findable_in_a_folded_group(app):
    @app.task
    def picky(x):
        if x % 100 == 12:
            raise ValueError(f"not {x}")

    run = picky.each(range(700)).delay()
    run.get(propagate=False)
    text, watch = text_of(run), watched(run)
    assert "693 done" in text and "7 failed" in text and "picky(12) failed" in text and "And 2 more" in text
    assert [watch.labels[n] for n in steps.find(watch, "", 8)] == [
        *(f"picky({n}12)".replace("(0", "(") for n in range(7)),
        "picky(0)",
    ]
    assert [watch.labels[n] for n in steps.find(watch, "failed (41", 8)] == ["picky(412)"]
    assert steps.find(watch, "#600", 8) == [600]


def test_a_step_shows_its_facts_its_attempts_its_output_and_its_rich_result(app):
    class Rich:
        def _repr_html_(self):
            return "<em>rich</em>"

    @app.task(bind=True, queue="gpu")
    def flaky(self, x):
        print("attempt", self.request.retries)
        if not self.request.retries:
            self.retry(exc=OSError("not yet"), countdown=0)
        return Rich()

    (run := flaky.delay("given")).get()
    html = steps.step_html(watched(run), 0)
    for part in ("flaky('given')", "Queue gpu", "Worker local/", "Attempts 2", "OSError: not yet", "attempt 0", "Time"):
        assert part in text_of(html)
    assert "<em>rich</em>" in html


def test_a_large_result_is_described_and_not_loaded(app):
    run = app.task(lambda: bytes(40 << 20)).delay()
    eventually(run.ready)
    assert "(40 MB)" in text_of(run) and len(run._repr_html_()) < 100_000


def test_the_view_marks_a_cache_hit_with_its_age(app):
    cached = app.task(name="cached", cache=True)(lambda x: x)
    cached.delay(1).get()
    (run := group(cached.s(1), cached.s(2)).delay()).get()
    assert len(re.findall(r"cached \d+ s ago", text_of(run))) == 1


def test_the_view_marks_a_step_that_ran_again_as_it_happens(app, gate):
    run = gated.delay(1, gate.path)
    [pid] = gate.arrived()
    watch = watched(run)
    os.kill(pid, signal.SIGKILL)
    gate.arrived(2)
    watch.advance()
    assert watch.marks_of(0) == "ran again"
    gate.open()
    run.get()
    assert "ran again" in text_of(run)


def test_the_view_marks_kept_steps_that_ran_older_code(app):
    run = app.task(name="invert")(lambda x: 1 / x).each(range(10)).delay()
    run.get(propagate=False)
    app.task(name="invert")(lambda x: 1 / (x or 1))
    run.resume().get()
    assert "9 older code" in text_of(run) and "resume(stale=True)" in text_of(run)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_run_that_waits_on_a_queue_that_nobody_serves_says_so(kind, tmp_path):
    with Fleet(kind, tmp_path) as fleet:
        run = fleet.app().send_task("add", (1, 1), queue="far away")
        assert "No worker serves the queue 'far away'" in text_of(run)
        run._reference.reader.store.heartbeat("busy", '{"queues": ["far away"]}', [], 60)
        assert "No worker serves" not in text_of(run)


def test_the_table_of_runs_has_their_states_and_sizes(make_app, gate):
    app = make_app()
    add.delay(1, 1).get()
    (identity.each(range(3)) | fail.s()).delay().get(propagate=False)
    gated.delay(1, gate.path)
    gate.arrived()
    app.close()
    pattern = r"0 gated ‖ interrupted.* 1 identity ×3, fail ✕ failed.* 2 add ✓ done \d+ s ago .* (bytes|kB)"
    assert re.search(pattern, text_of(app.runs()))
    assert app.runs()[2].id in repr(app.runs())
    assert "Resume goes on here" in text_of(app.runs()[0])


def test_an_unknown_handle_says_so(app):
    assert "Unknown result" in text_of(app.AsyncResult("nothing"))


def test_to_dataframe_has_a_row_for_each_step(app):
    @app.task
    def invert(x):
        print("inverting", x)
        return 1 / x

    run = (invert.each([2, 0]) | xsum.s()).delay()
    run.get(propagate=False)
    frame = run.to_dataframe()
    assert list(frame.state) == ["done", "failed", "skipped"]
    assert list(frame.attempts) == [1, 1, 0]
    first, second = frame.iloc[0], frame.iloc[1]
    assert (first.args, first.result, first.output, first.queue) == ((2,), 0.5, "inverting 2\n", "default")
    assert first.seconds >= 0 and second.error == "ZeroDivisionError: division by zero"
