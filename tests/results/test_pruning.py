import pytest

from nbtasks import chord, group
from nbtasks.exceptions import CanvasError, TaskRevokedError
from tests.support import ended, eventually, is_running
from tests.support.sweep_tasks import evaluate, train
from tests.support.tasks import add, fail, gated, identity, xsum


def test_a_pruned_member_is_killed_keeps_its_metrics_and_is_left_out_on_every_store(fleet, gate):
    app = fleet.app(secret="s" * 40)
    fleet.worker(secret="s" * 40, imports="tests.support.sweep_tasks")
    members = [train.s(1) | evaluate.s(2), train.s(2, gate=gate.path) | evaluate.s(2), train.s(3).set(countdown=3600)]
    run = (group(members) | identity.s()).delay()
    [pid] = gate.arrived()
    assert run.parent[1].prune()
    eventually(lambda: not is_running(pid))
    assert run.parent[0].get(60) == 2
    assert run.parent[2].prune()  # the last one, so that this is what queues the body
    assert run.get(60) == [2]
    assert list(run.table()["state"]) == ["done", "pruned", "pruned"]
    assert run.metrics().query("member == 1")["loss"].tolist() == [2, 1, 2 / 3]
    assert "done" in app.runs()._repr_html_() and not run._reference.reader.info().failed


def test_a_pruned_member_keeps_its_place_among_the_handles(app):
    run = group(add.s(1, 1), add.s(2, 2).set(countdown=3600), add.s(3, 3)).delay()
    assert run[1].prune() and run[1].prune()
    assert (run.get(60), sorted(run.iterate(60)), run.completed_count(), len(run)) == ([2, 6], [2, 6], 2, 3)
    assert (run.state, run.failed(), run[1].state, run[1].ready(), run[2].get()) == (
        "SUCCESS",
        False,
        "PRUNED",
        True,
        6,
    )
    with pytest.raises(TaskRevokedError, match=r"add\(2, 2\).* was pruned"):
        run[1].get()


def test_a_member_that_has_succeeded_keeps_its_result(app):
    run = group(add.s(1, 1) | add.s(1)).delay()
    assert (run.get(60), run[0].prune(), run.get()) == ([3], False, [3])


def test_only_a_member_can_be_pruned(app):
    run = (add.grid(x=[1], y=[1]) | xsum.s()).delay()
    for handle in run, run.parent:
        with pytest.raises(CanvasError, match="is no member"):
            handle.prune()
    assert run.get(60) == 2


def test_pruning_stops_all_of_a_member_and_nothing_before_the_group(app, gate, log):
    note = app.task(lambda *args: log.add("ran"), name="note")
    folds = chord(group(add.s(1), add.s(2)), xsum.s()).set(link=group(note.s()) | note.s(), link_error=note.si())
    run = (gated.s(1, gate.path) | group(folds, add.s(10))).delay()
    gate.arrived()
    run[0].prune()
    gate.open()
    assert (ended(run).get(60), log.lines()) == ([11], [])
    assert run.to_dataframe()["state"].value_counts().to_dict() == {"pruned": 5, "done": 2, "unused": 1}


def test_a_member_is_pruned_with_what_replaced_it(app, gate):
    @app.task(bind=True)
    def hands_over(self):
        return self.replace(gated.s(1, gate.path) | add.s(1))

    run = group(hands_over.s(), add.s(1, 1)).delay()
    gate.arrived()
    run[0].prune()
    assert ended(run).get(60) == [2]


def test_a_pruned_member_is_no_failure_of_a_chord(app):
    late = add.s(1, 1).set(countdown=3600)
    strict, tolerant = (chord([late, fail.s()], identity.s(), allow_failures=it).delay() for it in (False, True))
    strict.parent[0].prune()
    tolerant.parent[0].prune()
    assert "1 of the chord's 2 members failed" in str(strict.get(60, propagate=False))
    assert list(map(type, tolerant.get(60))) == [ValueError]


def test_no_resume_runs_a_pruned_member_again_even_one_that_had_failed(app, gate, log):
    def define(version):
        @app.task(name="versioned", inputs=[])
        def versioned(x):
            log.add(f"{version} {x}")
            return 10 // x if version == "old" or x else 0

        return versioned

    step = define("old")
    run = group(step.s(1), step.s(2) | gated.s(gate.path), step.s(0) | add.s(1)).delay()
    gate.arrived()
    run[1].prune()
    assert isinstance(ended(run).get(propagate=False)[-1], ZeroDivisionError)
    assert run[2].prune()
    define("new")
    assert run.resume(stale=True).get(60) == [10]
    assert sorted(log.lines()) == ["new 1", "old 0", "old 1", "old 2"]
    assert [member.state for member in run] == ["SUCCESS", "PRUNED", "PRUNED"]
