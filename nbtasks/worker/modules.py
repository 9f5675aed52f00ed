"""An executor imports the user's modules from each step's snapshot, in the version that the step's sender had."""

import contextlib
import copy
import importlib.machinery
import importlib.util
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import Any, Final

from nbtasks.codec import bytecode
from nbtasks.codec.pickling import CACHED_FUNCTION
from nbtasks.snapshot import imported
from nbtasks.snapshot.patching import apply_patch, set_at, value_at
from nbtasks.snapshot.record import Patch, Path, SentModule
from nbtasks.snapshot.state import MISSING, Node, State

MOST_SET_ASIDE: Final = 3  # versions of one module


class HeldModule:
    """A module in one version, with the patches that it has been given."""

    def __init__(self, module: ModuleType, sent: SentModule, baseline: Node) -> None:
        self.module = module
        self.sent = sent
        self._baseline = baseline
        self._applied: dict[Path, Patch] = {}
        self._refilled: dict[Path, Any] = {}  # copies of large containers, whose items the baseline lacks
        self._kept_up = bytecode.globals_kept_up(imported.compiled(sent.source, sent.file or ""))
        for value in _with_class_attributes(module):
            if type(value) is CACHED_FUNCTION and hasattr(value.__wrapped__, "__code__"):  # it will not run again
                self._kept_up |= bytecode.globals_rebound(value.__wrapped__.__code__)
        self._bindings = dict(vars(module))

    def assume(self, patches: Collection[Patch]) -> None:
        self._applied.update((patch.path, patch) for patch in patches)

    def apply(self, patches: Collection[Patch]) -> None:
        for patch in patches:
            if self._applied.get(patch.path) != patch:
                self._keep_items(patch)
                apply_patch(self.module, patch)
                self._applied[patch.path] = patch
        self.note_bindings()

    def change_to(self, sent: SentModule, starts_over: bool) -> None:
        """With `starts_over`, it also forgets what it has worked out from the earlier values."""
        paths = {patch.path for patch in sent.patches}
        for path in sorted(self._applied.keys() - paths, key=len, reverse=True):
            self._undo(path)
        if starts_over:
            self._applied.clear()
        for value in _with_class_attributes(self.module):
            if type(value) is CACHED_FUNCTION:
                value.cache_clear()
        self.apply(sent.patches)
        self.sent = sent

    def _undo(self, path: Path) -> None:
        del self._applied[path]
        value = self._refilled.pop(path) if path in self._refilled else _as_it_was(self._at_import(path))
        set_at(self.module, path, value, in_place=True)

    def _keep_items(self, patch: Patch) -> None:
        node = self._at_import(patch.path)
        if patch.in_place and node.digest and isinstance(node.value, dict | list | set):
            self._refilled.setdefault(patch.path, copy.copy(node.value))

    def _at_import(self, path: Path) -> Node:
        node = self._baseline
        for key in path:
            node = (node.children or {}).get(key, Node(MISSING))
        return node

    def changed_data(self) -> dict[Path, bytes]:
        """What is now in each place where the sender had other plain data than the module's import gave, pickled."""
        found = {}
        for path, patch in self._applied.items():
            if patch.is_plain and patch.pickled and patch.set_by != "import":
                with contextlib.suppress(Exception):  # a step has put something else there
                    found[path] = pickle.dumps(value_at(self.module, path))
        return found

    def restore_data(self, earlier: dict[Path, bytes]) -> None:
        """To an earlier `changed_data`, or else to its patch."""
        for path, now in self.changed_data().items():
            pickled = earlier.get(path) or self._applied[path].pickled
            if pickled and pickle.loads(pickled) != pickle.loads(now):
                set_at(self.module, path, pickle.loads(pickled), in_place=True)

    def note_bindings(self) -> None:
        self._bindings = dict(vars(self.module))

    def undo_assignments(self) -> None:
        """Those that a step made to its globals. What the module keeps up for itself stays, as do submodules."""
        names = vars(self.module)
        try:
            if names == self._bindings:
                return
        except Exception:  # an array does not compare
            pass
        for name in names.keys() | self._bindings.keys():
            if name in self._kept_up or name.startswith("__") or isinstance(names.get(name), ModuleType):
                continue
            if name in self._bindings:
                names[name] = self._bindings[name]
            else:
                del names[name]
        self.note_bindings()


def _as_it_was(node: Node) -> Any:
    if node.children is None or type(node.value) not in (dict, list, set):
        return node.value
    if type(node.value) is dict:
        return {key: _as_it_was(child) for key, child in node.children.items()}
    return type(node.value)(map(_as_it_was, node.children.values()))


def _with_class_attributes(module: ModuleType) -> list[Any]:
    values = list(vars(module).values())
    own = [value for value in values if issubclass(type(value), type) and value.__module__ == module.__name__]
    return values + [attribute for cls in own for attribute in vars(cls).values()]


