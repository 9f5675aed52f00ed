"""The user's own modules as this process imported them: their source, and their globals just after the import.

A file may be edited at any time, so its source is noted by an import hook. For a module that was imported before
nbtasks, or past the hook, it is read as soon as can be, and checked against the module's functions.
"""

import contextlib
import functools
import importlib.machinery
import os
import sys
import time
from collections.abc import Sequence
from types import CodeType, ModuleType
from typing import Any, Final

from nbtasks.codec import bytecode
from nbtasks.codec.sources import is_user_path, user_file
from nbtasks.codec.values import digest_of
from nbtasks.snapshot.state import MISSING, Node, State

RECENT: Final = 3.0  # seconds

Stamp = tuple[int, int, int] | None


def stamp_of(file: str) -> Stamp:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_source(file: str) -> bytes | None:
    try:
        with open(file, "rb") as opened:
            return opened.read()
    except OSError:
        return None


@functools.lru_cache(maxsize=256)
def source_digest(source: bytes) -> str:
    """The same for a checkout with other line ends."""
    return digest_of(source.replace(b"\r\n", b"\n"))[:12]


@functools.lru_cache(maxsize=64)
def compiled(source: bytes, file: str) -> CodeType:
    return compile(source, file, "exec", dont_inherit=True)


class Imported:
    """`baseline` is the module just after its import if `was_watched`, and otherwise when it was first seen."""

    def __init__(self, module: ModuleType, file: str, source: bytes, was_watched: bool) -> None:
        self.module = module
        self.spec = module.__spec__
        self.failed_spec: Any = MISSING  # that of a reload which raised, and so left this version in place
        self.file = file
        self.source = source
        self.was_watched = was_watched
        self.baseline: Node | None = None
        self.edit_told_of: bytes | None = None
        self.own_code: set[CodeType] = set()  # known to be from `source`

    def note_baseline(self) -> None:
        state = State(self.module)
        self.baseline = state.root
        if self.was_watched:
            self.own_code = {function.__code__ for function in state.functions}

    def catch_up(self, state: State) -> bool:
        """Whether its source is known. `%autoreload` may put a file's new functions in place with no import."""
        functions = [function.__code__ for function in state.functions]
        if self.own_code.issuperset(functions):
            return True
        # Code that a library generates, as for a dataclass, is in no source.
        written = [code for code in functions if code.co_filename == self.file or _is_autoreloaded(code)]
        sources: list[bytes | None] = [self.source]
        if self.module.__spec__ is not self.failed_spec:  # an executor's import of that file would fail too
            sources.append(read_source(self.file))
        for source in sources:
            if source is not None and self._fits(source, written):
                self.source, self.own_code = source, set(functions)
                _note_new_source()
                return True
        return False

    def _fits(self, source: bytes, functions: list[CodeType]) -> bool:
        try:
            parts = list(bytecode.nested(compiled(source, self.file)))
        except (SyntaxError, ValueError):
            return False
        others = [code for code in functions if code not in parts]
        meanings = [bytecode.meaning(part) for part in parts if any(part.co_name == code.co_name for code in others)]
        defined = {part.co_name for part in parts}
        # A reload leaves a function in the module that the file no longer has.
        return all(bytecode.meaning(code) in meanings for code in others if code.co_name in defined)


def _is_autoreloaded(code: CodeType) -> bool:
    return code.co_filename == "<string>" and not code.co_name.startswith("__")


_imported: dict[str, Imported] = {}
revision = 0  # goes up whenever one of them gets other source


def _note_new_source() -> None:
    global revision
    revision += 1


def imported(name: str) -> Imported | None:
    """None for a library's module, and for one that is not plain source, such as an extension or a test module."""
    module = sys.modules.get(name)
    known = _imported.get(name)
    if known and known.module is module and (known.spec is module.__spec__ or known.failed_spec is module.__spec__):
        return known
    file = user_file(module)
    if module is None or file is None or name in ("__main__", "__mp_main__"):
        return None
    if not is_plain_source(vars(module).get("__spec__")) or (source := read_source(file)) is None:
        return None
    known = _imported[name] = Imported(module, file, source, was_watched=False)
    if not getattr(module.__spec__, "_initializing", False):
        known.note_baseline()
    return known


def all_imported() -> list[Imported]:
    return [known for name in list(sys.modules) if (known := imported(name))]


def is_plain_source(spec: Any) -> bool:
    return type(getattr(spec, "loader", None)) in (importlib.machinery.SourceFileLoader, _WatchingLoader)


class _WatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        earlier = _imported_before(module)
        try:
            self._execute(module, earlier)
        except BaseException:
            if earlier:
                earlier.failed_spec = module.__spec__
            raise

    def _execute(self, module: ModuleType, earlier: Imported | None) -> None:
        source = self.get_data(self.path)
        # Python's cached bytecode misses an edit that keeps a file's size, within the same second.
        if earlier or time.time() - os.path.getmtime(self.path) < RECENT:
            code = compiled(source, self.path)
        else:
            code = self.get_code(self.name) or compiled(source, self.path)
        left_over = dict(vars(module))
        known = Imported(module, self.path, source, was_watched=True)
        exec(code, vars(module))
        known.note_baseline()
        if earlier:
            _forget_left_over(known, left_over, code)
        _imported[self.name] = known
        _note_new_source()


def _imported_before(module: ModuleType) -> Imported | None:
    known = _imported.get(module.__name__)
    return known if known and known.module is module else None


def _forget_left_over(known: Imported, before: dict[str, Any], code: CodeType) -> None:
    """A reload keeps the globals that the new source does not set, and a fresh import will lack them."""
    assert known.baseline and known.baseline.children is not None
    words = bytecode.uses_of(code).words
    if not any(found.name.endswith("*") for found in bytecode.uses_of(code).imports):
        for name, node in list(known.baseline.children.items()):
            if name in before and before[name] is node.value and name not in words:
                del known.baseline.children[name]


class _WatchingFinder:
    """Finds modules as the finders after it would, and watches the user's own being loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if type(spec.loader) is importlib.machinery.SourceFileLoader and is_user_path(spec.loader.path):
                spec.loader = _WatchingLoader(spec.loader.name, spec.loader.path)
            return spec
        return None


def watch_imports() -> None:
    """From now on. Safe to repeat."""
    if any(isinstance(finder, _WatchingFinder) for finder in sys.meta_path):
        return
    with contextlib.suppress(ValueError):  # a frozen program imports no source files
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _WatchingFinder())
    all_imported()
