"""A store whose executors come to a queue's steps through a message from RabbitMQ.

The store has the list of ready steps, in order of priority. Whoever changes it makes sure that each queue with
ready steps has one message waiting, which refers to the first of them. The receiver acknowledges it at once, claims
from that queue in the store until nothing is left, and publishes the next message if it leaves steps behind.

So a doubled message finds nothing to claim, and a lost one is published again after any worker's next heartbeat.

Steps with needs are claimed straight from the store, since a message would go to any worker, with room or not.

Only senders and executors wait for RabbitMQ. Leases depend on the threads that send heartbeats and take steps back,
so those leave their announcements to a background thread.
"""

import contextlib
import logging
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

from nbtasks.core.plan import NO_CODE, Plan
from nbtasks.core.routing import Binding
from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.store.amqp import messages
from nbtasks.store.amqp.announcer import Announcer
from nbtasks.store.amqp.broker import Broker
from nbtasks.store.amqp.errors import BlockedError, QueueRefusedError
from nbtasks.store.amqp.foreign import ForeignQueues
from nbtasks.store.amqp.link import Link
from nbtasks.store.amqp.outages import OutageLog
from nbtasks.store.amqp.publisher import Publisher
from nbtasks.store.contract import Store
from nbtasks.store.records import (
    NEEDS_MARK,
    Claim,
    ClaimRequest,
    Growth,
    MoreClaims,
    NewRun,
    Outcome,
    Ready,
    SharingRequest,
    is_reserved,
)

logger = logging.getLogger("nbtasks.worker")
IDENTITY: Final = "amqp", "store"
POLL: Final = 0.2  # how often an executor that waits for RabbitMQ looks at queues that it serves from the store

Steps = dict[str, tuple[str, int]]  # for each queue, a step's run and number


class _Thread(threading.local):
    """What one thread knows of the queues."""

    def __init__(self) -> None:
        self.ready = Ready({}, 0)  # as it last announced them
        self.invited: set[str] = set()  # it had a message from these, and has not yet found them empty
        self.refused: set[str] = set()  # these held a message for another store
        self.foreign: set[str] = set()  # these hold another program's message, and are served from the store
        self.woken = threading.Event()  # by its `waker`


