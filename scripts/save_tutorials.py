"""Run tutorials, all or those named, against an empty store, and save them with their outputs."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"
# Tracebacks in views name files on the machine that ran them.
OWN_PATHS = re.compile(
    "|".join(
        re.escape(str(folder)) + r"/(?:lib/[^/]+/(?:site-packages/)?|ipykernel_\d+/)?"
        for folder in (sys.prefix, sys.base_prefix, FOLDER.parent.resolve(), tempfile.gettempdir())
    )
)


def save(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": FOLDER}}, **options).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            data.pop(WIDGET, None)  # with no kernel, the HTML beside it is what shows
            if "text/html" in data:
                data["text/html"] = OWN_PATHS.sub("…/", data["text/html"])
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(FOLDER.glob("*.ipynb")):
        with tempfile.TemporaryDirectory() as os.environ["NBTASKS_HOME"]:
            save(path)
        print(f"saved {path.name}")
