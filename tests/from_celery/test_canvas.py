"""The methods of a canvas."""

from datetime import UTC, datetime, timedelta

import numpy
import pytest

from nbtasks import chord, group, signature
from tests.support.tasks import add, fail, identity, mark, xsum


def test_a_callback_that_is_linked_again_runs_once(app, log):
    fine, failing = add.s(1, 2), fail.s()
    for _ in range(2):
        fine.link(mark.s(log.path, "callback"))
        failing.link_error(mark.si(0, log.path, "errback"))
    fine.apply()
    failing.apply()
    assert log.lines() == ["callback", "errback"]


def test_callbacks_whose_arguments_cannot_be_compared_are_both_kept(app):
    call = add.s(1, 2)
    call.link(add.s(numpy.zeros(2)))
    call.link(add.s(numpy.ones(2)))
    assert len(call.options["link"]) == 2


@pytest.mark.parametrize(("option", "task"), [("link", identity), ("link_error", fail)])
def test_the_callback_of_a_send_or_a_clone_takes_the_place_of_the_signatures(app, log, option, task):
    call = task.s(1).set(**{option: mark.si(0, log.path, "own")})
    call.apply(**{option: mark.si(0, log.path, "send")})
    call.clone(**{option: mark.si(0, log.path, "clone")}).apply()
    call.apply()
    assert log.lines() == ["send", "clone", "own"]


def test_the_errback_of_a_send_is_added_to_a_chords(app, log):
    flow = chord([fail.s()], xsum.s()).on_error(mark.si(0, log.path, "own"))
    flow.apply(link_error=mark.si(0, log.path, "send"))
    assert sorted(log.lines()) == ["own", "send"]


def test_signature_copies_a_canvas_and_keeps_its_ids(app):
    flow = add.s(1, 2) | chord([add.s(1)], xsum.s())
    frozen = flow.freeze()
    before = flow.to_dict()
    copy = signature(flow).set(priority=1)
    copy.tasks[0].args = (1, 10)
    copy.tasks[1].body.set(priority=2)
    assert flow.to_dict() == before
    assert copy.apply() == frozen
    assert frozen.get() == 12


def test_a_node_from_signature_is_the_same_step(app, log):
    node = mark.lazy(1, log.path, "ran")
    add.lazy(node, signature(node)).apply().get()
    assert log.lines() == ["ran"]


@pytest.mark.parametrize("before", [lambda: add.s(1, 2), lambda: group(add.s(1, 2))], ids=["chain", "chord"])
def test_freezing_keeps_the_id_of_the_last_step(app, before):
    own_id = app.task(lambda self: self.request.id, bind=True)
    last = own_id.si()
    fixed = last.freeze().id
    flow = before() | last
    assert flow.freeze().id == flow.apply().get() == fixed


def test_a_member_that_is_added_to_a_chord_keeps_the_id_of_its_last_step(app):
    grow = app.task(lambda self: self.add_to_chord(add.s(1, 2) | add.s(1).set(task_id="added")).id, bind=True)
    assert chord([grow.s()], identity.s()).apply().get() == ["added", 4]


def test_the_countdown_of_a_send_wins_over_the_signatures_eta(app):
    tomorrow = add.s(1, 2).set(eta=datetime.now(UTC) + timedelta(days=1))
    assert tomorrow.apply_async(countdown=0.01).get(60) == 3


def test_a_signatures_args_can_be_set_to_a_list(app):
    call = add.s().set(priority=1)
    call.args = [2]
    assert call.apply([1]).get() == (identity.s(1) | call).apply().get() == 3


def test_an_empty_group_is_false(app):
    assert not group([])
    assert group(add.s(1, 2))
    hand_over = app.task(lambda self: self.replace(group([])), bind=True)
    assert hand_over.apply().get() == []
    assert signature(chord([add.s(1, 2)], group([])).to_dict()).apply().get() == []
