"""Storing a step's exception, with as many of its variables as its run has room for."""

import os
from typing import Final

from nbtasks.codec.errors import Room, pack_error
from nbtasks.codec.plain_errors import plain_error
from nbtasks.codec.values import ARGUMENTS, ERROR, Codec, Packer
from nbtasks.codec.variables import KEPT_LOCALS
from nbtasks.core.plan import NO_STEP
from nbtasks.exceptions import TrustError
from nbtasks.tasks.request import Attempt

# Bytes of variables.
FOR_A_FAILURE: Final = 16 << 20
FOR_A_RUN: Final = 64 << 20
FOR_EXTRAS: Final = 32 << 20  # once a run has kept this much, the rest is for the user's own locals
ALWAYS: Final = 4 << 10  # what each failure may keep, however many there are


def save_error(attempt: Attempt, error: BaseException, is_final: bool) -> bytes:
    """Store the error's blobs, and return the rest.

    A final error has the variables, and its blobs go when a resume resets its step. That of an attempt which is
    followed by another stays in the run's log.
    """
    codec, claim = _codec_for(attempt), attempt.claim
    as_json = attempt.call.json or not codec.can_pickle
    wanted = codec.private if attempt.call.locals is None else attempt.call.locals
    room = _room(attempt) if wanted and is_final else None
    packer = Packer(codec)
    data, size = pack_error(error, packer, as_json, room)
    if size > ALWAYS and not _reserve(attempt, size):
        packer = Packer(codec)
        data, _ = pack_error(error, packer, as_json, Room(ALWAYS, ALWAYS))
    if packer.contents:
        attempt.connection.store.put_blobs(claim.run, claim.number if is_final else NO_STEP, packer.blobs())
    return data


def bare_error(attempt: Attempt, error: BaseException) -> bytes:
    """Only its type and message, for one that `save_error` could not store."""
    return _codec_for(attempt).encrypt(ERROR, plain_error(error))


def _codec_for(attempt: Attempt) -> Codec:
    """An error about trust has to be readable by a sender whose secret differs from this worker's."""
    codec = attempt.codec
    try:
        codec.verify(ARGUMENTS, attempt.claim.args)
    except TrustError:
        return codec.without_secret()
    return codec


def _used(entry: bytes | None) -> int:
    return int(entry.split()[0]) if entry else 0


def _room(attempt: Attempt) -> Room:
    used = _used(attempt.connection.store.entry(KEPT_LOCALS, attempt.claim.run))
    total = min(FOR_A_RUN - used, FOR_A_FAILURE)
    return Room(max(total, ALWAYS), extras=max(FOR_EXTRAS - used, ALWAYS))


def _reserve(attempt: Attempt, size: int) -> bool:
    """False if other executors have taken the room meanwhile."""
    store, run = attempt.connection.store, attempt.claim.run
    token = os.urandom(4).hex()  # tells this swap from another's of the same size
    while True:
        entry = store.entry(KEPT_LOCALS, run)
        total = _used(entry) + size
        if total > FOR_A_RUN:
            return False
        if store.swap_entry(KEPT_LOCALS, run, entry, f"{total} {token}".encode(), run=run):
            return True
