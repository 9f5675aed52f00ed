"""Live views in a real kernel, with no browser. These also run with the oldest ipywidgets."""

import re

import pytest

from tests.display.reading import Page, press, request_of, sees, text_of
from tests.support import Gate
from tests.support.kernels import WIDGET


def test_a_view_moves_while_another_cell_is_busy_and_is_saved_in_its_final_state(kernel, gate):
    view = kernel.run("run = (group(square.s(3), held.s(1, gate)) | total.s()).delay()\nrun")
    busy = kernel.start("eventually(Gate(gate.path + '2').arrivals)")
    sees(kernel, view, "✓ 1 done · ▸ 1 running")
    gate.open()
    kernel.until(lambda: "Result 10" in text_of(view.html))
    sees(kernel, view, "Result 10")
    assert "<svg" in view.html and not busy.done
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
    press(kernel, view, "Cancel")
    sees(kernel, view, "■ 2 cancelled")
    gate.open()
    press(kernel, view, "Resume")
    sees(kernel, view, "Result 9")
    kernel.until(lambda: "▸ running" not in text_of(kernel.live(view)))
    assert not re.search("Cancel|Resume", text_of(kernel.live(view)))


def test_a_click_that_comes_too_late_does_only_what_its_button_said(kernel, gate):
    view = kernel.run("run = (held.s('three', gate) | square.s()).delay()\nrun")
    cancel = request_of(kernel, view, "Cancel")
    gate.open()
    resume = request_of(kernel, view, "Resume")
    events = kernel.value("run._reference.reader.info().events")
    kernel.request(view, cancel)
    press(kernel, view, "Debug")  # actions are taken in order
    sees(kernel, view, "%debug")
    assert kernel.value("run._reference.reader.info().events") == events
    kernel.run("@task\ndef square(x):\n    Gate(gate.path + '2').wait()\n    return x * x")
    kernel.request(view, resume)
    sees(kernel, view, "▸ 1 running")
    kernel.request(view, resume)
    kernel.request(view, cancel)
    sees(kernel, view, "■ 1 cancelled")
    kernel.run("@task\ndef square(x):\n    return x * x")
    assert view.stdout.count("Resumed") + view.stdout.count("Nothing to run") <= 1
    assert len(Gate(f"{gate.path}2").arrivals()) <= 1


def test_a_step_has_its_own_cancel(kernel, gate):
    view = kernel.run("run = held.each(['kept', 'stopped'], gate=gate).delay()\nrun")
    gate.arrived(2)
    press(kernel, view, "'stopped'")
    press(kernel, view, "Cancel this step")
    sees(kernel, view, "■ 1 cancelled · ▸ 1 running")
    gate.open()
    assert kernel.value("(run[0].get(), run[1].state)") == "('kept', 'REVOKED')"


def test_a_resume_that_is_refused_says_why_and_one_from_a_cell_wakes_the_view(kernel):
    view = kernel.run("SCALE = 1\n@task\ndef invert(x):\n    return SCALE / x\nrun = invert.each([1, 0]).delay()\nrun")
    sees(kernel, view, "Cell, line 4, in invert")
    kernel.run("SCALE = 2\n@task\ndef invert(x):\n    return SCALE / (x or 1)")
    press(kernel, view, "Resume")
    sees(kernel, view, "'SCALE' changed")
    kernel.run("run.resume(stale=True).get()")
    kernel.until(lambda: "Result [2.0, 2.0]" in text_of(view.html))
    sees(kernel, view, "Result [2.0, 2.0]")
    assert "'SCALE' changed" not in text_of(kernel.live(view))


@pytest.mark.parametrize(("choice", "values"), [("Run those steps again", "[2.0, 2.0]"), ("Keep their", "[1.0, 2.0]")])
def test_a_resume_that_is_refused_over_changed_data_offers_both_choices(kernel, choice, values):
    view = kernel.run("SCALE = 1\n@task\ndef invert(x):\n    return SCALE / x\ninvert.each([1, 0]).delay()")
    request_of(kernel, view, "Resume")
    kernel.run("SCALE = 2\n@task\ndef invert(x):\n    return SCALE / (x or 1)")
    press(kernel, view, "Resume")
    press(kernel, view, choice)
    sees(kernel, view, f"Result {values}")


def debugged(kernel, expression):
    """What `%debug` prints for an expression."""
    cell = kernel.start("%debug")
    for command in f"p {expression}", "quit":
        kernel.client.get_stdin_msg(timeout=60)
        kernel.client.input(command)
    kernel.until(lambda: cell.done)
    return cell.stdout


