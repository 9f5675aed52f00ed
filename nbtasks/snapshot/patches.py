"""What a module holds that a fresh import may not give."""

import functools
import inspect
import math
import pickle
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

from nbtasks.codec import bytecode
from nbtasks.codec.generators import is_generator
from nbtasks.codec.pickling import dump, is_importable
from nbtasks.codec.reach import Reach
from nbtasks.codec.shared import attribute
from nbtasks.core import credentials
from nbtasks.exceptions import EncodeError
from nbtasks.snapshot import registries
from nbtasks.snapshot.imported import Imported, compiled, imported
from nbtasks.snapshot.record import SMALL, Patch, Path
from nbtasks.snapshot.state import DEFAULTS, MISSING, Node, State, attributes_of, differences, is_registry


class Patches:
    """Of one module. `reach` is what their values lead to.

    Plain data and small arrays go even where they are unchanged, since an import may draw random numbers, or read
    the clock, a file or another module.
    """

    def __init__(self, known: Imported, state: State) -> None:
        assert known.baseline
        self.reach = Reach()
        self._known = known
        self._unwatched: list[tuple[Any, bytes]] = []  # values whose changes a `State` does not show, as pickled
        self._code = compiled(known.source, known.file)
        self._writes = _writes_of(self._code)
        self._lent: list[tuple[dict[str, Any], str, Any]] = []  # what other modules had under the names that it took
        self._left_behind: list[Path] = []  # what the module has made for itself, and does not pickle
        found = self._for_borrowed(state)
        for path, before, now in differences(known.baseline, state.root):
            if not _is_covered(path, found) and (patch := self._for_change(path, before, now)):
                found[path] = patch
        for path, node in _values_that_an_import_may_not_repeat(known, state.root, (), set()):
            if not _is_covered(path, found) and (patch := self._for_unchanged(path, node)):
                found[path] = patch
        patches = [patch for patch in found.values() if patch and not self._is_flag_of_what_is_left_behind(patch)]
        self.all = tuple(sorted(patches, key=lambda patch: len(patch.path)))

    def are_current(self) -> bool:
        """Given that the module's state is. A function among them carries its globals, for one."""
        for namespace, name, value in self._lent:
            if namespace.get(name, MISSING) is not value:
                return False
        try:
            return not self._unwatched or all(dump(value)[0] == pickled for value, pickled in self._unwatched)
        except Exception:
            return False

    def _for_borrowed(self, state: State) -> dict[Path, Patch | None]:
        """An object from another of the user's modules is that one's to patch, for as long as the two share it."""
        known = self._known
        assert known.baseline and known.baseline.children is not None and state.root.children is not None
        found: dict[Path, Patch | None] = {}
        for name, (home, its_name) in bytecode.borrowed_globals(self._code, vars(known.module)).items():
            node, lender = state.root.children.get(name), imported(home)
            if (
                node is None
                or lender is None
                or (node.is_plain and node.children is None)
                or inspect.ismodule(node.value)
            ):
                continue
            lent = vars(lender.module).get(its_name, MISSING)
            self._lent.append((vars(lender.module), its_name, lent))
            if lent is node.value:
                found[name,] = Patch((name,), pickle.dumps(_Reference(home, its_name)), "import", False, False)
            elif name in known.baseline.children and known.baseline.children[name].value is node.value:
                patch = self._for_unchanged((name,), node)
                found[name,] = patch and patch._replace(in_place=False)
        return found

    def _for_change(self, path: Path, before: Node, now: Node) -> Patch | None:
        if path[-1] in DEFAULTS:  # `%autoreload` replaces them, and the plain ones go in any case
            return None
        if now.value is MISSING:
            return Patch(path, None, "cell", False, True)
        if self._is_submodule(path, now.value):
            return None
        if is_registry(now):
            return self._for_registry(path, before, now)
        in_place = before.value is now.value
        set_by = self._who_set(path)
        name = ".".join(map(str, (self._known.module.__name__, *path)))
        if is_generator(now.value):
            if path[0] in self._writes.rebound:
                return None
            raise EncodeError(
                f"{name} was set to a random generator, so every step would start from the same state and draw the "
                "same numbers. Pass each step its own generator as an argument, or a seed."
            )
        try:
            pickled = self._pickled(now)
        except Exception as error:
            is_first = path[0] in self._writes.rebound and (before.value is None or before.value is MISSING)
            if len(path) > 1 or in_place or is_first or path[0] in self._writes.kept_up:  # such as a connection
                self._left_behind.append(path)
                return None
            raise EncodeError(
                f"{name} was set to a {type(now.value).__name__}, which cannot be sent ({error}). "
                "Let the module make it, or build it in a @resource function."
            ) from None
        return Patch(path, pickled, set_by, in_place, now.is_plain)

    def _for_registry(self, path: Path, before: Node, now: Node) -> Patch | None:
        earlier = {cls: node.value for cls, node in (before.children or {}).items()}
        added = registries.added(earlier, now.value)
        if not added:
            return None
        try:
            return Patch(path, self._pickled(Node(added)), "cell", False, False)
        except Exception as error:
            name = ".".join(map(str, (self._known.module.__name__, *path[:-1])))
            raise EncodeError(
                f"What was registered with {name} cannot be sent ({error}). "
                "Register it in the module, or build what it uses in a @resource function."
            ) from None

    def _for_unchanged(self, path: Path, node: Node) -> Patch | None:
        """The executor's import gives much the same, so what is costly or unsafe to send is left to it."""
        if is_registry(node):
            return self._for_registry(path, node, node)
        try:
            pickled = self._pickled(node)
        except Exception:
            return None
        is_data = node.is_plain or _is_small_array(node)
        if credentials.are_in(pickled) or (is_data and len(pickled) > SMALL and self._known.was_watched):
            return None
        return Patch(path, pickled, "import", True, node.is_plain)

    def _is_flag_of_what_is_left_behind(self, patch: Patch) -> bool:
        """Such as `is_connected`, which would keep an executor from making its own connection."""
        beside = [path[-1] for path in self._left_behind if path[:-1] == patch.path[:-1]]
        if not beside or not patch.is_plain or type(pickle.loads(patch.pickled or pickle.dumps(None))) is not bool:
            return False
        return any(patch.path[-1] in names and not names.isdisjoint(beside) for names in self._writes.together)

    def _is_submodule(self, path: Path, value: Any) -> bool:
        return len(path) == 1 and sys.modules.get(f"{self._known.module.__name__}.{path[0]}") is value

    def _who_set(self, path: Path) -> Literal["module", "cell"]:
        assert self._known.baseline and self._known.baseline.children is not None
        at_import = self._known.baseline.children.get(path[0])
        is_memo = path[0] in self._writes.filled and at_import is not None and at_import.children == {}
        return "module" if is_memo or path[0] in self._writes.kept_up else "cell"

    def _pickled(self, node: Node) -> bytes:
        pickled, pickler = dump(node.value)
        self.reach.add(pickler)
        is_by_name = len(pickler.imported) == 1 and pickler.imported[0] is node.value and not pickler.functions
        if not (node.is_plain or node.digest or is_by_name):
            self._unwatched.append((node.value, pickled))
        return pickled


