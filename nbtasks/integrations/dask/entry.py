"""The function of every Dask task: it hands a step to an executor on this worker, and waits for the outcome."""

import os
import pickle
import threading
import time
from typing import Any, Final

import distributed

from nbtasks.core.plan import AT_MOST_ONCE, RAN_AGAIN
from nbtasks.core.run_context import read_context
from nbtasks.exceptions import ConfigurationError
from nbtasks.integrations.dask.claims import StepInHand
from nbtasks.integrations.dask.host import Host, is_closing
from nbtasks.integrations.dask.link import LOOK_EVERY, NoAnswerError
from nbtasks.integrations.dask.messages import Assignment, Sender, Start, Terminate, versions
from nbtasks.store.records import Claim, Outcome
from nbtasks.store.relay import Request

QUICK: Final = 0.1  # seconds; a step of a task that takes less starts without a round trip to the sender
LONGEST_SILENCE: Final = 5.0  # of a sender whose running task Dask has dropped
MOST_TASKS: Final = 1000

_hosts: dict[tuple[str, str], Host] = {}  # by worker and sender, since several workers may share a process
_lock = threading.Lock()


def run_step(senders_versions: str, data: bytes) -> None:
    """Every release keeps this name and these parameters, so that any two can tell that they differ."""
    if senders_versions != versions():
        raise ConfigurationError(
            f"The step was sent from {senders_versions}, and the Dask worker has {versions()}. "
            "Install the same versions on both sides."
        )
    assignment: Assignment = pickle.loads(data)
    worker = distributed.get_worker()
    try:
        _DaskTask(_host_for(worker, assignment.sender), worker.get_current_task(), assignment).run()
    except NoAnswerError:  # the worker is closing, or else nobody wants the task and Dask ignores this
        raise distributed.Reschedule from None
    except Exception:
        if is_closing(worker):  # which is no fault of the step's
            raise distributed.Reschedule from None
        raise


def _host_for(worker: distributed.Worker, sender: Sender) -> Host:
    with _lock:
        for key in [key for key, host in _hosts.items() if host.closed.is_set()]:
            del _hosts[key]
        key = worker.address, sender.name
        if key not in _hosts:
            _hosts[key] = Host(worker, sender)
        return _hosts[key]


class _DaskTask:
    def __init__(self, host: Host, key: Any, assignment: Assignment) -> None:
        self._host = host
        self._key = key
        self._step = StepInHand(assignment.job_id, assignment.claim, assignment.has_rate_limit)
        self._start = Start(assignment.job_id, os.urandom(8).hex(), host.worker.address, host.name)

    def run(self) -> None:
        host, claim = self._host, self._step.claim
        token = read_context(claim.context).environment or ""
        if not host.knows(token):
            host.learn(token, self._ask("environment", token))
        is_quick = self._is_quick(claim)
        # Dask starts a lost worker's task again by itself, and only the sender can tell that it has.
        if is_quick:
            host.link.tell(Request("started", (self._start,), {}), at_once=False)
        elif not self._ask("may_start", self._start):
            return
        began = time.monotonic()
        host.start(self._step)
        outcome = self._wait_for(self._step)
        if len(host.durations) > MOST_TASKS:
            host.durations.clear()
        host.durations[claim.task] = time.monotonic() - began
        more_are_coming = is_quick and bool(host.worker.state.ready)
        if not host.link.tell(Request("ended", (self._start, outcome), {}), at_once=not more_are_coming):
            self._ask("ended", self._start, outcome)

    def _is_quick(self, claim: Claim) -> bool:
        if claim.flags & (AT_MOST_ONCE | RAN_AGAIN):
            return False
        return self._host.durations.get(claim.task, QUICK) < QUICK

    def _wait_for(self, step: StepInHand) -> Outcome:
        has_asked = False
        order: Terminate | None = None
        while not self._host.closed.is_set():
            try:
                outcome = step.outcome.result(LOOK_EVERY)
            except TimeoutError:
                if not has_asked and self._is_dropped():
                    has_asked = True
                    order = self._termination()
                if order:
                    self._host.terminate(step, order.signum)
                continue
            if not self._host.closed.is_set():  # or the step was killed for that, which is not its own outcome
                return outcome
        raise NoAnswerError("The worker is closing.")

    def _is_dropped(self) -> bool:
        """Whether Dask no longer wants the task, as when its client has gone. Dask cannot stop a thread."""
        known = self._host.worker.state.tasks.get(self._key)
        return known is None or known.state == "cancelled"

    def _termination(self) -> Terminate | None:
        """None if the step may finish."""
        deadline = time.monotonic() + LONGEST_SILENCE
        request = Request("termination", (self._start.job_id,), {})
        try:
            order: Terminate | None = self._host.link.ask(request, lambda: time.monotonic() > deadline)
        except NoAnswerError:
            return Terminate(self._start.job_id)
        return order

    def _ask(self, method: str, *args: Any) -> Any:
        return self._host.link.ask(Request(method, args, {}), self._is_dropped)
