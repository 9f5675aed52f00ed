"""One call of a cached task: a hit, or a run that is remembered."""

import functools
import json
import time
from typing import Any, Final

from nbtasks.codec.fingerprint import CannotFingerprint
from nbtasks.codec.notes import Progress
from nbtasks.codec.values import RESULT
from nbtasks.core.plan import CACHED, SUCCESS
from nbtasks.exceptions import ConfigurationError, DecodeError, LimitExceededError, UnknownResultError
from nbtasks.results.why import Explanation
from nbtasks.runs.step_files import StepFiles
from nbtasks.step.caching.conditions import Conditions
from nbtasks.step.caching.entries import Entries, Entry
from nbtasks.step.caching.evidence import NAMED_BUDGET, Evidence
from nbtasks.step.caching.key import Key, digest
from nbtasks.store.records import WHY, Outcome
from nbtasks.tasks.files.net import TooManyFiles, declared_paths
from nbtasks.tasks.files.places import MOST_FILES, listed
from nbtasks.tasks.files.stamps import Stamper
from nbtasks.tasks.files.usage import note_usage
from nbtasks.tasks.files.watching import Watch
from nbtasks.tasks.internals import internals_of
from nbtasks.tasks.recorder import Recorder, Row
from nbtasks.tasks.request import Attempt, Request
from nbtasks.tasks.task import Task

_LATEST: Final = "latest"


def look_up(task: Task[Any, Any], request: Request, attempt: Attempt) -> "CachedCall | None":
    """None where nbtasks cannot vouch for a result, so that the step just runs."""
    try:
        return CachedCall(task, request, attempt)
    except CannotFingerprint as part:
        reason = f"{part} cannot be compared with an earlier one"
    except TooManyFiles as folder:
        reason = _too_many(str(folder))
    except TypeError:
        reason = "its arguments do not fit its parameters"
    except FileNotFoundError:
        reason = "its working folder is gone"
    _explain(attempt, Explanation(False, f"It ran, and was not cached: {reason}."))
    return None


def _too_many(folder: str) -> str:
    return f"{folder} has too many files to watch. Say which it reads with inputs=, or inputs=[] for none"


def _explain(attempt: Attempt, explanation: Explanation) -> None:
    attempt.notes.append((WHY, explanation.pack(attempt.codec)))


def _declared(task: Task[Any, Any], request: Request, attempt: Attempt) -> tuple[str, ...] | None:
    inputs = internals_of(task).inputs
    if inputs is None:
        return None
    calls = [(request.args, request.kwargs)]
    if attempt.call.over:
        calls = [(item if attempt.call.over == "starmap" else (item,), {}) for item in request.args[0]]
    try:
        return tuple(path for args, kwargs in calls for path in declared_paths(inputs, args, kwargs))
    except Exception as error:
        raise ConfigurationError(
            f"The inputs= function of {task.name} has to take the task's arguments and return paths: {error!r}"
        ) from error


