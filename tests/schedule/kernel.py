"""A real kernel, whose cells have ids as they do in JupyterLab."""

import contextlib
from pathlib import Path

from jupyter_client.manager import start_new_kernel


@contextlib.contextmanager
def kernel():
    """Gives a function that runs a cell and returns what it printed."""
    manager, client = start_new_kernel(startup_timeout=120, cwd=Path(__file__).parents[2])

    def run(code, cell=None):
        request = client.session.msg(
            "execute_request", {"code": code, "silent": False, "stop_on_error": False}, metadata={"cellId": cell}
        )
        client.shell_channel.send(request)
        printed = ""
        while True:
            message = client.get_iopub_msg(timeout=120)
            content = message["content"]
            if message["parent_header"].get("msg_id") == request["header"]["msg_id"]:
                assert message["msg_type"] != "error", "\n".join(content["traceback"])
                printed += content.get("text", "")
                if content.get("execution_state") == "idle":
                    return printed.strip()

    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
