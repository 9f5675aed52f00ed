import re

from tests.display.reading import text_of
from tests.support.kernels import WIDGET


def sees(kernel, cell, text):
    kernel.until(lambda: text in text_of(kernel.live(cell)))


def test_a_view_moves_while_another_cell_is_busy_and_is_saved_in_its_final_state(kernel, gate):
    view = kernel.run("run = (group(square.s(3), held.s(1, gate)) | total.s()).delay()\nrun")
    busy = kernel.start("eventually(Gate(gate.path + '2').arrivals)")
    sees(kernel, view, "✓ 1 done · ▸ 1 running")
    gate.open()
    kernel.until(lambda: "Result 10" in text_of(view.html))
    assert "Result 10" in text_of(kernel.live(view)) and "<svg" in view.html and not busy.done
    assert view.text == "<view of square, held, total>"
    with open(f"{gate.path}2.arrived", "w") as file:
        file.write("0\n")


def test_what_a_step_prints_during_a_later_cell_goes_under_its_own_view(kernel, gate):
    view = kernel.run(
        "@task\ndef talk(x):\n    gate.wait()\n    print('said', x)\n    Gate(gate.path + '2').wait()\n"
        "run = (square.s(2) | talk.s()).delay()\nrun"
    )
    later = kernel.run("gate.open()\neventually(lambda: run.output)\nNone")
    sees(kernel, view, "talk(…) said 4")
    assert later.stdout == "" and "running" in text_of(kernel.live(view))
    kernel.run("Gate(gate.path + '2').open()")


def test_cancel_stops_a_run_and_resume_finishes_it(kernel, gate):
    view = kernel.run("run = (held.s(3, gate) | square.s()).delay()\nrun")
    gate.arrived()
    kernel.click(view, "Cancel")
    sees(kernel, view, "■ 2 cancelled")
    gate.open()
    kernel.click(view, "Resume")
    sees(kernel, view, "Result 9")
    kernel.until(lambda: not any(widget.get("description") in ("Cancel", "Resume") for widget in kernel.widgets(view)))


def test_a_resume_that_is_refused_says_why_and_one_from_a_cell_wakes_the_view(kernel):
    view = kernel.run("SCALE = 1\n@task\ndef invert(x):\n    return SCALE / x\nrun = invert.each([1, 0]).delay()\nrun")
    sees(kernel, view, "Cell, line 4, in invert")
    kernel.run("SCALE = 2\n@task\ndef invert(x):\n    return SCALE / (x or 1)")
    kernel.click(view, "Resume")
    sees(kernel, view, "'SCALE' changed")
    kernel.run("run.resume(stale=True).get()")
    assert "Result [2.0, 2.0]" in text_of(view.html)
    sees(kernel, view, "Result [2.0, 2.0]")
    assert "'SCALE' changed" not in text_of(kernel.live(view))


def test_any_step_of_a_large_run_can_be_picked_and_the_view_stays_quiet(kernel):
    models, kernel.updates[:] = len(kernel.models), []
    view = kernel.run("run = (square.each(range(10_000)) | total.s()).delay()\nrun")
    sees(kernel, view, "10,001 done")
    assert len(kernel.models) - models < 50
    times = kernel.updates
    assert all(later - earlier > 1 for earlier, later in zip(times, times[18:], strict=False))
    kernel.set(kernel.widget(view, description="Steps"), value=True)
    kernel.set(kernel.widget(view, _model_name="TextModel"), value="(876")
    picker = kernel.widget(view, _model_name="SelectModel")
    kernel.until(lambda: len(picker["_options_labels"]) == 11)
    kernel.set(picker, index=6)
    sees(kernel, view, f"Result {8765**2}")
    kernel.set(kernel.widget(view, description="Timeline"), value=True)
    sees(kernel, view, "local/")
    assert len(kernel.live(view)) < 300_000


