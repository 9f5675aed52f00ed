"""Which code a step is to run now, and whether a finished step ran that code on the same data."""

import contextvars
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from nbtasks.codec import classes
from nbtasks.codec.fingerprint import CannotFingerprint, Fingerprinter
from nbtasks.codec.values import CODE, Codec, Packer
from nbtasks.core.calls import Call
from nbtasks.core.needs import Amounts, combined
from nbtasks.results.connection import Connection
from nbtasks.tasks import naming
from nbtasks.tasks.registry import Registry
from nbtasks.tasks.remote import RemoteTask
from nbtasks.tasks.shipping import code_fields
from nbtasks.tasks.task import Task

T = TypeVar("T")


@dataclass(frozen=True)
class Difference:
    """How what a step ran differs from what it would run now."""

    code: bool = False
    variables: tuple[str, ...] = ()  # the names of data that it read, and that has changed

    def __or__(self, other: "Difference") -> "Difference":
        return Difference(self.code or other.code, self.variables + other.variables)

    def __bool__(self) -> bool:
        return self.code or bool(self.variables)


class CurrentCode:
    """The tasks as they are defined now. With `replace` off, every step keeps the code that it was sent with."""

    def __init__(self, registry: Registry, connection: Connection, replace: bool) -> None:
        self.registry = registry
        self.replace = replace
        self.packer: Packer = connection.packer()
        self.codec = _codec_with_unsent_blobs(connection.codec, self.packer)
        self.unmatched: set[str] = set()  # products of a factory that has not been called in the same way again
        self._fields: dict[Any, dict[str, Any] | None] = {}
        self._caps: dict[Any, int] = {}
        self._differences: dict[Any, Difference] = {}
        self._tasks: dict[Any, Task[Any, Any]] = {}  # whose code `_fields` has

    def fields(self, name: str, old: Call) -> dict[str, Any] | None:
        """The `Call` fields of the code that replaces a step's, or None if it keeps its own."""
        if (name, old.code) not in self._fields:
            self._fields[name, old.code] = self._successor(name, old) if self.replace else None
        return self._fields[name, old.code]

    def cap(self, name: str, old: Call) -> int:
        """The `concurrency` of the code that `fields` has found, or 0."""
        return self._caps.get((name, old.code), 0)

    def needs(self, name: str, old: Call) -> Amounts | None:
        """What a step needs now: its task's part goes with its code, and its send's part stays."""
        if self.fields(name, old) is None:
            return old.needs
        return combined(self._tasks[name, old.code].needs, old.sent_needs)

    def _successor(self, name: str, old: Call) -> dict[str, Any] | None:
        family = self.registry.family(name)
        if old.foreign:  # a task here may have the name of one that runs elsewhere
            family = [task for task in family if isinstance(task, RemoteTask)]
        for task in family:
            fields = code_fields(task, self.packer)
            is_product = task._internals.family and naming.parameters(task)
            if not (is_product and old.code and "code" in fields) or self._made_alike(old.code, fields["code"]):
                self._caps[name, old.code] = task.concurrency or 0
                self._tasks[name, old.code] = task
                return fields
        if family:
            self.unmatched.add(name)
        return None

    def _made_alike(self, old: str, new: str) -> bool:
        """Whether a factory made these two tasks from the same parameters."""
        try:
            before, now = naming.parameters(self.load(old)), naming.parameters(self.load(new))
        except Exception:
            return False
        return all(are_same_data([before[name]], [now[name]]) for name in before.keys() & now.keys())

    def difference(self, name: str, call: Call) -> Difference:
        key = name, call.code, call.version
        if key not in self._differences:
            self._differences[key] = self._compare(call, self.fields(name, call))
        return self._differences[key]

    def _compare(self, old: Call, new: dict[str, Any] | None) -> Difference:
        if new is None or not (old.code or old.version):
            return Difference()
        modules_differ = old.version != new.get("version")
        if old.code == new.get("code") or not (old.code and new.get("code")):
            return Difference(modules_differ or old.code != new.get("code"))
        try:
            return Difference(modules_differ) | compare(self.load(old.code), self.load(new["code"]))
        except Exception:  # such as code from another version of Python
            return Difference(code=True)

    def load(self, digest: str) -> Any:
        """Old and new code are both loaded from their pickles, so that they compare alike."""
        return in_new_scope(lambda: self.codec.load(CODE, bytes(self.codec.fetch(digest))))


def _codec_with_unsent_blobs(stored: Codec, packer: Packer) -> Codec:
    def fetch(digest: str) -> Any:
        if digest in packer.contents:
            return packer.contents[digest]
        return stored.fetch(digest)

    codec = copy.copy(stored)
    codec.fetch = fetch
    return codec


def in_new_scope(load: Callable[[], T]) -> T:
    """Load as a step does: classes come from the pickle, and the notebook's own are left alone."""
    context = contextvars.copy_context()
    context.run(classes.scope.set, {})
    return context.run(load)


def compare(old: Any, new: Any) -> Difference:
    """Of two versions of some code, with all that they reach."""
    old_code, old_data = _reach(old)
    new_code, new_data = _reach(new)
    changed = [name for name in old_data if name in new_data and not are_same_data(old_data[name], new_data[name])]
    return Difference(old_code != new_code, tuple(changed))


def _reach(code: Any) -> tuple[bytes, dict[str, list[Any]]]:
    """The code as a digest, and the data that it reads."""
    variables: dict[str, list[Any]] = {}
    reach = Fingerprinter(variables)
    digests = [reach.digest(code)]
    seen: set[str] = set()
    while names := variables.keys() - seen:  # the data may hold functions, and instances of classes
        seen |= names
        held = Fingerprinter(code=False)
        held.digest([variables[name] for name in sorted(names)])
        digests.append(reach.digest(held.skipped))
    return b"".join(digests), variables


def are_same_data(old: list[Any], new: list[Any]) -> bool:
    """As data: an instance whose class has been edited is still the same, and shows as a change of code."""

    def digests(values: list[Any]) -> set[bytes]:
        return {Fingerprinter(code=False).digest(value) for value in values}

    try:
        return digests(old) == digests(new)
    except CannotFingerprint:
        return False
