import dataclasses
import functools
import pickle
import random
import sys
import threading

import pandas
import pytest

from nbtasks import App, GroupResult, as_completed, chain, chord, group, signature
from nbtasks.canvas.inputs import InputFinder
from nbtasks.core import plan
from nbtasks.core.calls import read_call
from nbtasks.exceptions import CanvasError, LimitExceededError, TaskRevokedError, TimeoutError, UnknownResultError
from nbtasks.results import reference_of
from nbtasks.runs.compiler import Compiler
from tests.support import ended, eventually, in_cell
from tests.support.tasks import add, delivery, fail, gated, identity, mark, mul, xsum

pytestmark = pytest.mark.usefixtures("app")


def ladder(diamonds):
    return functools.reduce(lambda top, _: add.lazy(mul.lazy(top, 1), identity.lazy(top)), range(diamonds), 1)


def compiled(app, canvas):
    return Compiler(app.tasks, app.router, app.conf, app._engine.eager_connection.packer()).plan(canvas)


# Sharing


def test_two_branches_see_the_same_random_value(either):
    split = either.task(lambda: random.random(), name="draw").lazy()
    run = identity.lazy({"train": identity.lazy(split), "test": (identity.lazy(x=split), [split, 7])}).delay()
    drawn = run[split].get()
    assert run.get() == {"train": drawn, "test": (drawn, [drawn, 7])}


def test_equal_calls_are_two_nodes_and_a_clone_is_another(log):
    first = mark.lazy(1, log.path)
    assert ~xsum.lazy([first, first, first.clone(), mark.lazy(1, log.path)]) == 4
    assert log.lines() == ["1"] * 3


def test_a_node_is_one_step_in_chains_groups_and_their_clones(either, log):
    one = mark.lazy(1, log.path)
    flow = group(add.lazy(one, 1), one, one | mul.s(5), one)
    assert ~flow.clone() == [2, 1, 5, 1]
    assert log.lines() == ["1"]


def test_other_canvases_stand_for_their_values_in_lazy_and_run_once(log):
    members, series = mark.each([1, 2], log=log.path), add.s(1, 1) | mul.s(3)
    run = identity.lazy([members, xsum.lazy(members), series, add.s(2, 2)]).delay()
    assert run.get() == [[1, 2], 3, 6, 4]
    assert (run[members][1].get(), run[series].get(), sorted(log.lines())) == (2, 6, ["1", "2"])


def test_a_node_stands_for_its_value_in_s_si_delay_and_each(either):
    two = add.lazy(1, 1)
    assert ~(add.s(two, 1) | mul.s(two) | identity.s()) == 6
    assert ~(add.s(1, 1) | xsum.si([two, two])) == 4
    assert add.delay(two, y=two).get() == 4
    assert group(add.s(1), mul.s(5)).delay(two).get() == [3, 10]
    assert ~add.each([1, two], y=two) == [3, 4]


def test_a_signature_beside_a_node_still_arrives_as_data():
    assert identity.delay([add.lazy(1, 1), add.s(1, 2)]).get() == [2, add.s(1, 2)]


def test_a_graph_waits_for_the_chain_before_it_and_takes_no_input_from_it(gate):
    leaf = identity.lazy(1)
    run = (gated.s(10, gate.path) | group(add.lazy(leaf, 1), mul.lazy(leaf, 5))).delay()
    gate.arrived()
    assert run[leaf]._reference.record.state == plan.WAITING
    gate.open()
    assert run.get() == [2, 5]


def test_a_group_whose_member_leads_up_to_another_waits_for_the_chain_before_it_too(log):
    def flow(label):
        leaf = mark.lazy(mark.lazy(label, log.path), log.path)
        return identity.lazy(group(leaf, identity.lazy(identity.lazy(leaf))))

    unneeded = identity.si(0).on_error(flow("errback"))
    ended(group(fail.si() | flow("skipped"), unneeded | flow("ran")).delay())
    assert log.lines() == ["ran", "ran"]


def test_a_node_does_not_wait_for_a_chain_that_only_some_of_its_uses_are_in():
    leaf = identity.lazy(1)
    run = group(fail.s() | add.lazy(leaf, 1), mul.lazy(leaf, 5)).delay()
    assert run[1].get() == 5


