"""The HTML of public objects and of runs, as a saved notebook has it."""

import os
import re
import signal

import nbformat
import numpy as np
import pytest

from nbtasks import exceptions, group, progress
from nbtasks.core.tables import Table
from nbtasks.display.estimates import seconds_left
from nbtasks.display.overview import read_overview
from nbtasks.display.overview_html import overview_html, overview_text
from nbtasks.display.run_html import saved_html
from nbtasks.display.run_text import run_text
from nbtasks.display.snapshot import RunningStep, StepQuery
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.step_html import step_html
from nbtasks.display.step_table import StepTable
from nbtasks.display.table_html import stack_html, table_html
from nbtasks.display.timeline import timeline_svg
from tests.display.reading import HOSTILE, assert_inert, text_of
from tests.support import ROOT, eventually
from tests.support.tasks import add, fail, gated, identity, xsum
from tests.support.workers import Fleet


def snapshots_of(run):
    snapshots = SnapshotReader(run)
    snapshots.run()
    return snapshots


def found(run, **query):
    return [row.label for row in StepTable(snapshots_of(run)).page(StepQuery(**query)).rows]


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
        assert_inert(step_html(snapshots_of(run).step(number)))
    assert_inert(timeline_svg(snapshots_of(run).timeline()))
    page = StepTable(snapshots_of(run)).page(StepQuery(box=0))
    assert_inert(table_html(page, None))
    assert_inert(stack_html(page))
    assert_inert(overview_html(read_overview(app)))
    assert "\x1b" not in repr(app.runs())


def test_failed_steps_stay_findable_in_a_folded_group(app):
    @app.task
    def picky(x):
        if x % 100 == 12:
            raise ValueError(f"not {x}")

    run = picky.each(range(700)).delay()
    run.get(propagate=False)
    text = text_of(run)
    assert "693 done" in text and "7 failed" in text and "picky(12) failed" in text and "And 2 more" in text
    assert found(run)[:8] == [f"picky({n})" for n in [*range(12, 700, 100), 0]]
    assert found(run, text="failed (41") == ["picky(412)"]
    assert found(run, text="#600") == ["picky(599)"]


def test_a_search_reads_arguments_in_full_and_by_name(app):
    load = app.task(name="load")(lambda path, n: None)
    paths = [f"/data/{'deep/' * 20}site-{n}/{'more/' * 20}table.csv" for n in range(80)]
    (run := group(load.s(path, n) for n, path in enumerate(paths)).delay()).get()
    [label] = found(run, text="deep/site-31/more")
    assert "site-31" in label and found(run, text="n=31") == [label]
    [seven] = found(run, text="n=7")
    assert "site-7/" in seven and found(run, text="n=700") == []
    assert paths[31] in text_of(step_html(snapshots_of(run).step(32)))


def test_steps_are_sorted_by_any_column_with_numbers_as_numbers(app):
    @app.task(name="trial")
    def trial(config):
        return 1 / config["depth"]

    run = (trial.each({"depth": depth, "lr": 0.1} for depth in (9, 100, 0, 10)) | xsum.s()).delay()
    run.get(propagate=False)
    table = StepTable(snapshots_of(run))

    def depths(**query):
        return [row.cells[0] for row in table.page(StepQuery(**query)).rows]

    assert table.page(StepQuery()).columns == ["config.depth"]
    assert depths(sort="0") == ["0", "9", "10", "100", ""]
    assert depths(sort="0", descending=True) == ["100", "10", "9", "0", ""]
    assert depths(sort="state") == ["9", "100", "10", "0", ""]
    assert depths(sort="task", descending=True)[0] == ""
    for column, value in ("time", lambda row: row.seconds), ("worker", lambda row: row.worker):
        *started, skipped = table.page(StepQuery(sort=column)).rows
        assert skipped.task == "xsum" and list(map(value, started)) == sorted(map(value, started))


def failed_labels(run):
    """As the view has them. The error and the data frame must have the same."""
    run.get(propagate=False)
    labels = [failure.label for failure in SnapshotReader(run).run().failures]
    frame = run.to_dataframe()
    assert list(frame.label[frame.state == "failed"]) == labels
    for label in labels:
        assert label in str(run.result) and label in text_of(run)
    with pytest.raises(ValueError) as raised:
        run.get()
    assert any(label in raised.value.__notes__[-1] for label in labels)
    return labels


def test_failed_trials_are_labelled_by_the_key_that_differs(app):
    @app.task(name="trial")
    def trial(config):
        if config["width"] in (7, 21, 35):
            raise ValueError

    fixed = {"activation": "relu", "batch": 32, "dropout": 0.1, "epochs": 10, "lr": 0.01}
    run = (trial.each({**fixed, "width": width} for width in range(40)) | identity.s()).delay()
    assert failed_labels(run) == ["trial(width=7, …)", "trial(width=21, …)", "trial(width=35, …)"]


def test_a_step_in_a_chain_is_labelled_and_found_by_what_its_chain_began_with(app):
    load = app.task(name="load")(lambda site: site)

    @app.task(name="summarise")
    def summarise(site):
        if site.endswith("3") and site != "s3":
            raise ValueError

    run = (group(load.s(f"s{n}") | identity.s() | summarise.s() for n in range(40)) | identity.s()).delay()
    assert failed_labels(run) == [f"summarise(…) after load('s{n}')" for n in (13, 23, 33)]
    assert found(run, text="failed site=s23") == ["summarise(…) after load('s23')"]


