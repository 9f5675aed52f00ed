"""A handle on a Celery task that someone else sent."""

import contextlib
import time
from collections.abc import Generator
from typing import Any

from nbtasks.canvas import Signature
from nbtasks.codec.errors import StoredError
from nbtasks.codec.values import Codec
from nbtasks.core import current
from nbtasks.core.quantities import Duration
from nbtasks.core.reprs import brief
from nbtasks.core.tables import Table
from nbtasks.exceptions import TimeoutError
from nbtasks.integrations.celery.backend import READY, Backend, TaskMeta
from nbtasks.integrations.celery.broker import Broker
from nbtasks.integrations.celery.errors import stored_failure
from nbtasks.integrations.celery.tasks import FleetTask
from nbtasks.results.waiting import seconds_to_wait


class FleetResult(current.Shown):
    """A handle on a Celery task that someone else sent, made by `fleet.AsyncResult(id)`. It can be awaited.

    It reads the fleet's backend, to which an id that was never sent looks like one that waits: PENDING.

    Args:
        id: The task's Celery id.
        broker: The fleet's broker.
        backend: The fleet's result backend.
        watcher: The task whose steps wait for a Celery id.

    Example:
        >>> from nbtasks.integrations.celery import CeleryFleet
        >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
        ...     theirs = fleet.AsyncResult(celery_id)
        ...     theirs.get(timeout=60), theirs.state
        (3, 'SUCCESS')
    """

    def __init__(self, id: str, broker: Broker, backend: Backend, watcher: FleetTask) -> None:
        self.id = str(id)
        self._broker = broker
        self._backend = backend
        self._watcher = watcher

    def _meta(self) -> TaskMeta:
        return TaskMeta.decode(self._backend.read([self.id]).get(self.id))

    def _result(self, meta: TaskMeta) -> Any:
        if not meta.has_error:
            return meta.result
        no_pickles = Codec(private=False, secret=None, max_size=0, fetch=str)
        return StoredError(stored_failure(meta.result, meta.traceback, self.id), no_pickles).exception()

    @property
    def state(self) -> str:
        """Celery's state: PENDING, STARTED, RETRY, SUCCESS, FAILURE, REVOKED, or one that the task set.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).state
            'SUCCESS'
        """
        return self._meta().state

    status = state

    @property
    def result(self) -> Any:
        """The value or the exception; before that, the last retry's error or what `update_state` was given.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).result
            3
        """
        return self._result(self._meta())

    info = result

    @property
    def traceback(self) -> str | None:
        """The worker's traceback as text, or None if the task has not raised.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).traceback is None
            True
        """
        return self._meta().traceback

    def ready(self) -> bool:
        """Say whether the task has succeeded, failed or been revoked.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).ready()
            True
        """
        return self.state in READY

    def successful(self) -> bool:
        """Say whether the task has returned a value.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).successful()
            True
        """
        return self.state == "SUCCESS"

    def failed(self) -> bool:
        """Say whether the task has failed for good.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).failed()
            False
        """
        return self.state == "FAILURE"

    def get(self, timeout: Duration | None = None, propagate: bool = True) -> Any:
        """Wait for the task, and return its value.

        Args:
            timeout: How long to wait before raising `TimeoutError`: seconds, a timedelta, or such as "5min".
            propagate: Whether to raise the task's exception. With False it is returned.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).get(timeout=60)
            3
        """
        __tracebackhide__ = True
        meta = self._wait(seconds_to_wait(timeout))
        if propagate and meta.state != "SUCCESS":
            raise self._result(meta)
        return self._result(meta)

    def _wait(self, seconds: float) -> TaskMeta:
        __tracebackhide__ = True
        deadline = time.monotonic() + seconds
        with contextlib.closing(self._backend.subscribe(self.id)) as subscription:
            while True:
                meta = self._meta()
                if meta.state in READY:
                    return meta
                left = deadline - time.monotonic()
                if left <= 0:
                    break
                subscription.changes(min(left, 1))
        if meta.state == "PENDING":
            raise TimeoutError(f"Celery task {self.id} is PENDING after {seconds:g} s. To Celery, so is an unknown id.")
        raise TimeoutError(f"Celery task {self.id} has not finished after {seconds:g} s.")

    def __await__(self) -> Generator[Any, None, Any]:
        return self._get_async().__await__()

    async def _get_async(self) -> Any:
        import asyncio

        pause = 0.01
        while not await asyncio.to_thread(self.ready):
            pause = min(pause * 1.5, 0.5)
            await asyncio.sleep(pause)
        return await asyncio.to_thread(self.get)

    def revoke(self, terminate: bool = False) -> None:
        """Tell the workers to drop the task.

        Args:
            terminate: Whether also to kill it if it is running.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).revoke()
        """
        self._broker.revoke([self.id], terminate)

    def s(self) -> Signature[Any]:
        """Make a step that waits for this task, shows its progress and takes its outcome.

        Revoking the step leaves the task alone.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     (fleet.AsyncResult(celery_id).s() | square.s()).delay().get()
            9
        """
        return self._watcher.si(self.id)

    def table(self) -> Table:
        """Make the table of its id, state and result that a notebook shows for it.

        Example:
            >>> from nbtasks.integrations.celery import CeleryFleet
            >>> with CeleryFleet(app, broker=BROKER, backend=BACKEND) as fleet:  # doctest: +SKIP
            ...     fleet.AsyncResult(celery_id).table().columns
            ['id', 'state', 'result']
        """
        meta = self._meta()
        shown = "" if meta.result is None else brief(self._result(meta))
        return Table("Celery task", ["id", "state", "result"], [[self.id, meta.state, shown]])

    def __repr__(self) -> str:
        return f"<Celery task {self.id}>"
