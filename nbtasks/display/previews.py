"""Loading as much of a step's value and output as a view can show."""

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Final

from nbtasks.codec import bundles
from nbtasks.codec.values import RESULT, Preview
from nbtasks.core import plan
from nbtasks.core.credentials import masked
from nbtasks.core.reprs import brief, format_size
from nbtasks.display.snapshot import Bundle, OutputBlock
from nbtasks.display.words import as_on_a_terminal
from nbtasks.results.reader import Reader
from nbtasks.store.records import OUTPUT, Event, Record, Value

LARGEST_LOADED: Final = 32 << 20
SHOWN_MEMBERS: Final = 20
SHOWN_DISPLAYS: Final = 1 << 20  # bytes of them, beyond the latest


def result_bundle(reader: Reader, record: Record) -> Bundle:
    return bundles.bundle_of(_preview(reader, record, 0))


def _preview(reader: Reader, record: Record, depth: int) -> Any:
    """A step's value, as far as it is cheap to load. Looking at a run must not fill the kernel's memory."""
    try:
        while record.flags & plan.REPLACED and record.state == plan.SUCCESS:
            record = reader.record(reader.replacement(record.number, record.value))
        if record.state != plan.SUCCESS:
            return Preview(f"‹{reader.summary(record)}›")
        if record.flags & plan.JOIN:
            return _preview_of_group(reader, record, depth)
        codec = reader.codec
        size = sum(len(codec.fetch(digest)) for digest in codec.blobs_of(RESULT, record.value))
        if size > LARGEST_LOADED or (size and depth):
            data, trusted = codec.verify(RESULT, record.value)
            return Preview(f"{codec.load_verified(data, trusted, preview=True)!r} ({format_size(size)})")
        value = reader.value(record.number, Value(record.state, record.flags, record.value))
    except Exception as error:
        return Preview(f"‹It cannot be loaded here. {type(error).__name__}: {error}›")
    if bundles.is_figure(value) and "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(value)  # loading opened it, and the next cell would show it
    if depth and hasattr(value, "shape"):
        return Preview(brief(value))
    return value


def _preview_of_group(reader: Reader, join: Record, depth: int) -> list[Any]:
    members = reader.members(join)
    shown = reader.steps.records(members[: SHOWN_MEMBERS // 4**depth])
    values = [_preview(reader, member, depth + 1) for member in shown if member.state != plan.PRUNED]
    if len(members) > len(shown):
        values.append(Preview(f"… {len(members) - len(shown):,} more"))
    return values


def output_blocks(reader: Reader, events: Iterable[Event], labels: Mapping[int, str], most: int) -> list[OutputBlock]:
    """The last `most` characters of each stretch of text, and the latest displays."""
    stretches = [list(same) for _, same in itertools.groupby(events, lambda event: (event.kind, event.step))]
    blocks = []
    room = SHOWN_DISPLAYS
    for stretch in reversed(stretches):
        kind, number, _ = stretch[0]
        if kind == OUTPUT:
            blocks.append(OutputBlock(number, labels[number], text=_last_text(stretch, most)))
            continue
        displays: list[Bundle] = []
        for event in reversed(stretch):
            if room > 0:
                displays.insert(0, bundles.unpack(event.data, reader.codec))
            room -= len(event.data)
        blocks.append(OutputBlock(number, labels[number], displays=displays))
    return blocks[::-1]


def _last_text(events: list[Event], most: int) -> str:
    text = masked(b"".join(event.data for event in events).decode(errors="replace"))
    shown = as_on_a_terminal(text[-most:]).rstrip("\n")
    if len(text) > most:
        return f"…{shown}"
    return shown
