"""What schedulers share through the store: one small JSON value for each entry, changed by compare-and-swap.

An entry is named after its call unless it has a name, so a name may hold arguments. Its key is therefore a digest, and
with a secret its name and its other texts are encrypted. The rest is not, so that schedulers with the secret and
without it still agree on who has claimed a tick.
"""

import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from nbtasks.codec.values import digest_of
from nbtasks.core.current import this_notebook
from nbtasks.engine import EngineApp, engine_of
from nbtasks.exceptions import TrustError
from nbtasks.results.connection import Connection

_PURPOSE: Final = b"schedule entry"
_KEY_MARK: Final = "\t"  # a name is printable, so no name begins with it


class ClaimedTick(NamedTuple):
    """A tick that a scheduler has claimed, with the id of the run that it will be."""

    run: str
    tick: float
    claimed_at: float


class EntryState(NamedTuple):
    """The fields are stored under these names."""

    meaning: str = ""  # the `key` of the rule that `last` belongs to
    last: float = 0  # every tick up to this moment has been claimed or skipped
    unsent: tuple[ClaimedTick, ...] = ()
    newest: ClaimedTick | None = None
    error: str = ""  # why the newest could not be sent
    skipped: int = 0  # ticks since the newest, because of `overlap=False`
    paused: bool = False
    removed: bool = False
    # For a process that shows the entry and does not define it:
    sends: str = ""
    when: str = ""
    due: float = 0
    seen: float = 0  # the last heartbeat of a scheduler that has the entry


class StateStore:
    def __init__(self, app: EngineApp, connection: Connection) -> None:
        self.store = connection.store
        self.codec = connection.codec
        # Notebooks in one folder share their embedded store, and must not take each other's ticks.
        notebook = None if app.conf.broker_url else this_notebook()
        self.space = f"schedule:{engine_of(app).address.main}:{notebook or ''}"

    def read(self, names: Iterable[str] = ()) -> dict[str, EntryState]:
        """Of all entries whose names can be read, or are among `names`."""
        known = {_key(name): name for name in names}
        states = {}
        for key, data in self._entries().items():
            name, state = self._load(data)
            if name or key in known:
                states[name or known[key]] = state
        return states

    def change(self, name: str, change: Callable[[EntryState], EntryState]) -> EntryState:
        """Apply a function to an entry's state, again if another process got in between."""
        key = _key(name)
        while True:
            data = self.store.entry(self.space, key) or self._entries().get(key)
            _, old = self._load(data)
            new = change(old)
            if new == old or self.store.swap_entry(self.space, key, data, self._dump(name, new)):
                return new

    def _entries(self) -> dict[str, bytes]:
        """Format 1 kept an entry under its name, with its texts among its other fields. Those are moved."""
        entries = self.store.entries(self.space)
        old_names = [key for key in entries if not key.startswith(_KEY_MARK)]
        for name in old_names:
            _, state = self._load(entries[name])
            self.store.swap_entry(self.space, _key(name), None, self._dump(name, state))
            self.store.delete_entries(self.space, name)
        return self.store.entries(self.space) if old_names else entries

    def _dump(self, name: str, state: EntryState) -> bytes:
        fields = state._asdict()
        texts = json.dumps([name, fields.pop("sends"), fields.pop("error")]).encode()
        return json.dumps({**fields, "texts": self.codec.encrypt(_PURPOSE, texts).hex()}).encode()

    def _load(self, data: bytes | None) -> tuple[str | None, EntryState]:
        """Its name, if that can be read, and its state. A damaged value counts as none, so the entry starts afresh."""
        name = None
        try:
            fields = dict(json.loads(data or "{}"))
            with contextlib.suppress(KeyError, TrustError):
                texts = self.codec.decrypt(_PURPOSE, bytes.fromhex(fields.pop("texts")))
                name, fields["sends"], fields["error"] = json.loads(texts)
            state = EntryState(**fields)
            unsent = tuple(ClaimedTick(*claim) for claim in state.unsent)
            newest = ClaimedTick(*state.newest) if state.newest else None
            return name, state._replace(last=float(state.last), unsent=unsent, newest=newest)
        except (TypeError, ValueError):
            return None, EntryState()


def _key(name: str) -> str:
    return _KEY_MARK + digest_of(name.encode())
