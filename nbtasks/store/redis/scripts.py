"""The Lua scripts, each put together from the few files that its operations need."""

import functools
import hashlib
import re
from pathlib import Path
from typing import Final, NamedTuple

from nbtasks.core import plan
from nbtasks.store import chores, records, timers
from nbtasks.store.redis import layout

# A script with this first line is refused whole by a full server, and never stopped halfway.
GROWS: Final = "#!lua\n"
# These go on in a full server: they make room, or keep live workers from being taken for dead.
MAKES_ROOM: Final = "#!lua flags=allow-oom\n"

GROUPS: Final = (
    (GROWS, "sending", "submit stage activate reserve put_entry swap_entry"),
    (GROWS, "claims outcomes turns gates trip", "trip report"),
    (GROWS, "steering", "pause rewrite unpause"),
    (MAKES_ROOM, "steering", "drain cancel revoke purge set_interval listen_to_step listen_to_log"),
    (MAKES_ROOM, "housekeeping", "delete forget due review delete_entries discard_uploads"),
    (MAKES_ROOM, "claims fleet", "heartbeat workers leases retire post collect ready"),
)


class Script(NamedTuple):
    sha: bytes
    source: bytes


def _constants() -> dict[str, str]:
    """As literals, which cost a script nothing at each call. A step is an array, which these index."""
    slots = ["run", "id", "unchanged", *layout.StoredStep._fields]
    constants = {slot.upper(): str(index) for index, slot in enumerate(slots, 1)}
    for module in plan, records, chores, timers, layout:
        for key, value in vars(module).items():
            if key.isupper() and isinstance(value, int | str):
                constants[key] = repr(value)
    return constants


@functools.cache
def script(operation: str) -> Script:
    [(first_line, files)] = [group[:2] for group in GROUPS if operation in group[2].split()]
    folder, constants = Path(__file__).with_name("lua"), _constants()
    code = "".join((folder / f"{file}.lua").read_text("utf-8") for file in f"records steps {files} main".split())
    source = (first_line + re.sub(r"\b[A-Z_]{2,}\b", lambda word: constants.get(word[0], word[0]), code)).encode()
    return Script(hashlib.sha1(source, usedforsecurity=False).hexdigest().encode(), source)
