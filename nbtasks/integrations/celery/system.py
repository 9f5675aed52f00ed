"""A Celery fleet as a remote system: jobs go out through its broker, and updates come from its result backend."""

import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Final

from nbtasks.codec.notes import as_number
from nbtasks.integrations.celery.backend import Backend, Subscription, TaskMeta
from nbtasks.integrations.celery.broker import Broker
from nbtasks.integrations.celery.errors import stored_failure
from nbtasks.integrations.celery.messages import Message, message_for
from nbtasks.integrations.celery.workers import Inventory
from nbtasks.remote.periodic import Periodic
from nbtasks.remote.protocol import (
    AccessError,
    Arguments,
    Confirm,
    Failed,
    OutageError,
    Pending,
    RemoteSystem,
    Running,
    Stopped,
    Succeeded,
    Update,
    Watch,
)
from nbtasks.tasks.request import Attempt

READ_INTERVAL: Final = 1.0  # seconds between readings of the backend, for changes that the subscription missed
INVENTORY_MAX_AGE: Final = 3.0  # seconds for which an inventory is good enough to reject a step
MAX_QUERIED: Final = 1000
VANISHED: Final = (
    "Its queue is empty, no Celery worker that answers has it, and no result has come. It may have raised Ignore, "
    "been lost, or stored its result elsewhere. revoke() and resume() send it again."
)


