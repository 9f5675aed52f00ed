import functools
import random

import pytest
from hypothesis import given

from nbtasks import group
from nbtasks.core.plan import JOIN
from nbtasks.display.drawings.sketching import fold_canvas
from nbtasks.display.tracker import RunTracker
from tests.canvas.test_graphs import ladder
from tests.display.reading import HOSTILE, assert_inert, text_of
from tests.display.test_drawings import assert_each_step_is_in_one_box, svg_of
from tests.support import canvases, ended
from tests.support.tasks import add, fail, identity, mul, xsum

pytestmark = pytest.mark.usefixtures("app")


def arrows(folded):
    return {(tail.title, head.title) for tail, head, _ in folded.figure.edges}


def followed(run):
    tracker = RunTracker(*ended(run)._reference.place[:2])
    tracker.advance()
    return tracker.folded


def test_a_shared_node_is_one_box_with_an_arrow_to_each_use():
    top = identity.lazy(1)
    flow = xsum.lazy([add.lazy(top, 1), mul.lazy(top, 2)])
    expected = {("identity", "add"), ("identity", "mul"), ("add", "xsum"), ("mul", "xsum")}
    assert arrows(fold_canvas(flow)) == arrows(followed(flow.delay())) == expected
    assert "add (<identity>, 1)" in text_of(flow)


def test_the_members_of_each_appear_between_it_and_what_takes_its_list():
    flow = xsum.lazy(mul.each(identity.lazy(range(20)), y=2))
    assert arrows(fold_canvas(flow)) == {("identity", "mul.each"), ("mul.each", "xsum")}
    assert arrows(followed(flow.delay())) == {("identity", "mul.each"), ("mul.each", "mul ×20"), ("mul ×20", "xsum")}


def tangle(count, queues):
    rng, nodes = random.Random(1), [identity.lazy(0)]
    for number in range(count):
        nodes.append(xsum.lazy(rng.choices(nodes, k=3)).set(queue=f"q{number % queues}"))
    return group(nodes)


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: ladder(100), "mul ×100"),
        (lambda: xsum.lazy([add.lazy(identity.lazy(n), 1) for n in range(1000)]), "add ×1,000"),
        (lambda: functools.reduce(lambda x, _: identity.lazy(x), range(50), 0), "each after another"),
        (lambda: tangle(300, 100), "steps"),
        (lambda: tangle(25, 25), "steps"),
        (lambda: identity.lazy(add.lazy(1, 1)).on_error(fail.si()), "on error in identity or its inputs"),
    ],
)
def test_any_graph_folds_to_a_size_that_can_be_read(build, said):
    flow = build()
    assert said in text_of(flow)
    assert_each_step_is_in_one_box(flow)
    assert int(svg_of(flow).get("width")) < 1500 and int(svg_of(flow).get("height")) < 1200


@canvases.quick(25)
@given(canvases.specs(canvases.GRAPHS))
def test_a_random_graph_is_drawn_whole_before_and_after_its_run(log, spec):
    flow = canvases.build(spec, log.path)
    assert_each_step_is_in_one_box(flow)
    assert svg_of(flow).get("role") == "img"
    run = flow.apply()
    steps = run._reference.reader.outline().steps
    drawn = sorted(number for box in followed(run).boxes for number in box.steps)
    assert drawn == [number for number, step in sorted(steps.items()) if not step.flags & JOIN]


def test_an_inputs_name_stays_text(app):
    assert_inert(identity.lazy(app.task(name=HOSTILE)(lambda: 0).lazy())._repr_html_())
    app.tasks.unregister(HOSTILE)
