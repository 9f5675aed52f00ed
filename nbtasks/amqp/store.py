"""A store whose executors come to a queue's steps only through a message from RabbitMQ.

The store has the list of ready steps, in order of priority. Whoever changes it makes sure that each queue with
ready steps has one message waiting, which refers to the first of them. The receiver acknowledges it at once, claims
from that queue in the store until nothing is left, and publishes the next message if it leaves steps behind.

So a doubled message finds nothing to claim, and a lost one is published again at any worker's next heartbeat.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

from nbtasks.amqp.link import Broker, Link
from nbtasks.exceptions import StoreError
from nbtasks.plan import NO_CODE, Plan
from nbtasks.routing import Binding
from nbtasks.store.contract import Store
from nbtasks.store.records import RESERVED, Appetite, Claim, NewRun, Outcome, Ready

logger = logging.getLogger("nbtasks.worker")
IDENTITY: Final = "amqp", "store"


class _Thread(threading.local):
    """What one thread knows of the queues."""

    def __init__(self) -> None:
        self.ready = Ready({}, 0)  # as it last announced them
        self.invited: set[str] = set()  # it had a message from these, and has not yet found them empty
        self.refused: set[str] = set()  # these held a message for another store


class BrokeredStore:
    """All of the contract that is not here is the inner store's."""

    def __init__(self, store: Store, url: str, prefix: str, bindings: Sequence[Binding], main: str) -> None:
        self._store = store
        self._broker = Broker(url, prefix, bindings)
        self._sender = {"app": main, "place": f"{store.location} on {socket.gethostname()}"}
        self._identity: str | None = None
        self._mine = _Thread()
        self._is_away = False
        self._reported: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def declare(self, queues: Iterable[str]) -> None:
        """Raises if the broker cannot be reached, or refuses one of them."""
        names = [queue for queue in queues if not queue.startswith(RESERVED)]
        self._broker.use(lambda link: [link.waiting(queue) for queue in names])

    def close(self) -> None:
        self._broker.close()
        self._store.close()

    # Publishing

    def submit(self, run: NewRun, plan: Plan) -> None:
        self.declare({step.queue for step in plan.steps if not step.flags & NO_CODE})
        self._store.submit(run, plan)
        # Idle executors have to hear of a delayed step too, to set their timers.
        timed = (pair for pair in enumerate(plan.steps) if (pair[1].delay or pair[1].eta) and not pair[1].waits)
        self._announce({step.queue: (run.id, number) for number, step in timed})

    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        self._store.unpause(run, token, owner, context)
        self._announce(again=True)

    def heartbeat(self, worker: str, info: str, holders: Sequence[str], lease: float) -> None:
        self._store.heartbeat(worker, info, holders, lease)
        self._identity = None  # the store may have been emptied
        self._announce(again=True)

    def _announce(self, timed: dict[str, tuple[str, int]] | None = None, again: bool = False) -> None:
        """A queue whose first step is the same as last time is skipped, unless `again`."""
        mine = self._mine
        before, mine.ready = mine.ready.first, self._store.ready()
        due = {
            queue: step
            for queue, step in ((timed or {}) | mine.ready.first).items()
            if (again or before.get(queue) != step) and not queue.startswith(RESERVED)
        }
        if due:
            sender = {"store": self._store_identity(), **self._sender}

            def publish(link: Link) -> None:
                for queue, (run, number) in due.items():
                    if not link.waiting(queue):
                        link.publish(queue, {"run": run, "step": number, **sender})

            self._try(publish)

    def _store_identity(self) -> str:
        while not self._identity:
            self._identity = (self._store.entry(*IDENTITY) or b"").decode(errors="replace")
            if not self._identity:
                self._store.swap_entry(*IDENTITY, None, os.urandom(8).hex().encode())
        return self._identity

    def _try(self, action: Callable[[Link], None]) -> bool:
        """The steps are safe in the store, so the broker's absence only delays them."""
        try:
            self._broker.use(action)
        except StoreError as error:
            if not self._is_away:
                logger.warning("%s Steps wait in the store until it is back.", error)
            self._is_away = True
        else:
            self._is_away = False
        return not self._is_away

    # Receiving

    def trip(
        self, holder: str, outcomes: Sequence[Outcome], appetite: Appetite | None = None, wait: float = 0
    ) -> list[Claim]:
        if appetite is None or all(lane.startswith(RESERVED) for lane in appetite.lanes):
            self._store.trip(holder, outcomes)
            self._announce()
            return self._store.trip(holder, (), appetite, wait) if appetite else []
        self._receive_ready(appetite)  # so that a long queue does not keep it from the others
        claims = self._claim(holder, outcomes, appetite)
        if not claims and (self._receive_ready(appetite) or (wait and self._await_message(appetite, wait))):
            claims = self._claim(holder, (), appetite)
        return claims

    def _claim(self, holder: str, outcomes: Sequence[Outcome], appetite: Appetite) -> list[Claim]:
        mine = self._mine
        lanes = [lane for lane in appetite.lanes if lane in mine.invited or lane.startswith(RESERVED)]
        claims = self._store.trip(holder, outcomes, appetite._replace(lanes=lanes))
        self._announce()
        mine.invited &= {*mine.ready.first, *(claim.queue for claim in claims[:1])}
        return claims

    def _receive_ready(self, appetite: Appetite) -> bool:
        mine = self._mine
        queues = [lane for lane in appetite.lanes if lane in mine.ready.first and lane not in mine.invited]
        self._receive(queues, 0)
        return not mine.invited.isdisjoint(queues)

    def _await_message(self, appetite: Appetite, wait: float) -> bool:
        mine = self._mine
        wait = min(wait, mine.ready.again)
        if not self._receive([lane for lane in appetite.lanes if lane not in mine.refused], wait):
            time.sleep(wait)
        return bool(mine.invited)

    def _receive(self, lanes: Sequence[str], wait: float) -> bool:
        queues = [lane for lane in lanes if not lane.startswith(RESERVED)]
        return bool(queues) and self._try(lambda link: link.receive(queues, wait, self._accept))

    def _accept(self, queue: str, body: dict[str, Any] | None) -> bool:
        mine, identity = self._mine, self._store_identity()
        is_ours = bool(body and (body.get("store") == identity or body.get("place") == self._sender["place"]))
        # A message for another store must not block this one's steps. That store's workers publish it again.
        if is_ours or body == {} or queue in self._store.ready().first:
            mine.invited.add(queue)
            mine.ready.first.pop(queue, None)
            if body is not None:
                mine.refused.discard(queue)
                return True
        mine.refused.add(queue)
        if queue not in self._reported:
            self._reported.add(queue)
            logger.error("%s", self._why_refused(queue, body))
        return False

    def _why_refused(self, queue: str, body: dict[str, Any] | None) -> str:
        done = "It was requeued, and this worker has stopped consuming from that queue."
        if body is None:
            return f"Queue {queue!r} has a message that is not from nbtasks. {done} Use another, or set key_prefix."
        return (
            f"Queue {queue!r} has a step of app {body.get('app')!r}, which is kept in {body.get('place')!r}, and this "
            f"worker's store is {self._sender['place']!r}. {done} Give both sides the same backend= (or --backend), "
            "such as redis://host/0. On one machine, the same app name (-A or --app-name) is enough."
        )
