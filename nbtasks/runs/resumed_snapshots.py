"""The snapshot that a resumed step gets, and how a finished step's differs from it."""

import ast
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from nbtasks.codec.values import Packer
from nbtasks.core.calls import Call, read_call
from nbtasks.runs.snapshots import snapshot_for
from nbtasks.runs.staleness import CurrentCode, Difference, are_same_data, compare, in_new_scope
from nbtasks.snapshot.libraries import LIBRARIES
from nbtasks.snapshot.modules import reached_modules
from nbtasks.snapshot.record import Patch, SentModule, Snapshot, load_snapshot
from nbtasks.store.records import Record
from nbtasks.tasks.shipping import code_fields


class ResumedSnapshots:
    def __init__(self, code: CurrentCode, steps: Iterable[Record], is_eager: bool) -> None:
        self._code = code
        self._is_used = code.replace and not is_eager
        self._tasks = {step.task for step in steps if step.task and read_call(step.call).snapshot}
        self._loaded: dict[str | None, Snapshot] = {}
        self._successors: dict[Any, str | None] = {}
        self._differences: dict[Any, Difference] = {}
        self._modules: dict[str, set[str]] = {}

    def _load(self, digest: str | None) -> Snapshot:
        if digest not in self._loaded:
            self._loaded[digest] = load_snapshot(self._code.codec, digest)
        return self._loaded[digest]

    def successor(self, name: str, call: Call) -> str | None:
        """The digest of the step's new snapshot. Ask once its new code has been packed."""
        if not self._is_used:
            return call.snapshot
        packer = self._code.packer
        is_defined = self._code.fields(name, call) is not None
        key = call.snapshot, is_defined, len(packer.contents), len(packer.reach.modules)
        if key not in self._successors:
            old = self._load(call.snapshot)
            packer.reach.modules.update(old.modules)
            digest = snapshot_for(packer)
            is_kept = not is_defined and not _has_news(old, self._load(digest))
            self._successors[key] = call.snapshot if is_kept else digest
        return self._successors[key]

    def difference(self, name: str, call: Call) -> Difference:
        key = name, call.snapshot, call.code
        if key not in self._differences:
            old, new = self._load(call.snapshot), self._load(self.successor(name, call))
            self._differences[key] = Difference() if old is new else self._compare(name, call, old, new)
        return self._differences[key]

    def _compare(self, task: str, call: Call, old: Snapshot, new: Snapshot) -> Difference:
        found = Difference(variables=tuple(_changed_settings(old, new)))
        own = self._modules_of(task)
        of_other_tasks = set().union(*map(self._modules_of, self._tasks)) - own
        for name in sorted(old.modules.keys() & new.modules.keys() - of_other_tasks):
            before, now = old.modules[name], new.modules[name]
            found |= _changed_globals(name, before, now)
            # A call's `version` tells more exactly whether an edit touched what its task uses.
            if not (call.version and name in own) and _meaning(before.source) != _meaning(now.source):
                found |= Difference(code=True)
        return found

    def _modules_of(self, name: str) -> set[str]:
        """Those that the task reaches by itself, without its arguments."""
        if name not in self._modules:
            packer = Packer(self._code.packer.codec)
            if task := self._code.registry.registered(name):
                code_fields(task, packer)
            self._modules[name] = set(reached_modules(packer.reach))
        return self._modules[name]


def _has_news(old: Snapshot, new: Snapshot) -> bool:
    """Whether this process has imported one of the old modules, or has another version of its file."""
    both = old.modules.keys() & new.modules.keys()
    return any(name in sys.modules or old.modules[name].source != new.modules[name].source for name in both)


def _meaning(source: bytes) -> str:
    """Without comments and layout."""
    try:
        return ast.dump(ast.parse(source))
    except (SyntaxError, ValueError):
        return repr(source)


def _changed_settings(old: Snapshot, new: Snapshot) -> Iterable[str]:
    for library in sorted(old.settings.keys() | new.settings.keys()):
        before, now = old.settings.get(library, {}), new.settings.get(library, {})
        for name in sorted(before.keys() | now.keys()):
            if before.get(name) != now.get(name) and not name.startswith(LIBRARIES[library].cosmetic):
                yield f"{library}.{name}"


def _changed_globals(module: str, old: SentModule, new: SentModule) -> Difference:
    """Of those that a cell has set. One that the module's source sets counts as code."""
    before = {patch.path: patch for patch in old.patches}
    now = {patch.path: patch for patch in new.patches}
    found = Difference()
    for path in {**before, **now}:
        pair = before.get(path), now.get(path)
        if any(patch and patch.set_by == "cell" for patch in pair):
            found |= _compare_patches(".".join(map(str, (module, *path))), *pair)
    return found


def _compare_patches(name: str, old: Patch | None, new: Patch | None) -> Difference:
    pickles = [patch and patch.pickled for patch in (old, new)]
    if pickles[0] == pickles[1] and old and new:
        return Difference()
    try:
        before, now = (data and in_new_scope(lambda data=data: pickle.loads(data)) for data in pickles)  # type: ignore[misc]
    except Exception:  # such as an instance of a class that is gone
        return Difference(variables=(name,))
    if callable(before) or callable(now):
        return compare(before, now)
    if all(pickles) and are_same_data([before], [now]):
        return compare(before, now)
    return Difference(variables=(name,))
