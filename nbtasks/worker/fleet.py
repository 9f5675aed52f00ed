"""A worker that was started on its own, and takes steps from a broker."""

import logging
import os
import socket
import threading
from collections.abc import Sequence
from typing import Any

from nbtasks.app import App
from nbtasks.control import rate_limits
from nbtasks.control.control import NAME_END
from nbtasks.core import needs, quantities
from nbtasks.core.capacity import check_gpus
from nbtasks.core.cpus import usable_cores
from nbtasks.core.routing import queue_name
from nbtasks.core.settings import checked
from nbtasks.engine import engine_of
from nbtasks.exceptions import ConfigurationError, StoreError
from nbtasks.local import processes
from nbtasks.store.opening import check_reachable, patiently
from nbtasks.worker.supervising.commands import obey
from nbtasks.worker.supervising.supervisor import Supervisor

logger = logging.getLogger("nbtasks.worker")


def unique_name(pattern: str) -> str:
    """The name is also a mailbox and the start of its executors' names, so no two processes may share it."""
    host = socket.gethostname()
    for mark, text in zip(("%h", "%n", "%d"), (host, *host.partition(".")[::2]), strict=True):
        pattern = pattern.replace(mark, text)
    return f"{pattern}{NAME_END}{os.urandom(3).hex()}"


def configure(
    app: App, name: str, queues: Sequence[str], excluded: Sequence[str], capacity: Sequence[str] = ()
) -> processes.WorkerConfig:
    conf = app.conf
    wanted = [checked("--queues", queue, queue_name, "Option") for queue in queues] or app.router.queues
    if not (served := [queue for queue in wanted if queue not in excluded]):
        raise ConfigurationError(f"-X leaves none of the queues ({', '.join(wanted)}). Name others with -Q.")
    given = checked("--capacity", ",".join(capacity), needs.read_capacity, "Option")
    declared = needs.declared_here({**(conf.worker_capacity or {}), **given})
    check_gpus(declared)
    return processes.WorkerConfig(
        unique_name(name),
        engine_of(app).address,
        conf.worker_concurrency or usable_cores(),
        served,
        secret=conf.secret,
        lease=conf.worker_lease,
        max_tasks_per_child=conf.worker_max_tasks_per_child,
        capacity=declared,
    )


class Worker:
    def __init__(self, app: App, config: processes.WorkerConfig, with_beat: bool) -> None:
        """Raises if the store or the broker cannot be used."""
        self.app = app
        self.config = config
        self.with_beat = with_beat
        self.supervisor = Supervisor(config, self._obey)
        self._stop_beat = threading.Event()
        patiently(check_reachable, app.conf.broker_connection_timeout)(self.supervisor.store, config.queues)
        intervals = {name: quantities.interval(task.rate_limit) for name, task in app.tasks.items()}
        rate_limits.declare(self.supervisor.store, intervals)
        caps = {name: task.concurrency or 0 for name, task in app.tasks.items()}
        rate_limits.declare(self.supervisor.store, caps, rate_limits.CAP)

    def _obey(self, supervisor: Supervisor, order: dict[str, Any]) -> None:
        obey(supervisor, order, list(self.app.tasks))

    def stop_soon(self) -> None:
        self.supervisor.soon(self._stop)

    def _stop(self) -> None:
        if now := self.supervisor.stopping:
            logger.warning("Stopping now. Running steps are handed back.")
        else:
            logger.warning("Stopping once running steps have ended. Ask again to stop now.")
        self._stop_beat.set()
        self.supervisor.stop(now)

    def run(self) -> None:
        config = self.config
        trust = "runs any code from its senders" if self.supervisor.store.private or config.secret else "no secret"
        logger.info(
            "Worker %s serves %s from %r with %d executors (%d registered tasks; %s).",
            *(config.name, ", ".join(config.queues), config.address, config.concurrency, len(self.app.tasks), trust),
        )
        logger.info("Its capacity is %s.", needs.describe(self.supervisor.granter().capacity, is_capacity=True))
        if self.with_beat:
            threading.Thread(target=self._beat, args=(self.app.schedule,), daemon=True).start()
        try:
            self.supervisor.run()
        except StoreError as error:
            logger.critical("Worker %s has stopped, since its store cannot be used. %s", config.name, error)
            raise SystemExit(1) from None
        logger.info("Worker %s has stopped.", config.name)

    def _beat(self, schedule: Any) -> None:
        """A worker that went on without its schedule would hide that nothing is being sent."""
        try:
            schedule.run(self._stop_beat)
        except Exception:
            logger.exception("The schedule failed, so the worker stops.")
            self.supervisor.soon(self.supervisor.stop)
