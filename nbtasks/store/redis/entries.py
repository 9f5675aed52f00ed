"""Entries: small named values, for the cache, saved groups and schedules."""

from nbtasks.store.contract.entries import Entries
from nbtasks.store.redis.base import RedisBase
from nbtasks.store.redis.layout import name, optional, text


class RedisEntries(RedisBase, Entries):
    """A hash for each space. The scripts are in lua/entries.lua."""

    def entry(self, space: str, key: str) -> bytes | None:
        value: bytes | None = self._ask(b"HGET", b"entries:" + name(space), name(key))
        return value

    def entries(self, space: str) -> dict[str, bytes]:
        cursor, entries = b"0", dict[str, bytes]()
        while True:
            cursor, found = self._ask(b"HSCAN", b"entries:" + name(space), cursor, b"COUNT", b"1000")
            entries.update(zip(map(text, found[::2]), found[1::2], strict=True))
            if cursor == b"0":
                return entries

    def put_entry(self, space: str, key: str, value: bytes, *, run: str | None = None) -> None:
        self._check_room(len(value), {})
        self._call("put_entry", name(space), name(key), value, *optional(run))

    def swap_entry(self, space: str, key: str, old: bytes | None, new: bytes, *, run: str | None = None) -> bool:
        expected = b"%d" % (old is not None), old or b""
        return bool(self._call("swap_entry", name(space), name(key), *expected, new, *optional(run)))

    def delete_entries(self, space: str, key: str | None = None) -> None:
        self._call("delete_entries", name(space), *optional(key))
