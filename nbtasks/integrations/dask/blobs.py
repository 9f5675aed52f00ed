"""A Dask worker's copies of a sender's code and large values, which all of its executors share."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from typing import Final

from cachetools import LRUCache

from nbtasks.integrations.dask.messages import PIECE_SIZE

ON_DISK: Final = 8 << 30  # bytes; a blob that is larger is kept alone
BLOCK_SIZE: Final = 1 << 16  # counted for each at least, which bounds the number of files


class _Sizes(LRUCache[str, int]):
    """Of files, by path."""

    def popitem(self) -> tuple[str, int]:
        path, size = super().popitem()
        with contextlib.suppress(OSError):  # Windows keeps one that an executor has mapped
            os.remove(path)
        return path, size


class BlobFiles:
    """`fetch` gives the piece of a blob that begins at an offset."""

    def __init__(self, folder: str, fetch: Callable[[str, int], bytes]) -> None:
        self._folder = folder
        self._fetch = fetch
        self._sizes = _Sizes(ON_DISK, getsizeof=lambda size: min(max(size, BLOCK_SIZE), ON_DISK))
        self._sizes_lock = threading.Lock()
        self._writing = threading.Lock()  # executors that want the same blob wait for the one transfer

    def path(self, digest: str) -> str:
        """Raises `KeyError` if the sender's store does not have it."""
        return self._keep(digest, self._pieces(digest))

    def add(self, digest: str, data: bytes) -> None:
        """A value that was made here, since the step that takes it may run here too."""
        with contextlib.suppress(OSError):
            self._keep(digest, [data])

    def _keep(self, digest: str, pieces: Iterable[bytes]) -> str:
        path = os.path.join(self._folder, digest)
        if not self._has(path):
            with self._writing:
                if not self._has(path):
                    self._write(path, pieces)
        return path

    def _has(self, path: str) -> bool:
        with self._sizes_lock:
            return self._sizes.get(path) is not None and os.path.exists(path)

    def _write(self, path: str, pieces: Iterable[bytes]) -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)  # a cleaner of temporary files may have been by
        unfinished = os.path.join(self._folder, "unfinished")
        with open(unfinished, "wb") as file:
            file.writelines(pieces)
            size = file.tell()
        os.replace(unfinished, path)
        with self._sizes_lock:
            self._sizes[path] = size

    def _pieces(self, digest: str) -> Iterable[bytes]:
        offset = 0
        while True:
            piece = self._fetch(digest, offset)
            yield piece
            if len(piece) < PIECE_SIZE:
                return
            offset += len(piece)
