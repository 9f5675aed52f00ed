"""A claimed step as a message in Celery's protocol 2."""

import os
import socket
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final

from nbtasks.codec import json_values
from nbtasks.core.ids import step_id
from nbtasks.core.reprs import brief
from nbtasks.exceptions import EncodeError
from nbtasks.remote.protocol import Job
from nbtasks.tasks.request import Attempt

_NO_WORKFLOW: Final = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))  # the plan stays on our side


@dataclass(frozen=True, kw_only=True)
class Message(Job):
    """All but its id."""

    headers: dict[str, Any]
    exchange: str
    routing_key: str
    priority: int | None  # 0 is first; None is level with what Celery sends by default

    @property
    def queue(self) -> str | None:
        """The fleet's queue that it goes to, unless an exchange decides."""
        return None if self.exchange else self.routing_key


def message_for(attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Message:
    claim = attempt.claim
    call = attempt.call
    name = claim.task
    assert call.foreign and call.routing_key is not None
    if call.over:  # every Celery worker has celery.map and celery.starmap
        inner = {"task": name, "args": [], "kwargs": {}, "options": {}}
        name = f"celery.{call.over}"
        kwargs = {"task": inner, "it": args[0]}
        args = ()
    try:
        body = json_values.dumps([args, kwargs, _NO_WORKFLOW])
        if b'{"__type__":"nbtasks.' in body:
            raise EncodeError("a canvas or a handle means nothing to a Celery worker")
    except EncodeError as error:
        raise EncodeError(f"An argument of {claim.task} cannot go to the fleet: {error}. Convert it first.") from None
    hard, soft = call.foreign["limits"]
    headers = {
        **(attempt.headers() or {}),
        "lang": "py",
        "task": name,
        "shadow": call.shadow,
        "eta": None,  # it has waited in our store, where it held no worker's memory
        "expires": call.expires and datetime.fromtimestamp(call.expires, UTC).isoformat(),
        "retries": 0,
        "timelimit": [call.time_limit or hard, call.soft_time_limit or soft],
        "group": None,
        "parent_id": None,
        "argsrepr": brief(args) if call.argsrepr is None else call.argsrepr,
        "kwargsrepr": brief(kwargs) if call.kwargsrepr is None else call.kwargsrepr,
        "origin": f"nbtasks{os.getpid()}@{socket.gethostname()}",
        "ignore_result": not call.foreign["wait"],
        "nbtasks_step": step_id(claim.run, claim.number, call.id),
    }
    return Message(
        task=claim.task,
        body=body,
        wait=call.foreign["wait"],
        headers=headers,
        exchange=call.exchange or "",
        routing_key=call.routing_key,
        priority=None if call.foreign.get("no_priority") else claim.priority,
    )