class CelerySystem(RemoteSystem[Message]):
    logger = logging.getLogger("nbtasks.celery")

    def __init__(self, broker: Broker, backend: Backend, store_location: str) -> None:
        self._broker = broker
        self._backend = backend
        # The Celery ids of one store all end alike, so that one subscription hears of them and of no others.
        self._id_suffix = uuid.uuid5(uuid.NAMESPACE_URL, store_location).hex[-6:]
        self._subscription: Subscription | None = None
        self._periodic_read = Periodic(READ_INTERVAL, self._read_all)
        self._inventory: Inventory | None = None
        self._checked: set[tuple[str, str | None]] = set()  # tasks with their queues

    def close(self) -> None:
        self._unsubscribe()
        self._broker.close()

    # Submitting

    def new_id(self) -> str:
        return str(uuid.uuid4())[: -len(self._id_suffix)] + self._id_suffix

    def prepare(self, attempt: Attempt, arguments: Arguments) -> Message | Watch:
        assert attempt.call.foreign
        args, kwargs = arguments()
        if attempt.call.foreign["watches"]:
            return Watch(args[0])
        return message_for(attempt, args, kwargs)

    def look_up(self, job_ids: Sequence[str]) -> list[Update]:
        """Before a submit, this also shows that the backend works."""
        return [_update(job_id, data) for job_id, data in self._backend.read(job_ids).items()]

    def submit(self, jobs: Mapping[str, Message], confirm: Confirm) -> None:
        accepted = {}
        for job_id, message in jobs.items():
            try:
                self._check(message)
            except (OutageError, AccessError):
                raise
            except Exception as error:
                confirm(job_id, error)
            else:
                accepted[job_id] = message
        if accepted:
            self._broker.publish(accepted, confirm)

    def _check(self, message: Message) -> None:
        """Raise if the workers cannot run it, or its result would not come back."""
        if self._needs_inventory(message):
            with self._broker.control() as control:
                self._inventory = Inventory.take(control)
        self._checked.add((message.task, message.queue))
        error = self._error_for(message)
        if error:
            raise error

    def _needs_inventory(self, message: Message) -> bool:
        """An old one is enough to let a step through, but not to reject it, nor to judge a task that it lacks."""
        inventory = self._inventory
        if inventory is None:
            return True
        if self._error_for(message):
            return time.monotonic() - inventory.taken_at > INVENTORY_MAX_AGE
        if (message.task, message.queue) in self._checked:
            return False
        return not inventory.able_to_run(message.task, message.queue)

    def _error_for(self, message: Message) -> Exception | None:
        inventory = self._inventory
        if inventory is None:
            return None
        error = inventory.unregistered_error(message.task, message.queue)
        if error is None and message.wait:
            return inventory.no_result_error(message.task, message.queue, self._backend.database)
        return error

    # Polling

    def poll(self, job_ids: Sequence[str], timeout: float) -> list[Update]:
        try:
            if self._subscription is None:
                self._subscription = self._backend.subscribe(self._id_suffix)
            changes = self._periodic_read.run_if_due(self._subscription, job_ids)
            if not changes:
                changes = self._subscription.changes(timeout)
        except BaseException:
            self._unsubscribe()
            raise
        return [_update(job_id, data) for job_id, data in changes]

    def _read_all(self, subscription: Subscription, job_ids: Sequence[str]) -> list[tuple[str, bytes]]:
        stored = self._backend.read(job_ids)
        published = subscription.changes(0)
        for job_id, _ in published:  # these came before that reading or after it, so they alone are in order
            stored.pop(job_id, None)
        return [*published, *stored.items()]

    def _unsubscribe(self) -> None:
        subscription = self._subscription
        self._subscription = None
        if subscription:
            subscription.close()

    # Cancelling and diagnosing

    def cancel(self, job_ids: Sequence[str], terminate: bool) -> None:
        self._broker.revoke(job_ids, terminate)

    def check_cancelled(self, job_ids: Sequence[str]) -> list[Update]:
        worker_count = len(self._inventory.workers) if self._inventory else 1
        with self._broker.control() as control:
            states = control.task_states(job_ids, worker_count)
        stopped = [job_id for job_id in job_ids if states.get(job_id) != "active"]
        updates = self.look_up(stopped)  # one may just have finished
        return updates + [Stopped(job_id) for job_id in stopped]

    def diagnose(self, jobs: Mapping[str, Message]) -> list[Update]:
        """A step fails only for what is certain. A task that replaced itself, or waits for a rate limit, looks lost."""
        inventory, vanished = self._find_vanished(jobs)
        self._inventory = inventory
        stored = self._backend.read(list(jobs))
        updates: list[Update] = []
        for job_id, message in jobs.items():
            if job_id in stored:  # `poll` tells of it
                continue
            error = self._error_for(message)
            if error:
                updates.append(Failed(job_id, error))
            elif job_id in vanished:
                updates.append(Pending(job_id, VANISHED))
            else:
                updates.append(Pending(job_id, inventory.why_unserved(message.queue)))
        return updates

    def _find_vanished(self, jobs: Mapping[str, Message]) -> tuple[Inventory, set[str]]:
        """The jobs that have left their queue, and that no worker has."""
        with self._broker.control() as control:
            inventory = Inventory.take(control)
            queues = {message.queue for message in jobs.values() if message.queue}
            empty = {queue for queue in queues if inventory.serving(queue) and not control.depth(queue)}
            taken = [job_id for job_id, message in jobs.items() if message.queue in empty][:MAX_QUERIED]
            if not taken:
                return inventory, set()
            return inventory, set(taken) - control.task_states(taken, len(inventory.workers)).keys()


def _update(job_id: str, data: bytes) -> Update:
    try:
        return _update_from_meta(job_id, TaskMeta.decode(data))
    except Exception as error:  # a result that cannot be read fails its own step alone
        return Failed(job_id, error)


def _update_from_meta(job_id: str, meta: TaskMeta) -> Update:
    if meta.state == "SUCCESS":
        return Succeeded(job_id, meta.result)
    if meta.has_error:
        error = stored_failure(meta.result, meta.traceback, job_id)
        if meta.state == "RETRY":
            return Running(job_id, meta.state, info=meta.result, retried_after=error)
        return Failed(job_id, error, revoked=meta.state == "REVOKED")
    fields = meta.result if isinstance(meta.result, dict) else {}
    current = as_number(fields.get("current"))
    total = as_number(fields.get("total"))
    return Running(job_id, meta.state, current, total, str(fields.get("status", "")), meta.result)
