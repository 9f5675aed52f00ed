import contextlib
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from nbtasks.exceptions import CanvasError
from tests.support import Gate, ended
from tests.support.canvases import GRAPHS, build, check, expect, quick, specs
from tests.support.tasks import gated, identity


@quick(100)
@given(specs(features=()))
def test_any_nesting_gives_the_interpreters_value_and_runs_each_step_once(app, tmp_path, spec):
    check(spec, app, tmp_path)


@quick(200)
@given(specs())
def test_failures_retries_replacements_and_callbacks_follow_the_rules_on_workers(app, tmp_path, spec):
    check(spec, app, tmp_path)


@quick(200)
@given(specs())
def test_an_eager_run_follows_the_same_rules(app, tmp_path, spec):
    check(spec, app, tmp_path, eager=True)


@quick(60)
@given(specs(features=("graph",)))
def test_any_graph_gives_the_interpreters_value_and_runs_each_node_once(app, tmp_path, spec):
    check(spec, app, tmp_path)


@quick(150)
@given(specs(GRAPHS))
def test_graphs_with_failures_retries_replacements_and_callbacks_follow_the_rules(app, tmp_path, spec):
    check(spec, app, tmp_path)


@quick(30)
@given(specs(GRAPHS), st.randoms(use_true_random=True))
def test_pruning_any_step_of_any_graph_is_refused_or_fails_nothing_that_would_have_succeeded(app, tmp_path, spec, rng):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    gate = Gate(folder / "gate")
    run = (gated.si(0, gate.path) | identity.lazy(build(spec, str(folder / "log")))).delay()
    for step in rng.choices(list(run.graph), k=3):
        with contextlib.suppress(CanvasError):
            step.prune()
    gate.open()
    assert ended(run).successful() or expect(spec)[0].failed
    assert all(step.ready() for step in run.graph)
    assert len(run.metrics()) == 0
