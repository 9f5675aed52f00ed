"""The Lua scripts, each put together from the few files that its operations need."""

import functools
import hashlib
import re
from pathlib import Path
from typing import Final, NamedTuple

from nbtasks.core import plan
from nbtasks.store import pieces, records, timers
from nbtasks.store.deferred import Deferred
from nbtasks.store.redis import layout

# A script with this first line is refused whole by a full server, and never stopped halfway.
GROWS: Final = "#!lua\n"
# These go on in a full server: they make room, or keep live workers from being taken for dead.
MAKES_ROOM: Final = "#!lua flags=allow-oom\n"


class Group(NamedTuple):
    """The operations that one script serves."""

    first_line: str
    files: str  # besides those that every script has
    operations: str


GROUPS: Final = (
    Group(GROWS, "sending", "submit stage activate reserve extend"),
    Group(GROWS, "claims outcomes turns gates finish_and_claim", "finish_and_claim report"),
    Group(GROWS, "claims outcomes turns gates finish_and_claim sharing", "finish_and_claim_more"),
    Group(GROWS, "steering", "pause rewrite unpause swap_context hand_over"),
    Group(GROWS, "entries", "put_entry swap_entry"),
    Group(MAKES_ROOM, "sending", "withdraw"),
    Group(MAKES_ROOM, "reading", "ready listen_to_step listen_to_log listen_to_runs"),
    Group(MAKES_ROOM, "steering", "cancel revoke prune purge set_interval set_cap"),
    Group(MAKES_ROOM, "entries housekeeping", "drain delete forget keep due review delete_entries discard_uploads"),
    Group(MAKES_ROOM, "entries sending housekeeping holding", "renew_holds lapsed_holds release discard"),
    Group(MAKES_ROOM, "claims leases", "heartbeat workers leases retire"),
    Group(MAKES_ROOM, "backlogs", "backlogs wake"),
    Group(MAKES_ROOM, "mail", "post collect"),
)


class Script(NamedTuple):
    sha: bytes
    source: bytes


def _constants() -> dict[str, str]:
    """As literals, which cost a script nothing at each call. A step is an array, which these index."""
    slots = ["run", "id", "unchanged", *layout.StoredStep._fields]
    constants = {slot.upper(): str(index) for index, slot in enumerate(slots, 1)}
    for names in vars(plan), vars(records), vars(pieces), vars(timers), vars(layout), Deferred.__members__:
        for key, value in names.items():
            if key.isupper() and isinstance(value, int):
                constants[key] = f"{value:d}"
            elif key.isupper() and isinstance(value, str):
                constants[key] = repr(value)
    return constants


@functools.cache
def script(operation: str) -> Script:
    """The script that has this operation."""
    [group] = [group for group in GROUPS if operation in group.operations.split()]
    folder, constants = Path(__file__).with_name("lua"), _constants()
    files = ["records", "steps", *group.files.split(), "main"]
    code = "".join((folder / f"{file}.lua").read_text("utf-8") for file in files)
    code = re.sub(r"\b[A-Z_]{2,}\b", lambda word: constants.get(word[0], word[0]), code)
    source = (group.first_line + code).encode()
    return Script(hashlib.sha1(source, usedforsecurity=False).hexdigest().encode(), source)
