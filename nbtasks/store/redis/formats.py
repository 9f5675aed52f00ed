"""The store's format, and the migration from earlier ones."""

from typing import Final

from nbtasks.exceptions import StoreError

FORMAT: Final = 2

# Only the number changes: all that format 1 wrote is valid in format 2, which may also hold encrypted values.
# Its tickets, which are scored by priority alone, take their turns together as one oldest run.
# As a script, it never overwrites a newer number, and it works on a full server.
UPGRADE: Final = b"""#!lua flags=allow-oom
local found = redis.call('GET', KEYS[1])
if not found or found == '1' then
  found = '2'
  redis.call('SET', KEYS[1], found)
end
return found
"""


def needs_upgrade(found: bytes | None) -> bool:
    return found in (None, b"1")


def check_format(found: bytes, location: str) -> None:
    if found != b"%d" % FORMAT:
        raise StoreError(
            f"The store in Redis at {location} has format {found.decode(errors='replace')}, and this nbtasks "
            f"reads up to {FORMAT}. Upgrade nbtasks, or use another database or prefix."
        )
