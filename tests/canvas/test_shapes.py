import functools
import itertools
import operator

import pytest

from nbtasks import chain, chord, group, signature
from nbtasks.exceptions import CanvasError, ChordError, DuplicateIdError, LimitExceededError, TaskRevokedError
from tests.support import ended, eventually
from tests.support.tasks import add, fail, gated, identity, mark, mul, slow, xsum

CASES = {
    "chords nested in a header": (
        lambda: add.s(1, 1) | chord([add.s(1) | mul.s(2), add.s(2) | chord([mul.s(2), mul.s(3)], xsum.s())], xsum.s()),
        26,
    ),
    "a group in a group": (lambda: group(group(identity.s(1), identity.s(2)), identity.s(3)) | identity.s(), [1, 2, 3]),
    "a slow first member": (lambda: chord([slow.s(0, 0.5), identity.s(1)], identity.s()), [0, 1]),
    "an empty header": (lambda: chord([], xsum.s()), 0),
    "an empty group in a chain": (lambda: chain(group([]), identity.s()), []),
    "an empty group alone": (lambda: group(), []),
    "a group of one": (lambda: add.s(1, 1) | group([add.s(1)]) | xsum.s(), 3),
    "a chain that ends in a group is one item": (lambda: group(add.s(1, 1) | group(add.s(1), add.s(2))), [[3, 4]]),
    "an immutable step": (lambda: add.s(1, 1) | add.si(5, 5), 10),
    "each": (lambda: add.each([1, 2], y=10), [11, 12]),
    "map": (lambda: xsum.map([[1, 2], [3]]), [3, 3]),
    "starmap": (lambda: add.starmap([(1, 2), (3, 4)]) | xsum.s(), 10),
    "chunks": (lambda: add.chunks(zip(range(5), range(5), strict=True), 2), [[0, 2], [4, 6], [8]]),
    "a signature by name": (lambda: signature("add", (1, 2)) | signature("mul", (4,)), 12),
}


@pytest.mark.parametrize("case", CASES)
def test_a_canvas_gives_the_right_value(either, case):
    make, value = CASES[case]
    assert make().delay().get(60) == value
    assert signature(make().to_dict()).delay().get(60) == value


def test_groups_in_a_row_run_each_step_once(either, log):
    @either.task
    def total(numbers):
        log.add("ran")
        return sum(numbers)

    first = group(total.s([1, 1]), total.s([2, 2]))
    assert ~chain(first, group(total.s(), total.s()), group(total.s(), total.s()), total.s()) == 24
    assert len(log.lines()) == 7


def test_one_canvas_can_be_sent_again_with_other_arguments(either):
    flow = group(add.s(1) | mul.s(2), add.s(2) | mul.s(3))
    assert [flow.delay(1).get(60), flow.delay(5).get(60)] == [[4, 9], [12, 21]]


def test_a_calls_arguments_go_in_front_of_a_clones(either):
    assert (add.s() | add.s(1)).clone(args=(2,)).delay(3).get(60) == 6
    assert identity.s(x=1).clone(kwargs={"x": 2}).delay(x=3).get(60) == 3


def test_composing_and_sending_leave_the_operands_alone(app):
    first, second = add.s(1, 1) | add.s(1), group(add.s(1), add.s(2))
    before = first.to_dict(), second.to_dict()
    assert (first | second | xsum.s() | second).apply_async(queue="other", link=identity.s()).get(60) == [10, 11]
    assert (first.to_dict(), second.to_dict()) == before


def test_calling_runs_a_signature_inline_and_sends_anything_else(app):
    assert add.s(2)(1) == 3
    assert add.starmap([(1, 2)])() == [3]
    assert (add.s(1) | mul.s(3))(1).get(60) == 6
    assert group(add.s(1))(1).get(60) == [2]
    assert chord([add.s(1, 1), add.s(2, 2)])(xsum.s()).get(60) == 6


