"""An executor's time with steps that share it: from the first of them until none is left.

They all have the first one's snapshot and environment, and may be of several tasks. Other work is not kept waiting for
long: the executor then takes no more steps, and if those that it has are slow, it has the supervisor start another
executor in its place.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import math
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final, Protocol

from nbtasks.codec.plain_errors import plain_error
from nbtasks.core.calls import read_call
from nbtasks.core.plan import QUEUED
from nbtasks.core.run_context import read_context
from nbtasks.results.connection import Connection
from nbtasks.step.runner import Runner
from nbtasks.store.records import Claim, MoreClaims, Outcome, SharingRequest
from nbtasks.tasks.files.watching import StepWatches, own_watches
from nbtasks.tasks.request import Attempt, Request
from nbtasks.worker.asking import RoomAsker
from nbtasks.worker.journal import JournalWriter, Ticket
from nbtasks.worker.logs import StepLog
from nbtasks.worker.memory import GarbageCollector
from nbtasks.worker.output import Capture
from nbtasks.worker.sharing.generators import GeneratorSwitcher
from nbtasks.worker.sharing.process import MOST_THREADS, SharedProcess
from nbtasks.worker.sharing.runner import SharedRunner
from nbtasks.worker.sharing.slices import Slices
from nbtasks.worker.sharing.step import SharedStep, current_step
from nbtasks.worker.sharing.watchdog import Watchdog
from nbtasks.worker.step_setup import StepSetup

MOST_STEPS: Final = 10_000
MOST_IN_A_CLAIM: Final = 100  # so that other executors get a share
MOST_SKIPPED_RUNS: Final = 32
MOST_REPORTS: Final = 25  # at a time, since each is a call to the store

# Seconds.
SHORTEST_PAUSE: Final = 0.002  # between calls to the store, in which outcomes gather
LONGEST_PAUSE: Final = 0.05
REPORT_EVERY: Final = 0.1
HOLD_LOOP: Final = 0.02  # for the store's answer
TIME_SLICE: Final = 0.5  # from the start, in which other work is not made way for
JOIN_AFTER: Final = 0.05  # of another task's step waiting, in which an idle executor would have taken it
MAKE_WAY_AFTER: Final = 0.2  # of other work waiting
SLOW_STEP: Final = 2.0  # other work does not wait for a step that has run this long

OF_UNKNOWN_STEP: Final = b"[Printed by this step or by one beside it:]\n"

Notes = list[tuple[int, bytes]]


class Host(Protocol):
    """The executor."""

    holder: str
    lanes: list[str]
    stopping: bool
    steps_done: int
    connection: Connection
    runner: Runner
    setup: StepSetup
    journal: JournalWriter
    capture: Capture
    garbage: GarbageCollector
    asker: RoomAsker
    log: StepLog | None

    @property
    def steps_left(self) -> float: ...

    def tell(self, *message: Any) -> None: ...

    def count_step(self, task: str, most: int) -> None: ...

    def enter(self, claim: Claim) -> Outcome | None: ...


class Session:
    """All of it belongs to the main thread, but for `terminate`, `hand_back`, `add_note` and `only_request`."""

    def __init__(self, host: Host, process: SharedProcess, first: Claim) -> None:
        self._host = host
        self._process = process
        self._first = first
        self._loop = host.runner.coroutines.loop()
        journal = self._journal = host.journal.begin_sharing()
        self._slices = Slices(journal, GeneratorSwitcher(host.setup.seeder))
        self._watchdog = Watchdog(self._loop, self._slices, journal, self._abandon)
        self._runner = SharedRunner(host.runner, host.setup, self._slices, self._watchdog, process.step_threads)
        self._context = contextvars.copy_context()  # what each step's begins as
        self._log_output = host.log.output if host.log else None
        self._steps: dict[Ticket, SharedStep] = {}
        self._outcomes: list[Outcome] = []
        self._has_outcomes = asyncio.Event()
        self._serials = itertools.count(secrets.randbits(30) + 1)
        self._skipped_runs: list[str] = []
        self._join_at: dict[str, float] = {}  # for tasks that were seen waiting; infinity once it has been tried
        self._to_report: list[SharedStep] = []
        self._is_closed = False  # to more steps
        self._began = self._reported_at = self._collected_at = time.monotonic()
        self._others_wait_since = math.inf
        self._told_at = 0.0
        self._failure: BaseException | None = None

    def run(self) -> None:
        loop, factory = self._loop, self._loop.get_task_factory()
        loop.set_task_factory(self._slices.make_task)
        try:
            with self._process.sharing(loop), self._watchdog.watching():
                work = loop.create_task(self._serve())
                while not work.done():
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):  # of a step's task, whose result it is too
                        loop.run_until_complete(work)
                work.result()
        finally:
            loop.set_task_factory(factory)
        self._journal.end()

    def terminate(self, run: str, numbers: Collection[int]) -> None:
        steps = list(self._steps.values())
        self._watchdog.terminate([step for step in steps if step.ticket.run == run and step.ticket.number in numbers])

    def hand_back(self, runs: Collection[str]) -> None:
        steps = list(self._steps.values())
        self._watchdog.hand_back([step for step in steps if step.ticket.run in runs])

    def add_note(self, attempt: Attempt, kind: int, data: bytes) -> None:
        step = self._steps.get(Ticket(attempt.claim.run, attempt.claim.number, attempt.claim.token))
        if step:
            step.add_note(kind, data, self._log_output)

    def only_request(self) -> Request | None:
        """For a thread that has no step's context, where there is just one step that it can belong to."""
        steps = list(self._steps.values())
        return steps[0].request if len(steps) == 1 else None

    # Claiming

    async def _serve(self) -> None:
        own_watches.set(StepWatches())  # what it opens is no step's
        self._start(self._first)
        again = 0.0
        while True:
            await self._pause(again)
            if self._failure:
                raise self._failure
            if not (self._steps or self._outcomes):
                return
            self._has_outcomes.clear()
            outcomes, self._outcomes = self._outcomes, []
            more = await self._in_store_thread(self._call_store, self._reports(), outcomes, self._request())
            for claim in more.claims:
                self._admit(claim)
            has_joined = more.waiting is not None and self._let_join(more.waiting)
            self._make_way(more.others_wait and not has_joined)
            self._collect_garbage()
            again = more.again

    async def _pause(self, again: float) -> None:
        if again <= 0 or not self._steps:  # the new steps start, and nothing else is waited for
            await asyncio.sleep(0)
            return
        await asyncio.sleep(SHORTEST_PAUSE)
        timer = self._loop.call_later(min(again, LONGEST_PAUSE) - SHORTEST_PAUSE, self._has_outcomes.set)
        await self._has_outcomes.wait()
        timer.cancel()

    def _request(self) -> SharingRequest:
        host, process = self._host, self._process
        largest = MOST_THREADS if process.has_threaded_tasks else MOST_STEPS
        room = min(largest, host.steps_left) - len(self._steps)
        if self._is_closed or host.stopping or self._is_making_way():
            room = 0
        tasks = [] if self._is_closed else process.tasks  # their steps are then other work too
        most = int(max(min(room, MOST_IN_A_CLAIM), 0))
        scope = read_context(self._first.context).scope
        return SharingRequest(next(self._serials), host.lanes[:], tasks, most, self._skipped_runs[:], scope)

    def _call_store(
        self, reports: Sequence[tuple[Ticket, Notes]], outcomes: Sequence[Outcome], request: SharingRequest
    ) -> MoreClaims:
        store = self._host.connection.store
        for ticket, notes in reports:
            with contextlib.suppress(Exception):  # as for any step, whose outcome is what counts
                store.report(*ticket, notes)
        return self._host.asker.more_claims(outcomes, request, len(self._steps) + len(self._process.abandoned))

    async def _in_store_thread(self, call: Callable[..., MoreClaims], *arguments: Any) -> MoreClaims:
        """The loop is held for a moment, or SQLite's lock would be held while that thread waits for the interpreter."""
        future = self._process.store_thread.submit(call, *arguments)
        concurrent.futures.wait([future], HOLD_LOOP)
        if future.done():
            return future.result()
        return await asyncio.wrap_future(future)

    def _admit(self, claim: Claim) -> None:
        if self._fits(claim):
            self._start(claim)
            return
        self._outcomes.append(Outcome(claim.run, claim.number, claim.token, QUEUED))
        self._has_outcomes.set()
        if len(self._skipped_runs) == MOST_SKIPPED_RUNS:
            self._is_closed = True
        elif claim.run not in self._skipped_runs:
            self._skipped_runs.append(claim.run)

    def _fits(self, claim: Claim) -> bool:
        """Whether the process, as it is, is what this step has to see."""
        host = self._host
        try:
            is_alike = _surroundings(claim) == _surroundings(self._first)
        except (ValueError, TypeError):  # it is damaged, and fails when it runs alone
            return False
        if not is_alike or host.stopping:
            return False
        with self._slices.holding_loop():  # a task that is new here may have much to import
            return host.enter(claim) is None and self._process.shares(claim)

    def _let_join(self, waiting: Claim) -> bool:
        """Whether this step, of a task that it has not been asking for, turns out to fit. Then it asks from now on."""
        now = time.monotonic()
        if self._is_closed or now < self._join_at.setdefault(waiting.task, now + JOIN_AFTER):
            return False
        self._join_at[waiting.task] = math.inf
        return self._fits(waiting)

    def _others_have_waited(self) -> float:
        return time.monotonic() - max(self._others_wait_since, self._began + TIME_SLICE)

    def _is_making_way(self) -> bool:
        return self._others_have_waited() >= (MAKE_WAY_AFTER if self._steps else 0)

    def _has_slow_step(self) -> bool:
        oldest = next(iter(self._steps.values()), None)
        return oldest is not None and time.monotonic() - oldest.began >= SLOW_STEP

    def _make_way(self, others_wait: bool) -> None:
        now = time.monotonic()
        if others_wait:
            self._others_wait_since = min(self._others_wait_since, now)
        else:
            self._others_wait_since = math.inf
        if self._is_making_way() and self._has_slow_step():
            self._host.stopping = True
        if self._host.stopping and self._steps and now - self._told_at >= 1:  # the supervisor may have no room yet
            self._told_at = now
            self._host.tell("leaving")

    def _collect_garbage(self) -> None:
        now, garbage = time.monotonic(), self._host.garbage
        garbage.after_batch(now - self._collected_at)
        garbage.before_step()
        self._collected_at = now

    # Running

    def _start(self, claim: Claim) -> None:
        host = self._host
        attempt = Attempt(host.connection, host.holder, claim, read_call(claim.call))
        step = SharedStep(attempt, host.runner.app.conf.max_output_size, self._slices.blocked)
        self._steps[step.ticket] = step
        if claim.task in self._process.step_limits:
            host.count_step(claim.task, self._process.step_limits[claim.task])
        context = self._context.copy()
        context.run(current_step.set, step)
        step.work = self._loop.create_task(self._attempt(step), context=context)
        step.work.add_done_callback(functools.partial(self._after_work, step))

    async def _attempt(self, step: SharedStep) -> None:
        await self._runner.attempt(step)
        self._end(step)

    def _after_work(self, step: SharedStep, work: "asyncio.Task[None]") -> None:
        """Where a step is left with no outcome, the executor fails, and the supervisor sees to its steps."""
        step.work = None
        if not step.has_ended:
            self._failure = asyncio.CancelledError() if work.cancelled() else work.exception()

    def _abandon(self, step: SharedStep) -> None:
        """It was told to stop and goes on, so only the end of this process will end it."""
        if not step.has_ended:
            self._host.stopping = True
            self._process.abandoned.append(step)
            self._end(step)

    def _end(self, step: SharedStep) -> None:
        if step.has_ended:
            return
        host, outcome = self._host, step.outcome
        if step.verdict:
            outcome = Outcome(*step.ticket, step.verdict.state, plain_error(step.verdict.error), outcome.started)
            self._runner.announce_verdict(step)
        outcome.ended = time.time()
        self._share_out_unknown_output(step)
        outcome.notes = step.take_notes(self._log_output, is_last=True)
        step.has_ended, step.request = True, None
        step.generators.clear()
        del self._steps[step.ticket]
        self._watchdog.forget(step)
        self._outcomes.append(outcome)
        self._has_outcomes.set()
        host.steps_done += 1
        if host.log:
            host.log(host.connection, step.attempt.claim, outcome, step.attempt.is_expected)
        if not self._is_closed and (host.setup.has_moved() or not host.capture.is_attached()):
            self._is_closed = True  # it is put back once those that have seen it are gone

    # Reporting

    def _reports(self) -> list[tuple[Ticket, Notes]]:
        """Steps take turns, where more have news than can be reported at once."""
        reports: list[tuple[Ticket, Notes]] = []
        if not self._steps or time.monotonic() - self._reported_at < REPORT_EVERY:
            return reports
        self._reported_at = time.monotonic()
        self._share_out_unknown_output(next(iter(self._steps.values())))
        waiting = self._to_report = self._to_report or list(reversed(self._steps.values()))
        while waiting and len(reports) < MOST_REPORTS:
            step = waiting.pop()
            with contextlib.suppress(Exception):
                notes = [] if step.has_ended else step.take_notes(self._log_output)
                if notes:
                    reports.append((step.ticket, notes))
        return reports

    def _share_out_unknown_output(self, step: SharedStep) -> None:
        """C code, child processes and bare threads write to the process's own output."""
        capture = self._host.capture
        if not capture.has_news():
            return
        with capture.lock:
            printed = capture.drain().encode()
        if printed and len(self._steps) > 1:
            printed = OF_UNKNOWN_STEP + printed
        step.output.write(printed)


def _surroundings(claim: Claim) -> tuple[str | None, ...]:
    context = read_context(claim.context)
    return read_call(claim.call).snapshot, context.environment, context.folder
