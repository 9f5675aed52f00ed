"""Who runs a connection's steps: a broker's workers, this process's local ones, or the calling thread."""

from collections.abc import Mapping

from nbtasks.core.diversion import Diversion
from nbtasks.core.plan import Plan
from nbtasks.results import owners
from nbtasks.store.contract import Store
from nbtasks.store.records import Run


class WorkerPool:
    """What the engine asks of any workers. The defaults suit those that somebody else starts and stops."""

    owner: str = ""  # marks the runs that only these workers serve; "" where any worker may
    is_local: bool = False  # this process starts them, and they end with it unless a run is detached
    is_eager: bool = False  # the thread that sends a run carries it out

    def owner_for(self, run: str) -> str:
        return self.owner

    def working_folder(self) -> str | None:
        """Where they would run a run that is sent now, if that is up to its sender."""
        return None

    def environment_token(self, folder: str | None = None) -> str | None:
        """Give the workers the sender's environment as it is now, if they take one, and return its name.

        `folder` takes the place of the sender's working folder.
        """
        return None

    def diversion(self) -> Diversion | None:
        """Which steps that are sent now go to another system."""
        return None

    def admit(self, plan: Plan) -> None:
        """Refuse a plan that they cannot run, or fit it to them."""

    def admit_needs(self, wanted: Mapping[str, str]) -> None:
        """Refuse needs that they can never meet. Each is given as text, with the name of a task that has it."""

    def start(self, run: str) -> None:
        """Called once a run has steps to do."""

    def outlive_owner(self, run: str, store: Store) -> None:
        """Called once a run of theirs is detached."""

    def keep_running(self) -> None:
        """Called now and then while this process waits for them."""

    def is_abandoned(self, run: Run, store: Store) -> bool:
        """Whether an unfinished run belonged to other workers, which have ended."""
        return run.owner not in ("", self.owner) and owners.is_gone(run.owner, store)

    def close(self, store: Store) -> None:
        """Stop them, if they are this process's to stop. They go on with detached runs."""


class BrokerWorkers(WorkerPool):
    """Any `nbtasks worker` that serves the store's queues."""
