"""Whether a large write can fit in the server's memory, known before any of it is sent."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from nbtasks.core.plan import Plan
from nbtasks.exceptions import LimitExceededError
from nbtasks.store.redis.connection import FullError, parse_info
from nbtasks.store.redis.layout import FIELD_OVERHEAD

LARGE: Final = 1 << 20  # bytes; a smaller write is simply tried
STRING_OVERHEAD: Final = 12
STEP_SIZE: Final = 100 + 2 * FIELD_OVERHEAD  # besides its call and arguments


def size_of_steps(plan: Plan) -> int:
    return sum([len(step.call) + len(step.args) for step in plan.steps]) + STEP_SIZE * len(plan.steps)


def _size_class(size: int) -> int:
    """What jemalloc gives for a string: it has four sizes to each doubling."""
    size += STRING_OVERHEAD
    step = 1 << (size.bit_length() - 3)
    return (size + step - 1) // step * step


def _megabytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MB"


class Memory(NamedTuple):
    """The server's memory at one moment, in bytes."""

    location: str
    limit: int  # 0 for none
    capacity: int  # what is free when the server is empty
    free: int
    evicts: bool  # it makes room by dropping keys that expire, so that more may fit than is free
    rounds_up: bool  # its allocator is jemalloc

    def room_for(self, blob_sizes: Iterable[int]) -> int:
        """The server keeps a spare buffer as large as the largest value that it has just received."""
        sizes = [_size_class(size) if self.rounds_up else size for size in blob_sizes]
        return sum(sizes) + max(sizes, default=0)

    def refuse_if_never_fits(self, size: int) -> None:
        if self.limit and size > self.capacity:
            raise LimitExceededError(
                f"Storing this would take {_megabytes(size)} of Redis at {self.location}, whose maxmemory is "
                f"{_megabytes(self.limit)}. (A value takes twice its size while it arrives.) Raise maxmemory, or keep "
                "the data in a file and pass its path."
            )

    def lacks_room_for(self, size: int) -> bool:
        return bool(self.limit) and not self.evicts and size > self.free

    def too_full_for(self, size: int) -> FullError:
        return FullError(
            f"Redis at {self.location} is too full: {_megabytes(size)} is needed, and {_megabytes(self.free)} "
            "is free. Raise its maxmemory, or forget some runs."
        )


def read_memory(info: bytes, location: str) -> Memory:
    """From the reply to INFO memory, of which hosted servers may leave parts out."""
    facts = parse_info(info)
    limit = int(facts.get("maxmemory", 0))
    used = int(facts.get("used_memory", 0)) - int(facts.get("mem_not_counted_for_evict", 0))
    return Memory(
        location,
        limit,
        capacity=limit - int(facts.get("used_memory_startup", 0)),
        free=max(limit - used, 0),
        evicts=facts.get("maxmemory_policy", "noeviction") != "noeviction",
        rounds_up=facts.get("mem_allocator", "").startswith("jemalloc"),
    )
