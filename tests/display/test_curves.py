import math
import re

import pytest

from nbtasks import group, record
from nbtasks.display import run_html
from nbtasks.display.snapshot import Chart, Curve
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.sweeps.chart import chart_svg, curves_html
from tests.display.reading import HOSTILE, Page, assert_inert, press, sees, text_of
from tests.support import eventually
from tests.support.sweep_tasks import train
from tests.support.tasks import identity


def curves_of(app, function, **axes):
    run = app.task(function).grid(**axes).delay()
    run.get(120)
    return SnapshotReader(run).run().curves


def test_curves_move_in_the_view_prune_stops_one_and_the_saved_copy_has_them(kernel, gate):
    view = kernel.run(
        "@task\ndef fit(lr):\n    record(epoch=0, loss=9)\n    record(epoch=1, loss=lr)\n"
        "    if lr == 7:\n        gate.wait()\n    return lr\n"
        "run = (fit.grid(lr=[2, 7]) | total.s()).delay()\nrun"
    )
    sees(kernel, view, "fit(lr=2) ✓ done 2")
    sees(kernel, view, "fit(lr=7) ▸ running 7 Prune")
    press(kernel, view, "Prune fit(lr=7)")
    sees(kernel, view, "✓ 2 done · ⊘ 1 pruned")
    kernel.until(lambda: "Result 2" in text_of(view.html))
    assert "fit(lr=7) ⊘ pruned 7" in text_of(view.html) and 'aria-label="loss by epoch"' in view.html
    assert Page(view.html).request_of("Prune") is None
    press(kernel, view, "fit(lr=7)")
    sees(kernel, view, "a resume does not run it again")


def test_a_long_curve_is_thinned_out_and_keeps_its_ends_and_its_spike(app):
    def long(n):
        for step in range(n):
            record(step=10 * step, loss=99 if step == 7777 else 1 / (1 + step))

    [chart] = curves_of(app, long, n=[20_000]).charts
    points = chart.curves[0].points
    assert len(points) <= 130 and {(0, 1), (77770, 99), (199990, 1 / 20_000)} <= set(points)


def test_of_many_members_the_best_are_named_and_the_page_stays_small(app):
    def trial(n):
        record(epoch=0, loss=1000)
        record(epoch=1, loss=abs(n - 20))

    run = app.task(trial).grid(n=range(900)).delay()
    run.get(120)
    snapshots = SnapshotReader(run)
    snapshot = snapshots.run()
    assert sorted(row.latest[0] for row in snapshot.curves.legend) == [0, 1, 1, 2, 2, 3, 3, 4]
    assert "Of 900 steps, these are the ones with the lowest last loss." in text_of(run_html.saved_html(snapshot))
    assert len(curves_html(snapshot.curves, is_live=True)) < 20_000 and len(snapshots.tracker.curves.steps) < 450


def test_a_counter_that_starts_again_is_not_the_axis(app):
    def nested(n):
        for epoch in range(n):
            for batch in range(2):
                record(epoch=epoch, batch=batch, loss=1)
            record(epoch=epoch, accuracy=1)

    charts = curves_of(app, nested, n=[3]).charts
    assert [(chart.metric, chart.axis) for chart in charts] == [("loss", "record"), ("accuracy", "epoch")]


def test_names_stay_text(app):
    def hostile(name):
        record({HOSTILE: 1})
        record({HOSTILE: math.nan})

    assert_inert(curves_html(curves_of(app, hostile, name=[HOSTILE]), is_live=False))


@pytest.mark.parametrize(
    "values",
    [[0, 0], [math.nan, math.nan], [1, math.nan, 2], [5e-324, 0], [5e-324, 1e150], [-1e150, 1e150], [1, 1 + 1e-15]],
)
def test_any_values_are_drawn_inside_the_chart(values):
    svg = chart_svg(Chart("loss", "epoch", [Curve(1, 0, "fit()", list(enumerate(values)))]))
    heights = [float(y) for path in re.findall(r' d="(.*?)"', svg) for y in re.findall(r",([^ Mh]+)", path)]
    assert all(26 <= y <= 168 for y in heights) and bool(heights) != math.isnan(values[0])


def test_the_curve_of_a_members_own_input_has_a_prune_button_and_a_shared_ones_has_none(app, gate):
    shared, own = train.lazy(1, gate=gate.path), train.lazy(2, gate=gate.path)
    run = group(identity.lazy([shared, own]), identity.lazy(shared)).delay()
    eventually(lambda: len(run.metrics()) == 6)
    legend = SnapshotReader(run).run().curves.legend
    assert {row.label[:7]: row.can_prune for row in legend} == {"train(1": False, "train(2": True}
    run.revoke(terminate=True)