class ModuleSwitcher:
    """It is also the finder of those modules. Packages in `own` are the worker's, and are left alone.

    Runs of two versions may take turns, so a module that is out of date is set aside and not thrown away.
    """

    def __init__(self, own: Collection[str], on_switch: Callable[[], None]) -> None:
        self.own = own
        self.live: dict[str, HeldModule] = {}
        self._on_switch = on_switch
        self._wanted: dict[str, SentModule] = {}
        self._set_aside: dict[str, dict[str, HeldModule]] = {}  # by name and version
        self._has_switched = False
        self._importing = 0
        self._unfinished: list[HeldModule] = []
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.FrozenImporter) + 1, self)

    def supplies(self, name: str) -> bool:
        return name in self._wanted

    def needs_a_switch(self, modules: dict[str, SentModule]) -> bool:
        """Whether this process has imported another version of one of them."""
        modules = self._not_own(modules)
        self._adopt(modules)
        return any(name in sys.modules and not self._has(name, sent) for name, sent in modules.items())

    def want(self, modules: dict[str, SentModule]) -> None:
        """From now on imports give these. It runs none of the user's code."""
        self._wanted = self._not_own(modules)
        if self.needs_a_switch(modules):
            self._set_others_aside()
        for name, sent in sorted(self._wanted.items()):
            if held := self._set_aside.get(name, {}).pop(sent.version, None):
                self._put_back(name, held)
        if any(len(versions) > MOST_SET_ASIDE for versions in self._set_aside.values()):
            self._set_aside.clear()  # all at once, since they refer to each other

    def patch(self, starts_over: bool) -> bool:
        """Bring the globals of those that are imported up to date, and say whether any were not."""
        has_changed = False
        for name, sent in self._wanted.items():
            held = self.live.get(name)
            if held and held.sent.state != sent.state:
                held.change_to(sent, starts_over)
                has_changed = True
        return has_changed

    def _not_own(self, modules: dict[str, SentModule]) -> dict[str, SentModule]:
        return {name: sent for name, sent in modules.items() if name.partition(".")[0] not in self.own}

    def _has(self, name: str, sent: SentModule) -> bool:
        if sent.file is None:
            return True
        held = self.live.get(name)
        return held is not None and held.module is sys.modules[name] and held.sent.version == sent.version

    def _adopt(self, modules: dict[str, SentModule]) -> None:
        """Those that were imported from their files will do, if they all have the right source."""
        names = [name for name, sent in modules.items() if sent.file and name in sys.modules and name not in self.live]
        found = {name: imported.imported(name) for name in names}
        if self._has_switched or not all(
            known and known.source == modules[name].source for name, known in found.items()
        ):
            return
        for name, known in found.items():
            assert known and known.baseline
            sent = modules[name]
            held = self.live[name] = HeldModule(known.module, sent._replace(state=""), known.baseline)
            held.assume([patch for patch in sent.patches if patch.set_by == "import"])

    def _set_others_aside(self) -> None:
        """Also those that are not wanted now, since they may hold one that is out of date."""
        self._has_switched = True
        for name in {*self.live, *self._wanted}.intersection(sys.modules):
            if name in self._wanted and self._has(name, self._wanted[name]):
                continue
            module, held = sys.modules.pop(name), self.live.pop(name, None)
            if held and held.module is module:
                self._set_aside.setdefault(name, {})[held.sent.version] = held
                _link_to_package(name, None)
        self._on_switch()

    def _put_back(self, name: str, held: HeldModule) -> None:
        self.live[name], sys.modules[name] = held, held.module
        _link_to_package(name, held.module)
        _show_source(held.sent)
        self._on_switch()

    # As a finder

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        sent = self._wanted.get(name)
        if sent is None:
            return None
        # Where this machine keeps a copy elsewhere, the data files and extensions beside it are there.
        found = importlib.machinery.PathFinder.find_spec(name, path)
        if sent.file is None:
            return found or importlib.machinery.ModuleSpec(name, None, is_package=True)
        file = found.origin if found and found.origin and not os.path.exists(sent.file) else sent.file
        folders = [os.path.dirname(file)] if sent.is_package else None
        loader = SnapshotLoader(name, file, lambda module: self._execute(module, sent))
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)

    def _execute(self, module: ModuleType, sent: SentModule) -> None:
        """Patches that may import other modules wait for the outermost import, which may be of one of those."""
        _show_source(sent)
        self._importing += 1
        try:
            with self._sparing_other_modules() if sent.was_imported else contextlib.nullcontext():
                exec(imported.compiled(sent.source, sent.file or ""), vars(module))
            held = self.live[module.__name__] = HeldModule(module, sent, State(module).root)
            held.apply([patch for patch in sent.patches if patch.is_plain])
            self._unfinished.append(held)
        finally:
            self._importing -= 1
        while self._unfinished and not self._importing:
            held = self._unfinished.pop(0)
            held.apply(held.sent.patches)

    @contextlib.contextmanager
    def _sparing_other_modules(self) -> Iterator[None]:
        """What an import adds to another module's registry is in that one's patches already."""
        before = {name: held.changed_data() for name, held in list(self.live.items())}
        yield
        for name, held in list(self.live.items()):
            held.restore_data(before.get(name, {}))


class SnapshotLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, file: str, execute: Callable[[ModuleType], None]) -> None:
        super().__init__(name, file)
        self._execute = execute

    def exec_module(self, module: ModuleType) -> None:
        self._execute(module)


def is_from_a_snapshot(module: ModuleType) -> bool:
    return isinstance(vars(module).get("__loader__"), SnapshotLoader)


def _link_to_package(name: str, module: ModuleType | None) -> None:
    """`from package import name` looks at the package's attribute first."""
    package, _, attribute = name.rpartition(".")
    if package in sys.modules:
        names = vars(sys.modules[package])
        if module is not None:
            names.setdefault(attribute, module)
        elif isinstance(names.get(attribute), ModuleType):
            del names[attribute]


def _show_source(sent: SentModule) -> None:
    """To tracebacks, in the place of what the file has by now."""
    if sent.file:
        lines = importlib.util.decode_source(sent.source).splitlines(keepends=True)
        linecache.cache[sent.file] = (len(sent.source), None, lines, sent.file)
