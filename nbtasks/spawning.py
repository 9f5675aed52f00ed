"""Starting one of nbtasks' own processes. This imports little, so that a new supervisor can do it first."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence


def start(
    module: str, environment: Mapping[str, str] | None = None, shared: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Run a module's `main()` in a session of its own, where a notebook's interrupt does not reach it.

    -P and the order of the path keep a user's `queue.py` from hiding Python's own while it starts.
    """
    code = f"import sys; sys.path += sys.argv[1:]; del sys.argv[1:]; from {module} import main; main()"
    paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", code, *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        pass_fds=shared,
        start_new_session=True,
    )
