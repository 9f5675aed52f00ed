"""The bytes of records, arguments and replies, as Python and Lua both read them."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from nbtasks.core.plan import NO_CAUSE, NO_STEP, STAGED, Plan
from nbtasks.exceptions import StoreError
from nbtasks.store.chores import NARROW, WIDE, pieces
from nbtasks.store.records import Change, Claim, Outcome, Value

BELL_SIZE: Final = 16
FIELD_OVERHEAD: Final = 60  # about what Redis adds to a field of a hash


class StoredRun(NamedTuple):
    status: int
    noisy: int  # has output
    head: int
    size: int
    total: int
    open: int
    failed: int
    events: int
    chores: int
    footprint: float
    created: float
    updated: float  # 0 while it is being deleted
    keep_success: float
    keep_failure: float
    owner: bytes
    pauser: bytes
    listeners: bytes  # bells to ring at its next event


class StoredStep(NamedTuple):
    state: int
    flags: int
    waits: int
    cause: int
    floor: int
    uses: int
    token: int
    retries: int
    losses: int
    priority: int
    source: int
    due: float
    started_at: float
    ended_at: float
    delay: float
    eta: float
    interval: float
    task: bytes
    queue: bytes
    owner: bytes  # its run's, when it became ready
    holder: bytes
    listeners: bytes  # bells to ring when it ends
    next: bytes


# In Lua's formats, "s" is text that ends with a zero byte, and "Ic0" is bytes after their length.
RUN_FORMAT: Final = "<BBiiiiiIidddddsss"
STEP_FORMAT: Final = "<Biiiiiiiiiiddddddssssss"
CLAIM_FORMAT: Final = "<iiiiiiiiibiss"
OUTCOME_FORMAT: Final = "<sc6iBiBdddIc0Ic0"
CHANGE_FORMAT: Final = "<c6biiiiiis"
GATE_FORMAT: Final = "<ddd"

_RUN, _STEP, _CLAIM = (struct.Struct(each.rstrip("s")) for each in (RUN_FORMAT, STEP_FORMAT, CLAIM_FORMAT))
_OUTCOME = struct.Struct("<iBiBdddI")
_LENGTH = struct.Struct("<I")


def name(text: str) -> bytes:
    """Text with no zero byte in it."""
    return text.replace("%", "%25").replace("\0", "%00").encode()


def text(name: bytes) -> str:
    return name.decode(errors="replace").replace("%00", "\0").replace("%25", "%")


def step_ids(numbers: Sequence[int]) -> bytes:
    return b"%06x" * len(numbers) % tuple(numbers)


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _unpack(numbers: struct.Struct, texts: int, record: bytes) -> tuple[Any, ...]:
    tail = record[numbers.size :].split(b"\0")
    if len(tail) <= texts:
        raise StoreError("A record in the Redis store is damaged. Forget its run, and send it again.")
    return (*numbers.unpack_from(record), *tail[:texts])


def unpack_run(record: bytes) -> StoredRun:
    return StoredRun._make(_unpack(_RUN, 3, record))


def unpack_step(record: bytes) -> StoredStep:
    return StoredStep._make(_unpack(_STEP, 6, record))


def unpack_value(record: bytes, value: bytes | None) -> Value:
    if len(record) <= _STEP.size:
        unpack_step(record)
    return Value(record[0], int.from_bytes(record[1:5], "little"), value or b"")


def unpack_definition(definition: bytes | None) -> tuple[str, bytes]:
    call, _, args = (definition or b"").partition(b"\0")  # JSON has no zero byte
    return call.decode(errors="replace"), args


def plan_fields(plan: Plan, listener: bytes = b"") -> Iterator[bytes]:
    """Field, value, field, value... for a plan's steps as STAGED, with a listener on its head."""
    for number, step in enumerate(plan.steps, plan.first):
        field = b"%06x" % number
        successors = step_ids(step.next) if len(step.next) <= NARROW else WIDE.encode()
        numbers = _STEP.pack(
            STAGED, step.flags, step.waits, NO_CAUSE, step.floor, step.uses, 0, 0, 0, step.priority, step.source,
            0, 0, 0, step.delay, step.eta, step.interval,
        )  # fmt: skip
        listeners = listener if number == plan.head else b""
        yield field
        yield b"%b%b\0%b\0\0\0%b\0%b\0" % (numbers, name(step.task), name(step.queue), listeners, successors)
        yield b"d" + field
        yield b"%b\0%b" % (step.call.encode(), step.args)
        if len(step.next) > NARROW:
            for piece, some in enumerate(pieces(step.next)):
                yield b"f%b%d" % (field, piece)
                yield step_ids(some)


def pack_notes(notes: Sequence[tuple[int, bytes]]) -> bytes:
    return b"".join([b"%c%b" % (kind, _sized(data)) for kind, data in notes])


def pack_outcomes(outcomes: Sequence[Outcome]) -> bytes:
    packed = []
    for it in outcomes:
        extras = _pack_extras(it) if it.notes or it.used or it.growths or it.resend else b""
        numbers = _OUTCOME.pack(it.token, it.state, it.flags, it.lost, it.started, it.ended, it.delay, len(it.value))
        packed.append(b"%b\0%06x%b%b%b" % (name(it.run), it.number, numbers, it.value, _sized(extras)))
    return b"".join(packed)


def _pack_extras(outcome: Outcome) -> bytes:
    growths, resend = b"".join([struct.pack("<iiii", *growth) for growth in outcome.growths]), b""
    if outcome.resend:
        call, args, queue, priority = outcome.resend
        resend = struct.pack("<i", priority) + name(queue) + b"\0" + _sized(b"%b\0%b" % (call.encode(), args))
    return b"".join(map(_sized, (pack_notes(outcome.notes), step_ids(outcome.used), growths, resend)))


def pack_change(change: Change) -> bytes:
    numbers = struct.pack("<biiiiii", -1 if change.state is None else change.state, *change[3:])
    return b"%06x%b%b\0" % (change.number, numbers, change.call.encode())


def unpack_claims(runs: list[list[bytes]], items: list[Any]) -> list[Claim]:
    contexts = [(text(run), context.decode(errors="replace")) for run, context in runs]
    claims, given, names, task, queue = [], None, b"", "", ""
    for head, definition, value in zip(items[::3], items[1::3], items[2::3], strict=True):
        index, number, token, flags, priority, source, uses, retries, losses, state, given_flags = _CLAIM.unpack_from(
            head
        )
        if head[_CLAIM.size :] != names:
            names = head[_CLAIM.size :]
            task, queue, _ = map(text, names.split(b"\0"))
        if value is not None:
            given = Value(state, given_flags, value)
        run, context = contexts[index]
        call, args = unpack_definition(definition)
        claims.append(
            Claim(
                run, context, number, token, flags, task, call, args, queue, priority, source, uses, retries, losses,
                None if source == NO_STEP or state < 0 else given,
            )
        )  # fmt: skip
    return claims
