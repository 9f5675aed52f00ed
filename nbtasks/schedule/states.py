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
from nbtasks.engine import EngineApp, engine_of
from nbtasks.exceptions import TrustError
from nbtasks.results.connection import Connection
from nbtasks.store.records import Run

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
    steered: float = 0  # when it was last paused, resumed or removed
    moved: bool = False  # the newest was sent to another store
    # For a process that shows the entry and does not define it:
    sends: str = ""
    when: str = ""
    due: float = 0
    seen: float = 0  # the last heartbeat of a scheduler that has the entry


class FoundRun(NamedTuple):
    connection: Connection
    run: Run


class StateStore:
    """By default, of the entries that every process with the app's name shares."""

    def __init__(self, app: EngineApp, connection: Connection, space: str | None = None) -> None:
        self.app = app
        self.store = connection.store
        self.codec = connection.codec
        self.connection = connection
        self.space = space or shared_space(app)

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

    def newest_run(self, state: EntryState) -> FoundRun | None:
        """Local workers may have it, from before the app moved to a broker."""
        if state.newest is None:
            return None
        others = engine_of(self.app).local_connections() if state.moved else []
        for connection in [self.connection, *others]:
            run = connection.store.run(state.newest.run)
            if run:
                return FoundRun(connection, run)
        return None

    def take_from_format_1(self, space: str, name: str) -> None:
        """Take an entry out of a space that notebooks shared. A pause stays there, as it held for all of them."""
        data = self.store.entry(space, name)
        if data is None:
            return
        _, state = self._load(data)
        self.store.swap_entry(self.space, _key(name), None, self._dump(name, state))
        if state.paused:
            self.store.put_entry(space, name, json.dumps({"paused": True}).encode())
        else:
            self.store.delete_entries(space, name)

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


def shared_space(app: EngineApp) -> str:
    return f"schedule:{app.main or 'nbtasks'}:"


def _key(name: str) -> str:
    return _KEY_MARK + digest_of(name.encode())