def test_a_failure_skips_what_follows_and_leaves_nothing_pending(either):
    run = (add.s(1, 1) | fail.si() | group(add.s(1), add.s(2))).delay()
    with pytest.raises(ValueError, match="failed with") as raised:
        run.get(60)
    assert "fail()" in raised.value.__notes__[-1]
    assert [member.state for member in run] == ["FAILURE", "FAILURE"]
    assert run._reference.reader.info().open == 0
    assert isinstance(run.result, ValueError)


def test_a_chord_bodys_result_names_every_failed_member_while_siblings_still_run(either):
    run = chord([fail.s("a"), add.s(1, 1), fail.s("b")], xsum.s()).delay()
    with pytest.raises(ValueError, match="'a'"):
        run.get(60)
    assert isinstance(run.result, ChordError)
    assert "fail('a')" in str(run.result)
    assert "fail('b')" in str(run.result)
    assert run.result.failures == [run.parent[0].id, run.parent[2].id]
    assert run.parent[1].get() == 2


def test_with_allow_failures_the_body_gets_exceptions_in_their_places(either):
    failed, fine = chord([fail.s(), add.s(1, 1)], identity.s(), allow_failures=True).delay().get(60)
    assert (type(failed), fine) == (ValueError, 2)
    with pytest.raises(ValueError, match="before"):
        (fail.s("before") | chord([identity.s()], identity.s(), allow_failures=True)).delay().get(60)


def test_a_failure_deep_in_a_header_runs_the_errback_once_and_neither_body(either, log):
    inner = chord([fail.s(), fail.s()], mark.s(log.path, "inner"))
    run = chord([inner, add.s(1, 1)], mark.s(log.path, "outer")).on_error(mark.si(0, log.path, "errback")).delay()
    assert ended(run).failed()
    assert log.lines() == ["errback"]


def test_an_errback_gets_what_its_parameters_ask_for(either, log):
    @either.task
    def three(request, exc, traceback, extra):
        log.add([request.id, request.task, request.args, repr(exc), "raise ValueError" in traceback, extra])

    @either.task
    def one(task_id):
        log.add(task_id)

    run = (add.s(1, 1) | fail.s(3) | add.s(1)).apply_async(link_error=[three.s("extra"), one.s()])
    failed = ended(run).parent.id
    told = [failed, "fail", (2, 3), "ValueError('failed with (2, 3)')", True, "extra"]
    assert sorted(log.lines()) == sorted([failed, str(told)])


def test_a_link_gets_the_result_and_leaves_the_value_alone(either, log):
    run = add.apply_async((1, 2), link=mark.s(log.path) | fail.s())
    assert ended(run).get() == 3
    assert log.lines() == ["3"]


def test_a_group_from_a_generator_keeps_its_members(either):
    members = group(add.s(i, i) for i in range(3))
    assert members.to_graphviz().source
    assert [members.delay().get(60), members.delay().get(60)] == [[0, 2, 4]] * 2


@pytest.mark.parametrize("expires", [0, 0.2])
def test_nothing_of_a_running_chord_expires(app, gate, expires):
    app.conf.result_expires = expires
    run = chord([add.s(1, 1), gated.s(5, gate.path)], xsum.s()).delay()
    gate.arrived()
    app.conf.result_expires = 0.2
    witness = add.delay(0, 0)
    eventually(lambda: witness.state == "UNKNOWN")
    assert run.parent[0].get(60) == 2
    gate.open()
    assert run.get(60) == 7


def test_long_chains_need_no_recursion_and_store_bytes_in_proportion(app):
    def stored(flow, value):
        run = flow.delay()
        assert run.get(120) == value
        return app._engine.connection.store.footprints([run.id])[run.id]

    def steps(count):
        return functools.reduce(operator.or_, [add.s(0, 1), *[add.s(1)] * (count - 1)])

    def chords(count):
        return chain(identity.s(0), *[chord([identity.s()] * 5, xsum.s()) for _ in range(count)])

    assert stored(steps(5000), 5000) < 11 * stored(steps(500), 500)
    assert stored(chords(73), 0) < 11 * stored(chords(7), 0)


