"""Going on with a run: which steps run again, with which code, and what they then wait for."""

import dataclasses
import functools
import json
import logging
import os
import time
from collections.abc import Iterable
from typing import Any, Final

from nbtasks.codec.variables import KEPT_LOCALS
from nbtasks.core import current, needs, plan
from nbtasks.core.calls import NO_CODE_FIELDS, Call, amend_call, read_call, write_call
from nbtasks.core.ids import new_id
from nbtasks.core.plan import FAILURE, JOIN, NO_CAUSE, NO_STEP, REPLACED, REVOKED, STAGED, STARTED, SUCCESS, WAITING
from nbtasks.core.run_context import RunContext, read_context
from nbtasks.exceptions import ResumeError, StaleDataError
from nbtasks.results.connection import Connection
from nbtasks.results.dependencies import Dependencies
from nbtasks.runs import notebooks
from nbtasks.runs.changed_files import changed_files
from nbtasks.runs.fixes import Fixes
from nbtasks.runs.resumed_snapshots import ResumedSnapshots
from nbtasks.runs.sender import needs_of
from nbtasks.runs.staleness import CurrentCode, Difference
from nbtasks.runs.stored_inputs import StoredInputs
from nbtasks.store.records import GROWN, HELD, Change, Record, Run, is_reserved
from nbtasks.tasks.registry import Registry

logger = logging.getLogger("nbtasks")
_OF_THE_LAST_TRY: Final = plan.DOOMED | plan.RAN_AGAIN | plan.CACHED | plan.STALE | plan.FORGOTTEN | plan.IGNORED


def resume(
    registry: Registry,
    connection: Connection,
    run: str,
    stale: bool | None,
    allow_failures: bool,
    use_current_code: bool,
) -> None:
    store, info = connection.store, connection.reader(run).info()
    before = read_context(info.context)
    if info.status == HELD:
        _send_in_doubt(connection, info, before)
        return
    if info.open and info.owner not in ("", connection.pool.owner_for(run)) and not connection.is_interrupted(info):
        if before.detached:
            raise ResumeError(f"Run {run} is still running, detached. Resume it once it has ended, or revoke() it.")
        raise ResumeError(f"Run {run} is still running in the process that sent it. Resume it there, or revoke() it.")
    code = CurrentCode(registry, connection, replace=use_current_code or not notebooks.is_from_another(before))
    revision = Revision(connection, info, code, stale, allow_failures)  # may refuse, and nothing has changed yet
    if revision.changes:
        context = _new_context(connection, run, before, code)
        token = new_id()
        if not store.pause(run, token):
            raise ResumeError(f"Run {run} is being resumed by another process.")
        try:
            if info.open or connection.reader(run).info().events != info.events:  # steps may have ended meanwhile
                revision = Revision(connection, connection.reader(run).info(), code, stale or False, allow_failures)
            store.put_blobs(run, NO_STEP, code.packer.blobs())
            store.rewrite(run, token, revision.changes)
            store.delete_entries(KEPT_LOCALS, run)  # the failures that they belonged to are gone
        except BaseException:
            store.cancel(run)  # half rewritten: cancelled, it is whole again, and can be resumed
            raise
        store.unpause(run, token, connection.pool.owner_for(run), context.dumps())
    _report(revision, before)
    connection.seen_failures.discard(run)
    connection.pool.start(run)
    if before.detached:
        connection.pool.outlive_owner(run, store)


def _send_in_doubt(connection: Connection, run: Run, before: RunContext) -> None:
    """It goes as its sender wrote it, since that sender may yet come back and send it too."""
    if not connection.is_interrupted(run):
        raise ResumeError(f"Run {run.id} waits for a commit, and its sender is alive to send it. It needs no resume.")
    _check_folder(connection, run.id, before)
    connection.pool.admit_needs(needs_of(connection.store.shapes(run.id, 0, run.size).values()))
    context = dataclasses.replace(before, environment=connection.pool.environment_token(before.folder))
    connection.store.release(run.id, connection.pool.owner_for(run.id), context.dumps())
    connection.pool.start(run.id)
    if before.detached:
        connection.pool.outlive_owner(run.id, connection.store)


