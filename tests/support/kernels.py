"""A real kernel, and what a front end would show of it."""

import os
import queue
import sys
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

ROOT = Path(__file__).parents[2]
WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclass
class Cell:
    """`displays` are the MIME bundles of its outputs, kept up to date. `error` has ename, evalue and traceback."""

    id: str
    stdout: str = ""
    stderr: str = ""
    displays: list = field(default_factory=list)
    error: dict | None = None
    done: bool = False

    @property
    def text(self):
        return "\n".join(bundle["text/plain"] for bundle in self.displays if "text/plain" in bundle)

    @property
    def html(self):
        """What a saved notebook would keep."""
        return "".join(bundle.get("text/html", "") for bundle in self.displays)


class Kernel:
    """A context manager. The kernel runs this interpreter in `folder`, and can import `tests`."""

    def __init__(self, folder, **environment):
        self.manager = KernelManager()
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=command, language="python")
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "IPYTHONDIR": f"{folder}/.ipython", **environment}
        environment.pop("PYTEST_CURRENT_TEST", None)  # with it, ipykernel does not capture file descriptors
        self.manager.start_kernel(cwd=str(folder), env=environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self.cells, self.models, self._displays = {}, {}, {}
        self.updates = []  # when each change to a widget or an output was sent

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def restart(self):
        self.manager.restart_kernel()
        self.client.wait_for_ready(120)

    def interrupt(self):
        self.manager.interrupt_kernel()

    def start(self, code, cell_id=None):
        """Send a cell without waiting for it."""
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": True, "stop_on_error": False}
        message = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id} if cell_id else {})
        self.client.shell_channel.send(message)
        self.cells[message["header"]["msg_id"]] = cell = Cell(message["header"]["msg_id"])
        return cell

    def run(self, code, may_fail=False, cell_id=None):
        cell = self.start(code, cell_id)
        self.until(lambda: cell.done)
        assert may_fail or not cell.error, "\n".join(cell.error["traceback"])
        return cell

    def value(self, expression):
        """The repr of an expression."""
        return self.run(f"print(repr({expression}))").stdout.splitlines()[-1]

    def until(self, condition, timeout=90):
        """Take in the kernel's messages until the condition is true, and return its value."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, "it never happened"
            try:
                self._take(self.client.get_iopub_msg(timeout=0.05))
            except queue.Empty:
                continue
        return value

    def _take(self, message):
        kind, content = message["msg_type"], message["content"]
        cell = self.cells.get(message["parent_header"].get("msg_id")) or Cell("")
        display_id = content.get("transient", {}).get("display_id")
        if kind == "stream":
            setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
        elif kind in ("display_data", "execute_result"):
            cell.displays.append(content["data"])
            self._displays[display_id] = content["data"]
        elif kind == "update_display_data":
            self._displays[display_id].clear()
            self._displays[display_id].update(content["data"])
            self.updates.append(message["header"]["date"].timestamp())
        elif kind == "error":
            cell.error = content
        elif kind == "status" and content["execution_state"] == "idle":
            cell.done = True
        elif kind == "comm_open":
            self.models[content["comm_id"]] = {**content["data"].get("state", {}), "id": content["comm_id"]}
        elif kind == "comm_msg" and content["data"].get("method") == "update":
            self.models.get(content["comm_id"], {}).update(content["data"]["state"])
            self.updates.append(message["header"]["date"].timestamp())
        elif kind == "comm_close":
            self.models.pop(content["comm_id"], None)

    def widgets(self, cell):
        """The states of the widgets that a cell shows, outermost first."""
        ids = [bundle[WIDGET]["model_id"] for bundle in cell.displays if WIDGET in bundle]
        for id in ids:
            ids += [child.removeprefix("IPY_MODEL_") for child in self.models.get(id, {}).get("children", ())]
        return [self.models[id] for id in ids if id in self.models]

    def widget(self, cell, **state):
        """Wait for the cell to show a widget with these values, such as `description="Cancel"`."""
        return self.until(lambda: next((w for w in self.widgets(cell) if state.items() <= w.items()), None))

    def live(self, cell):
        """The HTML that a cell's live view shows now."""
        parts = ("notices", "summary", "curves", "results", "tabs", "details")
        return "".join(widget.get(part, "") for widget in self.widgets(cell) for part in parts)

    def request(self, cell, request):
        """Send what a live view's front end would, and wait until the kernel has taken it."""
        widget, id = self.widget(cell, _model_name="AnyModel"), uuid.uuid4().hex
        self._tell(widget, method="custom", content={**request, "id": id})
        self.until(lambda: id in widget["status"]["answered"])

    def set(self, widget, **state):
        widget.update(state)
        self._tell(widget, method="update", state=state, buffer_paths=[])

    def _tell(self, widget, **data):
        self.client.shell_channel.send(self.client.session.msg("comm_msg", {"comm_id": widget["id"], "data": data}))
