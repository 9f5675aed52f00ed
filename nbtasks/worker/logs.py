"""An executor's logging: tasks' records go to their step's output, and the worker's own to its terminal."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, Final

from nbtasks import signals
from nbtasks.codec.errors import StoredError
from nbtasks.core.calls import read_call
from nbtasks.core.credentials import masked
from nbtasks.core.ids import step_id
from nbtasks.core.plan import DELAYED, FAILURE, IGNORED, QUEUED, REVOKED, SUCCESS, WAITING
from nbtasks.local.processes import LOG_FORMAT, WorkerConfig
from nbtasks.results.connection import Connection
from nbtasks.store.records import Claim, Outcome

logger: Final = logging.getLogger("nbtasks.worker")


class _StandardError(logging.StreamHandler[Any]):
    """Writes to whatever `sys.stderr` is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


class StepLog:
    """One line for each step, and what it printed."""

    def __call__(self, connection: Connection, claim: Claim, outcome: Outcome, is_expected: bool = False) -> None:
        """A failure is expected if its exception is among its task's `throws`."""
        level = {FAILURE: logging.ERROR, DELAYED: logging.WARNING}.get(outcome.state, logging.INFO)
        if is_expected:
            level = logging.INFO
        if not logger.isEnabledFor(level):
            return
        verb = _verb(outcome, is_expected)
        why = (
            f": {StoredError(outcome.value, connection.codec).summary!r}" if outcome.state in (FAILURE, DELAYED) else ""
        )
        seconds = outcome.ended - outcome.started
        logger.log(level, "%s from %s %s after %.3f s%s", _name(claim), claim.queue, verb, seconds, why)

    def output(self, claim: Claim, printed: str) -> None:
        if printed and logger.isEnabledFor(logging.INFO):
            for line in masked(printed).splitlines():
                logger.info("%s | %s", _name(claim), line)


def _name(claim: Claim) -> str:
    try:
        return f"{claim.task}[{step_id(claim.run, claim.number, read_call(claim.call).id)}]"
    except (ValueError, TypeError):
        return f"{claim.task}[{claim.run}.{claim.number}]"


def _verb(outcome: Outcome, is_expected: bool) -> str:
    if outcome.state == FAILURE:
        return "failed as expected" if is_expected else "failed"
    if outcome.flags & IGNORED:
        return "was ignored"
    if outcome.state == REVOKED:
        return "expired" if b"expired before" in outcome.value else "was revoked"
    verbs = {SUCCESS: "succeeded", WAITING: "was replaced", QUEUED: "was handed back"}
    return verbs.get(outcome.state, f"will retry in {outcome.delay:g} s")


class ExecutorLogging:
    """Making one sets logging up. `terminal` is the worker's own standard error, which no step captures."""

    def __init__(self, config: WorkerConfig, terminal: int) -> None:
        self.step_log = StepLog() if config.log_level else None
        self._level = config.log_level or logging.WARNING
        self._terminal = os.fdopen(terminal, "w", buffering=1, errors="backslashreplace")
        handler = logging.StreamHandler(self._terminal)
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        logger.addHandler(handler)
        logger.setLevel(self._level)
        logger.propagate = False
        self._into_output = _StandardError()
        self._into_output.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        logging.root.addHandler(self._into_output)
        logging.root.setLevel(min(config.log_level or logging.INFO, logging.INFO))

    @contextlib.contextmanager
    def left_to_receivers(self) -> Iterator[dict[str, Any]]:
        """Around `setup_logging`, whose details it gives. Handlers that are made for the console get the terminal.

        The worker's own records then go to the root's new handlers, and tasks' records to their steps' output as well.
        """
        root = logging.root
        root.removeHandler(self._into_output)  # or `basicConfig` would do nothing
        before = root.handlers[:]
        try:
            with contextlib.redirect_stderr(self._terminal), contextlib.redirect_stdout(self._terminal):
                yield _details(self._level)
        finally:
            logger.handlers = [handler for handler in root.handlers if handler not in before] or logger.handlers
            logger.disabled = False  # as `dictConfig` leaves the loggers that it does not name
            root.addHandler(self._into_output)


def _details(level: int) -> dict[str, Any]:
    return {"loglevel": level, "logfile": None, "format": LOG_FORMAT, "colorize": False}


def set_up_command(level: int) -> None:
    """For the main process of a worker or a scheduler. It adds no handler if the app has set up its own."""
    if signals.setup_logging.receivers:
        signals.setup_logging.send(None, **_details(level))
        logger.disabled = False
    else:
        logging.basicConfig(format=LOG_FORMAT)
    logging.getLogger("nbtasks").setLevel(level)