def test_revoking_a_chain_by_its_id_stops_every_later_step(make_app, gate, log):
    app = make_app()
    run = (gated.s(1, gate.path) | mark.s(log.path) | mark.s(log.path)).delay()
    gate.arrived()
    app.AsyncResult(run.id).revoke()
    with pytest.raises(TaskRevokedError):
        run.get(60)
    gate.open()
    assert ended(run).parent.parent.get() == 1
    app.close()
    assert add.delay(1, 1).get(60) == 2
    assert log.lines() == []


def test_revoking_another_id_stops_that_step_and_what_depends_on_it(app, gate):
    run = group(gated.s(1, gate.path) | add.s(1) | add.s(1), gated.s(2, gate.path) | add.s(1)).delay()
    run[0].parent.revoke()
    gate.open()
    assert [member.state for member in ended(run)] == ["REVOKED", "SUCCESS"]


def test_a_fixed_id_is_used_once_and_a_clone_drops_it(either):
    flow = add.s(1, 1) | (last := add.s(1))
    handle = last.freeze()
    assert handle.state == "UNKNOWN"
    assert flow.delay().id == handle.id
    assert handle.get(60) == 3
    with pytest.raises(DuplicateIdError, match="clone"):
        flow.delay()
    assert flow.clone().delay().get(60) == 3
    twice = add.s(1, 1).set(task_id="twice")
    with pytest.raises(DuplicateIdError):
        group(twice, twice).delay()
    assert either.AsyncResult("twice").state == "UNKNOWN"


def test_skew_gives_growing_countdowns_to_copies(app):
    member = add.s(1, 1)
    assert [task.options["countdown"] for task in group([member] * 4).skew(1, 3).tasks] == [1, 2, 3, 3]
    assert member.options == {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: add.delay(1), "missing a required argument: 'y'"),
        (lambda: (add.s(1, 1) | add.s(1, 1)).delay(), r"too many.*\.si\(\)"),
        (lambda: add.map([1]).delay(), "missing a required argument"),
        (lambda: add.chunks(["ab", "cd"], 1), "no tuple"),
        (lambda: add.each("ab"), "into letters"),
        (lambda: add.s(1, 1) | xsum, r"Write xsum\.s"),
        (lambda: add | xsum.s(), r"Write add\.s"),
        (lambda: group([1]), "not int"),
        (lambda: chain().delay(), "empty"),
        (lambda: chord([add.s(1, 1)]).delay(), "no body"),
        (lambda: identity.apply_async("x"), r"write \(x,\)"),
    ],
)
def test_what_cannot_work_is_refused_at_the_send(app, make, message):
    with pytest.raises(CanvasError, match=message):
        make()


def test_a_canvas_past_a_limit_is_refused_before_it_is_compiled(app):
    huge = deep = add.s(1, 1)
    for _ in range(60):
        huge = group(huge, huge)
    with pytest.raises(LimitExceededError, match="max_steps"):
        huge.delay()
    for _ in range(100):
        deep = group(deep | identity.s())
    assert str(deep.delay().get(60)) == "[" * 100 + "2" + "]" * 100
    for _ in range(5000):
        deep = group(deep | identity.s())
    with pytest.raises(LimitExceededError, match="max_nesting"):
        deep.delay()
    loop = add.s(1, 1)
    loop.link(loop)
    with pytest.raises(LimitExceededError, match="contains itself"):
        loop.delay()


@pytest.mark.parametrize("method", ["map", "starmap", "chunks"])
@pytest.mark.parametrize("items", [lambda: itertools.repeat((1, 2)), lambda: range(10**30)], ids=["endless", "range"])
def test_items_that_may_never_end_are_refused(method, items):
    with pytest.raises(LimitExceededError, match=r"8,000,000 items.*as a list"):
        getattr(add, method)(items(), *[100] * (method == "chunks"))