def test_a_task_can_replace_itself_with_a_graph(either):
    @either.task(bind=True)
    def grow(self, n):
        shared = add.lazy(n, n)
        return self.replace(xsum.s([shared, mul.lazy(shared, 2)]))

    assert ~add.lazy(grow.lazy(1), grow.lazy(2)) == 18


def test_a_graph_survives_pickling_and_can_be_a_tasks_global(app, log):
    one = mark.lazy(1, log.path)
    flow = add.lazy(one, identity.lazy(one))
    assert pickle.loads(pickle.dumps(flow)).delay()[flow].get() == 2
    assert app.task(lambda self: self.replace(flow), name="hand over", bind=True).delay().get() == 2
    assert log.lines() == ["1", "1"]


# Handles


def test_a_handle_stands_for_its_value_and_holds_no_executor_meanwhile(gate):
    first = gated.delay(3, gate.path)
    run = add.lazy(first, xsum.lazy([first, first])).delay()
    gate.arrived()
    assert add.delay(1, 1).get(60) == 2 and not run.ready()
    gate.open()
    assert run.get() == 9


def test_a_handles_value_is_kept_for_a_graph_when_its_own_run_is_gone(app):
    done = ended(add.delay(40, 1))
    run = identity.lazy(done).apply_async(countdown=0.3)
    done.forget()
    assert run.get(60) == 41


def test_a_handle_that_keeps_no_value_is_refused_as_an_input(app):
    with pytest.raises(CanvasError, match="ignore_result"):
        identity.lazy(add.apply_async((1, 2), ignore_result=True)).delay()


def test_a_handle_whose_list_would_have_none_for_an_ignored_value_is_refused(app, gate):
    with pytest.raises(CanvasError, match=r"add\(2, y=1\) was sent with ignore_result"):
        identity.lazy(group(add.s(1, 1), add.s(2, y=1).set(ignore_result=True)).delay()).delay()

    @app.task(bind=True)
    def hands_over(self):
        gate.wait()
        return self.replace(add.s(1, 1).set(ignore_result=True))

    run = identity.lazy(hands_over.delay()).delay()
    gate.open()
    with pytest.raises(CanvasError, match="ignore_result"):
        run.get(60)


@pytest.mark.parametrize("forgotten", ["run", "pending step"])
def test_a_handle_that_is_forgotten_before_its_value_is_taken_fails_the_graph_and_says_why(gate, forgotten):
    source = group(add.s(1, 1).set(countdown=3600)).delay()
    run = (gated.si(0, gate.path) | identity.lazy(source[0])).delay()
    if forgotten == "run":
        source.revoke()
        ended(source).forget()
    else:
        source[0].forget()
    gate.open()
    with pytest.raises(UnknownResultError, match="before the graph took it"):
        run.get(60)
    if forgotten != "run":
        source.revoke()


def test_handles_cross_between_eager_runs_and_workers():
    assert ~add.lazy(add.apply((1, 1)), 1) == 3
    assert add.lazy(add.delay(1, 1), 1).apply().get() == 3
    assert ~mul.each(identity.each([1, 2]).delay(), y=2) == [2, 4]


def test_a_handle_that_failed_fails_what_takes_it(either):
    with pytest.raises(ValueError, match="failed with"):
        ~identity.lazy(fail.delay())
    with pytest.raises(UnknownResultError):
        identity.lazy(either.AsyncResult("never sent")).delay()


# each


@pytest.mark.parametrize("width", [0, 1, 40])
def test_each_makes_a_step_for_each_item_that_a_step_gives(either, width):
    doubled = mul.each(identity.lazy(range(width)), y=add.lazy(1, 1))
    run = identity.lazy([xsum.lazy(doubled), add.each(doubled, y=1)]).delay()
    assert run.get() == [width * (width - 1), [2 * n + 1 for n in range(width)]]
    assert [member.get() for member in run[doubled]] == [2 * n for n in range(width)]


def test_the_handle_of_an_each_is_a_groups_once_its_members_are_made(app, gate):
    members = add.each(gated.lazy([1, 2, 3], gate.path), y=10)
    frozen, run = members.freeze(), members.delay()
    assert {type(handle) for handle in (frozen, run, run[members], app.AsyncResult(run.id))} == {GroupResult}
    assert (run.completed_count(), run.failed(), run.waiting(), run.children) == (0, False, True, [])
    for look in len, list, lambda handle: handle[:1]:
        with pytest.raises(LookupError, match="no members yet"):
            look(run)
    with pytest.raises(TimeoutError):
        next(run.iterate(0))
    threading.Thread(target=lambda: (gate.arrived(), gate.open())).start()
    assert sorted(run.iterate(60)) == [11, 12, 13]
    assert (len(run), run.completed_count(), [member.args for member in run[1:]]) == (3, 3, [(2,), (3,)])
    assert [member.get() for member in run] == run.join(60) == [11, 12, 13]