def _check_folder(connection: Connection, run: str, before: RunContext) -> None:
    if connection.pool.is_local and before.folder and not os.path.isdir(before.folder):
        raise ResumeError(
            f"Run {run} was sent from the folder {before.folder}, where its steps look for their files, and that "
            "folder is gone. Put it back, or make that path a link to where it is now, and resume again."
        )


def _new_context(connection: Connection, run: str, before: RunContext, code: CurrentCode) -> RunContext:
    """The run stays in its folder and stays its notebook's. The rest of its environment is that of now."""
    _check_folder(connection, run, before)
    if not before.notebook:
        before = dataclasses.replace(before, notebook=current.this_notebook(), notebook_marks=notebooks.marks())
    return dataclasses.replace(
        before,
        environment=connection.pool.environment_token(before.folder),
        resumed=time.time(),
        named={name: code.fields(name, Call(**old)) or old for name, old in before.named.items()},
    )


def _report(revision: "Revision", before: RunContext) -> None:
    message = revision.summary()
    if not revision.code.replace:
        message += (
            f" It keeps its own code, since it was sent from another notebook, {before.notebook}; "
            "resume(use_current_code=True) uses this notebook's."
        )
    if current.is_interactive():
        print(message)
    elif revision.kept_stale:
        logger.warning(message)
    else:
        logger.info(message)


