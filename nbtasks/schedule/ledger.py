"""What schedulers share through the store: one small JSON value for each entry, changed by compare-and-swap."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from nbtasks.client import Client, this_notebook

if TYPE_CHECKING:
    from nbtasks.app import App


class Ticket(NamedTuple):
    """A tick that a scheduler has taken, with the id of the run that it will be."""

    run: str
    tick: float
    taken: float


class State(NamedTuple):
    meaning: str = ""  # of the rule that `last` belongs to
    last: float = 0  # every tick up to this moment has been taken or passed over
    unsent: tuple[Ticket, ...] = ()
    newest: Ticket | None = None
    error: str = ""  # why the newest could not be sent
    skipped: int = 0  # ticks since the newest, because of `overlap=False`
    paused: bool = False
    removed: bool = False
    # For a process that shows the entry and does not define it:
    sends: str = ""
    when: str = ""
    due: float = 0
    seen: float = 0  # when a scheduler last said that it has the entry


class Ledger:
    def __init__(self, app: "App", client: Client) -> None:
        self.store = client.store
        # Notebooks in one folder share their embedded store, and must not take each other's ticks.
        self.space = f"schedule:{app.address.main}:{(not app.conf.broker_url and this_notebook()) or ''}"

    def states(self) -> dict[str, State]:
        return {name: _load(data) for name, data in self.store.entries(self.space).items()}

    def change(self, name: str, change: Callable[[State], State]) -> State:
        """Apply a function to an entry's state, again if another process got in between."""
        while True:
            data = self.store.entry(self.space, name)
            old = _load(data)
            new = change(old)
            if new == old or self.store.swap_entry(self.space, name, data, json.dumps(new._asdict()).encode()):
                return new


def _load(data: bytes | None) -> State:
    """A damaged value counts as none, so the entry starts afresh."""
    try:
        state = State(**json.loads(data or "{}"))
        newest = Ticket(*state.newest) if state.newest else None
        return state._replace(last=float(state.last), unsent=tuple(Ticket(*t) for t in state.unsent), newest=newest)
    except (TypeError, ValueError):
        return State()
