"""Which code a step is to run now, and whether a finished step ran that code on the same data."""

import contextvars
import copy
from typing import Any, NamedTuple

from nbtasks.codec import classes
from nbtasks.codec.fingerprint import CannotFingerprint, Fingerprinter
from nbtasks.codec.values import CODE, Packer
from nbtasks.core.calls import Call
from nbtasks.results.connection import Connection
from nbtasks.tasks import naming
from nbtasks.tasks.registry import Registry
from nbtasks.tasks.shipping import code_fields
from nbtasks.tasks.task import Task


class Difference(NamedTuple):
    code: bool = False
    variables: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.code or bool(self.variables)


class CurrentCode:
    """The tasks as they are defined now. With `replace` off, every step keeps the code that it was sent with."""

    def __init__(self, registry: Registry, connection: Connection, replace: bool) -> None:
        self._registry = registry
        self._connection = connection
        self._replace = replace
        self.packer: Packer = connection.packer()
        self.unmatched: set[str] = set()  # products of a factory that has not been called in the same way again
        self._fields: dict[Any, dict[str, Any] | None] = {}
        self._differences: dict[Any, Difference] = {}

    def fields(self, name: str, old: Call) -> dict[str, Any] | None:
        if (name, old.code) not in self._fields:
            self._fields[name, old.code] = self._successor(name, old) if self._replace else None
        return self._fields[name, old.code]

    def _successor(self, name: str, old: Call) -> dict[str, Any] | None:
        family = self._registry.family(name)
        for task in family:
            fields = code_fields(task, self.packer)
            is_product = task._internals.family and naming.parameters(task)
            if not (is_product and old.code and "code" in fields) or self._made_alike(old.code, fields["code"]):
                return fields
        self.unmatched.update([name] if family else [])
        return None

    def _made_alike(self, old: str, new: str) -> bool:
        try:
            before, now = naming.parameters(self._load(old)), naming.parameters(self._load(new))
        except Exception:
            return False
        return all(_same([before[name]], [now[name]]) for name in before.keys() & now.keys())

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
            (old_code, old_data), (new_code, new_data) = self._reach(old.code), self._reach(new["code"])
        except Exception:  # such as code from another version of Python
            return Difference(code=True)
        changed = [name for name in old_data if name in new_data and not _same(old_data[name], new_data[name])]
        return Difference(modules_differ or old_code != new_code, tuple(changed))

    def _load(self, digest: str) -> Task[Any, Any]:
        """Old and new code are both loaded from their pickles, so that they compare alike."""
        stored, blobs = self._connection.codec, self.packer.contents
        codec = copy.copy(stored)
        codec.fetch = lambda digest: blobs[digest] if digest in blobs else stored.fetch(digest)

        def load() -> Any:
            classes.scope.set({})
            return codec.load(CODE, bytes(codec.fetch(digest)))

        task: Task[Any, Any] = contextvars.copy_context().run(load)
        return task

    def _reach(self, digest: str) -> tuple[bytes, dict[str, list[Any]]]:
        """A task's code as a digest, and the data that it reads."""
        variables: dict[str, list[Any]] = {}
        reach = Fingerprinter(variables)
        digests = [reach.digest(self._load(digest))]
        seen: set[str] = set()
        while names := variables.keys() - seen:  # the data may hold functions, and instances of classes
            seen |= names
            held = Fingerprinter(code=False)
            held.digest([variables[name] for name in sorted(names)])
            digests.append(reach.digest(held.skipped))
        return b"".join(digests), variables


def _same(old: list[Any], new: list[Any]) -> bool:
    """As data: an instance whose class has been edited is still the same, and shows as a change of code."""

    def digests(values: list[Any]) -> set[bytes]:
        return {Fingerprinter(code=False).digest(value) for value in values}

    try:
        return digests(old) == digests(new)
    except CannotFingerprint:
        return False
