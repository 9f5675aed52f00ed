"""A supervisor starts executors, listens to them, and replaces those that end."""

import contextlib
import itertools
import json
import logging
import math
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Final

from nbtasks.core.needs import DeclaredCapacity
from nbtasks.core.plan import QUEUED
from nbtasks.exceptions import StoreError, StoreUnavailableError, TaskRevokedError, WorkerLostError
from nbtasks.local.processes import WorkerConfig
from nbtasks.store.opening import open_store, patiently
from nbtasks.store.records import BACKLOG_LETTER
from nbtasks.worker.backlogs import Reading, read_backlogs
from nbtasks.worker.endings import Ending
from nbtasks.worker.launching import ExecutorProcess
from nbtasks.worker.supervising import burial, losses, rescuing, stopping
from nbtasks.worker.supervising.child import Child, Dedication
from nbtasks.worker.supervising.housekeeping import Housekeeper

if TYPE_CHECKING:
    from nbtasks.worker.supervising.granting import Granter

logger = logging.getLogger("nbtasks.worker")
STOP_PATIENCE: Final = 2.0
MOST_FAILED_STARTS: Final = 3  # for each executor, before local workers fail what waits for them


class Supervisor:
    """All of its state belongs to the thread in `run`. Other threads, and signal handlers, use `soon`."""

    def __init__(
        self, config: WorkerConfig, on_mail: Callable[["Supervisor", dict[str, Any]], None] | None = None
    ) -> None:
        self.config = config
        self.on_mail = on_mail
        self.store = open_store(config.address)
        self.spare: ExecutorProcess | None = None  # an executor that was started ahead of it
        self.children: list[Child] = []
        self.environments: dict[str, Any] = {}
        self.environment = dict(os.environ)
        self.began = time.time()
        self.stopping = False
        self._failure: StoreError | None = None
        self._give_up_at = math.inf
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._serials = itertools.count(1)
        self._unburied: list[Child] = []  # dead, with steps that the store has yet to be told about
        self._start_after = 0.0
        self._failed_starts = 0  # since one last succeeded
        self._granter: Granter | None = None
        self._housekeeper = Housekeeper(
            self.store, config, self.describe, self.holders, self._look_for_needs, self._fail_soon
        )
        self._endings = self._housekeeper.endings  # that no executor has been given yet

    def soon(self, action: Callable[..., None], *args: Any) -> None:
        self._inbox.put((action, args))

    def holders(self) -> list[str]:
        return [child.holder for child in self.children + self._unburied]

    def describe(self) -> str:
        config, granter = self.config, self._granter
        details = {
            **{"host": socket.gethostname(), "pid": os.getpid(), "began": self.began, "owner": config.owner},
            **{"queues": config.queues, "concurrency": config.concurrency, "stopping": self.stopping},
        }
        if granter:
            details.update(capacity=granter.capacity, in_use=granter.in_use)
        return json.dumps(details)

    def granter(self) -> "Granter":
        """Made when it is first needed, since finding the capacity takes time."""
        if self._granter is None:
            from nbtasks.worker.supervising.granting import Granter

            self._granter = Granter(self.config, self.children, self._start_dedicated, self._fail_lane)
        return self._granter

    def run(self) -> None:
        """Work until it is stopped. Raises a `StoreError` that waiting cannot cure, once its executors have ended."""
        try:
            if self.config.is_restart:
                patiently(self._take_back_inherited, STOP_PATIENCE)()
            self._staff()
            self._housekeeper.start()
            threading.Thread(target=self._collect_mail, daemon=True).start()
            while not self.stopping or ((self.children or self._unburied) and time.monotonic() < self._give_up_at):
                self._turn()
        finally:
            for child in self.children:
                child.kill()
            self._housekeeper.stop()
        if self._failure:
            raise self._failure

    def _fail(self, error: StoreError) -> None:
        if self._failure is None:
            self._failure = error
            self.stop(now=True)

    def _fail_soon(self, error: StoreError) -> None:
        self.soon(self._fail, error)

    def _take_back_inherited(self) -> None:
        """Its executors get the names of its dead predecessor's, and would be handed their steps with no loss noted."""
        for lease in self.store.leases():
            if lease.holder.rpartition("/")[0] == self.config.name:
                self._endings.extend(losses.take_back(self.store, lease))

    def _turn(self) -> None:
        due = [child.rescue_at for child in self.children] + [child.limit[0] for child in self.children if child.limit]
        # Never for long: a signal that lands in another thread is handled only when this one wakes.
        longest = 0.05 if self._unburied or self.stopping or self._vacancies() > 0 else 1
        with contextlib.suppress(queue.Empty):
            sender, message = self._inbox.get(timeout=max(min([longest, *(at - time.monotonic() for at in due)]), 0))
            if isinstance(sender, Child):
                self._hear(sender, *message)
            else:
                sender(*message)
        now = time.monotonic()
        for child in self.children:
            if child.rescue_at <= now and self._inbox.empty():
                self._rescue(child)
            stopping.enforce_deadlines(child, now)
        for child in self._unburied[:]:
            self._bury(child)
        self._staff()
        if self._endings:
            self._pass_on_endings()

    def _rescue(self, child: Child) -> None:
        try:
            rescuing.rescue(child, self.store)
        except StoreError as error:
            self._fail(error)

    def _bury(self, child: Child) -> None:
        """It stays unburied while the store is away."""
        awaits_resume = bool(self.config.owner and not self._failure)
        try:
            self._endings.extend(burial.bury(child, self.store, self.config.secret, awaits_resume))
            self.store.retire(child.holder)
        except StoreUnavailableError:
            return
        except StoreError as error:
            self._fail(error)
        except Exception:
            logger.exception("The steps of executor %s will be taken back when its lease ends.", child.holder)
        self._unburied.remove(child)
        child.clean_up()

    def _take_endings(self) -> list[Ending]:
        return [self._endings.pop(0) for _ in range(len(self._endings))]  # the housekeeper may be adding more

    def _pass_on_endings(self) -> None:
        """Where no new executor is on its way to be given them, one that is there gets to them between two steps."""
        staying = self._staying()
        if staying and self._vacancies() <= 0:
            idle = [child for child in staying if child.is_idle]
            (idle or staying)[0].tell("endings", self._take_endings())

    def _hear(self, child: Child, what: str, *details: Any) -> None:
        if child not in self.children:
            return
        if what == "ready":
            child.ready, self._failed_starts = True, 0
        elif what == "asking":
            self.granter().on_asking(child, *details)
        elif what == "asking for more":
            self.granter().on_asking_for_more(child, *details)
        elif what == "claimed":
            self.granter().on_claimed(child, *details)
        elif what == "trouble":
            [child.trouble] = details
        elif what == "store error":
            self._fail(StoreError(*details))
        elif what == "batch":
            child.rescue_at = time.monotonic() + rescuing.RESCUE_AFTER
        elif what == "farewell":
            child.has_farewell = True
        elif what == "shared":
            child.is_shared = True
        elif what == "leaving":  # once its shared steps have ended; a few such are replaced at once
            child.leaving |= sum(other.leaving for other in self.children) < self.config.concurrency
            if child.leaving and self._granter:
                self._granter.return_place(child)
        elif what == "limit":
            seconds, ticket = details
            child.limit = time.monotonic() + seconds, seconds, ticket
        elif what == "ended":
            self._unburied.append(child)
            self.children.remove(child)
            if not child.ready and not self.stopping:
                self._could_not_start(child.trouble or f"it {child.how_it_ended()}")
            elif child.trouble:
                self._start_after = time.monotonic() + 1
            if self._granter and not self.stopping:
                self._granter.on_ended(child)

    def _could_not_start(self, why: str) -> None:
        config = self.config
        self._failed_starts += 1
        self._start_after = time.monotonic() + min(0.05 * 4 ** min(self._failed_starts - 1, 3), 1)
        if self._failed_starts == 1 or not config.owner:
            logger.error("An executor could not start: %s", why)
        # Other workers may serve a broker's queues, but nobody else will come for a local run's steps.
        hopeless = self._failed_starts >= MOST_FAILED_STARTS * config.concurrency
        if config.owner and hopeless and not any(child.ready for child in self.children):
            error = WorkerLostError(f"No executor could start ({why}). Once that is fixed, resume() runs the step.")
            self._fail_lane(config.owner, lambda task: error)
            if self._granter:
                self._granter.fail_waiting(error)

    def _fail_lane(self, lane: str, error_for: Callable[[str], Exception]) -> None:
        config = self.config
        holder = f"{config.name}/0"
        try:
            self.store.heartbeat(config.name, self.describe(), [holder], config.lease)
            losses.fail_queued(self.store, holder, [lane], error_for)
            self.store.retire(holder)
        except StoreUnavailableError:
            pass  # its caller tries again
        except StoreError as failure:
            self._fail(failure)

    def _staying(self) -> list[Child]:
        return [child for child in self.children if not (child.leaving or child.dedication)]

    def _vacancies(self) -> int:
        left_behind = self._granter.places_left_behind if self._granter else 0
        return self.config.concurrency - len(self._staying()) - left_behind

    def _staff(self) -> None:
        too_many = self.children if self.stopping else self._staying()[self.config.concurrency :]
        for child in too_many:
            if not child.leaving:
                child.leaving = True
                child.tell("stop")
        if not self.stopping and self._vacancies() > 0 and time.monotonic() >= self._start_after:
            for _ in range(self._vacancies()):
                spare, self.spare = self.spare, None
                self._start(spare, None)
            self._housekeeper.beat_now()

    def _start_dedicated(self, dedication: Dedication) -> Child | None:
        if time.monotonic() < self._start_after:
            return None
        child = self._start(None, dedication)
        self._housekeeper.beat_now()
        return child

    def _start(self, spare: ExecutorProcess | None, dedication: Dedication | None) -> Child | None:
        endings = self._take_endings()
        try:
            child = Child(self.config, next(self._serials), self.environment, self._inbox, spare, dedication, endings)
        except OSError as error:
            self._endings.extend(endings)
            self._could_not_start(str(error))
            return None
        self.children.append(child)
        for known in self.environments.items():
            child.teach(*known)
        return child

    def _look_for_needs(self) -> None:
        """Called in other threads, so that this one never waits for the read."""
        reading = read_backlogs(self.store, self.config.lanes)
        if reading.backlogs or self._granter:
            self.soon(self._review, reading)

    def _review(self, reading: Reading) -> None:
        self.granter().review(reading)

    # What others ask for, through `soon`

    def resize(self, concurrency: int, capacity: DeclaredCapacity | None = None) -> None:
        self.config.concurrency = max(concurrency, 0)
        self.config.capacity = capacity or self.config.capacity
        if self._granter:
            self._granter.follow_config()
        self._housekeeper.beat_now()

    def set_limits(self, lease: float, max_tasks_per_child: int | None) -> None:
        if max_tasks_per_child != self.config.max_tasks_per_child:
            for child in self.children:
                child.tell("stop")  # after its step; the one that replaces it has the new limit
        self.config.lease, self.config.max_tasks_per_child = lease, max_tasks_per_child
        self._housekeeper.beat_now()

    def serve(self, queues: list[str]) -> None:
        self.config.queues = queues
        for child in self.children:
            child.tell("queues", queues)
        self._housekeeper.beat_now()

    def learn(self, token: str, sent: Any) -> None:
        self.environments[token] = sent
        self.environment = dict(sent.environment)
        os.environ.update(self.environment)  # so that the sender's credentials are masked in last words too
        for child in self.children:
            child.teach(token, sent)

    def stop(self, now: bool = False) -> None:
        """Let running steps finish or, with `now`, kill them and hand them back."""
        self.stopping = True
        if now:
            self._give_up_at = time.monotonic() + STOP_PATIENCE
            for child in self.children:
                child.verdict = child.verdict or (QUEUED, TaskRevokedError())
                if not (child.has_farewell and child.is_idle):  # such a one is asked to stop, and has until then
                    child.kill()

    def terminate(self, run: str, steps: Collection[int], signum: int | None = None) -> None:
        for child in self.children:
            stopping.terminate(child, self.store, run, steps, signum)

    # Mail

    def _collect_mail(self) -> None:
        while True:
            try:
                self._pass_on(self.store.collect(self.config.name, 30))
            except StoreUnavailableError:
                time.sleep(0.5)
            except StoreError as error:
                self._fail_soon(error)
                return
            except Exception as error:
                logger.warning("Set aside control messages that could not be read: %r", error)
                time.sleep(0.5)

    def _pass_on(self, letters: list[str]) -> None:
        for letter in letters:
            if letter != BACKLOG_LETTER:
                self.soon(self._open_letter, letter)
        if BACKLOG_LETTER in letters:
            self._look_for_needs()

    def _open_letter(self, letter: str) -> None:
        try:
            order = json.loads(letter)
            if order["command"] == "terminate":
                self.terminate(order["run"], set(order["steps"]), order.get("signal"))
            elif self.on_mail:
                self.on_mail(self, order)
        except Exception as error:
            logger.warning("Set aside a control message that could not be followed: %r", error)
