"""The former name of `nbtasks.store.pieces`."""

from nbtasks.store.pieces import pieces

__all__ = ["pieces"]
