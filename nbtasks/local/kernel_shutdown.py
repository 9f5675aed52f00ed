"""Keeps a kernel that ends from killing the workers of a detached run.

Jupyter signals a kernel's process group, which the workers are not in. But on Windows, ipykernel itself ends all of its
descendants as it shuts down. It has no public way to exempt one, so its list of them is filtered.
"""

import contextlib
import sys
from typing import Any

_spared: set[int] = set()


def spare(pid: int) -> None:
    """Exempt a process and its descendants, if this is a kernel."""
    module = sys.modules.get("ipykernel.kernelbase")
    if not (module and module.Kernel.initialized()):
        return
    if not _spared:
        kernel = module.Kernel.instance()
        list_children = getattr(kernel, "_process_children", list)
        kernel._process_children = lambda: [child for child in list_children() if not _is_spared(child)]
    _spared.add(pid)


def _is_spared(process: Any) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return any(relative.pid in _spared for relative in (process, *process.parents()))
    return False
