"""An executor: the process that claims steps, runs them and saves their outcomes, one batch after another."""

import contextlib
import faulthandler
import functools
import gc
import logging
import math
import os
import signal
import sys
import threading
import time
from collections import Counter
from typing import IO, TYPE_CHECKING, Any, Final

from nbtasks import engine, signals
from nbtasks.app import App
from nbtasks.codec.containers import LoadedContainers
from nbtasks.codec.errors import StoredError
from nbtasks.codec.notes import pack_output
from nbtasks.codec.plain_errors import plain_error
from nbtasks.core import current
from nbtasks.core.diversion import Diversion
from nbtasks.core.plan import ALONE, CAPPED, FAILURE, QUEUED
from nbtasks.core.settings import import_object
from nbtasks.exceptions import DecodeError, NbtasksError, SoftTimeLimitExceeded, StoreError, StoreUnavailableError
from nbtasks.local import processes, spawning
from nbtasks.results.connection import Connection
from nbtasks.results.pools import WorkerPool
from nbtasks.step.runner import Runner
from nbtasks.store.opening import open_store, patient_store, patiently
from nbtasks.store.records import OUTPUT, Claim, ClaimRequest, Outcome, lane
from nbtasks.tasks import request
from nbtasks.tasks.discovery import set_up_django
from nbtasks.tasks.request import Attempt
from nbtasks.tasks.task import Task
from nbtasks.worker import lifeline, logs, peak_memory, prompts, rich_output
from nbtasks.worker.asking import RoomAsker
from nbtasks.worker.blob_cache import BlobCache
from nbtasks.worker.endings import Ending
from nbtasks.worker.environment import EnvironmentSwitcher
from nbtasks.worker.journal import JournalWriter, note_output_position
from nbtasks.worker.main_module import MainModule
from nbtasks.worker.memory import GarbageCollector
from nbtasks.worker.output import Capture
from nbtasks.worker.peak_memory import SHORTEST_MEASURED
from nbtasks.worker.startup import Startup
from nbtasks.worker.step_setup import StepSetup

if TYPE_CHECKING:
    from nbtasks.worker.sharing.process import SharedProcess
    from nbtasks.worker.sharing.session import Session

BATCH_TIME: Final = 0.008  # what a batch should take; past twice this the rest is handed back
LARGEST_BATCH: Final = 256
REPORT_EVERY: Final = 0.1
IDLE_WAIT: Final = 1.0


class OwnWorkers(WorkerPool):
    """The workers that an executor is one of. What its step sends keeps the environment of that step's run."""

    def __init__(self, owner: str) -> None:
        self.owner = owner

    def working_folder(self) -> str | None:
        running = request.running_request()
        return running.attempt.context.folder if running and running.attempt else None

    def environment_token(self, folder: str | None = None) -> str | None:
        running = request.running_request()
        return running.attempt.context.environment if running and running.attempt else None

    def diversion(self) -> Diversion | None:
        running = request.running_request()
        fields = running.attempt.context.diversion if running and running.attempt else ()
        return Diversion(*fields) if fields else None


