"""The bytes of records, arguments and replies, as Python and Lua both read them."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import msgpack  # type: ignore[import-untyped]

from nbtasks.core.plan import NO_CAUSE, NO_STEP, STAGED, Plan
from nbtasks.exceptions import StoreError
from nbtasks.store.pieces import NARROW, WIDE, pieces
from nbtasks.store.records import Change, Claim, Event, Outcome, Value

WAITER_SIZE: Final = 16
FIELD_OVERHEAD: Final = 60  # about what Redis adds to a field of a hash


class StoredRun(NamedTuple):
    """A run's field `m`, in the order of RUN_FORMAT."""

    status: int
    has_output: int
    head: int
    size: int
    total: int
    open: int
    failed: int
    events: int
    deferred: int  # how many pieces of deferred work it has
    footprint: float
    created: float
    updated: float  # 0 while it is being deleted
    keep_success: float
    keep_failure: float
    owner: bytes
    pauser: bytes
    listeners: bytes  # waiters to wake at its next event


class StoredStep(NamedTuple):
    """A step's field, in the order of STEP_FORMAT. Lua indexes a step by these names in capitals."""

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
    listeners: bytes  # waiters to wake when it ends
    next: bytes


# In Lua's formats, "s" is text that ends with a zero byte.
RUN_FORMAT: Final = "<BBiiiiiIidddddsss"
STEP_FORMAT: Final = "<Biiiiiiiiiiddddddssssss"
CLAIM_FORMAT: Final = "<iiiiiiiiibiss"
EVENT_FORMAT: Final = "<Bi"
GATE_FORMAT: Final = "<ddd"

_RUN, _STEP, _CLAIM = (struct.Struct(each.rstrip("s")) for each in (RUN_FORMAT, STEP_FORMAT, CLAIM_FORMAT))
_EVENT = struct.Struct(EVENT_FORMAT)


def name(text: str) -> bytes:
    """Text with no zero byte in it."""
    return text.replace("%", "%25").replace("\0", "%00").encode()


def text(name: bytes) -> str:
    """The reverse of `name`."""
    return name.decode(errors="replace").replace("%00", "\0").replace("%25", "%")


def optional(word: str | None) -> list[bytes]:
    """A script's last argument, which is left out for None."""
    if word is None:
        return []
    return [name(word)]


def step_ids(numbers: Sequence[int]) -> bytes:
    """Six hex digits for each."""
    return b"%06x" * len(numbers) % tuple(numbers)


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


def unpack_event(event: bytes) -> Event:
    kind, step = _EVENT.unpack_from(event)
    return Event(kind, step, event[_EVENT.size :])


def unpack_definition(definition: bytes | None) -> tuple[str, bytes]:
    call, _, args = (definition or b"").partition(b"\0")  # JSON has no zero byte
    return call.decode(errors="replace"), args


def plan_fields(plan: Plan, listener: bytes = b"", state: int = STAGED) -> Iterator[bytes]:
    """Field, value, field, value... for a plan's steps in this state, with a listener on its head."""
    capped: set[str] = set()
    has_scope = False
    for number, step in enumerate(plan.steps, plan.first):
        field = b"%06x" % number
        successors = step_ids(step.next) if len(step.next) <= NARROW else WIDE.encode()
        numbers = _STEP.pack(
            state, step.flags, step.waits, NO_CAUSE, step.floor, step.uses, 0, 0, 0, step.priority, step.source,
            0, 0, 0, step.delay, step.eta, step.interval,
        )  # fmt: skip
        listeners = listener if number == plan.head else b""
        yield field
        yield b"%b%b\0%b\0\0\0%b\0%b\0" % (numbers, name(step.task), name(step.queue), listeners, successors)
        yield b"d" + field
        yield b"%b\0%b" % (step.call.encode(), step.args)
        if step.cap and step.task not in capped:
            capped.add(step.task)
            yield b"k" + name(step.task)
            yield b"%d" % step.cap
        if step.scope and not has_scope:
            has_scope = True
            yield b"s"
            yield name(step.scope)
        if step.needs:
            yield b"w" + field
            yield name(step.needs)
        if len(step.next) > NARROW:
            for piece, some in enumerate(pieces(step.next)):
                yield b"f%b%d" % (field, piece)
                yield step_ids(some)


def pack(argument: Any) -> bytes:
    """A script's argument, for Lua's `cmsgpack`. That has no binary type, and takes any bytes as a string."""
    packed: bytes = msgpack.packb(argument, use_bin_type=False)
    return packed


def pack_outcomes(outcomes: Sequence[Outcome]) -> bytes:
    """In the order of `save_outcome`'s parameters in outcomes.lua."""
    rows = []
    for it in outcomes:
        row: tuple[Any, ...] = (
            name(it.run), b"%06x" % it.number, it.token, it.state, it.flags, bool(it.lost), it.started, it.ended,
            it.delay, it.value,
        )  # fmt: skip
        if it.notes or it.used or it.growths or it.resend:
            row += (_extras(it),)
        rows.append(row)
    return pack(rows)


def _extras(outcome: Outcome) -> dict[str, Any]:
    """What few outcomes have."""
    extras = {"notes": list(outcome.notes), "used": step_ids(outcome.used), "growths": list(outcome.growths)}
    if outcome.resend:
        call, args, queue, priority, needs = outcome.resend
        extras["resend"] = [priority, name(queue), b"%b\0%b" % (call.encode(), args)]
        if needs:
            extras["needs"] = name(needs)
    return extras


def pack_changes(changes: Sequence[Change]) -> bytes:
    return pack([(b"%06x" % change.number, *change[1:]) for change in changes])


def unpack_claims(runs: list[list[bytes]], items: list[Any]) -> list[Claim]:
    """From what `describe` in claims.lua returns."""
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
