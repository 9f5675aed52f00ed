"""An executor's copy of the code and the large values that its steps use."""

import contextlib
import mmap
import tempfile
from collections.abc import Callable
from typing import IO, Any, Final

from cachetools import LRUCache

from nbtasks.codec.values import MAPPED_SIZE

IN_MEMORY: Final = 64 << 20
ENTRY_OVERHEAD: Final = 1 << 12  # counted for each blob, which bounds the number of tiny ones
MOST_FILES: Final = 8


class _Files(LRUCache[str, IO[bytes]]):
    def popitem(self) -> tuple[str, IO[bytes]]:
        digest, file = super().popitem()
        file.close()
        return digest, file


class BlobCache:
    """Hands out bytes, or a private copy-on-write map, so that no step can change what the next one gets."""

    def __init__(self, fetch: Callable[[str], Any]) -> None:
        self._fetch = fetch
        self._small: LRUCache[str, bytes] = LRUCache(IN_MEMORY, getsizeof=lambda data: len(data) + ENTRY_OVERHEAD)
        self._large = _Files(MOST_FILES)
        self.handed_out = 0  # bytes, in all

    def __call__(self, digest: str) -> Any:
        data = self._get(digest)
        self.handed_out += len(data)
        return data

    def _get(self, digest: str) -> Any:
        if digest in self._small:
            return self._small[digest]
        if digest not in self._large:
            data = self._fetch(digest)
            if isinstance(data, mmap.mmap):  # the store's own file, which the system caches
                return data
            if len(data) < MAPPED_SIZE:
                small = self._small[digest] = bytes(data)
                return small
            try:
                self._large[digest] = _file_with(data)
            except OSError:  # the temporary folder is full or gone, so each step fetches a copy of its own
                return bytes(data)
        return mmap.mmap(self._large[digest].fileno(), 0, access=mmap.ACCESS_COPY)


def _file_with(data: bytes) -> IO[bytes]:
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        file.write(data)
        file.flush()
        on_failure.pop_all()
    return file
