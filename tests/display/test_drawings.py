import functools
import random
import re
import subprocess
import sys
from xml.etree import ElementTree

import graphviz
import pytest
from hypothesis import given

from nbtasks import chain, chord, group
from nbtasks.core.plan import JOIN
from nbtasks.display.drawings.folding import MOST_BOXES
from nbtasks.display.drawings.layout import lay_out
from nbtasks.display.drawings.sketching import fold_canvas
from nbtasks.display.tracker import RunTracker
from nbtasks.runs.compiler import Compiler
from tests.display.reading import HOSTILE, assert_inert, text_of
from tests.support import canvases
from tests.support.kernels import ROOT
from tests.support.tasks import add, fail, identity, mul, xsum

pytestmark = pytest.mark.usefixtures("app")


def svg_of(canvas):
    return ElementTree.fromstring(re.search(r"<svg.*?</svg>", canvas._repr_html_(), re.DOTALL)[0])


def assert_each_step_is_in_one_box(canvas):
    steps = Compiler(canvas.app.tasks, canvas.app.router, canvas.app.conf, None).plan(canvas).steps
    boxes = fold_canvas(canvas).boxes
    assert sorted(n for box in boxes for n in box.steps) == [n for n, step in enumerate(steps) if not step.flags & JOIN]
    assert len(boxes) <= MOST_BOXES


def test_a_drawing_shows_groups_arguments_queues_and_callbacks():
    flow = add.s(1, 2) | group(mul.s(y=3).set(queue="heavy"), identity.map([7, 8])) | xsum.s()
    flow.on_error(fail.si()).link(identity.s())
    text = text_of(flow)
    for part in ("add (1, 2)", "group of 2", "mul (…, y=3) queue heavy", "in sequence", "fail on error", "on success"):
        assert part in text


def test_an_errback_says_which_steps_it_is_for():
    whole = (add.s(1, 2) | mul.s(3) | identity.s()).on_error(fail.si())
    last = add.s(1, 2) | mul.s(3) | identity.s().on_error(fail.si())
    for flow, scope in (whole, "on error in add … identity"), (last, "on error in identity"):
        assert scope in text_of(flow)
        (run := flow.delay()).get()
        assert scope in text_of(run)


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize(
    "finish",
    [
        lambda members: members,
        lambda members: members.on_error(fail.si()),
        lambda members: identity.s(0) | members | xsum.s(),
        lambda members: (members | xsum.s()).on_error(fail.si()),
        lambda members: members.on_error(fail.si()) | xsum.s(),
    ],
)
def test_a_groups_members_are_drawn_in_their_declared_order(finish, count):
    folded = fold_canvas(finish(group(add.si(n, n) for n in range(count))))
    places = zip(folded.boxes, lay_out(folded, with_states=False).boxes, strict=True)
    drawn = sorted((place.y, place.x, box.arguments) for box, place in places if box.title == "add")
    assert [arguments for _, _, arguments in drawn] == [f"({n}, {n})" for n in range(count)]


def test_calls_that_differ_in_their_last_keyword_are_drawn_with_it(app):
    fit = app.task(name="fit")(lambda **options: None)
    flow = group(fit.s(dataset="handwritten digits", optimizer="adam", epochs=100, seed=seed) for seed in (1, 2, 3))
    for shown in flow, flow.delay():
        assert all(f"fit (seed={seed}, …)" in text_of(shown) for seed in (1, 2, 3))


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: identity.each(range(10_000)) | xsum.s(), "identity ×10,000 (0) … (9999)"),
        (lambda: chain(identity.s() for _ in range(5000)), "identity ×5,000"),
        (lambda: chain(chord([add.si(n, 1) for n in range(5)], xsum.s()) for _ in range(73)), "73 times in a row"),
        (lambda: group(add.s(n, n) | mul.s(2) for n in range(500)), "mul ×500"),
        (lambda: functools.reduce(lambda x, _: group(x | xsum.s(), add.s(1, 1)), range(95), add.s(1, 1)), "steps"),
        (lambda: chain(random.Random(1).choices([add.s(1), mul.s(2), xsum.s(), identity.s()], k=900)), "steps"),
        (lambda: group(add.s(1, 1).set(queue=f"q{n}") for n in range(300)), "296 steps"),
        (lambda: identity.each(range(50)).on_error(fail.si()), "fail ×50"),
        (group, "no members"),
    ],
)
def test_any_canvas_folds_to_a_size_that_can_be_read(build, said):
    canvas = build()
    assert said in text_of(canvas)
    assert_each_step_is_in_one_box(canvas)
    svg = svg_of(canvas)
    assert int(svg.get("width")) < 1500 and int(svg.get("height")) < 1200


