"""A handle on a Celery task that someone else sent."""

import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from nbtasks.canvas import Signature
from nbtasks.codec.errors import StoredError
from nbtasks.codec.values import Codec
from nbtasks.core import current
from nbtasks.core.quantities import Duration
from nbtasks.core.reprs import brief
from nbtasks.core.tables import Table
from nbtasks.exceptions import TimeoutError
from nbtasks.integrations.celery.backend import READY, News
from nbtasks.integrations.celery.errors import stored_failure
from nbtasks.integrations.celery.tasks import FleetTask
from nbtasks.results.waiting import seconds_to_wait

if TYPE_CHECKING:
    from nbtasks.integrations.celery.fleet import CeleryFleet


class FleetResult(current.Shown):
    """It reads the fleet's backend, to which an id that was never sent looks like one that waits: PENDING."""

    def __init__(self, id: str, fleet: "CeleryFleet") -> None:
        self.id = str(id)
        self._fleet = fleet

    def _news(self) -> News:
        return News.read(self._fleet.backend.read([self.id]).get(self.id))

    def _result(self, news: News) -> Any:
        if news.state not in ("FAILURE", "REVOKED", "RETRY"):
            return news.result
        no_pickles = Codec(private=False, secret=None, max_size=0, fetch=str)
        return StoredError(stored_failure(news.result, news.traceback, self.id), no_pickles).exception()

    @property
    def state(self) -> str:
        return self._news().state

    status = state

    @property
    def result(self) -> Any:
        """The value or the exception; before that, the last retry's error or what `update_state` was given."""
        return self._result(self._news())

    info = result

    @property
    def traceback(self) -> str | None:
        return self._news().traceback

    def ready(self) -> bool:
        return self.state in READY

    def successful(self) -> bool:
        return self.state == "SUCCESS"

    def failed(self) -> bool:
        return self.state == "FAILURE"

    def get(self, timeout: Duration | None = None, propagate: bool = True) -> Any:
        __tracebackhide__ = True
        seconds = seconds_to_wait(timeout)
        deadline = time.monotonic() + seconds
        with self._fleet.backend.listening(self.id) as listener:
            while (news := self._news()).state not in READY:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(
                        f"Celery task {self.id} is {news.state} after {seconds:g} s. To Celery, so is an unknown id."
                        if news.state == "PENDING"
                        else f"Celery task {self.id} has not finished after {seconds:g} s."
                    )
                listener.changes(min(left, 1))
        if propagate and news.state != "SUCCESS":
            raise self._result(news)
        return self._result(news)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._get_later().__await__()

    async def _get_later(self) -> Any:
        import asyncio

        pause = 0.01
        while not await asyncio.to_thread(self.ready):
            await asyncio.sleep(pause := min(pause * 1.5, 0.5))
        return await asyncio.to_thread(self.get)

    def revoke(self, terminate: bool = False) -> None:
        self._fleet.broker.revoke([self.id], terminate)

    def s(self) -> Signature[Any]:
        """A step that waits for this task, shows its progress and takes its outcome. Revoking it leaves the task be."""
        task = FleetTask("celery.result", self._fleet.reserved_queue, {})
        task.watches, task._internals.app = True, self._fleet.app
        return task.si(self.id)

    def table(self) -> Table:
        news = self._news()
        shown = "" if news.result is None else brief(self._result(news))
        return Table("Celery task", ["id", "state", "result"], [[self.id, news.state, shown]])

    def __repr__(self) -> str:
        return f"<Celery task {self.id}>"
