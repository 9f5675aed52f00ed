"""Makes docs/images/live-view.png from a real run in JupyterLab. Needs Chromium: `python -m scripts.screenshot`."""

import tempfile
from pathlib import Path

from tests.display.browser import jupyter

PICTURE = Path(__file__).parent.parent / "docs/images/live-view.png"
TASKS = """
%load_ext nbtasks
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

@task
def split(seed):
    return train_test_split(*load_digits(return_X_y=True), random_state=seed)

@task
def train(data, width):
    x, x_test, y, y_test = data
    model = MLPClassifier(width, random_state=0)
    for epoch in progress(range(80), label="epochs"):
        model.partial_fit(x, y, classes=np.arange(10))
    score = model.score(x_test, y_test)
    if width % 32 == 0:
        print(f"accuracy {score:.1%}")
    return score, width

@task
def best(scores):
    return max(scores)
"""
SENDING = """
sweep = split.s(seed=0) | group(train.s(width=w) for w in range(8, 328, 8)) | best.s()
run = sweep.delay()
run
"""
# Stops the page at a moment when two steps are well under way, since it changes faster than it can be captured.
FREEZE = """() => {
    const view = document.querySelector(".nbt-live");
    const bars = [...(view?.querySelectorAll(".nbt-steps .nbt-running") ?? [])].map(bar => parseFloat(bar.style.width));
    if (bars.filter(width => width > 15).length < 2 || view.querySelectorAll(".nbt-log pre").length < 4) return false;
    if (!view.querySelector(".nbt-rows")) return false;
    view.replaceWith(view.cloneNode(true));
    return true;
}"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, jupyter(folder) as server:
        server.write("sweep.ipynb", TASKS, SENDING)
        notebook = server.open("sweep.ipynb", viewport={"width": 1000, "height": 1400}, device_scale_factor=2)
        notebook.run(0, 1)
        view = notebook.view(1)
        view.get_by_role("button", name="▸ 2 running", exact=True).click()
        view.locator(".nbt-rows").wait_for()
        notebook.page.mouse.move(0, 0)
        notebook.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
        notebook.page.wait_for_function(FREEZE)
        notebook.cell(1).screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
