import json
import re
import sys

import pytest

from nbtasks import progress
from nbtasks.codec import bundles
from nbtasks.codec.values import RESULT, Codec
from nbtasks.display.values_html import bundle_html
from tests.display.reading import HOSTILE, Page, assert_inert, text_of
from tests.support import eventually
from tests.support.workers import Fleet


def test_an_executor_loads_no_display_library_until_a_task_does(make_app):
    loaded = make_app().task(lambda: list(sys.modules)).delay().get()
    assert not {"IPython", "ipywidgets", "graphviz", "matplotlib", "tqdm", "nbtasks.display"}.intersection(loaded)


def test_what_a_step_displays_reaches_the_view(app):
    @app.task
    def show():
        import IPython.display
        import matplotlib.pyplot as plt

        IPython.display.display(IPython.display.HTML("<em>from IPython</em>"))
        display(IPython.display.HTML("<em>builtin</em>"), [1, 2])  # noqa: F821
        plt.plot([1, 2])
        plt.show()
        plt.plot([2, 1])  # left open

    (run := show.delay()).get()
    html = run._repr_html_()
    assert "<em>from IPython</em>" in html and "<em>builtin</em>" in html
    assert html.count("data:image/png;base64,") == 2
    assert run.output == "[1, 2]\n"


def test_captions_and_plots_keep_their_order(app):
    @app.task
    def report():
        import matplotlib.pyplot as plt

        for caption in "first", "second", "third":
            print(f"the {caption} caption")
            plt.plot([1, 2])
            plt.show()
            print("and")
            display({"text/html": "<em>quick</em>"}, raw=True)  # noqa: F821

    (run := report.delay()).get()
    order = re.findall("caption|image/png|quick", run._repr_html_())
    assert order == 3 * ["caption", "image/png", "quick"]


def test_displays_are_bounded(app):
    @app.task
    def flood():
        display({"text/html": "x" * (5 << 20), "text/plain": "huge"}, raw=True)  # noqa: F821
        for _ in range(50):
            display({"text/html": "x" * (1 << 20)}, raw=True)  # noqa: F821

    (run := flood.delay()).get()
    assert "Its rich form is over 4.0 MB" in run.output and run.output.count("the rest is left out") == 1
    assert run._reference.reader.store.footprints([run._reference.place.run])[run._reference.place.run] < 17 << 20
    assert len(run._repr_html_()) < 3 << 20


@pytest.mark.parametrize("source", ["tqdm", "tqdm.auto", "tqdm.notebook", "progress", "update_state"])
def test_a_step_gets_a_bar(app, gate, source):
    @app.task(bind=True, name="count")
    def count(self):
        import importlib

        items = range(10)
        if source.startswith("tqdm"):
            items = importlib.import_module(source).tqdm(items, desc="<rows>", mininterval=0)
        for item in progress(items, label="<rows>") if source == "progress" else items:
            if source == "update_state":
                self.update_state(meta={"current": item, "total": 10, "status": "<rows>"})
            if item == 4:
                gate.wait()

    run = count.delay()
    eventually(lambda: "count() 4 of 10 · <rows>" in text_of(run))
    gate.open()
    run.get()
    assert run.output == ""


def test_through_redis_a_reader_needs_the_secret_to_see_a_steps_markup(tmp_path):
    with Fleet("redis", tmp_path, secret="ours") as fleet:
        fleet.worker()
        show = fleet.app().task(lambda: display({"text/html": "<em>rich</em>"}, raw=True))  # noqa: F821
        (run := show.delay()).get(60)
        assert "<em>rich</em>" in run._repr_html_()
        html = fleet.app(secret="theirs").AsyncResult(run.id)._repr_html_()
        assert "<em>" not in html and "A display was left out" in text_of(html)


def shared(secret):
    return Codec(False, secret, 1 << 20, None)


BUNDLE = {"text/html": "<script>alert(1)</script>", "image/svg+xml": "<svg/>", "image/png": "AAAA", "text/plain": "hi"}


def test_markup_from_a_shared_store_is_shown_only_with_the_right_signature():
    assert bundles.unpack(bundles.pack(BUNDLE, shared("ours")), shared("ours")) == BUNDLE
    for reader in (shared("ours"), shared(None)):
        assert bundles.unpack(bundles.pack(BUNDLE, shared(None)), reader) == {"image/png": "AAAA", "text/plain": "hi"}
        assert list(bundles.unpack(bundles.pack(BUNDLE, shared("theirs")), reader)) == ["text/plain"]
    as_a_result = shared("ours").sign(RESULT, json.dumps(BUNDLE).encode())
    assert list(bundles.unpack(as_a_result, shared("ours"))) == ["text/plain"]


def test_a_picture_that_is_not_one_and_a_damaged_note_are_text():
    forged = json.dumps({"image/png": HOSTILE, "text/plain": HOSTILE}).encode()
    assert_inert(bundle_html(bundles.unpack(forged, shared(None))))
    for damaged in (b"", b"\xff", b"[1]", b"7"):
        assert Page(bundle_html(bundles.unpack(damaged, shared(None)))).tags == ["pre"]
