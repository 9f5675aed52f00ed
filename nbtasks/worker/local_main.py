"""Where the process of an app's local workers begins."""

import contextlib

from nbtasks.worker.launching import ExecutorProcess


def main() -> None:
    """Most of the wait for a first result is imports, so the first executor's run beside the supervisor's own."""
    spare = None
    with contextlib.suppress(OSError):  # the supervisor tries again, and reports it
        spare = ExecutorProcess()
    from nbtasks.worker.local_supervisor import serve

    serve(spare)
