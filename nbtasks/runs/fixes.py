"""The functions and classes inside steps' inputs, as they are defined now, and whether a finished step had those."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from nbtasks.codec import classes, definitions
from nbtasks.codec.values import ARGUMENTS, CODE
from nbtasks.core.calls import Call
from nbtasks.exceptions import EncodeError, LimitExceededError
from nbtasks.runs.staleness import CurrentCode, Difference, compare, in_new_scope
from nbtasks.runs.stored_inputs import Carrier


class Fixes:
    def __init__(self, code: CurrentCode) -> None:
        self._code = code
        self._digests: dict[str, str | None] = {}
        self._differences: dict[Hashable, Difference] = {}

    def for_step(self, call: Call, inputs: Iterable[Carrier]) -> dict[str, str] | None:
        """Its new `Call.fixes`. What is not defined now keeps an earlier resume's fix."""
        fixes = dict(call.fixes or {})
        fixes.update(self._current(set(fixes).union(*(carrier.names for carrier in inputs))))
        return fixes or None

    def _current(self, names: Iterable[str]) -> dict[str, str]:
        """The digests of those that are defined now."""
        found = {}
        for name in sorted(names):
            if name not in self._digests:
                self._digests[name] = self._pack(name)
            digest = self._digests[name]
            if digest:
                found[name] = digest
        return found

    def _pack(self, name: str) -> str | None:
        packer = self._code.packer
        definition = definitions.defined_now(name)
        if definition is None or not self._code.replace:
            return None
        try:
            data, _ = packer.pickled(definition, packer.codec.max_size)
        except (EncodeError, LimitExceededError) as error:
            raise type(error)(f"The run's values use {name}, which cannot be sent as it is now: {error}") from None
        return packer.keep(packer.codec.sign(CODE, data))

    def difference(self, call: Call, inputs: Iterable[Carrier]) -> Difference:
        """Between the definitions that a finished step was given, and those of now."""
        found, had = Difference(), call.fixes or {}
        for carrier in inputs:
            key = carrier, tuple(had.items())
            if key not in self._differences:
                self._differences[key] = self._compare(carrier, had)
            found |= self._differences[key]
        return found

    def _compare(self, carrier: Carrier, had: Mapping[str, str]) -> Difference:
        now = self._current(carrier.names)
        if now.items() <= had.items():
            return Difference()
        try:
            stored = in_new_scope(lambda: self._definitions_in(carrier))
            old, new = stored | self._parts(stored, had), self._parts(stored, now)
            difference = compare([old[key] for key in new], list(new.values()))
        except Exception:  # such as a value that its old class cannot load
            return Difference(code=True)
        if carrier.purpose == ARGUMENTS:
            return difference
        return Difference(difference.code)  # the step that returned it may have changed its data

    def _definitions_in(self, carrier: Carrier) -> dict[str, Any]:
        found: dict[str, Any] = {}
        definitions.loaded_functions.set(found)
        self._code.codec.load_verified(carrier.data, trusted=True)
        loaded_classes = classes.scope.get() or {}
        return found | {key: cls for key, cls in loaded_classes.items() if key.startswith(definitions.CLASS_KEY)}

    def _parts(self, keys: Iterable[str], digests: Mapping[str, str]) -> dict[str, Any]:
        """What each key stands for in these definitions."""
        loaded = {name: self._code.load(digest) for name, digest in digests.items()}
        parts = {key: definitions.part_of(loaded.get(definitions.name_of(key)), key) for key in sorted(keys)}
        return {key: part for key, part in parts.items() if part is not None}
