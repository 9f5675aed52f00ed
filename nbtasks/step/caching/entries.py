"""A task's cache in the store. Each entry lasts as long as the run that it names, which holds its value's blobs."""

from dataclasses import dataclass, field
from typing import Any, Final

from nbtasks.codec.values import join_parts, split_parts
from nbtasks.exceptions import DecodeError, TrustError
from nbtasks.step.caching.key import digest
from nbtasks.tasks.files.stamps import Stamp
from nbtasks.tasks.files.usage import Usage, compressed, decompressed, stamps
from nbtasks.tasks.request import Attempt

CACHE_PREFIX: Final = "results:"  # of its spaces
_PURPOSE: Final = b"cache entry"


def cache_space(task: str, notebook: str | None) -> str:
    """Format 1 kept its entries in "cache:<task>". They knew too little of files, and are never read."""
    return f"{CACHE_PREFIX}{digest(notebook)[:16]}:{task}"


@dataclass
class Entry:
    value: bytes
    made: float
    run: str  # the last one that made it or hit it
    conditions: dict[str, str]
    usage: Usage  # the files that it was seen to use, or names
    appended: list[str]  # those of the written ones that others may add to
    others: dict[str, Stamp]  # the rest of its net
    started_child: bool
    leads: list[str] = field(default_factory=list)  # the paths that it learned as it ran
    metrics: str = ""  # the rows that it recorded, encoded as a result, in hex


class Entries:
    def __init__(self, attempt: Attempt) -> None:
        self._store = attempt.connection.store
        self._codec = attempt.codec
        self._run = attempt.claim.run
        self._space = cache_space(attempt.claim.task, attempt.context.notebook)

    def _name(self, name: str) -> str:
        plain = bytes.fromhex(digest(name))
        return self._codec.cipher.digest(plain) if self._codec.cipher else plain.hex()

    def _read(self, name: str) -> tuple[Any, bytes]:
        try:
            stored = self._store.entry(self._space, self._name(name)) or b""
            _, (facts, value) = split_parts(self._codec.decrypt(_PURPOSE, stored))
            return decompressed(facts), value
        except (ValueError, DecodeError, TrustError):
            return None, b""

    def fact(self, name: str) -> Any:
        """What `put_fact` stored, or None."""
        return self._read(name)[0]

    def put_fact(self, name: str, fact: Any, value: bytes = b"") -> None:
        data = self._codec.encrypt(_PURPOSE, join_parts(None, [compressed(fact), value]))
        self._store.put_entry(self._space, self._name(name), data, run=self._run)

    def get(self, key: str) -> Entry | None:
        facts, value = self._read(key)
        if facts is None:
            return None
        facts.update(value=value, usage=Usage.from_json(facts["usage"]), others=stamps(facts["others"]))
        return Entry(**facts)

    def put(self, key: str, entry: Entry) -> None:
        self.put_fact(key, {**vars(entry), "value": None, "usage": vars(entry.usage)}, entry.value)
