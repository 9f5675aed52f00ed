"""A supervisor's first message to an executor."""

from typing import NamedTuple

from nbtasks.local.processes import WorkerConfig
from nbtasks.worker.endings import Ending
from nbtasks.worker.launching import Handles


class Startup(NamedTuple):
    config: WorkerConfig
    holder: str  # the executor's name
    handles: Handles
    thread_caps: dict[str, str]  # environment variables, with its devices if it has any
    path: list[str]  # the supervisor's `sys.path`
    began: float  # a module that was edited after this may be stale in the executor
    is_dedicated: bool  # it runs only steps that its supervisor grants it room for
    endings: list[Ending]  # for it to tell hooks and signals of, before anything else