class Revision:
    """Works out the changes from the run's steps as they are stored."""

    def __init__(
        self, connection: Connection, info: Run, code: CurrentCode, stale: bool | None, allow_failures: bool
    ) -> None:
        self.reader, self.code = connection.reader(info.id), code
        store, self.outline = connection.store, self.reader.outline()
        self.steps = {step.number: step for step in store.records(info.id, list(self.outline.steps))}
        self.next = {number: after for number, after in store.successors(info.id) if number in self.steps}
        self.growths = self._read_growths()
        growths = [growth for some in self.growths.values() for growth in some]
        self.inputs = StoredInputs(connection.codec, self.steps, self.outline, growths)
        self._folder = read_context(info.context).folder or os.getcwd()
        self.fixes = Fixes(code)
        self.snapshots = ResumedSnapshots(code, self.steps.values(), connection.pool.is_eager)
        self.again: set[int] = set()  # steps to reset
        self.anew: set[int] = set()  # those of them whose own code runs again, which undoes what they grew
        self.dropped: set[int] = set()
        self.tolerant: set[int] = set()  # joins that go on without their failed members
        self._head = info.head
        self._choose(info.owner == connection.pool.owner_for(info.id), allow_failures)
        self.kept_stale = self._deal_with_stale(stale)
        self.uses = self._count_uses()
        self.needs: dict[str, str] = {}  # as `WorkerPool.admit_needs` takes them
        self.changes = self._changes()
        connection.pool.admit_needs(self.needs)

    def _read_growths(self) -> dict[int, list[range]]:
        """The steps that were added to the run, by the step that made them."""
        growths: dict[int, list[range]] = {}
        if len(self.steps) > 1:
            for event in self.reader.events():
                if event.kind == GROWN:
                    by, first, size, _ = json.loads(event.data)
                    growths.setdefault(by, []).append(range(first, first + size))
        return growths

    def _choose(self, same_workers: bool, allow_failures: bool) -> None:
        for number, step in self.steps.items():
            join = self._group_of(step) if step.state == FAILURE and allow_failures else NO_STEP
            if join != NO_STEP:
                self.tolerant.add(join)
            elif step.state in (FAILURE, REVOKED, WAITING) or (step.state < SUCCESS and not same_workers):
                self._reset([number], anew=False)
            elif step.state < STARTED and self._has_other_needs(step):
                self._reset([number], anew=False)  # it has to leave its lane
        self._reset([join for join in self.tolerant if self.steps[join].state != SUCCESS], anew=False)

    def _group_of(self, step: Record) -> int:
        """The join of the member that it is part of, or is an input of and of no other."""
        join = read_call(step.call).join
        member = self._dependencies.member_served_by(step.number) if join == NO_STEP else None
        return join if member is None else read_call(self.steps[member].call).join

    @functools.cached_property
    def _dependencies(self) -> Dependencies:
        return Dependencies(self.outline, self._head)

    def _has_other_needs(self, step: Record) -> bool:
        call = read_call(step.call)
        return not call.each and self.code.needs(step.task, call) != call.needs

    def _reset(self, numbers: Iterable[int], anew: bool) -> None:
        """Reset steps and all that follows them. A replaced step stays replaced unless its input changes."""
        stack = [(number, anew) for number in numbers]
        while stack:
            number, anew = stack.pop()
            if number not in self.steps:
                continue
            step = self.steps[number]
            if (anew or not step.flags & REPLACED) and number not in self.anew:
                self.anew.add(number)
                self._drop_growths(number)
            if number not in self.again:
                self.again.add(number)
                stack += [(after, self.outline.replacements.get(after) != number) for after in self.next[number]]

    def _drop_growths(self, number: int) -> None:
        makers = [number]
        for maker in makers:
            grown = [step for growth in self.growths.pop(maker, ()) for step in growth if step in self.steps]
            self.dropped.update(grown)
            makers += grown

    def _is_kept(self, number: int) -> bool:
        return number not in self.again and number not in self.dropped

    def _ran(self, step: Record) -> bool:
        """Whether what its code did stays part of the run."""
        if step.number in self.anew or step.number in self.dropped or step.flags & JOIN:
            return False
        return step.state == SUCCESS or bool(step.flags & REPLACED)

    def _keeps_its_work(self, step: Record) -> bool:
        if step.flags & plan.TO_PRUNE:  # nothing will use it
            return False
        if step.flags & REPLACED and read_call(step.call).each:  # it ran none of its task's code: its members do
            return False
        return self._ran(step) or (step.state == STARTED and self._is_kept(step.number))

    def _difference(self, step: Record) -> Difference:
        """Between what it ran, or is running, and what it would run now."""
        call = read_call(step.call)
        in_code = self.code.difference(step.task, call) | self.fixes.difference(call, self.inputs.of(step))
        return in_code | self.snapshots.difference(step.task, call)

    def _deal_with_stale(self, stale: bool | None) -> set[int]:
        """Returns the steps that are kept although they ran older code or data."""
        kept = [step for step in self.steps.values() if self._keeps_its_work(step)]
        differences = {step.number: self._difference(step) for step in kept}
        for number, files in changed_files(self.reader, kept, self._folder).items():
            differences[number] |= Difference(variables=files)
        found = {number: difference for number, difference in differences.items() if difference}
        if stale:
            self._reset(found, anew=True)
            return set()
        names = sorted({name for difference in found.values() for name in difference.variables})
        if names and stale is None:
            count = sum(bool(difference.variables) for difference in found.values())
            raise StaleDataError(
                f"{', '.join(map(repr, names))} changed after {_steps(count)} had read it, and resuming would "
                "mix results from the old and the new data. Say which you mean: resume(stale=True) runs those steps "
                "again, and resume(stale=False) keeps their results."
            )
        return set(found)

    def _count_uses(self) -> dict[int, int]:
        """How many steps will still read each value. An `ignore_result` step whose value is gone runs again."""
        while True:
            uses = dict.fromkeys(self.steps, 0)
            for step in self.steps.values():
                reads = not (step.flags & (JOIN | plan.ERRBACK) or read_call(step.call).immutable)
                to_run = step.number in self.anew or (step.state < SUCCESS and not step.flags & REPLACED)
                if not to_run or step.number in self.dropped:
                    continue
                if reads and step.source in uses:
                    uses[step.source] += 1
                for source in read_call(step.call).inputs or ():
                    uses[source] += 1
            for number in sorted(uses):  # a join or a replaced step comes before what it stands for
                if uses[number] and self.steps[number].flags & plan.NO_CODE and self._stays_codeless(number):
                    for inner in self._stands_for(self.steps[number]):
                        if inner in uses and inner not in self.dropped:
                            uses[inner] += uses[number]
            gone = [
                number
                for number, step in self.steps.items()
                if uses[number] and self._ran(step) and not step.flags & REPLACED and not step.value
            ]
            if not gone:
                return uses
            self._reset(gone, anew=True)

    def _stays_codeless(self, number: int) -> bool:
        return bool(self.steps[number].flags & JOIN) or number not in self.anew

    def _stands_for(self, step: Record) -> Iterable[int]:
        if step.flags & JOIN:
            return self.outline.members(step.number)
        return [self.outline.replacements.get(step.number, NO_STEP)]

    def _prerequisites(self) -> tuple[dict[int, int], dict[int, int]]:
        """For each step that is reset: how many steps it waits for, and the first failure among those that ended."""
        waits, causes = dict.fromkeys(self.again, 0), dict.fromkeys(self.again, NO_CAUSE)
        for number, step in self.steps.items():
            if number in self.dropped:
                continue
            for after in self.next[number]:
                if after not in self.again:
                    continue
                if self._is_kept(number) and step.state >= SUCCESS:
                    causes[after] = min(causes[after], step.cause)
                else:
                    waits[after] += 1
        return waits, causes

    def _changes(self) -> list[Change]:
        waits, causes = self._prerequisites()
        changes = []
        for number, step in self.steps.items():
            same = Change(number, None, step.call, 0, 0, step.floor, self.uses[number], 0, NO_CAUSE)
            if number in self.dropped:
                change = same._replace(state=STAGED)
            elif number in self.again:
                cleared = _OF_THE_LAST_TRY | (REPLACED if number in self.anew else 0)
                change = same._replace(state=WAITING, clear_flags=cleared, waits=waits[number], cause=causes[number])
                change = self._with_new_call(step, change)
            elif step.state < SUCCESS:
                change = self._with_new_call(step, same._replace(clear_flags=plan.DOOMED))
            else:
                change = same._replace(clear_flags=step.flags & plan.STALE)
            if number in self.kept_stale:
                change = change._replace(set_flags=plan.STALE, clear_flags=change.clear_flags & ~plan.STALE)
            if change != same or (step.flags & plan.TRANSIENT and step.uses != same.uses):
                changes.append(change)
        return changes

    def _with_new_call(self, step: Record, change: Change) -> Change:
        if step.flags & JOIN:
            if step.number in self.tolerant and step.floor == NO_CAUSE:
                return change._replace(call=amend_call(step.call, omit_failed=True), floor=step.number)
            if step.number not in self.tolerant and read_call(step.call).omit_failed:
                return change._replace(call=amend_call(step.call, omit_failed=False), floor=NO_CAUSE)
            return change
        if self._ran(step) or (step.state == STARTED and change.state is None):
            return change
        call = read_call(step.call)
        new: dict[str, Any] = {"fixes": self.fixes.for_step(call, self.inputs.of(step))}
        fields = self.code.fields(step.task, call)
        if fields:
            new.update({**NO_CODE_FIELDS, **fields})
            cap = self.code.cap(step.task, call)
            if cap and not call.each:
                change = change._replace(cap=cap, clear_flags=change.clear_flags | plan.ALONE)
            elif step.flags & plan.CAPPED:
                change = change._replace(cap=0)
        new["snapshot"] = self.snapshots.successor(step.task, call)
        if change.state is not None:
            new.update(expires=None, retry_args=None, retry_kwargs=None, requeues=0)
            new["needs"] = self.code.needs(step.task, call)
            if new["needs"] != call.needs and not call.each:
                change = change._replace(needs=needs.to_text(new["needs"]))
            if new["needs"] and not is_reserved(step.queue):
                self.needs[needs.to_text(new["needs"])] = step.task
        return change._replace(call=write_call({**json.loads(step.call), **new}))

    def summary(self) -> str:
        calls = [step for step in self.steps.values() if not step.flags & (JOIN | plan.ERRBACK | plan.TO_PRUNE)]
        again = sum(step.number in self.anew and step.number not in self.dropped for step in calls)
        message = "Nothing to run again."
        if again:
            message = f"Resumed: {_steps(again)} to run, {sum(map(self._ran, calls)):,} kept."
        if self.kept_stale:
            kept = _steps(len(self.kept_stale), "kept ")
            message += f" {kept} ran older code or data; resume(stale=True) runs those again."
        if self.code.unmatched:
            message += f" {', '.join(sorted(self.code.unmatched))} keeps its code: none defined now has its parameters."
        return message


def _steps(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}step{'' if count == 1 else 's'}"