def test_a_waiting_cell_prints_the_output_once_and_shows_the_view_if_it_is_slow(kernel, gate):
    kernel.run(
        "@task\ndef talk(x):\n    print('said', x)\n    display({'text/html': '<em>it</em>'}, raw=True)\n    return x"
    )
    cell = kernel.start("run = (talk.s(5) | held.s(gate)).delay()\nprint(run.get(), run.get())")
    sees(kernel, cell, "1 running")
    gate.open()
    kernel.until(lambda: cell.done)
    assert cell.stdout == "[talk(5)] said 5\n5 5\n" and "<em>it</em>" in cell.html
    assert "2 done" in text_of(cell.html) and "said" not in text_of(cell.html) and not cell.text
    again = kernel.run("run.get();")
    assert (again.stdout, again.displays) == ("", [])


def test_a_cell_that_waits_for_a_run_that_is_on_show_gets_only_its_bar(kernel, gate):
    kernel.run("run = held.delay(1, gate)\nrun")
    cell = kernel.start("await run")
    sees(kernel, cell, "1 running")
    assert "<svg" not in kernel.live(cell)
    gate.open()
    kernel.until(lambda: cell.done)
    assert cell.text == "1" and "1 done" in text_of(cell.html)


def test_a_cell_that_waits_for_several_runs_has_one_view(kernel, gate):
    cell = kernel.start("held.delay('one', gate).get()\nheld.delay('two', Gate(gate.path + '2')).get();")
    sees(kernel, cell, "'one'")
    gate.open()
    sees(kernel, cell, "'two'")
    open(f"{gate.path}2", "w").close()
    kernel.until(lambda: cell.done)
    assert sum(WIDGET in bundle for bundle in cell.displays) == 1 and not cell.error


def test_a_waiting_cell_is_not_flooded(kernel):
    cell = kernel.run("@task\ndef chatter():\n    print('line\\n' * 5000)\nchatter.delay().get()")
    assert cell.stdout.count("line\n") == 2000 and cell.stdout.count(".output has the text") == 1


def test_a_view_of_a_send_that_waits_for_a_commit_goes_live(kernel):
    view = kernel.run(
        "import sqlite3\nfrom nbtasks.transactions.dbapi import transaction\n"
        "block = transaction(sqlite3.connect(':memory:'))\nblock.__enter__()\nsquare.delay_on_commit(7)"
    )
    assert "Not sent" in text_of(view.html)
    kernel.run("block.__exit__(None, None, None)")
    sees(kernel, view, "Result 49")


def test_a_view_of_a_run_that_is_forgotten_says_so(kernel):
    view = kernel.run("run = square.delay(2)\nrun.get()\nrun")
    kernel.run("run.forget()")
    sees(kernel, view, "Unknown result")


def test_running_a_cell_again_closes_its_old_view(kernel):
    kernel.run("run = square.delay(2)\nrun.get()")
    first = kernel.run("run", cell_id="same")
    count = len(kernel.models)
    second = kernel.run("run", cell_id="same")
    assert not kernel.widgets(first) and kernel.widgets(second) and len(kernel.models) == count
    assert kernel.value("sum('nbtasks views' in t.name for t in __import__('threading').enumerate())") == "1"


def test_interact_runs_a_canvas_with_its_controls(kernel):
    view = kernel.run(
        "@task\ndef power(x, y, sign='+'):\n    return f'{sign}{x ** y}'\n"
        "controls = power.s(2).interact(x=(0, 10), sign=['-', '+'])\ncontrols"
    )
    assert "power (2)" in text_of(view.html)
    for x in (7, 8):
        kernel.set(kernel.widget(view, description="x"), value=x)
        kernel.click(view, "Run")
        sees(kernel, view, f"Result '+{x * x}'")
    assert kernel.value("controls.result.get()") == "'+64'"


def test_interact_refuses_controls_that_do_not_fit(kernel):
    for code, said in [
        ("square.s().interact(z=(0, 1))", "do not fit"),
        ("square.s().interact(x=object())", "cannot make a control"),
        ("square.si(1).interact(x=1)", "immutable"),
    ]:
        assert re.search(said, kernel.run(code, may_fail=True).error["evalue"])
