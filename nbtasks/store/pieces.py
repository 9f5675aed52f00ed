"""Cutting large work into pieces, so that no change to a store holds up the others for long."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, TypeVar

PIECE: Final = 1000  # steps that one change takes on beyond those it was asked about
NARROW: Final = 64  # successors that fit in a step's own record
WIDE: Final = "*"  # stands there for more, which are kept in pieces

Item = TypeVar("Item")


def pieces(items: Sequence[Item], size: int = PIECE) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def pieces_by_size(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Pieces whose sizes add up to no more than `limit`. A larger item is a piece by itself."""
    piece: list[Item] = []
    total = 0
    for item in items:
        size = size_of(item)
        if piece and total + size > limit:
            yield piece
            piece, total = [], 0
        piece.append(item)
        total += size
    if piece:
        yield piece
