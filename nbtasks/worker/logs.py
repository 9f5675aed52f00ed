"""An executor's logging: tasks' records go to their step's output, and the worker's own to its terminal."""

import logging
import os
import sys
from typing import Any, Final

from nbtasks.codec.errors import StoredError
from nbtasks.core.calls import read_call
from nbtasks.core.credentials import masked
from nbtasks.core.ids import step_id
from nbtasks.core.plan import DELAYED, FAILURE, REVOKED, SUCCESS, WAITING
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

    def __call__(self, connection: Connection, claim: Claim, outcome: Outcome) -> None:
        level = {FAILURE: logging.ERROR, DELAYED: logging.WARNING}.get(outcome.state, logging.INFO)
        if not logger.isEnabledFor(level):
            return
        verbs = {SUCCESS: "succeeded", FAILURE: "failed", REVOKED: "expired", WAITING: "was replaced"}
        verb = verbs.get(outcome.state, f"will retry in {outcome.delay:g} s")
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


def set_up_executor(config: WorkerConfig, terminal: int) -> StepLog | None:
    handler = logging.StreamHandler(os.fdopen(terminal, "w", errors="backslashreplace"))
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logger.addHandler(handler)
    logger.setLevel(config.log_level or logging.WARNING)
    logger.propagate = False
    into_output = _StandardError()
    into_output.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    logging.root.addHandler(into_output)
    logging.root.setLevel(min(config.log_level or logging.INFO, logging.INFO))
    return StepLog() if config.log_level else None