def test_a_canvas_that_is_too_large_to_compile_at_once_still_has_its_counts():
    doubled = functools.reduce(lambda x, _: group(x | xsum.s(), x | xsum.s()), range(18), add.s(1, 1))
    assert f"add ×{2**18:,}" in text_of(doubled | xsum.s())


def test_the_callback_of_a_group_inside_a_group_is_drawn_on_that_group(app):
    inner, empty = group(add.s(1, 1), add.s(2, 2)), group()
    inner.link(xsum.s())
    empty.link(identity.s())
    flow = group(mul.s(2, 3), inner, empty)
    assert_each_step_is_in_one_box(flow)
    for drawn in (flow, flow.apply()):
        for part in ("group of 3", "group of 2", "xsum", "identity"):
            assert part in text_of(drawn)


@canvases.quick(40)
@given(canvases.specs())
def test_a_random_canvas_is_drawn_whole(spec):
    canvas = canvases.build(spec, "unused", None)
    assert_each_step_is_in_one_box(canvas)
    assert svg_of(canvas).get("role") == "img"


def test_a_view_that_follows_random_runs_ends_with_the_states_in_the_store(app, log):
    for seed in range(25):
        run = app._engine.send(canvases.build(canvases.random_spec(random.Random(seed)), log.path, None))
        tracker = RunTracker(*run._reference.place[:2])
        while tracker.advance() or tracker.run.open:
            pass
        stored = {n: step.state for n, step in run._reference.reader.outline().steps.items() if not step.flags & JOIN}
        followed = [(n, tracker.states[n]) for box in tracker.folded.boxes for n in box.steps]
        assert sorted(followed) == sorted(stored.items())


def test_a_task_that_replaces_itself_many_times_is_drawn(app):
    @app.task(bind=True)
    def count_down(self, n):
        return self.replace(self.s(n - 1)) if n else 0

    run = count_down.delay(60)
    run.get()
    assert "replacement" in text_of(run) and "61 done" in text_of(run)


def test_a_canvas_that_cannot_be_sent_says_why():
    assert "This chain is empty" in text_of(chain())


def test_to_graphviz_gives_a_digraph_of_a_canvas_and_of_its_run():
    flow = identity.each(range(20)) | xsum.s()
    assert isinstance(flow.to_graphviz(), graphviz.Digraph)
    (run := flow.delay()).get()
    assert "20 done" in text_of(run.to_graphviz().pipe("svg").decode())


def test_hostile_text_stays_text_in_a_drawing_and_in_dot(app):
    flow = app.task(name=HOSTILE)(lambda **named: 0).s(**{HOSTILE: "\ud800"}) | add.s("<b>").set(queue='<i>"&lt;\\N')
    assert_inert(flow._repr_html_())
    assert svg_of(flow) is not None
    drawn = ElementTree.fromstring(flow.to_graphviz().pipe("svg"))
    assert 'queue <i>"&lt;\\N' in [text.text for text in drawn.iterfind(".//{*}text")]
    app.tasks.unregister(HOSTILE)


def test_without_dot_the_drawing_is_made_in_silence(tmp_path):
    code = "from nbtasks import signature as s; print((s('one', (1,)) | s('two'))._repr_html_())"
    environment = {"PATH": str(tmp_path), "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stderr == ""
    assert "<svg" in done.stdout and "one (1)" in text_of(done.stdout)
