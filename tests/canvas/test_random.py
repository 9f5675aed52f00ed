from hypothesis import given

from tests.support.canvases import GRAPHS, check, quick, specs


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
