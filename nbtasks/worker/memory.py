"""Freeing what steps leave behind in an executor.

A cell's functions and their globals refer to each other, as do an exception and its frames, so only the garbage
collector frees them. It goes by the number of objects and not by their size, and would let a few large ones pile up.
"""

import contextlib
import gc
import time
from typing import Final

from nbtasks.codec.containers import LoadedContainers
from nbtasks.worker import peak_memory
from nbtasks.worker.blob_cache import BlobCache

LOOK_AFTER: Final = 0.01  # seconds of steps
FIRST_LOOK_AFTER: Final = 0.05  # that look imports psutil, which a short first run should not wait for
LOOK_AFTER_BYTES: Final = 1 << 20  # of blobs: a map takes no time, and holds a file descriptor
MEASURING_SHARE: Final = 0.01  # of the steps' time, at most
LONGEST_UNSEEN: Final = 0.5
IDLE_AFTER: Final = 0.5
TOLERATED_GROWTH: Final = 8 << 20
ALLOCATOR_SWING: Final = 64 << 20  # how much free memory malloc may keep at one look and return by the next


class GarbageCollector:
    """Collects between steps. A full collection can take longer than a step, so it needs a process that has grown."""

    def __init__(self, blobs: BlobCache, containers: LoadedContainers) -> None:
        self._blobs = blobs
        self._containers = containers
        self._seconds = 0.0  # of steps since the last look
        self._look_at_bytes = LOOK_AFTER_BYTES
        self._look_after = FIRST_LOOK_AFTER
        self._last_step_ended = 0.0
        self._baseline = [0, 0, 0]  # the sizes after the last full collection

    def after_batch(self, seconds: float) -> None:
        self._seconds += seconds
        self._last_step_ended = time.monotonic()

    def before_step(self) -> None:
        """Not after a step, where its result would have to wait."""
        if self._seconds >= self._look_after or self._blobs.handed_out >= self._look_at_bytes:
            self._look()

    def when_idle(self) -> None:
        if self._seconds and time.monotonic() - self._last_step_ended >= IDLE_AFTER:
            self._containers.clear()
            self._look()
            with contextlib.suppress(Exception):  # as in `_look`
                _return_free_memory()
            peak_memory.reset()

    def _look(self) -> None:
        self._seconds = 0.0
        self._look_at_bytes = self._blobs.handed_out + LOOK_AFTER_BYTES
        try:
            self._collect_if_grown()
        except Exception:  # measuring takes a file descriptor, and the garbage may hold them all
            gc.collect()
            self._look_after = LONGEST_UNSEEN
        peak_memory.reset()  # what was freed is not the next step's

    def _collect_if_grown(self) -> None:
        if not self._has_grown():
            return
        gc.collect(1)
        if self._has_grown():
            gc.collect()
            self._baseline = _sizes()

    def _has_grown(self) -> bool:
        began = time.thread_time()
        sizes = _sizes()
        # Measuring a large heap can be slow.
        self._look_after = min(max(LOOK_AFTER, (time.thread_time() - began) / MEASURING_SHARE), LONGEST_UNSEEN)
        has_grown = False
        for index, size in enumerate(sizes):
            self._baseline[index] = min(self._baseline[index], size + ALLOCATOR_SWING)
            has_grown |= size > self._baseline[index] + TOLERATED_GROWTH
        return has_grown


def _return_free_memory() -> None:
    import psutil

    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def _sizes() -> list[int]:
    """Resident, virtual, and in use on the heap.

    A mapped array that was not read shows only in the second. Garbage in memory that malloc has kept from earlier
    garbage shows only in the third, without which each collection would come later than the one before.
    """
    import psutil

    memory = psutil.Process().memory_info()
    heap = psutil.heap_info().heap_used if hasattr(psutil, "heap_info") else 0  # not with musl
    return [memory.rss, memory.vms, heap]
