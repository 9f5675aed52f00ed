"""Whether a finished step ran the code and the data that its task has now."""

import contextvars
import copy
from typing import TYPE_CHECKING, Any, NamedTuple

from nbtasks.calls import Call
from nbtasks.codec import pickling
from nbtasks.codec.fingerprint import Doubt, Fingerprinter
from nbtasks.codec.values import CODE, Packer
from nbtasks.shipping import code_fields

if TYPE_CHECKING:
    from nbtasks.client import Client


class Difference(NamedTuple):
    code: bool = False
    variables: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.code or bool(self.variables)


class CurrentCode:
    """The tasks as they are defined now. With `replace` off, every step keeps the code that it was sent with."""

    def __init__(self, client: "Client", replace: bool) -> None:
        self._client = client
        self._replace = replace
        self.packer: Packer = client.packer()
        self._fields: dict[str, dict[str, Any] | None] = {}
        self._differences: dict[Any, Difference] = {}

    def fields(self, name: str) -> dict[str, Any] | None:
        if name not in self._fields:
            task = self._client.app.tasks.resolve(name) if self._replace else None
            if task:
                task.memo.pop("version", None)  # a helper's module may have been reloaded since
            self._fields[name] = code_fields(task, self.packer) if task else None
        return self._fields[name]

    def difference(self, name: str, call: Call) -> Difference:
        key = name, call.code, call.version
        if key not in self._differences:
            self._differences[key] = self._compare(call, self.fields(name))
        return self._differences[key]

    def _compare(self, old: Call, new: dict[str, Any] | None) -> Difference:
        if new is None or (old.code, old.version) == (new.get("code"), new.get("version")):
            return Difference()
        if not (old.code and new.get("code")):
            return Difference(code=bool(old.code or old.version))
        try:
            (old_code, old_data), (new_code, new_data) = self._reach(old.code), self._reach(new["code"])
        except Exception:  # such as code from another version of Python
            return Difference(code=True)
        changed = [name for name in old_data if name in new_data and not _same(old_data[name], new_data[name])]
        return Difference(old_code != new_code, tuple(changed))

    def _reach(self, digest: str) -> tuple[bytes, dict[str, list[Any]]]:
        """A task's code as a digest, and the data that it reads. Both sides are loaded, so they compare alike."""
        stored, blobs = self._client.codec, self.packer.blobs
        codec = copy.copy(stored)
        codec.fetch = lambda digest: blobs[digest] if digest in blobs else stored.fetch(digest)

        def load() -> Any:
            pickling.scope.set({})
            return codec.load(CODE, bytes(codec.fetch(digest)))

        variables: dict[str, list[Any]] = {}
        return Fingerprinter(variables).digest(contextvars.copy_context().run(load)), variables


def _same(old: list[Any], new: list[Any]) -> bool:
    try:
        return {Fingerprinter().digest(value) for value in old} == {Fingerprinter().digest(value) for value in new}
    except Doubt:
        return False
