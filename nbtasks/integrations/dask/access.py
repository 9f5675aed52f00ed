"""What a step on a Dask worker may do with its sender's store.

It may send, and use a run whose id it knows. It may not list the history, claim steps, read mail or touch schedules.
This keeps a worker to its job. It does not hold off a hostile one, whose results the sender unpickles.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Final

from nbtasks.codec.variables import KEPT_LOCALS
from nbtasks.core.plan import Plan
from nbtasks.exceptions import ConfigurationError
from nbtasks.integrations.dask.messages import PIECE_SIZE
from nbtasks.results import owners
from nbtasks.step.caching.entries import CACHE_PREFIX
from nbtasks.store.contract import Store
from nbtasks.store.records import DIGEST_KEY, Lease, NewRun
from nbtasks.store.relay import Request

READING: Final = (
    "run", "runs_by_id", "locate", "records", "records_at", "values", "shapes", "events", "notes", "wait",
    "wait_for_events", "queues", "workers",
)  # fmt: skip
STEERING: Final = ("reserve", "cancel", "revoke", "prune", "forget", "keep", "pause", "rewrite", "unpause")
OF_ENTRIES: Final = ("entry", "put_entry", "swap_entry", "delete_entries")


class StoreAccess:
    def __init__(self, store: Store) -> None:
        self._store = store

    def call(self, request: Request) -> Any:
        store = self._store
        match request:
            case Request("piece", (digest, offset)):
                return bytes(store.blob(digest)[offset : offset + PIECE_SIZE])
            case Request("successors", (run,)):
                return list(store.successors(run))
            case Request("leases", (), {}) if not request.kwargs:
                return [_without_contents(lease) for lease in store.leases()]
        if not _is_allowed(request):
            raise ConfigurationError(
                f"A step on a Dask cluster cannot do this, which needs {request.method}() of the sender's store. "
                "It can send, and use the handles that it has. Do the rest where the run was sent."
            )
        return getattr(store, request.method)(*request.args, **request.kwargs)


def _is_allowed(request: Request) -> bool:
    match request:
        case Request("submit", (NewRun(), Plan(blobs=blobs))) | Request("stage", (_, Plan(blobs=blobs))):
            return _are_digests(blobs)
        case Request("put_blobs", (_, _, Mapping() as blobs)):
            return _are_digests(blobs)
        case Request("entry", (owners.CLOSED | owners.SUPERVISORS, _)):
            return True
        case Request(method, (space, *_)) if method in OF_ENTRIES:
            return bool(space in (KEPT_LOCALS, DIGEST_KEY) or space.startswith(CACHE_PREFIX))
        case Request("post", (_, message)):
            return bool(json.loads(message)["command"] == "terminate")
    return request.method in READING + STEERING


def _are_digests(names: Iterable[str]) -> bool:
    """The store makes file names of them."""
    return all(re.fullmatch("[0-9a-f]+", name) for name in names)


def _without_contents(lease: Lease) -> Lease:
    """Terminating a step needs only to know who holds it."""
    claims = [claim._replace(context="{}", call="{}", args=b"", given=None) for claim in lease.claims]
    return lease._replace(claims=claims)
