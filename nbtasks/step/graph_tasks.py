"""What nbtasks itself does in a graph's steps: make the members of an `each`, wait for a handle, hand a value on."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Final

from nbtasks.canvas import Signature, group
from nbtasks.canvas.base import bounded
from nbtasks.canvas.signatures import listed
from nbtasks.core.calls import RESULT_OF, SAME_VALUE
from nbtasks.core.plan import TRANSIENT
from nbtasks.exceptions import CanvasError, Replace, UnknownResultError
from nbtasks.results import reference_of
from nbtasks.results.status import refuse_if_ignored
from nbtasks.tasks.request import Request, running_request
from nbtasks.tasks.task import Task

FIRST_WAIT: Final = 0.02  # seconds between looks at a handle
LONGEST_WAIT: Final = 5.0
WAIT_GROWTH: Final = 1.2


def _request() -> Request:
    request = running_request()
    assert request
    return request


class MakeMembers(Task[..., Any]):
    """Runs in the place of `task`, so that none of that task's hooks, retries or cache take it for a call."""

    def __init__(self, task: Task[Any, Any]) -> None:
        self.name = task.name
        self._task = task

    def run(self, items: Any, /, **fixed: Any) -> Any:
        if isinstance(items, Mapping) or not isinstance(items, Iterable):
            raise CanvasError(
                f"{self.name}.each() needs a list, and the step before it gave {type(items).__name__}. "
                "Have that step return a list, with one item for each call."
            )
        members = group(**_options(_request()))
        members.tasks = [Signature(self._task, (item,), fixed) for item in bounded(listed(items, "each"))]
        raise Replace(members)


def _options(request: Request) -> dict[str, Any]:
    """The members get the route and the options that this step was sent with."""
    assert request.attempt
    claim, call = request.attempt.claim, request.attempt.call
    return {
        "queue": claim.queue,
        "priority": claim.priority,
        "time_limit": call.time_limit,
        "soft_time_limit": call.soft_time_limit,
        "needs": call.sent_needs,
        "expires": call.expires and datetime.fromtimestamp(call.expires, UTC),
        "headers": request.headers or None,
        "shadow": call.shadow,
        "argsrepr": call.argsrepr,
        "kwargsrepr": call.kwargsrepr,
        "ignore_result": bool(claim.flags & TRANSIENT),
        "serializer": "json" if call.json else "pickle",
    }


class SameValue(Task[..., Any]):
    name = SAME_VALUE

    def run(self, value: Any) -> Any:
        return value


class ResultOf(Task[..., Any]):
    """Holds no executor while it waits, since the step that it waits for may need that one."""

    name = RESULT_OF
    max_retries = None

    def run(self, id: str) -> Any:
        request = _request()
        assert request.attempt
        handle = request.app.AsyncResult(id)
        state = handle.state
        if state == "UNKNOWN":
            raise UnknownResultError(
                f"This graph takes the value of the handle {id}, which was forgotten, expired, cleaned or replaced by "
                "a resume before the graph took it. Send both again, and keep() that run until the graph has ended, "
                "or pass a node, as in task.lazy(...)."
            )
        if state == "INTERRUPTED" or handle.ready() or request.attempt.connection.pool.is_eager:
            value = handle.get(disable_sync_subtasks=False)
            refuse_if_ignored(reference_of(handle))  # the send could not see the steps that were added later
            return value
        raise self.retry(countdown=min(FIRST_WAIT * WAIT_GROWTH ** min(request.retries, 100), LONGEST_WAIT))


BY_NAME: Final[Mapping[str, Task[Any, Any]]] = {SAME_VALUE: SameValue(), RESULT_OF: ResultOf()}
