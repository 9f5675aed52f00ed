"""Which job each step became, kept in the store so that another process can pick it up."""

import json
from typing import NamedTuple

from nbtasks.store.contract import Store


class StepKey(NamedTuple):
    run: str
    number: int


class Submission(NamedTuple):
    """Written before the job is submitted, again when it is confirmed, and deleted when the step has its outcome."""

    job_id: str
    digest: str  # of the arguments, which a resume may change
    confirmed: bool = False


class Submissions:
    """Those of one reserved queue."""

    def __init__(self, store: Store, queue: str) -> None:
        self._store = store
        self._space = queue

    def get(self, key: StepKey) -> Submission | None:
        data = self._store.entry(self._space, _name(key))
        if not data:
            return None
        return Submission(*json.loads(data))

    def put(self, key: StepKey, submission: Submission) -> None:
        self._store.put_entry(self._space, _name(key), json.dumps(submission).encode(), run=key.run)

    def delete(self, key: StepKey) -> None:
        self._store.delete_entries(self._space, _name(key))

    def all(self) -> dict[StepKey, Submission]:
        found = {}
        for name, data in self._store.entries(self._space).items():
            run, _, number = name.partition(" ")
            found[StepKey(run, int(number))] = Submission(*json.loads(data))
        return found


class NoSubmissions(Submissions):
    """For a system whose jobs end with their dispatcher, so that there is nothing to pick up."""

    def get(self, key: StepKey) -> Submission | None:
        return None

    def put(self, key: StepKey, submission: Submission) -> None:
        pass

    def delete(self, key: StepKey) -> None:
        pass

    def all(self) -> dict[StepKey, Submission]:
        return {}


def _name(key: StepKey) -> str:
    return f"{key.run} {key.number}"
