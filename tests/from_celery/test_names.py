"""What Celery's projects import, and what they do with canvases and handles."""

import importlib
import json

import celery
import celery.states
import pytest

import nbtasks
from nbtasks import ResultSet, Signature, chain, chord, group, states
from nbtasks.exceptions import CanvasError, TimeoutError
from tests.support import ROOT
from tests.support.tasks import gated


@pytest.fixture
def echo(app):
    app.conf.task_always_eager = True
    return app.task(lambda *args, **kwargs: [*args, *kwargs], name="echo")


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("", "Celery Signature Task chain chord current_app group shared_task signature states"),
        (".canvas", "Signature chain chord group signature"),
        (".exceptions", "CeleryError ImproperlyConfigured MaxRetriesExceededError OperationalError"),
        (
            ".exceptions",
            "Retry SoftTimeLimitExceeded TimeoutError",
        ),
        (".result", "AsyncResult EagerResult GroupResult ResultSet"),
        (".schedules", "BaseSchedule crontab schedstate schedule"),
        (".signals", "task_failure task_postrun task_prerun worker_process_init"),
        (".utils", "uuid"),
        (".utils.log", "get_logger get_task_logger"),
    ],
)
def test_the_usual_imports_work_with_only_the_package_changed(path, names):
    for package in "celery", "nbtasks":
        module = importlib.import_module(package + path)
        assert [name for name in names.split() if not hasattr(module, name)] == []


def test_states_has_celerys_states_and_every_state_of_a_handle():
    for name, theirs in vars(celery.states).items():
        if name.endswith("_STATES"):
            assert getattr(states, name) >= theirs
        elif isinstance(theirs, str) and name.isupper():
            assert getattr(states, name) == theirs
    manual = (ROOT / "docs/results.md").read_text()
    assert {state for state in states.ALL_STATES if f"| `{state}` |" not in manual} <= {"RECEIVED", "REJECTED"}


def test_chains_groups_and_chords_are_signatures_that_from_dict_reads(echo):
    def canvases(library, call):
        return [call(1), call(1) | call(2), library.group(call(1), call(2)), library.chord([call(1)], call(2))]

    theirs = celery.Celery(set_as_current=False)
    foreign = canvases(celery, lambda *args: theirs.signature("echo", args))
    for ours, other in zip(canvases(nbtasks, echo.s), foreign, strict=True):
        assert isinstance(ours, Signature)
        assert ours.task == other.task
        for copy in Signature.from_dict(json.loads(json.dumps(other))), Signature.from_dict(ours.to_dict()):
            assert (type(copy), copy.delay().get()) == (type(ours), ours.delay().get())
    with pytest.raises(CanvasError, match="takes a dict"):
        Signature.from_dict("echo")


def test_a_bare_task_in_a_header_or_a_group_is_its_signature(echo):
    assert chord([echo, echo.s(1)], echo.s()).delay(0).get() == [[[0], [0, 1]]]
    assert group(echo).delay(2).get() == [[2]]
    with pytest.raises(CanvasError, match=r"\.s\("):
        chain(echo, echo)


def test_a_chord_that_is_called_passes_on_none_and_takes_a_body_only_once(echo):
    whole = chord([echo.s()], echo.s())
    assert (whole(None).get(), whole().get()) == ([[[None]]], [[[]]])
    assert chord([echo.s(1)])(body=echo.s()).get() == [[[1]]]
    with pytest.raises(CanvasError, match="has a body"):
        whole(echo.s())
    with pytest.raises(CanvasError, match="has no body"):
        chord([echo.s()])()


def test_the_keywords_of_a_call_to_a_group_are_options(echo):
    run = group(echo.s())(1, queue="math")
    assert (run.get(), run[0].queue) == ([[1]], "math")


@pytest.mark.parametrize(
    "build", [lambda a, b: chord([a], b), lambda a, b: chord(group(a), b), lambda a, b: group(a) | b]
)
def test_changing_a_chords_member_changes_the_chord_and_nothing_else(echo, build):
    member = echo.s(1)
    frozen = member.freeze()
    whole = build(member, echo.s())
    whole.tasks[0].set(queue="math")
    whole.tasks[0].kwargs["more"] = 1
    whole.tasks.append(echo.s(2))
    assert (member.kwargs, member.options) == ({}, {"task_id": frozen.id})
    assert whole.delay().get() == [[[1, "more"], [2]]]
    assert frozen.queue == "math"


def test_a_chord_keeps_its_members_as_they_were_when_it_was_made(echo):
    member = echo.s()
    chords = [chord([member.set(queue=queue)], echo.s()) for queue in "ab"]
    assert [each.tasks[0].options["queue"] for each in chords] == ["a", "b"]


def test_a_slice_of_a_groups_handle_is_a_list_of_handles(echo):
    run = echo.each(range(4)).delay()
    assert [member.get() for member in run[1:3]] == [[1], [2]]
    assert (run[::-1], run[9:]) == (run.results[::-1], [])


def test_a_result_set_waits_for_handles_of_any_runs_in_its_order(app, gate):
    divide = app.task(lambda x: 6 // x, name="divide")
    slow, quick, failing = gated.delay(1, gate.path), divide.delay(3), divide.delay(0)
    handles = ResultSet([slow])
    handles.update([quick, slow, quick])
    with pytest.raises(TimeoutError, match=r"after 0\.01 s"):
        handles.get(timeout=0.01)
    assert (handles.waiting(), handles.successful()) == (True, False)
    gate.open()
    assert handles.join(60) == [1, 2]
    handles.add(failing)
    with pytest.raises(ZeroDivisionError):
        handles.get(60)
    seen = {}
    assert handles.get(60, propagate=False, callback=seen.__setitem__) == []
    assert (list(seen), handles.failed(), handles.completed_count()) == ([slow.id, quick.id, failing.id], True, 2)
    handles.remove(failing.id)
    assert (handles.successful(), handles[1:]) == (True, [quick])


def test_a_result_set_revokes_all_of_its_handles_and_takes_no_ids(app):
    handles = app.ResultSet(app.task(abs, name="abs").apply_async((1,), countdown=600) for _ in range(2))
    handles.revoke()
    assert [handle.state for handle in handles] == [states.REVOKED] * 2
    with pytest.raises(TypeError, match="AsyncResult"):
        handles.add(handles[0].id)
