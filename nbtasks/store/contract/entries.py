"""Entries: small named values, for the cache, saved groups and schedules."""

from abc import ABC, abstractmethod


class Entries(ABC):
    """Bytes under a key, within a named space."""

    @abstractmethod
    def entry(self, space: str, key: str) -> bytes | None: ...

    @abstractmethod
    def entries(self, space: str) -> dict[str, bytes]: ...

    @abstractmethod
    def put_entry(self, space: str, key: str, value: bytes, *, run: str | None = None) -> None:
        """Set an entry. One that names a run is deleted with it."""

    @abstractmethod
    def swap_entry(self, space: str, key: str, old: bytes | None, new: bytes, *, run: str | None = None) -> bool:
        """As `put_entry`, but only if the entry is `old` (None: absent). Says whether it is now `new`."""

    @abstractmethod
    def delete_entries(self, space: str, key: str | None = None) -> None:
        """Delete one entry, or a whole space."""