class BrokeredStore:
    """All of the contract that is not here is the inner store's."""

    def __init__(self, store: Store, url: str, prefix: str, bindings: Sequence[Binding], main: str) -> None:
        self._store = store
        self._broker = Broker(url, prefix, bindings)
        self._foreign = ForeignQueues(store, self._broker)
        self._announcer = Announcer(self._announce_in_background)
        self._sender = {"app": main, "place": f"{store.location} on {socket.gethostname()}"}
        self._identity: str | None = None
        self._mine = _Thread()
        self._publishing_log = OutageLog()
        self._receiving_log = OutageLog()
        self._queue_logs: defaultdict[str, OutageLog] = defaultdict(OutageLog)
        self._reported: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def declare(self, queues: Iterable[str]) -> None:
        """Raises if the broker cannot be reached, refuses one of them, or does not let this user publish."""
        names = [queue for queue in queues if not is_reserved(queue)]
        self._broker.use_link(lambda link: [link.waiting(queue) for queue in names])
        with contextlib.suppress(BlockedError):
            self._broker.use_publisher(Publisher.check_permission)

    def close(self) -> None:
        self._announcer.close()
        self._broker.close()
        self._store.close()

    # Publishing

    def submit(self, run: NewRun, plan: Plan) -> None:
        self.declare({step.queue for step in plan.steps if not step.flags & NO_CODE})
        self._store.submit(run, plan)
        self._announce_plan(run.id, plan)

    def extend(self, run: str, plan: Plan, growths: Sequence[Growth]) -> bool:
        self.declare({step.queue for step in plan.steps if not step.flags & NO_CODE})
        is_added = self._store.extend(run, plan, growths)
        if is_added:
            self._announce_plan(run, plan)
        return is_added

    def _announce_plan(self, run: str, plan: Plan) -> None:
        # Idle executors have to hear of a delayed step too, to set their timers.
        timed: Steps = {}
        for number, step in enumerate(plan.steps, plan.first):
            if (step.delay or step.eta) and not step.waits:
                timed[step.queue] = run, number
        self._announce_run(run, self._due(timed))

    def unpause(self, run: str, token: str, owner: str, context: str) -> None:
        self._store.unpause(run, token, owner, context)
        self._announce_run(run, self._due(again=True))

    def release(self, run: str, owner: str, context: str) -> None:
        self._store.release(run, owner, context)
        self._announce_run(run, self._due(again=True))

    def prune(self, run: str, head: int, numbers: Sequence[int]) -> bool:
        """What follows the group may be ready now."""
        is_pruned = self._store.prune(run, head, numbers)
        self._announce_run(run, self._due())
        return is_pruned

    def heartbeat(self, worker: str, info: str, holders: Sequence[str], lease: float) -> None:
        self._store.heartbeat(worker, info, holders, lease)
        self._identity = None  # the store may have been emptied
        self._announcer.wake()

    def _announce_run(self, run: str, due: Steps) -> None:
        if not due:
            return
        try:
            self._announce(due)
        except StoreUnavailableError as error:  # the steps are safe in the store, so this only delays them
            self._publishing_log.failed(error)
        except StoreError as error:
            raise StoreError(f"{error} Run {run} is in the store, and starts when a worker announces it.") from None
        else:
            self._publishing_log.succeeded()

    def _announce_in_background(self) -> None:
        """A refusal is only logged here. Executors meet it too, and raise it."""
        try:
            due = self._due(again=True)
        except StoreUnavailableError:
            return  # heartbeats report the store's absence
        try:
            self._announce(due)
        except StoreError as error:
            self._publishing_log.failed(error)
        else:
            self._publishing_log.succeeded()

    def _due(self, timed: Steps | None = None, again: bool = False) -> Steps:
        """What to announce. A queue whose first step is the same as last time is left out, unless `again`."""
        mine = self._mine
        before, mine.ready = mine.ready.first, self._store.ready()
        return {
            queue: step
            for queue, step in ((timed or {}) | mine.ready.first).items()
            if (again or before.get(queue) != step) and not is_reserved(queue)
        }

    def _announce(self, due: Steps) -> None:
        for queue, (run, number) in due.items():
            try:
                if self._broker.waiting(queue) or queue in self._foreign.marked():
                    continue
                body = {"run": run, "step": number, "store": self._store_identity(), **self._sender}
                self._broker.publish(queue, messages.announcement(body))
            except QueueRefusedError as error:
                # It is raised to those who send to that queue or serve it, and must not stop the others.
                self._queue_logs[queue].failed(error)
            else:
                self._queue_logs.pop(queue, None)

    def _store_identity(self) -> str:
        identity = self._identity
        while not identity:
            identity = (self._store.entry(*IDENTITY) or b"").decode(errors="replace")
            if not identity:
                self._store.swap_entry(*IDENTITY, None, os.urandom(8).hex().encode())
        self._identity = identity
        return identity

    # Receiving

    def finish_and_claim(
        self, holder: str, outcomes: Sequence[Outcome], request: ClaimRequest | None = None, wait: float = 0
    ) -> list[Claim]:
        if request is None or all(is_reserved(lane) or NEEDS_MARK in lane for lane in request.lanes):
            self._store.finish_and_claim(holder, outcomes)
            self._announcer.wake()
            if request is None:
                return []
            return self._store.finish_and_claim(holder, (), request, wait)
        self._receive_ready(request)  # so that a long queue does not keep it from the others
        claims = self._claim(holder, outcomes, request)
        if claims:
            return claims
        if self._receive_ready(request):
            return self._claim(holder, (), request)
        if wait:
            return self._await_steps(holder, request, wait)
        return []

    def finish_and_claim_more(self, holder: str, outcomes: Sequence[Outcome], request: SharingRequest) -> MoreClaims:
        """It came to its first step through a message, and needs none for those that it takes beside that one."""
        more = self._store.finish_and_claim_more(holder, outcomes, request)
        if outcomes or more.claims or more.others_wait:
            self._announcer.wake()
        return more

    def waker(self) -> Callable[[], None]:
        woken, wake_in_store = self._mine.woken, self._store.waker()

        def wake() -> None:
            woken.set()
            wake_in_store()

        return wake

    def _claim(self, holder: str, outcomes: Sequence[Outcome], request: ClaimRequest, wait: float = 0) -> list[Claim]:
        """Claim from the queues that it had a message from, and announce what it leaves behind."""
        mine = self._mine
        allowed = mine.invited | mine.foreign
        lanes = [lane for lane in request.lanes if lane in allowed or is_reserved(lane)]
        claims = self._store.finish_and_claim(holder, outcomes, request._replace(lanes=lanes), wait)
        due = self._due()
        with contextlib.suppress(StoreUnavailableError):  # its supervisor tries again, and logs why steps wait
            self._announce(due)
        mine.invited &= {*mine.ready.first, *(claim.queue for claim in claims[:1])}
        return claims

    def _receive_ready(self, request: ClaimRequest) -> bool:
        """Whether there is now another queue to claim from."""
        mine = self._mine
        wanted = (mine.ready.first.keys() & request.lanes) - mine.invited - mine.foreign
        if not wanted:
            return False
        queues = [queue for queue in self._consumable(request) if queue in wanted]
        if queues:
            self._receive(queues, 0)
        return not wanted.isdisjoint(mine.invited | mine.foreign)

    def _await_steps(self, holder: str, request: ClaimRequest, wait: float) -> list[Claim]:
        """Sleep until a message comes, or until the store has to be looked at."""
        mine = self._mine
        wait = min(wait, mine.ready.again)
        queues = [queue for queue in self._consumable(request) if queue not in mine.refused]
        if mine.foreign:
            with contextlib.suppress(StoreUnavailableError):
                self._foreign.recheck()
            if not queues:
                return self._claim(holder, (), request, wait)
            wait = min(wait, POLL)
        if not (queues and self._receive(queues, wait)):
            mine.woken.wait(wait)
        mine.woken.clear()
        if mine.invited:
            return self._claim(holder, (), request)
        return []

    def _consumable(self, request: ClaimRequest) -> list[str]:
        queues = [lane for lane in request.lanes if not is_reserved(lane)]
        self._mine.foreign = self._foreign.to_avoid(queues)
        return [queue for queue in queues if queue not in self._mine.foreign]

    def _receive(self, queues: Sequence[str], wait: float) -> bool:
        """Whether RabbitMQ could be reached."""
        try:
            self._broker.use_link(lambda link: self._settle(link, link.receive(queues, wait, self._mine.woken.is_set)))
        except StoreUnavailableError as error:
            self._receiving_log.failed(error)
            return False
        self._receiving_log.succeeded()
        return True

    def _settle(self, link: Link, received: dict[str, Any]) -> None:
        """Acknowledge or put back each message."""
        foreign = {queue: message for queue, message in received.items() if messages.is_foreign(message)}
        self._foreign.put_back(link, foreign)
        self._mine.foreign.update(foreign)
        for queue, message in received.items():
            if queue in foreign:
                continue
            if self._accept(queue, messages.read_announcement(message)):
                link.acknowledge(message)
            else:
                link.requeue(message)  # if a delivery limit drops it, its own workers publish it again

    def _accept(self, queue: str, body: dict[str, Any]) -> bool:
        """Whether this announcement lets the executor claim from that queue."""
        mine = self._mine
        is_ours = body.get("store") == self._store_identity() or body.get("place") == self._sender["place"]
        # A message for another store must not block this one's steps. That store's workers publish it again.
        if is_ours or not body or queue in self._store.ready().first:
            mine.invited.add(queue)
            mine.ready.first.pop(queue, None)
            mine.refused.discard(queue)
            return True
        mine.refused.add(queue)
        if queue not in self._reported:
            self._reported.add(queue)
            logger.error("%s", self._why_refused(queue, body))
        return False

    def _why_refused(self, queue: str, body: dict[str, Any]) -> str:
        return (
            f"Queue {queue!r} has a step of app {body.get('app')!r}, which is kept in {body.get('place')!r}, and this "
            f"worker's store is {self._sender['place']!r}. It was requeued, and this worker has stopped consuming from "
            "that queue. Give both sides the same backend= (or --backend), such as redis://host/0. On one machine, "
            "the same app name (-A or --app-name) is enough."
        )