class _Reference(NamedTuple):
    module: str
    name: str

    def __reduce__(self) -> Any:
        return attribute, (self.module, self.name)


def _is_covered(path: Path, found: Collection[Path]) -> bool:
    return any(path[:length] in found for length in range(1, len(path) + 1))


class _Writes(NamedTuple):
    """The globals that a module's own functions change."""

    rebound: set[str]
    kept_up: set[str]
    filled: set[str]
    together: list[set[str]]  # the globals and attributes that each one sets


@functools.lru_cache(maxsize=64)
def _writes_of(module: types.CodeType) -> _Writes:
    functions = [constant for constant in module.co_consts if isinstance(constant, types.CodeType)]
    return _Writes(
        rebound=set().union(*map(bytecode.globals_rebound, functions)),
        kept_up=bytecode.globals_kept_up(module),
        filled=set().union(*map(bytecode.globals_filled, functions)),
        together=bytecode.names_set_together(module),
    )


def _values_that_an_import_may_not_repeat(
    known: Imported, parent: Node, path: Path, seen: set[int]
) -> Iterator[tuple[Path, Node]]:
    for key, node in (parent.children or {}).items():
        if type(key) not in (str, int):
            continue
        if node.is_plain or _is_small_array(node) or (not known.was_watched and _may_be_a_cells(key, node)):
            yield (*path, key), node
        elif node.children and (key in DEFAULTS or _takes_patches(node.value)) and id(node) not in seen:
            seen.add(id(node))
            yield from _values_that_an_import_may_not_repeat(known, node, (*path, key), seen)


def _is_small_array(node: Node) -> bool:
    """Or a table. Not a model's parameter, which its optimizer holds too."""
    kind = type(node.value)
    if node.digest is None or not (hasattr(kind, "__array__") or hasattr(kind, "__arrow_c_stream__")):
        return False
    if hasattr(kind, "requires_grad") and node.value.requires_grad:
        return False
    shape = getattr(node.value, "shape", None)
    return isinstance(shape, tuple) and None not in shape and math.prod(shape) <= SMALL


def _takes_patches(value: Any) -> bool:
    """Not an enumeration or another class with machinery of its own, whose attributes are derived."""
    if issubclass(type(value), type):
        return type(value).__module__ in ("builtins", "abc")
    return isinstance(value, dict) or (type(type(value)) is type and attributes_of(value) is not None)


def _may_be_a_cells(name: Any, node: Node) -> bool:
    """In a module that a cell may have changed before nbtasks was imported."""
    value = node.value
    if type(value) is types.FunctionType or issubclass(type(value), type):
        return value.__module__ == "__main__" or (value.__name__ != name and is_importable(value))
    return node.digest is not None or is_registry(node) or type(value).__module__ == "__main__"
