import pytest

from nbtasks import chord, group
from nbtasks.exceptions import CanvasError, TaskRevokedError
from tests.support import ended, eventually, in_cell, is_running
from tests.support.sweep_tasks import evaluate, train
from tests.support.tasks import add, fail, gated, identity, mark, xsum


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


# In graphs


@pytest.mark.parametrize("through", ["member", "input"])
def test_a_member_is_pruned_with_the_inputs_that_nothing_else_takes(app, gate, through):
    shared = identity.lazy(1)
    own = gated.lazy(shared, gate.path)
    members = add.lazy(own, 1), add.lazy(shared, 10)
    run = identity.lazy([group(members), shared]).delay()
    [pid] = gate.arrived()
    assert run[members[0] if through == "member" else own].prune()
    eventually(lambda: not is_running(pid))
    assert (ended(run).get(60), run[own].state) == ([[11], 1], "PRUNED")
    assert run.resume(stale=True).get(60) == [[11], 1]


def test_pruning_in_a_graph_stops_inputs_and_takers_and_outlasts_a_resume_on_redis(make_fleet, gate, log):
    fleet = make_fleet("redis")
    fleet.worker(concurrency=2)
    fleet.app()
    shared = identity.lazy(1).set(ignore_result=True)
    own = gated.lazy(shared, gate.path)
    fits = add.lazy(own, 1), add.lazy(shared, 10)
    scores = group(add.lazy(fit, 100) for fit in fits)
    members = add.each(identity.lazy([1, "text"]), y=shared)
    run = identity.lazy([group(fits), scores, members]).apply_async(link_error=mark.si("errback", log.path))
    [pid] = gate.arrived()
    with pytest.raises(CanvasError, match="is no member"):
        run[shared].prune()
    assert run[own].prune()
    eventually(lambda: not is_running(pid))
    assert isinstance(ended(run).get(propagate=False), TypeError)
    assert run[members][1].prune()
    assert ended(run.resume()).get() == [[11], [111], [2]]
    assert (list(run[scores].table()["state"]), log.lines()) == (["pruned", "done"], ["errback"])


def test_pruning_spares_a_link_that_another_member_takes(app, gate):
    shared = gated.lazy(1, gate.path)
    run = group(shared | add.s(1), add.lazy(shared, 10)).delay()
    assert run[0].prune()
    gate.open()
    assert run.get(60) == [11]


@pytest.mark.parametrize("errback", [None, identity.si(0)])
def test_a_member_that_takes_a_pruned_ones_value_is_left_out_too(app, errback):
    fits = [identity.lazy(1), identity.lazy(2).set(countdown=3600)]
    run = identity.lazy([group(fits), group(add.lazy(fit, 10) for fit in fits)]).apply_async(link_error=errback)
    assert run[fits[1]].prune()
    assert run.get(60) == [[1], [11]]


def test_what_the_runs_result_needs_is_not_pruned(app, gate):
    needed, shared = gated.lazy(1, gate.path), gated.lazy(2, gate.path)
    run = identity.lazy([group(needed, add.lazy(shared, 1), add.lazy(shared, 2)), needed]).delay()
    with pytest.raises(CanvasError, match="cannot be left out"):
        run[needed].prune()
    with pytest.raises(CanvasError, match="is no member"):
        run[shared].prune()
    gate.open()
    assert run.get(60) == [[1, 3, 4], 1]


def test_editing_the_task_of_an_each_does_not_bring_a_pruned_member_back(app, monkeypatch):
    source = "@task(name='invert')\ndef invert(x): return %s // x"
    invert = in_cell(app, source % 6, monkeypatch).invert
    run = ended(invert.each(identity.lazy([1, 0])).delay())
    assert run[1].prune()
    in_cell(app, source % 12, monkeypatch)
    assert run.resume(stale=True).get(60) == [12]
