"""A claimed step as a message in Celery's protocol 2."""

import hashlib
import os
import socket
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from nbtasks.codec import json_values
from nbtasks.core.ids import step_id
from nbtasks.core.reprs import brief
from nbtasks.exceptions import EncodeError
from nbtasks.tasks.request import Attempt

_NO_WORKFLOW: Final = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))  # the plan stays on our side


class Message(NamedTuple):
    """All but its id."""

    body: bytes
    headers: dict[str, Any]
    exchange: str
    routing_key: str
    priority: int  # 0 is first

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.body).hexdigest()[:32]


def message_for(attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Message:
    claim, call, name = attempt.claim, attempt.call, attempt.claim.task
    assert call.foreign and call.routing_key is not None
    if call.over:  # every Celery worker has celery.map and celery.starmap
        inner = {"task": name, "args": [], "kwargs": {}, "options": {}}
        name, kwargs, args = f"celery.{call.over}", {"task": inner, "it": args[0]}, ()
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
        "argsrepr": brief(args),
        "kwargsrepr": brief(kwargs),
        "origin": f"nbtasks{os.getpid()}@{socket.gethostname()}",
        "ignore_result": not call.foreign["wait"],
        "nbtasks_step": step_id(claim.run, claim.number, call.id),
    }
    return Message(body, headers, call.exchange or "", call.routing_key, claim.priority)
