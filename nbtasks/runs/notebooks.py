"""Telling the notebook that sent a run from others, also after it is renamed.

A kernel knows only the path that its notebook had when it started. So a run also notes the kernel, which keeps its id
through a restart, and the sending cell and the file's inode, which stay the same through a rename. The host
tells it from a notebook at the same path on another machine.
"""

import contextlib
import functools
import os
import socket
import sys
from pathlib import Path
from typing import Final

from nbtasks.core import current
from nbtasks.core.run_context import RunContext
from nbtasks.results import owners
from nbtasks.tasks.request import running_request

SHORTEST_CELL_ID: Final = 8  # shorter ones are not random: tools that strip outputs number every notebook's cells


def marks() -> dict[str, str]:
    """For `RunContext.notebook_marks`: those that are known. What a step sends has those of the step's run."""
    if current.in_executor:
        parent = running_request()
        return dict(parent.attempt.context.notebook_marks) if parent and parent.attempt else {}
    path = current.this_notebook()
    if path is None and not current.is_interactive():
        return {}
    found = {"inode": path and _first_inode(path), "host": _host(), "process": _process(os.getpid())}
    module = sys.modules.get("ipykernel.kernelapp")
    if module and module.IPKernelApp.initialized():
        app = module.IPKernelApp.instance()
        found["kernel"] = os.path.basename(app.connection_file)
        with contextlib.suppress(AttributeError, LookupError, TypeError):  # not every front end or thread has a cell
            cell = app.kernel.get_parent()["metadata"]["cellId"]
            if len(cell) >= SHORTEST_CELL_ID:
                found["cell"] = cell
    return {name: mark for name, mark in found.items() if isinstance(mark, str)}


def is_from_this(context: RunContext) -> bool:
    """Whether a run is known to be this notebook's, or this prompt's. Other machines have the same paths."""
    theirs, ours = context.notebook_marks, marks()

    def share(mark: str) -> bool:
        return mark in theirs and theirs[mark] == ours.get(mark)

    if share("process"):
        return True
    is_same_machine = share("host") or share("inode")  # a container or a laptop may change its name
    if not (context.notebook and current.this_notebook()):
        return is_same_machine and share("kernel")
    return (is_same_machine or "host" not in theirs) and not is_from_another(context)


def is_from_another(context: RunContext) -> bool:
    """Whether a run was sent from a notebook, and this is a different one."""
    sent_from, here = context.notebook, current.this_notebook()
    if not (sent_from and here):
        return False
    theirs, ours = context.notebook_marks, marks()
    if "kernel" in theirs and theirs["kernel"] == ours.get("kernel"):
        return False
    if not os.path.exists(here):  # it was renamed after this kernel started
        is_same_file = "inode" in theirs and theirs["inode"] == ours.get("inode")
        return not (is_same_file or here == sent_from)
    return _path_now(Path(sent_from), Path(here), context) != Path(here)


def _path_now(sent_from: Path, here: Path, context: RunContext) -> Path:
    """Where the run's notebook is now, as far as can be told."""
    cell, inode = context.notebook_marks.get("cell"), context.notebook_marks.get("inode")
    candidates = [sent_from, here, *sent_from.parent.glob("*.ipynb")]
    if cell and _has_cell(sent_from, cell):
        return sent_from
    by_inode = [path for path in candidates if inode and _inode(path) == inode]
    if cell:  # copies share their cells' ids, so the same file comes first
        for path in by_inode + candidates:
            if _has_cell(path, cell):
                return path
    return by_inode[0] if by_inode else sent_from


def _has_cell(notebook: Path, cell: str) -> bool:
    with contextlib.suppress(OSError):
        return f'"id": "{cell}"'.encode() in notebook.read_bytes()
    return False


def _inode(path: str | Path) -> str | None:
    with contextlib.suppress(OSError):
        return str(os.stat(path).st_ino)
    return None


@functools.cache
def _process(pid: int) -> str:
    return owners.new_owner()


_host = functools.cache(socket.gethostname)
_first_inode = functools.cache(_inode)  # later, the path may be a new notebook's