def test_iterating_over_an_each_whose_list_failed_gives_that_failure(either):
    run = identity.each(fail.lazy()).delay()
    with pytest.raises(ValueError, match="failed with"):
        list(run.iterate(60))
    assert list(map(type, run.iterate(60, propagate=False))) == [ValueError]
    with pytest.raises(LookupError, match="without making members"):
        len(run)
    assert list(identity.each(identity.lazy([])).delay().iterate(60)) == []


def test_each_is_a_chords_header_as_a_group_is(app):
    inverse = app.task(lambda x: 6 // x, name="inverse")
    kinds = app.task(lambda values: [type(value).__name__ for value in values], name="kinds")
    assert ~chord(inverse.each(identity.lazy([1, 2])), xsum.s()) == 9
    members = inverse.each(identity.lazy([1, 0]))
    assert ~chord(members, kinds.s(), allow_failures=True) == ["int", "ZeroDivisionError"]
    run = ended((members | xsum.s()).delay())
    assert run.failed() and run.resume(allow_failures=True).get() == 6
    with pytest.raises(CanvasError, match="clone"):
        group(chord(members, kinds.s(), allow_failures=True), xsum.lazy(members)).delay()


def test_the_members_of_each_get_its_route_and_options(app):
    probe = app.task(lambda self, _: (self.request.delivery_info, self.request.headers), name="probe", bind=True)
    options = {"queue": "heavy", "priority": 2, "headers": {"a": 1}, "expires": 600}
    assert ~probe.each(identity.lazy([1])).set(**options) == ~probe.each([1]).set(**options)


def test_the_members_of_each_get_the_needs_that_it_was_sent_with(app):
    members = identity.each(identity.lazy([1])).set(needs={"cpu": 1, "memory": "1MB"})
    runs = members.delay(), identity.each([1]).set(needs={"cpu": 1, "memory": "1MB"}).delay()
    assert [run.get(60) for run in runs] == [[1], [1]]
    late, plain = (read_call(reference_of(run[0]).record.call).needs for run in runs)
    assert late == plain and late


def test_each_with_a_failed_member_gives_what_a_group_gives(either):
    invert = either.task(lambda x: 6 // x, name="invert_each")
    values = ended(invert.each(identity.lazy([1, 0])).delay()).get(propagate=False)
    assert list(map(type, values)) == [int, ZeroDivisionError]


@pytest.mark.parametrize(
    ("items", "said"),
    [(7, "gave int"), (None, "gave NoneType"), ({"a": 1}, "gave dict"), ("ab", "letters"),
     (pandas.DataFrame({"a": [1]}), r'to_dict\("records"\)')],
)  # fmt: skip
def test_each_over_a_value_that_is_no_list_says_so(items, said):
    with pytest.raises(CanvasError, match=said):
        identity.each(identity.lazy(items)).apply().get()


def test_items_that_are_no_list_are_refused_at_once():
    for method in identity.each, identity.map, identity.starmap:
        with pytest.raises(CanvasError, match=r'to_dict\("records"\)'):
            method(pandas.DataFrame({"a": [1]}))
    with pytest.raises(CanvasError, match="not int"):
        identity.each(7)
    with pytest.raises(CanvasError, match=r"use each\(\)"):
        identity.map(identity.lazy([1]))
    with pytest.raises(CanvasError, match="does not fit"):
        add.each(identity.lazy([1])).delay()


# Options, callbacks, the cache, revoking and resuming


def test_a_nodes_options_are_its_own_and_a_sends_are_the_whole_graphs():
    plain, routed = delivery.lazy(), delivery.lazy().set(queue="own")
    flow = delivery.lazy(plain, routed).set(queue="last")
    for options, queues in ({}, ["default", "own", "last"]), ({"queue": "all"}, ["all", "own", "all"]):
        run = flow.apply_async(**options)
        assert [run[node].queue for node in (plain, routed, flow)] == queues
        run.get()


def test_a_named_graph_is_found_again_with_its_nodes(app):
    two = add.lazy(1, 1)
    mul.lazy(two, 5).set(name="a graph").apply_async(priority=1)
    assert app.runs()["a graph"][two].get() == 2


def test_a_sends_countdown_holds_back_the_whole_graph_once(app):
    flow = add.lazy(identity.lazy(identity.lazy(1)), identity.lazy(2))
    steps = compiled(app, flow._sent_with((), {}, {"countdown": 60})).steps
    assert [step.delay for step in steps if not step.waits] == [60, 60]
    assert [step.delay for step in steps if step.waits] == [0, 0]


@pytest.mark.parametrize("is_input", [False, True])
def test_a_countdown_is_waited_for_once_where_a_groups_members_take_each_others_values(app, is_input):
    leaf, link = identity.lazy(1), identity.lazy(2)
    members = group(leaf, leaf, identity.lazy(leaf) | link, identity.lazy(identity.lazy(link)))
    flow = identity.lazy(members) if is_input else members
    steps = compiled(app, flow._sent_with((), {}, {"countdown": 60})).steps
    assert [(step.waits, step.delay) for step in steps if step.task and step.delay] == [(0, 60)]


def test_a_countdown_holds_back_an_input_that_two_links_take_and_a_step_whose_input_is_an_empty_group(app):
    leaf = mul.lazy(1, 1)
    for flow, first in (identity.lazy(leaf) | add.s(leaf), "mul"), (xsum.lazy(identity.each([])), "xsum"):
        steps = compiled(app, flow._sent_with((), {}, {"countdown": 60})).steps
        assert [(step.task, step.delay) for step in steps if step.task and step.delay] == [(first, 60)]


def test_an_errback_is_told_of_an_inputs_failure_with_that_steps_arguments(app):
    errback = app.task(lambda request, exc, traceback: [request.task, request.args], name="told").s()
    told = errback.freeze()
    identity.lazy(identity.lazy(fail.lazy(add.lazy(1, 2)))).on_error(errback).delay()
    assert told.get() == ["fail", (3,)]


def test_an_error_tells_a_node_from_its_like_by_where_its_input_came_from():
    with pytest.raises(ValueError) as caught:
        ~xsum.lazy([fail.lazy(identity.lazy(mul.lazy("oslo", 1)))])
    assert "fail(<identity>) after mul('oslo', 1)" in caught.value.__notes__[-1]


def test_an_errbacks_inputs_run_only_if_it_does(log):
    for first, lines in (identity.lazy(1), []), (fail.lazy(), ["cleaning"]):
        leaf = mark.lazy("cleaning", log.path)
        ended(first.on_error(group(identity.si(1) | identity.lazy(leaf), identity.lazy(leaf))).delay())
        assert log.lines() == lines


def test_a_value_with_ignore_result_is_kept_until_its_last_use(either):
    shared = identity.lazy(2).set(ignore_result=True)
    run = add.lazy(mul.lazy(shared, shared), add.lazy(identity.lazy(shared), shared)).delay()
    assert (run.get(), run[shared].get()) == (8, None)
    eventually(lambda: not run[shared]._reference.record.value)


def test_a_node_that_keeps_its_result_has_it_in_each_place_whatever_the_default(app):
    app.conf.task_ignore_result = True
    two = add.lazy(1, 1).set(ignore_result=False)
    assert group(two, two).delay().get(60) == [2, 2]


def test_the_default_rate_limit_does_not_slow_the_steps_that_only_pass_a_value_on(app):
    pending = add.apply_async((1, 1), countdown=3600)
    app.conf.task_default_rate_limit = "1/h"
    node = identity.lazy(pending)
    limited = {step.task: bool(step.interval) for step in compiled(app, group(node, node)).steps if step.task}
    assert limited == {"identity": True, "nbtasks.value": False, "nbtasks.result_of": False}
    pending.revoke()


def test_the_cache_compares_the_values_of_inputs(app, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cube = app.task(lambda x: x**3, name="graph cube", cache=True)
    cube.cache_clear()
    hits = []
    for source in add.lazy(1, 1), mul.lazy(1, 2), add.lazy(1, 2):
        run = ended(cube.lazy(source).delay())
        hits.append((run.get(), bool(run._reference.record.flags & plan.CACHED)))
    assert hits == [(8, False), (8, True), (27, False)]
    members = ended(cube.each(identity.lazy([3, 4])).delay())
    assert members[0].why().hit and "1 of 2 cached steps hit" in members.why()


def test_revoking_a_node_stops_only_what_takes_it_and_resume_goes_on(gate):
    held = identity.lazy(gated.lazy(1, gate.path))
    other = add.lazy(1, 1)
    run = add.lazy(held, other).delay()
    run[held].revoke()
    gate.open()
    with pytest.raises(TaskRevokedError):
        run.get()
    assert run[other].get() == 2
    assert ended(run).resume().get() == 3


def test_revoking_a_step_stops_the_whole_graph_that_replaced_it(app):
    later = identity.lazy(1).set(countdown=3600)
    grow = app.task(lambda self: self.replace(add.lazy(identity.lazy(later), 1)), name="grow", bind=True).lazy()
    run = identity.lazy(grow).delay()
    eventually(lambda: run[grow]._reference.record.flags & plan.REPLACED)
    run[grow].revoke()
    assert ended(run)[later].state == "REVOKED"


def test_stale_runs_again_what_follows_a_changed_node_and_nothing_else(app, log, monkeypatch):
    source = "@task(name='sizes')\ndef sizes(): return [1] * %d"
    items = in_cell(app, source % 2, monkeypatch).sizes.lazy()
    run = add.lazy(xsum.lazy(mark.each(items, log=log.path)), mark.lazy(10, log.path)).delay()
    assert run.get() == 12
    in_cell(app, source % 3, monkeypatch)
    assert run.resume(stale=True).get() == 13
    assert sorted(log.lines()) == ["1"] * 5 + ["10"]


def test_no_wait_hangs_on_the_members_that_an_each_had_before_its_list_was_made_again(app, monkeypatch):
    source = "@task(name='pauses')\ndef pauses(): return %s"

    @app.task(bind=True)
    def pause(self, seconds):
        if seconds:
            raise self.retry(countdown=seconds)

    run = pause.each(in_cell(app, source % [0, 3600, 3600], monkeypatch).pauses.lazy()).delay()
    values, members = run.iterate(60), as_completed(run, 60)
    assert (next(values), next(members).args) == (None, (0,))
    old = run[1:]
    in_cell(app, source % [0], monkeypatch)
    assert run.resume(stale=True).get(60) == [None]
    assert set(members) == set(as_completed(old, 60)) == set(old) and old[0].state == "UNKNOWN"
    for wait in lambda: old[0].get(0), lambda: next(values):
        with pytest.raises(UnknownResultError, match="no longer part of its run"):
            wait()


def test_resume_fixes_the_task_of_each_and_keeps_the_members_that_succeeded(app, log, monkeypatch):
    source = "@task(name='invert')\ndef invert(x): return 6 // %s"
    invert = in_cell(app, source % "x", monkeypatch).invert
    run = ended(xsum.lazy(invert.each(mark.lazy([1, 0], log.path))).delay())
    in_cell(app, source % "(x + 2)", monkeypatch)
    assert run.resume().get() == 6 + 3
    assert run.resume(stale=True).get() == 2 + 3
    assert len(log.lines()) == 1


def test_allow_failures_leaves_out_a_member_whose_own_input_failed_and_runs_a_shared_one_again(app, log):
    @app.task
    def note_and_fail():
        log.add("ran")
        raise ValueError

    own = ended(xsum.lazy(group(add.lazy(it, 1) for it in (identity.lazy(1), note_and_fail.lazy()))).delay())
    assert (own.resume(allow_failures=True).get(60), log.lines()) == (2, ["ran"])
    shared = ended(xsum.lazy(add.grid(x=[note_and_fail.lazy()], y=[1, 2])).delay())
    assert ended(shared.resume(allow_failures=True)).failed() and log.lines() == ["ran"] * 3


@pytest.mark.parametrize("secret", [None, "s" * 32], ids=["json", "secret"])
def test_a_graph_runs_on_a_fleet_that_serves_only_its_queue(make_fleet, secret):
    fleet = make_fleet("redis", secret=secret)
    fleet.worker("-Q", "heavy")
    fleet.app()
    items = identity.lazy([1, add.apply_async((1, 1), queue="heavy")]).set(ignore_result=True)
    total = xsum.lazy(mul.each(items, y=2))
    flow = group(total, identity.lazy({"items": items}), total).on_error(identity.si(items))
    assert xsum.apply_async([[add.lazy(1, 1).set(queue="heavy")]], queue="heavy").get(60) == 2
    assert flow.apply_async(queue="heavy").get(60) == [6, {"items": [1, 2]}, 6]


# Bad input


def test_a_node_is_not_unpacked_and_ignores_no_arguments_of_its_send():
    with pytest.raises(TypeError, match="no value yet to index or unpack"):
        _first, _second = identity.lazy([1, 2])
    with pytest.raises(CanvasError, match="takes no more arguments"):
        add.lazy(1, y=2).delay(y=3)


def test_a_node_is_neither_true_nor_false():
    with pytest.raises(TypeError, match=r"add\(1, 2\) has no value yet"):
        bool(add.lazy(1, 2))


def test_a_node_can_stand_wherever_a_signature_can(either):
    def node():
        return add.lazy(1, 2)

    assert chord([node()], node()).delay().get(60) == chord(node())(node()).get(60) == 3
    assert chain(node()).delay().get(60) == signature(node()).delay().get(60) == 3
    assert group(node()).delay().get(60) == [3]
    assert node().interact().run().get(60) == 3
    assert add.apply_async((2, 2), link=node(), link_error=node()).get(60) == 4
    assert add.s(2, 2).set(link=node()).on_error(node()).clone().delay().get(60) == 4


@dataclasses.dataclass
class Holder:
    held: object


@pytest.mark.parametrize(
    "hide", [lambda node: {node}, lambda node: {node: 1}, Holder, lambda node: [Holder([node])], identity.s]
)
def test_a_node_that_cannot_be_replaced_by_its_value_is_refused(hide):
    with pytest.raises(CanvasError, match=r"holds the node add\(1, 2\)"):
        identity.delay(hide(add.lazy(1, 2)))


def test_a_node_of_another_app_is_refused(app):
    other = App("other", set_as_current=False).task(abs).lazy(-1)
    own = app.task(lambda x: x, name="own")
    for flow in own.lazy(other), own.s([other]), group(own.s(1), other), own.each(other):
        with pytest.raises(CanvasError, match="another app"):
            flow.delay()


def test_a_graph_that_waits_for_itself_is_refused():
    later, parts = identity.lazy(1), []
    parts.append(xsum.lazy(parts))
    for flow in identity.lazy(later) | later, parts[0]:
        with pytest.raises(CanvasError, match="waits for itself"):
            flow.delay()


def test_asking_for_a_node_that_is_not_in_the_run_says_so():
    run = add.lazy(1, 2).delay()
    with pytest.raises(KeyError, match="no node of this run"):
        run[add.lazy(1, 2)]
    with pytest.raises(TypeError, match="one step"):
        run[0]


def test_a_graph_has_no_celery_form():
    for flow in add.lazy(1, 2), identity.s([add.lazy(1, 2)]), chain(add.lazy(1, 2)):
        with pytest.raises(CanvasError, match="no shared steps"):
            flow.to_dict()


def test_a_graph_past_max_steps_is_refused(app):
    app.conf.max_steps = 20
    with pytest.raises(LimitExceededError, match="max_steps"):
        ladder(10).delay()


# Size


def test_a_ladder_of_diamonds_has_a_step_for_each_node_and_a_short_repr(app):
    flow = ladder(100)
    assert repr(flow) == "add(<mul>, <identity>)"
    assert len(compiled(app, flow).steps) == 300
    assert ~flow == 2**100


def test_a_graph_can_be_deeper_than_the_recursion_limit(app):
    depth = 10 * sys.getrecursionlimit()
    flow = functools.reduce(lambda before, _: add.lazy(before, 1), range(depth), fail.lazy())
    assert repr(flow) == "add(<add>, 1)"
    run = flow.delay()
    with pytest.raises(ValueError, match="failed with"):
        run.get()
    assert f"add ×{depth:,}" in run._repr_html_()


def test_a_send_without_nodes_does_not_search_its_arguments():
    alive = add.lazy(1, 2)
    called = set()
    sys.setprofile(lambda frame, event, arg: called.add(frame.f_code))
    try:
        identity.delay([[number] for number in range(100)])
        assert InputFinder.find.__code__ not in called
        identity.delay([alive])
        assert InputFinder.find.__code__ in called
    finally:
        sys.setprofile(None)
