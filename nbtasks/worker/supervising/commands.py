"""What a supervisor does with the orders of remote control. `nbtasks.control.control` sends them."""

import json
import logging
import os
import platform
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

from nbtasks.core import quantities
from nbtasks.core.routing import queue_name
from nbtasks.worker.supervising.supervisor import Supervisor

logger = logging.getLogger("nbtasks.worker")


def obey(supervisor: Supervisor, order: dict[str, Any], tasks: Sequence[str] | None = None) -> None:
    """`tasks` are the registered ones. Local workers have none of their own."""
    command, arguments = order["command"], order.get("arguments", {})
    reply: Any
    try:
        if command == "registered":
            reply = tasks
        elif command in QUESTIONS:
            reply = QUESTIONS[command](supervisor)
        elif command in ORDERS:
            reply = {"ok": ORDERS[command](supervisor, **arguments)}
            logger.info("By remote control: %s.", reply["ok"])
        else:
            reply = {"error": f"there is no command {command!r}"}
    except (TypeError, ValueError) as error:
        reply = {"error": str(error)}
    if box := order.get("reply"):
        supervisor.store.post(box, json.dumps([supervisor.config.name, reply]))


def _active(supervisor: Supervisor) -> list[list[Any]]:
    tickets = [(child, child.journal.read().running) for child in supervisor.children]
    active = [[ticket.run, ticket.number, child.process.pid] for child, ticket in tickets if ticket]
    for child in supervisor.children:
        if child.journal.sharing():
            claims = [claim for lease in supervisor.store.leases(holder=child.holder) for claim in lease.claims]
            active += [[claim.run, claim.number, child.process.pid] for claim in claims]
    return active


def _stats(supervisor: Supervisor) -> dict[str, Any]:
    config = supervisor.config
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "python": platform.python_version(),
        "uptime": int(time.time() - supervisor.began),
        "queues": config.queues,
        "stopping": supervisor.stopping,
        "pool": {
            "max-concurrency": config.concurrency,
            "max-tasks-per-child": config.max_tasks_per_child,
            "processes": [child.process.pid for child in supervisor.children if child.ready],
            "busy": len({pid for _, _, pid in _active(supervisor)}),
        },
    }


def _other_queues(supervisor: Supervisor, queue: str) -> list[str]:
    if supervisor.config.owner:
        raise ValueError("local workers serve every queue")
    return [other for other in supervisor.config.queues if other != queue]


def _add_consumer(supervisor: Supervisor, queue: str) -> str:
    supervisor.serve([*_other_queues(supervisor, queue), queue_name(queue)])
    return f"serving {queue}"


def _cancel_consumer(supervisor: Supervisor, queue: str) -> str:
    supervisor.serve(_other_queues(supervisor, queue))
    return f"no longer serving {queue}"


def _grow(supervisor: Supervisor, by: int) -> str:
    return _resize(supervisor, supervisor.config.concurrency + by)


def _resize(supervisor: Supervisor, size: int) -> str:
    if size < 1:
        raise ValueError("that would leave no executor; use shutdown or cancel_consumer")
    supervisor.resize(size)
    return f"pool size is {size}"


def _shutdown(supervisor: Supervisor) -> str:
    supervisor.stop()
    return "stopping once running steps have ended"


QUESTIONS: Final[dict[str, Callable[[Supervisor], Any]]] = {
    "ping": lambda supervisor: {"ok": "pong"},
    "active": _active,
    "active_queues": lambda supervisor: supervisor.config.queues,
    "stats": _stats,
}
ORDERS: Final[dict[str, Callable[..., str]]] = {
    "add_consumer": _add_consumer,
    "cancel_consumer": _cancel_consumer,
    "pool_grow": lambda supervisor, n: _grow(supervisor, quantities.positive(n)),
    "pool_shrink": lambda supervisor, n: _grow(supervisor, -quantities.positive(n)),
    "pool_resize": lambda supervisor, size: _resize(supervisor, int(size)),
    "shutdown": _shutdown,
}