class CachedCall:
    def __init__(self, task: Task[Any, Any], request: Request, attempt: Attempt) -> None:
        self.attempt = attempt
        self.key = Key(task, request, attempt)
        declared = _declared(task, request, attempt)
        self.key.parts["its inputs="] = digest(declared)
        self.evidence = Evidence(self.key.mentions, declared)
        self.entries = Entries(attempt)
        self.watch = Watch()
        self.watch.is_cached = True
        self.watch.stamper = Stamper(NAMED_BUDGET)
        for path in self.key.mapped:  # they were opened before the step
            self.watch.write(path)
        self._longest = internals_of(task).cache_seconds
        self._conditions = Conditions(attempt, self.key.libraries)
        self._reason = ""
        self._rows: list[Row] = []  # what the call has recorded, or had when it was cached

    def recall(self, outcome: Outcome) -> bool:
        """Whether it is a hit, which `outcome` then holds."""
        entry = self.entries.get(self.key.whole)
        if entry is None:
            self._reason = self._difference_from_last_call()
        else:
            self._reason = self._objection_to(entry) or self._hold_value(entry)
        if entry is None or self._reason:
            self.evidence.before_step()
            self.attempt.recorder = Recorder(self.attempt.connection, self.attempt.claim, copy_to=self._rows)
            return False
        outcome.value, outcome.flags = entry.value, CACHED
        if self._rows:
            self.attempt.recorder = Recorder(self.attempt.connection, self.attempt.claim)
            self.attempt.recorder.add(self._rows)
        self.attempt.progress = Progress("CACHED", current=entry.made)  # when it was made, for the view
        if self.evidence.net or entry.others:
            self.evidence.refresh(entry)
            entry.run = self.attempt.claim.run
            self.entries.put(self.key.whole, entry)
        note_usage(self.attempt, entry.usage)
        reason = "It hit the cache: its arguments, code, globals, libraries and files are as they were."
        _explain(self.attempt, Explanation(True, reason, self.evidence.summary(entry.usage, entry.others)))
        return True

    def _difference_from_last_call(self) -> str:
        earlier = self.entries.fact(self.key.of_arguments) or self.entries.fact(_LATEST)
        differences = self.key.differences(earlier) if earlier else []
        return f"{listed(differences)} changed" if differences else "the cache has no result for it"

    def _objection_to(self, entry: Entry) -> str:
        if self._longest and not 0 <= time.time() - entry.made <= self._longest:
            return f"the cached result is older than {self._longest:g} s"
        changed = [name for name, value in entry.conditions.items() if self._conditions.values.get(name) != value]
        if changed:
            return f"{listed(changed)} changed"

        @functools.cache
        def pipeline() -> StepFiles:
            return StepFiles(self.attempt.connection.reader(entry.run), self.evidence.folder)

        def pipeline_wrote(path: str) -> bool:
            try:  # what this very run has written may be meant for this step
                return entry.run != self.attempt.claim.run and pipeline().wrote(path)
            except UnknownResultError:
                return False

        return self.evidence.objection(entry, pipeline_wrote)

    def _hold_value(self, entry: Entry) -> str:
        """Make its blobs this run's too. Returns what is wrong, if anything."""
        claim, connection = self.attempt.claim, self.attempt.connection
        try:
            blobs = connection.codec.blobs_of(RESULT, entry.value)
            if entry.metrics:
                blobs += connection.codec.blobs_of(RESULT, bytes.fromhex(entry.metrics))
            connection.store.put_blobs(claim.run, claim.number, dict.fromkeys(blobs))
            if entry.metrics:
                self._rows = json.loads(connection.codec.load(RESULT, bytes.fromhex(entry.metrics)))
        except (KeyError, ValueError, DecodeError):
            return "the cached result has expired"
        return ""

    def _saved_metrics(self) -> str | None:
        """None if they are too large."""
        if not self._rows:
            return ""
        try:
            return self.attempt.connection.save_value(self.attempt.claim, json.dumps(self._rows), as_json=True).hex()
        except LimitExceededError:
            return None

    def finish(self, outcome: Outcome, is_ignored: bool) -> None:
        """After the step has run, however it ended."""
        usage, others = self.evidence.after_step(self.watch, self.entries)
        note_usage(self.attempt, usage)
        reason = f"It ran: {self._reason}."
        unsettled = self.evidence.unsettled(usage)
        if unsettled:
            reason += f" {listed(unsettled)} changed while it ran and may be an input, so the next call runs too."
        metrics = self._saved_metrics() if outcome.state == SUCCESS else ""
        if metrics is None:
            reason += " It was not cached, since what it recorded is larger than max_value_size."
        elif self.watch.overflowed:
            reason += f" It was not cached, since it used more than {MOST_FILES:,} files."
        elif self.evidence.too_large:
            reason += f" It was not cached: {_too_many(self.evidence.too_large)}."
        elif outcome.state == SUCCESS and outcome.value and not (self.attempt.additions or is_ignored):
            entry = Entry(
                value=outcome.value,
                made=time.time(),
                run=self.attempt.claim.run,
                conditions=self._conditions.used(),
                usage=usage,
                appended=[path for path, appends in self.watch.writes.items() if appends],
                others=others,
                started_child=self.watch.started_child,
                leads=sorted(self.evidence.leads),
                metrics=metrics,
            )
            self.entries.put(self.key.whole, entry)
            for similar in (self.key.of_arguments, _LATEST):
                self.entries.put_fact(similar, self.key.parts)
        else:
            reason += " It left no result to cache."
        _explain(self.attempt, Explanation(False, reason, self.evidence.summary(usage, others)))
