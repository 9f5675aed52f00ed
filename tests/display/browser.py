"""A real Jupyter server on loopback, and its pages in headless Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat

from tests.support import eventually
from tests.support.kernels import ROOT

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},  # follows the browser's colour scheme
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class Jupyter:
    """Serves both JupyterLab and Notebook from `folder`, and keeps all its own files there."""

    def __init__(self, folder, browser):
        self.folder, self.browser, self.token = Path(folder), browser, secrets.token_hex()
        own = self.folder / ".jupyter"
        for name, settings in SETTINGS.items():
            path = own / "lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))
        environment = {
            **os.environ,
            **dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"), str(own)),
            "NBTASKS_HOME": str(own / "stores"),
            "NBTASKS_WORKER_CONCURRENCY": "2",
            "PYTHONPATH": str(ROOT),
        }
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={self.token}"),
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LanguageServerManager.autodetect=False",
        ]
        with (own / "log").open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *options]
            self.process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        self._own = own

    @property
    def url(self):
        text = eventually(lambda: "".join(file.read_text() for file in self._own.glob("jpserver-*.json")), 120)
        return json.loads(text)["url"]

    def write(self, name, *sources):
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        cells = [nbformat.v4.new_code_cell(source.strip()) for source in sources]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.folder / name)

    def open(self, name, front_end="lab", without_extension=None, **options):
        page = self.browser.new_page(**{"viewport": {"width": 1200, "height": 1400}, **options})
        page.set_default_timeout(60_000)
        if without_extension:
            page.route(f"**/extensions/{without_extension}/**", lambda route: route.abort())
        notebook = Notebook(page)
        page.goto(f"{self.url}{'doc/tree' if front_end == 'lab' else 'notebooks'}/{name}?token={self.token}")
        return notebook

    def trust(self, name):
        environment = {**os.environ, "JUPYTER_DATA_DIR": str(self._own)}
        code = "from nbformat.sign import TrustNotebookApp; TrustNotebookApp.launch_instance()"
        subprocess.run([sys.executable, "-c", code, name], cwd=self.folder, env=environment, check=True)

    def close(self):
        self.process.terminate()
        self.process.wait(60)


class Notebook:
    """`errors` are those of the browser's console."""

    def __init__(self, page):
        self.page, self.errors = page, []
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", lambda dialog: dialog.accept())

    def _wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus == 'connected'")

    def command(self, name):
        self.page.evaluate("name => window.jupyterapp.commands.execute(name).then(() => null)", name)

    def run(self, *indexes):
        self._wait_for_kernel()
        for index in indexes:
            self.page.evaluate("at => { jupyterapp.shell.currentWidget.content.activeCellIndex = at }", index)
            self.command("notebook:run-cell")

    def start(self, source):
        """Add a cell and run it, without waiting for it to end. Returns its index."""
        self._wait_for_kernel()
        return self.page.evaluate(
            """source => {
                const { content } = jupyterapp.shell.currentWidget;
                content.model.sharedModel.addCell({ cell_type: "code", source });
                const index = (content.activeCellIndex = content.widgets.length - 1);
                jupyterapp.commands.execute("notebook:run-cell");
                return index;
            }""",
            source,
        )

    def show(self, source):
        """The live view that a new cell shows."""
        return self.view(self.start(source))

    def clear(self):
        """Delete all cells but the first."""
        self.page.evaluate(
            """() => {
                const { sharedModel } = jupyterapp.shell.currentWidget.content.model;
                sharedModel.deleteCellRange(1, sharedModel.cells.length);
            }"""
        )

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def view(self, index):
        return self.cell(index).locator(".nbt-live")

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")


@contextlib.contextmanager
def jupyter(folder):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        with contextlib.closing(Jupyter(folder, browser)) as server, contextlib.closing(browser):
            yield server
