import os
import re
import subprocess
import sys

import nbformat
import pytest

from tests.display.browser import CHROMIUM, jupyter
from tests.display.reading import HOSTILE, text_of
from tests.support.kernels import ROOT

# Notebook 7 logs these as it starts, with no cell run.
NOTEBOOK_OWN_ERRORS = "Failed to restore the file browser|reading 'schema'"
TASKS = """
%load_ext nbtasks
from tests.support import Gate

@task
def held(x, path):
    print({hostile!r}, "$x$")
    Gate(f"{{path}}-{{x}}").wait()
    return x

@task
def total(xs):
    return sum(xs)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with jupyter(tmp_path_factory.mktemp("notebooks")) as server:
        yield server


def sees(view, text):
    view.get_by_text(text).locator("visible=true").first.wait_for()


@pytest.mark.parametrize("front_end", ["lab", "notebook"])
def test_a_view_advances_is_cancelled_is_resumed_and_survives_a_reload(server, front_end):
    sending = f"(held.each([20, 22], path={front_end!r}) | total.s()).delay()"
    server.write(f"{front_end}.ipynb", TASKS.format(hostile=HOSTILE), sending)
    notebook = server.open(f"{front_end}.ipynb", front_end)
    notebook.run(0, 1)
    view = notebook.view(1)
    sees(view, "▸ 2 running")
    (server.folder / f"{front_end}-20").touch()
    sees(view, "✓ 1 done")
    sees(view, "<script>alert(2)</script>")
    view.get_by_role("button", name="Cancel").click()
    sees(view, "■ 2 cancelled")
    notebook.page.wait_for_function("jupyterapp.shell.currentWidget.model.toString().includes('2 cancelled')")
    view.get_by_role("button", name="Steps").click()
    view.locator("select").select_option(index=2)
    sees(view, "notebook.total")
    view.get_by_role("button", name="Resume").click()
    sees(view, "▸ 1 running")
    view.locator("option:checked", has_text="… total").wait_for(state="attached")

    notebook.save()
    notebook.page.reload()
    sees(view, "▸ 1 running")
    (server.folder / f"{front_end}-22").touch()
    sees(view, "✓ 3 done")
    assert notebook.cell(1).locator("svg.nbt-drawing:visible").count() == 1
    assert view.locator("script, img, mjx-container").count() == 0
    assert [error for error in notebook.errors if not re.search(NOTEBOOK_OWN_ERRORS, error)] == []
    notebook.page.close()


def test_nbconvert_saves_a_final_state_that_shows_without_its_kernel_trusted_or_not(server):
    server.write("job.ipynb", TASKS.format(hostile=""), "run = total.delay([40, 2])\nrun", "run.get();")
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
