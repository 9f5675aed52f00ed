"""Which of the user's modules a run's code can get to, and each of them as it is now."""

import importlib.machinery
import importlib.util
import os
import sys
import time
from types import CodeType
from typing import Any, Final

from nbtasks.codec.reach import Reach
from nbtasks.codec.sources import is_user_path
from nbtasks.core.notices import say
from nbtasks.exceptions import EncodeError
from nbtasks.snapshot import imported
from nbtasks.snapshot.patches import Patches
from nbtasks.snapshot.record import SentModule
from nbtasks.snapshot.state import State

LOOK_EVERY: Final = 0.005  # seconds, for an edit; a loop of sends would otherwise spend its time on that


class LoadedModule:
    """One that this process has imported. It is sent as it was imported, with what has changed in it since."""

    def __init__(self, name: str, known: imported.Imported, earlier: "UserModule | None") -> None:
        self._name = name
        self._known = known
        if known.baseline is None:
            known.note_baseline()
        self._state: State = State(known.module, earlier._state if isinstance(earlier, LoadedModule) else None)
        if not known.catch_up(self._state):
            raise EncodeError(
                f"The module {name} runs code that an import of {known.file} no longer gives, so workers cannot be "
                f"given the same. Take the file in with importlib.reload({name})."
            )
        self._stamp: imported.Stamp = (0, 0, 0)
        self._next_look = 0.0
        code = imported.compiled(known.source, known.file)
        self.reach = _reach_of(name, code, known.module.__package__)
        self.reach.modules |= self._state.referred
        self.imports = frozenset(self.reach.modules)
        self._patches = Patches(known, self._state)
        self.reach.update(self._patches.reach)
        is_package = "__path__" in vars(known.module)
        self.sent = SentModule(known.file, known.source, is_package, self._patches.all, was_imported=True)
        self._tell_of_an_edit()

    def is_current(self) -> bool:
        if imported.imported(self._name) is not self._known or not self._state.is_current():
            return False
        if not self._patches.are_current():
            return False
        self._tell_of_an_edit()
        return True

    def _tell_of_an_edit(self) -> None:
        """Once for each version of the file."""
        known, now = self._known, time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + LOOK_EVERY
        stamp = imported.stamp_of(known.file)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        source = imported.read_source(known.file)
        if source not in (known.source, known.edit_told_of, None):
            known.edit_told_of = source
            say(
                f"{os.path.basename(known.file)} was edited after it was imported, and steps run the imported version. "
                f"importlib.reload({self._name}) or %autoreload takes the edit in."
            )


class UnloadedModule:
    """One that a function imports when it runs, and so would read from its file now."""

    def __init__(self, name: str, file: str, is_package: bool) -> None:
        self._name = name
        self._file = file
        self._stamp = imported.stamp_of(file)
        source = imported.read_source(file) or b""
        self.sent = SentModule(file, source, is_package, ())
        try:
            self.reach = _reach_of(name, imported.compiled(source, file), name if is_package else _parent(name))
        except (SyntaxError, ValueError):  # the step that imports it says so
            self.reach = Reach()
        self.imports = frozenset(self.reach.modules)

    def is_current(self) -> bool:
        return self._name not in sys.modules and imported.stamp_of(self._file) == self._stamp


class NamespacePackage:
    def __init__(self, name: str) -> None:
        self.sent = SentModule(None, b"", True, ())
        self.reach = Reach({_parent(name)})
        self.imports = frozenset(self.reach.modules)

    def is_current(self) -> bool:
        return True


UserModule = LoadedModule | UnloadedModule | NamespacePackage
_modules: dict[str, UserModule] = {}


def reached_modules(reach: Reach) -> dict[str, UserModule]:
    """Adds to `reach` all that those modules lead to."""
    found: dict[str, UserModule] = {}
    looked_at = {""}
    has_all = False
    while True:
        if reach.is_open and not has_all:
            has_all = True
            reach.modules.update(known.module.__name__ for known in imported.all_imported())
        names = reach.modules - looked_at
        if not names:
            return found
        looked_at |= names
        for name in sorted(names):
            if module := _user_module(name):
                found[name] = module
                reach.update(module.reach)


def _user_module(name: str) -> UserModule | None:
    if name not in _modules or not _modules[name].is_current():
        module = _look_up(name)
        if module is None:
            return None
        _modules[name] = module
    return _modules[name]


def _look_up(name: str) -> UserModule | None:
    if known := imported.imported(name):
        return LoadedModule(name, known, _modules.get(name))
    spec = _spec_of(name)
    if spec is None:
        return None
    if spec.origin is None and any(map(is_user_path, spec.submodule_search_locations or ())):
        return NamespacePackage(name)
    if name not in sys.modules and imported.is_plain_source(spec) and is_user_path(spec.origin):
        return UnloadedModule(name, spec.origin, spec.submodule_search_locations is not None)
    return None


def _spec_of(name: str) -> Any:
    """Found without importing anything, not even its package."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if name.partition(".")[0] in sys.stdlib_module_names or name.endswith("*"):
        return None
    if "." not in name:
        return importlib.util.find_spec(name)
    folders = getattr(_spec_of(_parent(name)), "submodule_search_locations", None)
    if not folders or not any(map(is_user_path, folders)):
        return None
    # By its last name only, since a namespace package's spec would look its parent up.
    return importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], list(folders))


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _reach_of(name: str, code: CodeType, package: str | None) -> Reach:
    reach = Reach({_parent(name)})
    reach.add_code(code, package)
    return reach