def test_steps_that_differ_only_inside_large_arguments_get_their_numbers(app):
    (run := identity.each(np.full(10_000, n) for n in range(2)).delay()).get()
    assert found(run) == ["identity(‹ndarray 10000›) #1", "identity(‹ndarray 10000›) #2"]


def test_a_librarys_error_is_shown_with_its_message_first(app):
    @app.task
    def fit():
        from sklearn.svm import SVC

        SVC(C=-1).fit([[0], [1]], [0, 1])

    (run := fit.delay()).get(propagate=False)
    text = text_of(run)
    assert "fit() failed InvalidParameterError: The 'C' parameter" in text
    assert text.index("The 'C' parameter") < text.index("Traceback")


def test_the_time_left_follows_progress_and_the_number_of_executors():
    def at(percent, seconds):
        return RunningStep(0, "", seconds, percent, 100, has_reported=True)

    one_has_ended = 1 / 120
    assert seconds_left([at(75, 90), at(75, 90)], 2, alike=0, others=1, rate=one_has_ended) == 30
    assert seconds_left([at(75, 90), at(50, 60)], 2, alike=1, others=0, rate=0) == 30 + 120
    assert seconds_left([at(75, 90), at(50, 60)], 2, alike=4, others=0, rate=0) == 60 + 240
    assert seconds_left([at(0, 5)], 1, alike=4, others=0, rate=one_has_ended) is None
    assert seconds_left([at(50, 5)], 1, alike=0, others=100, rate=0) is None


def test_a_run_of_steps_that_report_progress_has_a_time_left_before_any_has_ended(app, gate):
    @app.task
    def long(x):
        for item in progress(range(10)):
            if item == 9:
                gate.wait()

    snapshots = SnapshotReader(long.delay(1))
    eventually(lambda: [step.current for step in snapshots.run().running] == [9])
    run = snapshots.run()
    assert run.seconds_left == pytest.approx(max(run.running[0].seconds / 9, 1))


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_run_whose_only_worker_is_killed_says_so_and_can_be_cancelled(kind, tmp_path, gate, caplog):
    with Fleet(kind, tmp_path, worker_lease=2) as fleet:
        worker, app = fleet.worker(name="only"), fleet.app()
        run = app.send_task("gated", (1, gate.path))
        gate.arrived()
        snapshots = snapshots_of(run)
        worker.kill()
        eventually(lambda: snapshots.run().state == "stalled")
        assert snapshots.run().seconds_left is None
        assert "Worker only is lost" in text_of(run) and "running" not in text_of(run)
        assert "! stalled" in text_of(overview_html(read_overview(app)))
        with pytest.raises(exceptions.TimeoutError, match=r"Worker only\S* is lost"):
            run.get(2.5)
        assert "is lost" in caplog.text
        run.revoke(terminate=True)
        assert snapshots.run().state == "cancelled"


def test_two_workers_with_the_default_name_can_be_told_apart(tmp_path, gate):
    with Fleet("sqlite", tmp_path) as fleet:
        for _ in range(2):
            fleet.start("-A", "tests.support.project", "worker", "-c", 1)
        app = fleet.app()
        run = group(app.signature("gated", (n, gate.path)) for n in range(2)).delay()
        gate.arrived(2)
        workers = {row.worker.rpartition("/")[0] for row in StepTable(snapshots_of(run)).page(StepQuery()).rows}
        assert len(workers) == 2
        assert {worker.name.partition(" ")[0] for worker in read_overview(app).workers} == workers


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
    html = step_html(snapshots_of(run).step(0))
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
    tracker = snapshots_of(run).tracker
    os.kill(pid, signal.SIGKILL)
    gate.arrived(2)
    tracker.advance()
    assert tracker.marks_of(0) == "ran again"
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


def test_the_tables_of_runs_mark_those_that_are_kept_or_detached(app):
    sent = [add.delay(1, 1), add.apply_async((1, 1), detach=True), add.delay(1, 1).keep()]
    sent.append(add.apply_async((1, 1), detach=True, name="night"))
    assert [run.get(60) for run in sent] == [2] * 4
    overview = read_overview(app)
    for shown in repr(app.runs(4)), text_of(app.runs(4)), overview_text(overview), text_of(overview_html(overview)):
        marks = re.findall(r"done\W*(kept, detached|kept|detached)?", shown)
        assert marks[:4] == ["kept, detached", "kept", "detached", ""]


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


def test_a_snapshot_has_no_result_before_it_shows_the_step_as_done(app, gate):
    run = app.task(lambda: gate.wait() or 9, name="held").delay()
    snapshots = SnapshotReader(run)
    snapshots.tracker.advance()
    gate.open()
    run.get(60)
    assert snapshots.current(with_results=True).result is None
    assert snapshots.run().result


def test_a_snapshot_is_rendered_after_its_run_is_gone(app):
    run = group(add.s(1, 2), fail.s()).delay()
    run.get(propagate=False)
    snapshot = SnapshotReader(run).run()
    run.forget()
    app.close()
    assert "✓ 1 done · ✕ 1 failed" in text_of(saved_html(snapshot))
    assert "fail() failed" in run_text(snapshot)


def test_tutorial_5_as_it_is_saved_shows_its_failure_and_then_its_outcome():
    cells = nbformat.read(ROOT / "notebooks/05-fix-and-resume.ipynb", 4).cells

    def view_of(last_line):
        [cell] = [cell for cell in cells if cell.cell_type == "code" and cell.source.splitlines()[-1] == last_line]
        return text_of("".join(output.get("data", {}).get("text/html", "") for output in cell.outputs))

    assert "✕ 4 failed" in view_of("run") and "ValueError" in view_of("run")
    assert "✓ 25 done" in view_of("run.resume()")
