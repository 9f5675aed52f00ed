"""What is out on a fleet, kept in the store so that another process can pick it up."""

import json
import uuid
from typing import NamedTuple

from nbtasks.store.contract import Store

Key = tuple[str, int]  # a run, and the number of a step


class Sending(NamedTuple):
    """Written before the publish, again after its confirmation, and deleted when the step has its outcome."""

    celery_id: str
    digest: str  # of the arguments, which a resume may change
    confirmed: bool = False


class Ledger:
    def __init__(self, store: Store, space: str) -> None:
        self._store = store
        self._space = space
        # Our Celery ids all end alike, so that one subscription hears of them and of no others.
        self.ending = uuid.uuid5(uuid.NAMESPACE_URL, store.location).hex[-6:]

    def new(self, digest: str) -> Sending:
        return Sending(str(uuid.uuid4())[: -len(self.ending)] + self.ending, digest)

    def get(self, key: Key) -> Sending | None:
        data = self._store.entry(self._space, _name(key))
        return Sending(*json.loads(data)) if data else None

    def put(self, key: Key, sending: Sending) -> None:
        self._store.put_entry(self._space, _name(key), json.dumps(sending).encode(), run=key[0])

    def drop(self, key: Key) -> None:
        self._store.delete_entries(self._space, _name(key))

    def all(self) -> dict[Key, Sending]:
        return {
            (name.partition(" ")[0], int(name.partition(" ")[2])): Sending(*json.loads(data))
            for name, data in self._store.entries(self._space).items()
        }


def _name(key: Key) -> str:
    return f"{key[0]} {key[1]}"
