"""An executor's copy of the code and the large values that its steps use."""

import contextlib
import mmap
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, Final

from nbtasks.codec.values import MAPPED_SIZE

IN_MEMORY: Final = 64 << 20
MOST_ENTRIES: Final = 256
MOST_FILES: Final = 8


class BlobCache:
    """Hands out bytes, or a private copy-on-write map, so that no step can change what the next one gets."""

    def __init__(self, fetch: Callable[[str], Any]) -> None:
        self._fetch = fetch
        self._small: OrderedDict[str, bytes] = OrderedDict()
        self._large: OrderedDict[str, IO[bytes]] = OrderedDict()
        self._size = 0

    def __call__(self, digest: str) -> Any:
        if (known := self._small.get(digest)) is not None:
            self._small.move_to_end(digest)
            return known
        if digest not in self._large:
            data = self._fetch(digest)
            if isinstance(data, mmap.mmap):  # the store's own file, which the system caches
                return data
            if len(data) < MAPPED_SIZE:
                return self._keep_small(digest, bytes(data))
            try:
                self._keep_large(digest, data)
            except OSError:  # the temporary folder is full or gone, so each step fetches a copy of its own
                return bytes(data)
        self._large.move_to_end(digest)
        return mmap.mmap(self._large[digest].fileno(), 0, access=mmap.ACCESS_COPY)

    def _keep_small(self, digest: str, data: bytes) -> bytes:
        self._small[digest] = data
        self._size += len(data)
        while self._size > IN_MEMORY or len(self._small) > MOST_ENTRIES:
            self._size -= len(self._small.popitem(last=False)[1])
        return data

    def _keep_large(self, digest: str, data: bytes) -> None:
        with contextlib.ExitStack() as opened:
            file = opened.enter_context(tempfile.TemporaryFile())
            file.write(data)
            file.flush()
            opened.pop_all()
        self._large[digest] = file
        if len(self._large) > MOST_FILES:
            self._large.popitem(last=False)[1].close()
