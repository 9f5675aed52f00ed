"""Live views in real JupyterLab and Notebook 7."""

import os
import re
import signal
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

from tests.display.browser import CHROMIUM, jupyter
from tests.display.reading import HOSTILE, text_of
from tests.support import Gate
from tests.support.kernels import ROOT

# Notebook 7 logs these as it starts, with no cell run.
NOTEBOOK_OWN_ERRORS = "Failed to restore the file browser|reading 'schema'"
TASKS = f"""
%load_ext nbtasks
from tests.support import Gate, eventually

@task(inputs=[])  # or resume() would take its gate for an input that has changed
def held(x, path):
    print({HOSTILE!r}, "$x$")
    Gate(f"{{path}}-{{x}}").wait()
    return x

@task
def total(xs):
    return sum(xs)

@task
def trial(config, name):
    if config["n"] % 10 == 7:
        raise ValueError(f"not {{config['n']}}")
    return config["n"]
"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with jupyter(tmp_path_factory.mktemp("notebooks")) as server:
        yield server


@pytest.fixture(scope="module")
def opened(server):
    """One notebook for each front end, which tests share: opening one takes seconds."""
    notebooks = {}

    def notebook_in(front_end):
        if front_end not in notebooks:
            server.write(f"{front_end}.ipynb", TASKS)
            notebooks[front_end] = server.open(f"{front_end}.ipynb", front_end)
            notebooks[front_end].run(0)
        notebooks[front_end].clear()
        return notebooks[front_end]

    yield notebook_in
    for notebook in notebooks.values():
        notebook.page.close()


@pytest.fixture
def lab(opened):
    return opened("lab")


@pytest.fixture
def gates(tmp_path):
    """`held(x, gates.path)` waits at `gates(x)`. All are opened in the end."""
    made = []

    def gate_of(x):
        made.append(Gate(f"{gate_of.path}-{x}"))
        return made[-1]

    gate_of.path = str(tmp_path / "gate")
    yield gate_of
    for gate in made:
        gate.open()


def sees(view, text):
    view.get_by_text(text).locator("visible=true").first.wait_for()


def button(view, name):
    return view.get_by_role("button", name=name, exact=True)


def keep_busy(notebook, gate):
    notebook.start(f"Gate({gate.path!r}).wait()")
    gate.arrived()


def assert_no_errors(notebook):
    assert [error for error in notebook.errors if not re.search(NOTEBOOK_OWN_ERRORS, error)] == []


@pytest.mark.parametrize("front_end", ["lab", "notebook"])
@pytest.mark.parametrize("kernel_is", ["idle", "waiting in get", "busy in another cell"])
def test_steps_open_and_a_run_is_cancelled_and_resumed_whatever_the_kernel_does(opened, gates, front_end, kernel_is):
    notebook = opened(front_end)
    view = notebook.show(f"run = (held.each([20, 22], path={gates.path!r}) | total.s()).delay()\nrun")
    sees(view, "▸ 2 running")
    if kernel_is == "waiting in get":
        waiting = notebook.start("run.get()")
        sees(notebook.view(waiting), "▸ 2 running")
    elif kernel_is == "busy in another cell":
        keep_busy(notebook, gates("cell"))
    gates(20).open()
    view.get_by_role("button", name="✓ 1 done").click()
    view.locator(".nbt-rows tbody tr", has_text="20").click()
    sees(view.locator(".nbt-details"), "<script>alert(2)</script>")
    button(view, "Cancel").click()
    sees(view, "■ 2 cancelled")
    if kernel_is == "waiting in get":
        sees(notebook.cell(waiting), "TaskRevokedError")
    gates(22).open()
    button(view, "Resume").click()
    sees(view, "✓ 3 done")
    assert notebook.cell(1).locator("svg.nbt-drawing:visible").count() == 1
    assert view.locator("script, img, mjx-container").count() == 0
    assert_no_errors(notebook)


def test_a_double_or_a_late_click_does_only_what_its_button_said(lab, gates):
    view = lab.show(f"run = held.delay(1, {gates.path!r})\nrun")
    gates(1).arrived()
    for label, then, state, starts in ("Cancel", "Resume", "■ 1 cancelled", 1), ("Resume", "Cancel", "▸ 1 running", 2):
        place = button(view, label).bounding_box()
        lab.page.mouse.move(place["x"] + 10, place["y"] + 10)
        lab.page.mouse.down()
        lab.page.mouse.up()
        button(view, then).wait_for()
        for count in 2, 1:  # the second half of a double click, and a single one that comes late
            lab.page.mouse.down(click_count=count)
            lab.page.mouse.up(click_count=count)
        button(view, "Steps").click()  # answered after them
        expect(view.locator(".nbt-rows")).to_have_count(starts % 2)
        sees(view, state)
        assert len(gates(1).arrived(starts)) == starts
    gates(1).open()
    sees(view, "✓ 1 done")


def test_boxes_counts_and_bars_lead_to_steps_that_can_be_sorted_and_searched(lab):
    view = lab.show("(group(trial.s({'n': n, 'lr': 0.1}, f'run-{n}') for n in range(40)) | total.s()).delay()")
    rows, details = view.locator(".nbt-rows tbody tr"), view.locator(".nbt-details")
    view.get_by_role("button", name="✕ 4 failed", exact=True).click()
    expect(rows).to_have_count(4)
    view.locator("g.nbt-box", has_text="total").click()
    sees(details, "Skipped because of")
    view.locator("g.nbt-box", has_text="trial ×40").click()
    sees(view, "1 to 15 of 40")
    button(view, "config.n").click()
    expect(rows.first).to_contain_text("'run-0'")
    button(view, "config.n").click()
    expect(rows.first).to_contain_text("'run-39'")
    view.get_by_role("searchbox").press_sequentially("name=run-3")
    expect(rows).to_have_count(1)
    expect(view.get_by_role("searchbox")).to_be_focused()
    button(view, "Open trial ×40").click()
    view.locator(".nbt-member", has_text="'run-27'").click()
    sees(details, "ValueError: not 27")
    button(view, "Close the step").click()
    expect(details).to_have_count(0)
    button(view, "Timeline").click()
    view.locator("[aria-label=Timeline] g.nbt-failed").last.click()
    sees(view.locator(".nbt-part-tabs .nbt-rows, .nbt-details"), "failed")
    assert_no_errors(lab)


def test_a_view_works_by_keyboard_in_a_narrow_window(lab):
    lab.page.set_viewport_size({"width": 480, "height": 1400})
    view, keys = lab.show("trial.each([{'n': 1}, {'n': 2}], name='keys').delay()"), lab.page.keyboard
    sees(view, "✓ 2 done")
    view.locator(".nbt-viewport").focus()
    keys.press("Tab")
    keys.press("Enter")
    sees(view.locator(".nbt-details"), "{'n': 1}")
    button(view, "Steps").press("Space")
    expect(view.locator(".nbt-rows")).to_have_count(0)
    keys.press("Enter")
    view.locator(".nbt-chip").press("Enter")
    expect(view.locator(".nbt-rows tbody tr")).to_have_count(2)
    view.locator(".nbt-rows tbody tr").first.focus()
    keys.press("ArrowDown")
    keys.press("Enter")
    sees(view.locator(".nbt-details"), "{'n': 2}")
    expect(view.locator("tr[aria-current]")).to_be_focused()
    assert view.evaluate("view => view.scrollWidth <= view.clientWidth + 1")
    lab.page.set_viewport_size({"width": 1200, "height": 1400})


def test_scrolling_zoom_and_selection_stay_while_a_run_goes_on(lab, gates):
    lab.start(
        "@task\ndef talk(x, path):\n    for stage in 'ab':\n"
        "        print(*(f'{stage} line {n}' for n in range(60)), sep='\\n')\n"
        "        Gate(f'{path}-{stage}').wait()"
    )
    view = lab.show(f"(total.s([1]) | talk.s({gates.path!r}) | total.si([2])).delay()")
    sees(view, "a line 59")
    first, second = gates("a"), gates("b")
    viewport, output = view.locator(".nbt-viewport"), view.locator(".nbt-part-results .nbt-tail")
    for _ in range(6):
        viewport.press("+")
    place = viewport.bounding_box()
    before_drag = viewport.evaluate("it => it.scrollLeft")
    lab.page.mouse.move(place["x"] + 300, place["y"] + 40)
    lab.page.mouse.down()
    lab.page.mouse.move(place["x"] + 200, place["y"] + 40, steps=4)
    lab.page.mouse.up()
    output.evaluate("it => { it.scrollTop = -300 }")
    view.locator(".nbt-top b").select_text()
    places = """view => {
        const top = selector => view.querySelector(selector).getBoundingClientRect().top;
        const scrolled = view.querySelector(".nbt-viewport").scrollLeft;
        return [scrolled, top(".nbt-tail pre") - top(".nbt-tail"), getSelection().toString()];
    }"""
    before = view.evaluate(places)
    assert before[0] == pytest.approx(before_drag + 100, abs=1) and before[2] == "total ×2, talk"
    first.open()
    second.open()
    sees(view, "✓ 3 done")
    assert view.evaluate(places) == before and view.locator(".nbt-details").count() == 0
    output.evaluate("it => { it.scrollTop = 0 }")
    sees(view, "b line 59")
    button(view, "Fit").click()
    assert viewport.evaluate("it => it.scrollWidth == it.clientWidth")


@pytest.mark.parametrize("front_end", ["lab", "notebook"])
def test_interact_runs_the_values_on_show_while_a_cell_is_busy(opened, gates, front_end):
    notebook = opened(front_end)
    cell = notebook.cell(notebook.start("task(lambda x, word: f'{word} {x}').s().interact(x=(0, 10), word=['a', 'b'])"))
    button(cell, "Run").wait_for()
    keep_busy(notebook, gates("cell"))
    track = cell.locator(".noUi-base")
    for value in 1, 9:
        track.click(position={"x": track.bounding_box()["width"] * value / 10, "y": 1})
        expect(cell.locator(".widget-readout")).to_have_text(str(value))
        expect(cell.locator(".noUi-state-tap")).to_have_count(0)  # it takes no click while its handle glides
    cell.locator("select").select_option("b")
    button(cell, "Run").click()
    expect(cell.locator(".nbt-live .nbt-part-results pre")).to_have_text("'b 9'")


def test_the_dashboard_opens_a_run(lab, gates):
    view = lab.show(f"held.delay('listed', {gates.path!r})\n%nbtasks")
    view.locator("tr", has_text=re.compile("held.*▸ running")).click()
    sees(view, "'listed'")
    button(view, "Cancel").click()
    sees(view, "■ 1 cancelled")
    button(view, "‹ All runs").click()
    sees(view, "0 of 2 busy")


def test_where_a_busy_kernel_cannot_hear_a_click_the_view_says_that_it_waits(lab, gates):
    """As on ipykernel 6, this view hears clicks only between cells."""
    view = lab.show(
        "from unittest import mock\nwith mock.patch('nbtasks.display.shell_channel.listen', return_value=False):\n"
        f"    display(held.delay(1, {gates.path!r}))"
    )
    sees(view, "▸ 1 running")
    keep_busy(lab, gates("cell"))
    button(view, "Cancel").click()
    sees(view, "Waiting for the kernel, which takes clicks once the running cell has ended")
    gates("cell").open()
    sees(view, "■ 1 cancelled")
    expect(view.locator(".nbt-waiting-note")).to_be_hidden()


def test_after_a_reload_the_view_moves_and_its_saved_copy_is_not_false(server, lab, gates):
    view = lab.show(f"held.each([1, 2], path={gates.path!r}).delay()")
    gates(1).open()
    sees(view, "✓ 1 done")
    lab.save()
    lab.page.reload()
    sees(view, "▸ 1 running")
    gates(2).open()
    sees(view, "✓ 2 done")
    lab.save()
    saved = text_of(nbformat.read(server.folder / "lab.ipynb", 4).cells[1].outputs[0].data["text/html"])
    assert "Result [1, 2]" in saved or re.search(r"As of 20.* For the outcome, run app\.AsyncResult", saved)
    assert " left" not in saved


def test_a_view_says_so_while_its_kernel_is_silent(lab, gates):
    cell = lab.cell(lab.start(f"held.delay(1, {gates.path!r})"))
    sees(cell, "▸ 1 running")
    gates("cell").open()
    lab.start(f"Gate({gates('cell').path!r}).wait()")
    [kernel] = gates("cell").arrived()
    os.kill(kernel, signal.SIGSTOP)
    try:
        sees(cell, "has not heard from its kernel since")
    finally:
        os.kill(kernel, signal.SIGCONT)
    gates(1).open()
    sees(cell, "✓ 1 done")
    assert "has not heard" not in cell.inner_text()


def test_after_a_restart_a_view_says_that_it_has_lost_its_kernel(lab, gates):
    cell = lab.cell(lab.start(f"held.each([1, 2], path={gates.path!r}).delay()"))
    gates(1).open()
    sees(cell, " left")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel().then(() => null)")
    sees(cell, "has lost its kernel")
    assert "app.AsyncResult(" in cell.inner_text() and " left" not in cell.inner_text()
    icons = "widgets => widgets.filter(it => getComputedStyle(it, '::before').display != 'none').length"
    assert cell.locator(".jupyter-widgets-disconnected").evaluate_all(icons) == 0
    lab.run(0)


def test_without_anywidgets_extension_a_view_still_moves_and_says_how_to_get_its_controls(server, gates):
    server.write("plain.ipynb", TASKS, f"held.each([1, 2], path={gates.path!r}).delay()")
    notebook = server.open("plain.ipynb", without_extension="anywidget")
    notebook.run(0, 1)
    output = notebook.cell(1).locator(".jp-OutputArea")
    sees(output, "▸ 2 running")
    gates(1).open()
    sees(output, "✓ 1 done")
    sees(output, "pip install anywidget")
    gates(2).open()
    sees(output, "✓ 2 done")
    assert "rror" not in output.inner_text().replace("onerror", "") and output.locator(".nbt-live").count() == 0
    notebook.page.close()


def test_nbconvert_saves_a_final_state_that_shows_without_its_kernel_trusted_or_not(server):
    # The view's own thread sees the end, during a later cell.
    ending = "from nbtasks.display.live import open_outputs\nGate('job-42').open()\n"
    ending += "eventually(lambda: open_outputs()[0].view.at_rest);"
    server.write("job.ipynb", TASKS, "held.delay(42, 'job')", ending)
    command = [sys.executable, "-m", "nbconvert", "--execute", "--to", "notebook", "--inplace", "job.ipynb"]
    subprocess.run(command, cwd=server.folder, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    job = nbformat.read(server.folder / "job.ipynb", 4)
    assert "Result 42" in text_of(job.cells[1].outputs[0].data["text/html"])
    del job.metadata["widgets"]  # as JupyterLab saves it

    for name, drawing in (("foreign.ipynb", "img[src^='data:image/svg']"), ("own.ipynb", "svg.nbt-drawing")):
        nbformat.write(job, server.folder / name)
        if name == "own.ipynb":
            server.trust(name)
        notebook = server.open(name)
        output = notebook.cell(1).locator(".jp-OutputArea")
        sees(output, "✓ 1 done")
        assert output.locator(f"{drawing}:visible").count() == 1
        assert "Result\n42" in output.inner_text() and "widget" not in output.inner_text()
        notebook.page.close()