def test_debug_opens_in_a_failure_that_a_view_shows_with_no_get(kernel):
    kernel.run("1 / 0", may_fail=True)
    view = kernel.run("@task\ndef refuse(n):\n    raise ValueError\nrefuse.each([111, 222]).delay()")
    sees(kernel, view, "✕ 2 failed")
    assert re.search("333|666", debugged(kernel, "n * 3"))
    for number in 222, 111:
        press(kernel, view, f"refuse ({number})")
        details = Page(kernel.widget(view, _model_name="AnyModel")["details"])
        kernel.request(view, details.request_of("Debug"))
        sees(kernel, view, f"It opens where refuse({number}) failed")
        assert str(number * 3) in debugged(kernel, "n * 3")


def test_a_failure_in_a_view_does_not_take_debug_from_a_later_error_in_a_cell(kernel, gate):
    view = kernel.run("(held.s('three', gate) | square.s()).delay()")
    kernel.run("{}['mine']", may_fail=True)
    gate.open()
    sees(kernel, view, "✕ 1 failed")
    assert kernel.value("__import__('sys').last_value") == "KeyError('mine')"


def test_any_step_of_a_large_run_can_be_found_with_one_widget(kernel):
    models, kernel.updates[:] = len(kernel.models), []
    view = kernel.run("run = (square.each(range(10_000)) | total.s()).delay()\nrun")
    sees(kernel, view, "10,001 done")
    assert len(kernel.models) - models <= 2
    press(kernel, view, "square ×10,000 (0)")
    sees(kernel, view, "1 to 15 of 10,000")
    press(kernel, view, "Last page")
    sees(kernel, view, "9,991 to 10,000 of 10,000")
    kernel.request(view, {"text": "x=8765"})
    press(kernel, view, "done 8765")
    sees(kernel, view, f"Result {8765**2}")
    press(kernel, view, "Timeline")
    sees(kernel, view, "local/")
    assert len(kernel.live(view)) < 300_000
    press(kernel, view, "square ×")  # the box again
    press(kernel, view, "Open square")
    sees(kernel, view, "1 to 48 of 10,000")


def test_a_stretch_of_the_timeline_leads_to_its_steps(kernel):
    view = kernel.run("run = square.each(range(3000)).delay()\nrun.get()\nrun")
    press(kernel, view, "Timeline")
    chart = Page(kernel.widget(view, _model_name="AnyModel")["tabs"])
    request, _, title, *_ = next(it for it in chart.clickables if "steps" in it[0])
    kernel.request(view, request)
    count = re.search(r"×([\d,]+)", title)[1]
    assert re.search(rf"Only done, a stretch on local/.*(of {count} |{count} steps)", text_of(kernel.live(view)))


def test_get_does_not_repeat_the_output_that_a_view_shows(kernel):
    view = kernel.run("@task\ndef talk(x):\n    print('said', x)\n    return x\nrun = talk.delay(5)\nrun")
    assert kernel.run("print(run.get())").stdout == "5\n"
    sees(kernel, view, "said 5")


def test_the_saved_copy_of_a_run_under_way_says_when_it_was_taken_and_how_to_get_the_outcome(kernel, gate):
    view = kernel.run("run = (square.s(3) | held.s(gate)).delay()\nrun")
    sees(kernel, view, " left")
    kernel.until(lambda: "1 done" in text_of(view.html))
    line = re.search(r"As of 20\d\d-.* For the outcome, run (app\S+)", text_of(view.html))[1]
    assert " left" not in text_of(view.html)
    gate.open()
    assert kernel.value(f"{line}.get()") == "9"
    kernel.until(lambda: "Result 9" in text_of(view.html) and "As of" not in text_of(view.html))


def test_a_saved_failure_stays_above_the_cell_that_resumes_it(kernel):
    failed = kernel.run("@task\ndef invert(x):\n    return 1 / x\nrun = invert.delay(0)\nrun")
    sees(kernel, failed, "Resume")
    resumed = kernel.run("@task\ndef invert(x):\n    return 7\nrun.resume()")
    sees(kernel, failed, "Result 7")
    kernel.until(lambda: "Result 7" in text_of(resumed.html) and "It was resumed since" in text_of(failed.html))
    assert "ZeroDivisionError" in text_of(failed.html)