class Executor:
    def __init__(self, startup: Startup, to_supervisor: IO[bytes]) -> None:
        self.config = startup.config
        self.holder = startup.holder
        self.to_supervisor = to_supervisor
        self.journal = JournalWriter(spawning.descriptor_of(startup.handles.journal))
        output_reader = spawning.descriptor_of(startup.handles.output_reader)
        output_writer = spawning.descriptor_of(startup.handles.output_writer, os.O_APPEND)
        note_position = functools.partial(note_output_position, spawning.descriptor_of(startup.handles.output_position))
        self.stopping = False
        self.steps_done = 0
        self._steps_of_task: Counter[str] = Counter()
        self.batches: dict[str, int] = {}
        self.lanes: list[str] = []
        self.session: Session | None = None  # while steps share this process
        self._shared: SharedProcess | None = None
        self.serve(self.config.queues)
        self.log_descriptor = os.dup(2)
        self.logging = logs.ExecutorLogging(self.config, self.log_descriptor)
        self.log = self.logging.step_log
        self._endings = startup.endings
        self._has_farewell = False
        self.app = self._load_app()
        store = patient_store(patiently(open_store, math.inf)(self.config.address), math.inf)
        self.connection = engine.executor_connection = Connection(store, self.app.conf, OwnWorkers(self.config.owner))
        blobs = self.connection.codec.fetch = BlobCache(self.connection.codec.fetch)
        containers = self.connection.codec.containers = LoadedContainers()
        self.runner = Runner(self.app, self.connection, self.holder, self._watch)
        self.runner.loader.on_import = self._configure_app_of
        self.setup = StepSetup(self.connection.codec, bool(self.config.owner), self.runner.loader.forget)
        self.runner.setup = self.setup
        self.runner.loader.is_senders = self.setup.supplies
        self.switcher = None
        if self.config.owner:
            self.switcher = EnvironmentSwitcher(self.app, startup.thread_caps, startup.began, self.setup, self.logging)
        current.in_executor = True
        request.request_of_process = self._request_of_process
        self.runner.after_call = rich_output.after_step
        self.main_module = MainModule(self.runner, self.setup)
        self.garbage = GarbageCollector(blobs, containers)
        self.asker = RoomAsker(store, self.holder, startup.is_dedicated, self.tell, self.garbage.when_idle)
        self.capture = Capture(output_reader, output_writer, note_position, self.app.conf.max_output_size)

    def _load_app(self) -> App:
        config = self.config
        if not config.owner:
            set_up_django()  # the app's module may import models, or may be what names the settings
        app: App = import_object(config.app) if config.app else App(config.address.main)
        app.conf.update(broker_url=config.address.broker, secret=config.secret)
        app.set_current()
        if not config.owner:
            set_up_django()
            app.finalize()
        return app

    def _configure_app_of(self, task: Task[Any, Any]) -> None:
        if self.switcher and task.app.main == self.app.main:
            self.switcher.configure(task.app.conf)
            self.switcher.base_class.after_import(task)

    def _request_of_process(self) -> request.Request | None:
        session = self.session
        return session.only_request() if session else self.runner.running

    @property
    def steps_left(self) -> float:
        return (self.config.max_tasks_per_child or math.inf) - self.steps_done

    def serve(self, queues: list[str]) -> None:
        owner = self.config.owner
        self.lanes = [owner] if owner else [lane(owner, queue) for queue in queues]

    def tell(self, *message: Any) -> None:
        processes.tell(self.to_supervisor, message)

    def _watch(self, claim: Claim, seconds: float) -> None:
        self.tell("limit", seconds, (claim.run, claim.number, claim.token))

    def obey(self, command: str, *details: Any) -> None:
        if command == "environment" and self.switcher:
            self.switcher.learn(*details)
        elif command == "queues":
            self.serve(*details)
        elif command == "silence":
            lifeline.silence(self.log_descriptor)
        elif command == "endings":
            self._endings.extend(*details)
        elif command == "stop":
            self.stopping = True
        elif command == "terminate" and (session := self.session):
            session.terminate(*details)
        elif command == "hand back" and (session := self.session):
            session.hand_back(*details)
        self.asker.hear(command, *details)

    def work(self) -> None:
        store, limit = self.connection.store, self.config.max_tasks_per_child or math.inf
        outcomes: list[Outcome] = []
        while not self.stopping and self.steps_done < limit:
            if self._endings:
                store.finish_and_claim(self.holder, outcomes)  # they must not wait for a user's receivers
                outcomes = []
                self._announce(self._endings.pop(0))
                continue
            if signals.worker_process_shutdown.receivers and not self._has_farewell:
                self._has_farewell = True
                self.tell("farewell")
            lanes = self.lanes
            if len(lanes) > 1:
                lanes.append(lanes.pop(0))  # each queue is asked first in turn
            wanted = ClaimRequest(lanes[:], self.batches if limit - self.steps_done >= LARGEST_BATCH else {})
            if self.asker.is_due:
                claims = self.asker.next_claims(outcomes, wanted)
            else:
                claims = store.finish_and_claim(self.holder, outcomes, wanted, IDLE_WAIT)
            if claims:
                outcomes = self._run_batch(claims)
            else:
                outcomes = []
                self.garbage.when_idle()
        store.finish_and_claim(self.holder, outcomes)
        while self._endings:
            self._announce(self._endings.pop(0))

    def _announce(self, ending: Ending) -> None:
        if self.enter(ending.claim):
            return
        error = StoredError(ending.error, self.connection.codec).exception() if ending.error else None
        self.runner.announce(ending.claim, error, ending.signum)
        with self.capture.lock:
            printed = self.capture.finish()
        if self.log:
            self.log.output(ending.claim, printed)

    def on_soft_signal(self, number: int, frame: Any) -> None:
        """As in Celery, `revoke(terminate=True, signal="SIGUSR1")` lets a step clean up."""
        running = self.runner.running
        if running:
            raise SoftTimeLimitExceeded(f"{running.task} was sent SIGUSR1.")

    def _run_batch(self, claims: list[Claim]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        began = time.perf_counter()  # on Windows the monotonic clock ticks more slowly than a batch runs
        if not self.stopping and (self.config.owner or claims[0].queue in self.lanes):
            self.journal.begin(claims)
            if claims[0].flags & (CAPPED | ALONE) == CAPPED:
                refused = self.enter(claims[0])
                if refused:
                    self.journal.record(refused, last=True)
                    return [refused]
                if self._share(claims[0]):
                    return []
            if len(claims) > 1:
                self.tell("batch")
            for claim in claims:
                outcome = self._run(claim)
                outcomes.append(outcome)
                is_late = time.perf_counter() - began > 2 * BATCH_TIME
                last = claim is claims[-1] or outcome.state == QUEUED or is_late or self.stopping
                if not self.journal.record(outcome, last):
                    break
            seconds = time.perf_counter() - began
            self.garbage.after_batch(seconds)
            self._size_next_batch(claims[0].task, len(outcomes), seconds)
        return outcomes + [Outcome(claim.run, claim.number, claim.token, QUEUED) for claim in claims[len(outcomes) :]]

    def _size_next_batch(self, task: str, count: int, seconds: float) -> None:
        """Batches grow only as fast as a task shows that it is tiny."""
        fits = int(BATCH_TIME * count / max(seconds, 1e-6)) if self.runner.batchable else 1
        if len(self.batches) > LARGEST_BATCH:
            self.batches.clear()
        self.batches[task] = max(min(fits, 4 * max(count, self.batches.get(task, 1) // 4), LARGEST_BATCH), 1)

    def _share(self, claim: Claim) -> bool:
        """Run this step and those that can run beside it, and save their outcomes. False if it has to run alone."""
        from nbtasks.worker.sharing.process import SharedProcess
        from nbtasks.worker.sharing.session import Session

        self._shared = self._shared or SharedProcess(self.runner, self.setup)
        if not self._shared.can_begin_with(claim):
            return False
        self.capture.limit = self.app.conf.max_output_size
        self.tell("shared")
        self.session = Session(self, self._shared, claim)
        self.session.run()
        self.session = None
        self._forget_step()
        with self.capture.lock:
            self.capture.finish()
        return True

    def enter(self, claim: Claim) -> Outcome | None:
        """Become as this step's sender was. Where that cannot be done, it returns the step's outcome."""
        try:
            if not self.setup.choose(claim) or (self.switcher and not self.switcher.enter(claim.run, claim.context)):
                self.stopping = True
                return Outcome(claim.run, claim.number, claim.token, QUEUED)
        except NbtasksError as error:
            return Outcome(claim.run, claim.number, claim.token, FAILURE, plain_error(error))
        except Exception as error:
            refusal = DecodeError(f"The modules, settings or receivers that it was sent with are unusable: {error!r}")
            return Outcome(claim.run, claim.number, claim.token, FAILURE, plain_error(refusal))
        return None

    def _run(self, claim: Claim) -> Outcome:
        refused = self.enter(claim)
        if refused:
            return refused
        self.capture.limit = self.app.conf.max_output_size
        self.garbage.before_step()
        outcome, attempt = self.runner.run(claim)
        if self.runner.task and self.runner.task.max_tasks_per_child:
            self.count_step(claim.task, self.runner.task.max_tasks_per_child)
        self._forget_step()
        if attempt:
            with self.capture.lock:
                outcome.notes = self._take_notes(attempt, self.capture.finish())
        if outcome.ended - outcome.started >= SHORTEST_MEASURED:
            peak_memory.note(outcome)
        self.steps_done += 1
        if self.log:
            self.log(self.connection, claim, outcome, bool(attempt and attempt.is_expected))
        return outcome

    def count_step(self, task: str, most: int) -> None:
        """Of a task that has its own `max_tasks_per_child`."""
        self._steps_of_task[task] += 1
        if self._steps_of_task[task] >= most:
            self.stopping = True

    def _forget_step(self) -> None:
        """Let go of its code and globals."""
        self.runner.task = None
        self.main_module.forget_step()

    def _take_notes(self, attempt: Attempt, printed: str) -> list[tuple[int, bytes]]:
        """What the step has to report since the last call. Hold the capture's lock."""
        notes = attempt.take_notes() if attempt.notes or attempt.progress or attempt.recorder else []
        if printed:
            notes.append((OUTPUT, pack_output(printed, attempt.codec)))
        if self.log:
            self.log.output(attempt.claim, printed)
        return notes

    def add_note(self, attempt: Attempt, kind: int, data: bytes) -> None:
        """After all that the step has printed so far."""
        session = self.session
        if session:
            session.add_note(attempt, kind, data)
            return
        with self.capture.lock:
            attempt.notes[:0] = [*self._take_notes(attempt, self.capture.so_far()), (kind, data)]

    def report_forever(self) -> None:
        """Stream the running step's output and progress."""
        while True:
            time.sleep(REPORT_EVERY)
            with self.capture.lock, contextlib.suppress(Exception):
                self._report()

    def _report(self) -> None:
        running = self.runner.running
        if running is None or running.attempt is None:
            return
        claim = running.attempt.claim
        notes = self._take_notes(running.attempt, self.capture.so_far())
        if notes:
            self.connection.store.report(claim.run, claim.number, claim.token, notes)


def _listen(commands: Any, executor: list[Executor], ready: threading.Event) -> None:
    """Obey the supervisor. When it is gone, however it went, end at once with all children."""
    for command in commands:
        ready.wait()
        executor[0].obey(*command)
    lifeline.die_with_group()


def main() -> None:
    # Standard input and output are the supervisor's pipes, which a task must not read or write by accident.
    commands = processes.messages(os.fdopen(os.dup(0), "rb"))
    to_supervisor = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    to_supervisor.write(processes.GREETING)
    startup: Startup = next(commands, None) or sys.exit()
    lifeline.die_when_closed(spawning.descriptor_of(startup.handles.lifeline))
    try:
        _serve(startup, commands, to_supervisor)
    except BaseException as error:
        if isinstance(error, StoreError) and not isinstance(error, StoreUnavailableError):
            processes.tell(to_supervisor, ("store error", str(error)))
        else:
            processes.tell(to_supervisor, ("trouble", f"{type(error).__name__}: {error}"))
            logging.getLogger("nbtasks.worker").exception("Executor %s failed.", startup.holder)
        os._exit(1)
    os._exit(0)  # threads that tasks left running must not keep it alive


def _serve(startup: Startup, commands: Any, to_supervisor: IO[bytes]) -> None:
    made: list[Executor] = []
    ready = threading.Event()
    threading.Thread(target=_listen, args=(commands, made, ready), daemon=True).start()
    sys.path[:] = startup.path
    os.environ.update(startup.thread_caps)  # the first executor is started before its caps are known
    made.append(executor := Executor(startup, to_supervisor))
    ready.set()
    faulthandler.enable(2, all_threads=False)
    executor.main_module.install()
    rich_output.install(executor.add_note)
    executor.setup.install()
    prompts.install()
    gc.freeze()  # what is loaded by now stays, and full collections need not go through it
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a worker in the background inherits it as ignored
    if hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGUSR1, executor.on_soft_signal)
    with executor.setup.setting_up():
        if signals.setup_logging.receivers:
            with executor.logging.left_to_receivers() as details:
                signals.setup_logging.send(None, **details)
        signals.worker_process_init.send()
    threading.Thread(target=executor.report_forever, daemon=True).start()
    executor.tell("ready")
    executor.work()
    signals.worker_process_shutdown.send(startup.config.name, pid=os.getpid(), exitcode=0)
