"""Starting one of nbtasks' own processes. This imports little, so that a new supervisor can do it first."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence


def start(
    module: str, environment: Mapping[str, str] | None = None, handles: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Run a module's `main()` where neither a notebook's interrupt nor a terminal's Ctrl-C reaches it.

    Nor does the signal with which Jupyter ends a kernel's process group.
    It inherits `handles`, which come from `handle_of`.
    """
    # -P and the order of the path keep a user's `queue.py` from hiding Python's own while it starts.
    # Imports leave next to no garbage, so the collector would only make the first result later.
    code = (
        "import gc, sys; sys.path += sys.argv[1:]; del sys.argv[1:];"
        f" gc.disable(); from {module} import main; gc.freeze(); gc.enable(); main()"
    )
    paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
    arguments = ["-P", "-u", "-c", code, *paths]
    if sys.platform == "win32":
        # A venv's python.exe is a launcher, with a process id of its own. `multiprocessing` avoids it in the same way.
        environment = dict(os.environ if environment is None else environment)
        if sys._base_executable != sys.executable:  # type: ignore[attr-defined]
            environment["__PYVENV_LAUNCHER__"] = sys.executable
        return subprocess.Popen(
            [sys._base_executable, *arguments],  # type: ignore[attr-defined]
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
    return subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        pass_fds=handles,
        start_new_session=True,
    )


def handle_of(descriptor: int) -> int:
    """The number under which a new process can inherit an open file."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.get_osfhandle(descriptor)
        os.set_handle_inheritable(handle, True)
        return handle
    return descriptor


def descriptor_of(handle: int, flags: int = 0) -> int:
    """In the new process: an inherited file, which its own children will not inherit.

    `flags` repeats `os.O_APPEND`, which on Windows belongs to the descriptor and not to the handle.
    """
    descriptor = handle
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(handle, flags)
    os.set_inheritable(descriptor, False)
    return descriptor