def test_a_waiting_cell_prints_the_output_once_and_shows_the_view_if_it_is_slow(kernel, gate):
    kernel.run(
        "@task\ndef talk(x):\n    print('said', x)\n    display({'text/html': '<em>it</em>'}, raw=True)\n    return x"
    )
    cell = kernel.start("run = (talk.s(5) | held.s(gate)).delay()\nprint(run.get(), run.get())")
    sees(kernel, cell, "1 running")
    gate.open()
    kernel.until(lambda: cell.done)
    assert cell.stdout == "[talk(5)] said 5\n5 5\n" and "<em>it</em>" in cell.html
    kernel.until(lambda: "2 done" in text_of(cell.html))
    assert "said" not in text_of(cell.html) and not cell.text
    again = kernel.run("run.get();")
    assert (again.stdout, again.displays) == ("", [])


def test_a_cell_that_waits_for_a_run_that_is_on_show_gets_only_its_bar(kernel, gate):
    kernel.run("run = held.delay(1, gate)\nrun")
    cell = kernel.start("await run")
    sees(kernel, cell, "1 running")
    assert "<svg" not in kernel.live(cell)
    gate.open()
    kernel.until(lambda: cell.done)
    kernel.until(lambda: "1 done" in text_of(cell.html))
    assert cell.text == "1"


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
    kernel.run("import threading\nfrom nbtasks.display.live import open_outputs")
    threads = "sum(thread.name == 'nbtasks view' for thread in threading.enumerate())"
    kernel.run(f"eventually(lambda: {threads} == len(open_outputs()))")


def test_interact_runs_a_canvas_with_its_controls(kernel):
    view = kernel.run(
        "@task\ndef power(x, y, sign='+'):\n    return f'{sign}{x ** y}'\n"
        "controls = power.s(2).interact(x=(0, 10), sign=['-', '+'])\ncontrols"
    )
    assert "power (2)" in text_of(view.html)
    for x in (7, 8):
        slider = kernel.widget(view, description="x")
        kernel.request(view, {**request_of(kernel, view, "Run"), "values": {slider["id"]: {"value": x}}})
        sees(kernel, view, f"Result '+{x * x}'")
    assert kernel.value("controls.result.get()") == "'+64'"


def test_run_cancels_the_run_before_it(kernel, gate):
    view = kernel.run("controls = held.s(gate).interact(x=(0, 10))\ncontrols")
    for _ in range(5):
        press(kernel, view, "Run")
    states = "[run.state for run in app.runs(5)]"
    kernel.run(f"eventually(lambda: {states} == ['STARTED'] + 4 * ['REVOKED'])")
    gate.open()
    sees(kernel, view, "Result 5")


def test_interact_makes_controls_from_defaults_and_annotations(kernel):
    kernel.run(
        "from typing import Annotated, Literal\n@task\n"
        "def fit(n: int, data, depth: Annotated[int, (1, 9)] = 3, lr=0.001, kind: Literal['a', 'b'] = 'b', "
        "fast=True, note: str = 'hi', seed=None, fixed=1):\n"
        "    return n, data, depth, lr, kind, fast, note, seed, fixed"
    )
    kernel.run("controls = fit.s('table', fixed=2).interact()")
    kinds = kernel.value("' '.join(f'{name}:{type(it).__name__}' for name, it in controls.controls.items())")
    assert kinds == "'n:IntText depth:IntSlider lr:FloatText kind:Dropdown fast:Checkbox note:Text'"
    assert kernel.value("controls.run().get()") == "(0, 'table', 3, 0.001, 'b', True, 'hi', None, 2)"


def test_interact_refuses_controls_that_do_not_fit(kernel):
    for code, said in [
        ("square.s().interact(z=(0, 1))", "do not fit"),
        ("square.s().interact(x=object())", "cannot make a control"),
        ("square.s().interact()", "cannot tell which control suits 'x'"),
        ("square.si(1).interact(x=1)", "immutable"),
    ]:
        assert re.search(said, kernel.run(code, may_fail=True).error["evalue"])


def test_a_steps_details_say_why_it_hit_the_cache(kernel):
    kernel.run("@task(cache=True)\ndef kept(x):\n    return x\nkept.delay('old').get()")
    view = kernel.run("kept.each(['old', 'new']).delay()")
    sees(kernel, view, "✓ 2 done")
    press(kernel, view, "'old'")
    sees(kernel, view, "It hit the cache")
